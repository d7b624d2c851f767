"""Optimizing and restoring whole folders, and what the programs that load them need."""

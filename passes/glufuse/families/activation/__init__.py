"""Activations and GLUs, however a model writes them. Other families use this table and matcher."""

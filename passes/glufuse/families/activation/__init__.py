"""Activations and GLUs, however they are spelled. Other families use its table and matcher."""

"""Attention, as one op or spelled out around a Softmax, with its heads and its cache."""

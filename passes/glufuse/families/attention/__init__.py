"""Fuses attention and its KV cache, whether it is one op or separate nodes around a Softmax."""

"""The types, sizes and small constants that hold for every input that a model accepts."""

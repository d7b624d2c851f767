"""Products with constant weights: Linear, the MLPs, and the embeddings that share their weights."""

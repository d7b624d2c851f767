"""The programs that load a model's folder: what they need in it, and what their users do next."""

"""Seeded whole graphs: chains of sites and near misses, in every place and behind every disguise.

Each stage takes rows of the graph's width and gives such rows, so stages chain in any order. How
many rows there are depends on the input. A new op joins by adding a stage to one of the `STAGES`.
"""

from support.generator.graphs import generate

__all__ = ["generate"]

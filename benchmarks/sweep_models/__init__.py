"""Builds a model with one site of each family, from a number of rows and three widths.

The number of rows stays dynamic in the model, so the optimizer cannot know it.
"""

from sweep_models import (
    activation,
    attention,
    convolution,
    experts,
    hybrids,
    projection,
    reductions,
)

_MODULES = (activation, projection, attention, convolution, experts, hybrids, reductions)
GROUPS = {name: group for module in _MODULES for name, group in module.GROUPS.items()}
FAMILIES = {name: build for group in GROUPS.values() for name, build in group.items()}

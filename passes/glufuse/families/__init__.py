"""The families of fusions. Generic code knows them only through this list."""

from __future__ import annotations

from glufuse.families.activation.family import ActivationFamily
from glufuse.families.attention.family import AttentionFamily
from glufuse.families.convolution.family import ConvolutionFamily
from glufuse.families.cumsum import CumSumFamily
from glufuse.families.experts.family import ExpertsFamily
from glufuse.families.legacy.family import LegacyFamily
from glufuse.families.linear_attention.family import LinearAttentionFamily
from glufuse.families.norm import NormFamily
from glufuse.families.projection.family import ProjectionFamily
from glufuse.families.xor_sum import XorSumFamily
from glufuse.fusion.family import Families

# In the order in which they match. An earlier family has the first claim to a node, and a later
# one may take an earlier one's sites into its own.
FAMILIES = Families(
    ConvolutionFamily(),
    AttentionFamily(),
    LinearAttentionFamily(),
    ExpertsFamily(),
    NormFamily(),
    CumSumFamily(),
    XorSumFamily(),
    ActivationFamily(),
    ProjectionFamily(),
    LegacyFamily(),
)

"""The options of an ONNX Runtime session that change what its own ops compute.

A fused model has to give the same results under each. The options may come from a caller's
SessionOptions or from genai's configuration, and the model may be plain or optimized already.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Effect(enum.Enum):
    # No product with quantized weights rounds its activations to 8 bits.
    FLOAT_ACTIVATIONS = enum.auto()
    # No product rounds its activations to 8 bits if its weights come from a DequantizeLinear.
    FLOAT_BEFORE_DEQUANTIZER = enum.auto()
    # GELU is computed with tanh instead of erf.
    APPROXIMATE_GELU = enum.auto()
    # GroupQueryAttention's cache of values has its last two axes swapped.
    TRANSPOSED_VALUES = enum.auto()


class Option(NamedTuple):
    name: str
    applies: Callable[[str], bool]  # whether a value of the option has the effect
    effect: Effect


# Each effect that a session has, with the name of an option that causes it.
Effects = Mapping[Effect, str]

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
# The optimization level is not a configuration entry in ONNX Runtime, so kernels cannot read it.
OPTIMIZATION_LEVEL = "graph_optimization_level"

# plugin/host/options.cc has the same rows, and a test holds that table to this one.
OPTIONS = (
    Option("mlas.qnbit.force_fp32", lambda value: value == "1", Effect.FLOAT_ACTIVATIONS),
    Option("session.disable_prepacking", lambda value: value == "1", Effect.FLOAT_ACTIVATIONS),
    Option(
        "session.disable_quant_qdq", lambda value: value == "1", Effect.FLOAT_BEFORE_DEQUANTIZER
    ),
    Option(
        "session.qdq_matmulnbits_accuracy_level",
        lambda value: value != "4",
        Effect.FLOAT_BEFORE_DEQUANTIZER,
    ),
    Option(
        DISABLED_OPTIMIZERS,
        lambda value: "QDQSelectorActionTransformer" in value,
        Effect.FLOAT_BEFORE_DEQUANTIZER,
    ),
    Option(
        OPTIMIZATION_LEVEL,
        lambda value: value in ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC"),
        Effect.FLOAT_BEFORE_DEQUANTIZER,
    ),
    Option(
        "optimization.enable_gelu_approximation",
        lambda value: value == "1",
        Effect.APPROXIMATE_GELU,
    ),
    Option("session.gqa_value_layout", lambda value: value == "BNHS", Effect.TRANSPOSED_VALUES),
)


def effects_of(read: Callable[[str], str | None]) -> Effects:
    """Returns the effects of a session's options.

    `read` takes an option's name and returns its value, or None if it is not set.
    """
    effects: dict[Effect, str] = {}
    for option in OPTIONS:
        value = read(option.name)
        if value is not None and option.applies(value):
            effects.setdefault(option.effect, option.name)
    return effects

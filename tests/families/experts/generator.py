"""A stage with a mixture of experts, for the random graph generator."""

import numpy as np
from families.experts.experts import GPT_OSS, Mixture
from support.contrib import HAS_TODAYS_OPS


def mixture(scope, x):
    """The routing depends only on a row's index, since a rounding must not change it."""
    plan = scope.plan
    if scope.dtype == "float64" or not HAS_TODAYS_OPS:
        return x
    bits = plan.pick(0, 4, 8)
    activation = "swiglu" if bits else plan.pick("swiglu", "gelu", "relu", "silu")
    layer = Mixture(
        plan.width,
        plan.pick(16, 48),
        experts=4,
        k=plan.pick(1, 2, 4),
        activation=activation,
        swiglu=plan.pick((), GPT_OSS) if activation == "swiglu" else (),
        bits=bits,
        block_size=16 if bits == 4 and plan.width == 16 else 0,
        zero_points=plan.chance(),
        biased=plan.chance(),
        normalizes=plan.pick(0, 1),
        dtype=scope.dtype,
    )
    table = scope.constant(plan.random.integers(-2, 3, (256, 4)).astype(scope.dtype))
    values = {name: scope.constant(array) for name, array in layer.constants.items()}
    values |= {
        "x": x,
        "logits": scope.op("Slice", table, scope.constant(np.int64([0])), scope.rows(x)),
    }
    op_type, inputs, attributes = layer.op
    return scope.op(
        f"com.microsoft.{op_type}", *(values.get(name, "") for name in inputs), **attributes
    )


STAGES = [mixture]

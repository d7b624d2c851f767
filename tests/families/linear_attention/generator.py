"""A stage of a hybrid model, for the random graph generator. Its rows are a sequence's tokens."""

import numpy as np
from support.contrib import HAS_TODAYS_OPS
from support.generator.sites import leaky


def _causal_conv(scope, x):
    plan = scope.plan
    taps = plan.pick(2, 3, 4)
    weights = scope.constant(
        (plan.random.standard_normal((plan.width, 1, taps)) / 2).astype(scope.dtype)
    )
    past = scope.constant(np.ones((1, plan.width, taps - 1), scope.dtype))
    inputs = leaky(scope, scope.op("Transpose", x, perm=[0, 2, 1])), weights, "", past
    stated = {"ndim": 1, "activation": plan.pick("none", "silu")}
    result, _ = scope.op("com.microsoft.CausalConvWithState", *inputs, outputs=2, **stated)
    return scope.op("Transpose", leaky(scope, result), perm=[0, 2, 1])


def _recurrence(scope, x):
    plan = scope.plan
    key = scope.op("Mul", scope.op("Tanh", x), scope.scalar(plan.width**-0.5))
    decay, beta = scope.slice(x, 0, 2, 2), scope.slice(scope.op("Sin", x), 0, 2, 2)
    if plan.chance():
        constants = (scope.constant(np.float32(values)) for values in ([0.5, -1], [-0.3, -1]))
        decay, beta = scope.op(
            "com.microsoft.LinearAttentionGate", decay, *constants, beta, outputs=2
        )
    else:
        decay, beta = scope.op("Neg", scope.op("Abs", decay)), scope.op("Sigmoid", beta)
    past = plan.pick("", scope.constant(np.ones((1, 2, *[plan.width // 2] * 2), scope.dtype)))
    inputs = x, key, scope.op("Cos", x), past, decay, leaky(scope, beta)
    result, state = scope.op(
        "com.microsoft.LinearAttention", *inputs, outputs=2, q_num_heads=2, kv_num_heads=2
    )
    leaky(scope, state)
    return result


def _gated_norm(scope, x):
    scale = scope.constant(
        scope.plan.random.uniform(0.5, 1, scope.plan.width // 2).astype(scope.dtype)
    )
    return scope.op("com.microsoft.GatedRMSNorm", x, scale, scope.op("Cos", x), epsilon=0.1)


def hybrid(scope, x):
    if scope.dtype == "float64" or not HAS_TODAYS_OPS:
        return x
    x = scope.op("Reshape", x, scope.integers(1, -1, scope.plan.width))
    for layer in (_causal_conv, _recurrence, _gated_norm):
        x = layer(scope, x) if scope.plan.chance(0.6) else x
    return scope.as_rows(x)


STAGES = [hybrid]

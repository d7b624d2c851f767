"""The stages with activations and GLUs for the random graph generator."""

import math

import numpy as np
from onnx import helper
from support.generator.scope import code
from support.generator.sites import END, again, doubtful, leaky, product


def swish_factors(scope, x):
    plan, alpha = scope.plan, scope.plan.pick(1.0, 1.0, 1.702, 0.5)
    form = plan.pick("sigmoid", "sigmoid", "exp", "op")
    if form == "op" and scope.dtype != "float64":
        return [scope.op("com.microsoft.QuickGelu", x, alpha=alpha)]
    if form == "exp":
        power = scope.op("Exp", scope.op("Mul", again(scope, x), doubtful(scope, -alpha)))
        return [x, scope.op("Reciprocal", scope.op("Add", power, scope.number(1)))]
    inner = again(scope, x) if alpha == 1 else scope.op("Mul", x, doubtful(scope, alpha))
    return [x, leaky(scope, scope.op("Sigmoid", inner))]


def relu_factors(scope, x):
    form = scope.plan.pick("Relu", "Relu", "Max", "Clip")
    if form == "Clip" and scope.dtype != "float64":
        return [scope.op("Clip", x, scope.scalar(0))]
    return [
        leaky(
            scope, scope.op("Max", x, doubtful(scope, 0)) if form == "Max" else scope.op("Relu", x)
        )
    ]


def gelu_factors(scope, x):
    plan = scope.plan
    form = "tanh" if scope.dtype == "float64" else plan.pick("erf", "tanh", "op", "microsoft")
    if form == "op" and plan.opset >= 20:
        return [scope.op("Gelu", x, approximate=plan.pick("none", "tanh"))]
    if form == "microsoft":
        return [scope.op(plan.pick("com.microsoft.Gelu", "com.microsoft.FastGelu"), x)]
    if form == "tanh":
        cubic = scope.op("Add", x, product(scope, x, x, x, doubtful(scope, 0.044715)))
        curve = scope.op("Tanh", scope.op("Mul", cubic, doubtful(scope, math.sqrt(2 / math.pi))))
    else:
        curve = scope.op("Erf", scope.op("Div", again(scope, x), doubtful(scope, math.sqrt(2))))
    return [x, doubtful(scope, 0.5), scope.op("Add", leaky(scope, curve), scope.number(1))]


def gated(scope, gate, value):
    plan = scope.plan
    if plan.chance(0.12) and scope.dtype != "float64":
        limit = scope.scalar(1.5)
        gate = plan.pick(
            lambda: scope.op("Min", gate, limit), lambda: scope.op("Clip", gate, "", limit)
        )()
        value = scope.op("Clip", value, scope.scalar(-1.5), plan.pick(limit, limit, ""))
        return product(scope, *swish_factors(scope, gate), scope.op("Add", value, scope.number(1)))
    factors = plan.pick(swish_factors, relu_factors, gelu_factors)(scope, gate)
    if plan.chance():
        factors = [leaky(scope, product(scope, *factors))]
    return product(scope, *factors, value)


def swish(scope, x):
    return product(scope, *swish_factors(scope, x))


def glu(scope, x):
    plan = scope.plan
    form = plan.pick("other", "other", "same", "row", "column", "constant", "squared")
    if form == "squared":
        activation = product(scope, *plan.pick(relu_factors, gelu_factors)(scope, x))
        return scope.op("Mul", activation, activation)
    if form == "constant":
        other = scope.constant(plan.random.standard_normal(plan.width).astype(scope.dtype))
    else:
        other = x if form == "same" else scope.op("Tanh", scope.op("Neg", x))
    if form in ("row", "column"):  # the size of 1 is known only at run time
        one = scope.op("Div", *[scope.op("Add", scope.rows(x), scope.integers(1))] * 2)
        other = scope.op(
            "Slice", other, scope.integers(0), one, scope.integers(int(form == "column"))
        )
    return gated(scope, *plan.pick((x, other), (x, other), (other, x)))


def halves(scope, whole, half):
    """Splits the last axis into gate and value in a random way, which may be a near miss."""
    plan = scope.plan
    axis, form = (
        plan.pick(1, -1),
        plan.pick("split", "slices", "interleaved", "gather", "shape", "miss"),
    )
    if form == "split":
        parts = scope.halve(whole, axis)
    elif form == "slices":
        parts = [
            scope.slice(whole, 0, half, axis),
            scope.slice(whole, half, plan.pick(END, 2 * half), axis),
        ]
    elif form == "interleaved":
        parts = [scope.slice(whole, start, END, axis, 2) for start in (0, 1)]
    elif form == "gather":
        parts = [
            scope.op("Gather", whole, scope.integers(*range(n, 2 * half, 2)), axis=axis)
            for n in (0, 1)
        ]
    elif form == "shape":
        size = scope.op("Gather", scope.op("Shape", whole), scope.integers(axis))
        middle = scope.op("Div", size, scope.integers(2))
        ends = (scope.integers(0), middle), (middle, size)
        parts = [scope.op("Slice", whole, *pair, scope.integers(axis)) for pair in ends]
    else:
        parts = [scope.slice(whole, 0, half, axis), scope.slice(whole, half - 1, -1, axis)]
    return [leaky(scope, part) for part in parts][:: plan.pick(1, -1)]


def packed(scope, x):
    whole = scope.op("Concat", x, scope.op("Tanh", x), axis=1)
    return gated(scope, *halves(scope, whole, scope.plan.width))


def packed_rows(scope, x):
    """Halves an axis of at most 8 rows, which a matcher could mistake for exactly 8."""
    whole = scope.slice(scope.op("Concat", x, scope.op("Tanh", x), axis=0), 0, 8, 0)
    return gated(scope, *scope.halve(whole, 0))


def packed_rank_by_input(scope, x):
    """Halves axis 1, which is the last axis only if Squeeze drops a batch of one."""
    wide = scope.op("Concat", x, scope.op("Tanh", x), axis=1)
    cube = scope.op("Tile", scope.with_axes("Unsqueeze", wide, [1]), scope.integers(1, 2, 1))
    return scope.as_rows(gated(scope, *scope.halve(scope.op("Squeeze", cube), 1)))


def alpha_from_shape(scope, x):
    x = scope.slice(x, 0, 3, 0) if scope.plan.chance() else x
    size = scope.op("Gather", scope.op("Shape", x), scope.constant(np.int64(scope.plan.pick(0, 1))))
    alpha = scope.cast(
        scope.op("Div", scope.cast(size, "float32"), scope.constant(np.float32(8))), scope.dtype
    )
    return scope.op("Mul", x, scope.op("Sigmoid", scope.op("Mul", x, alpha)))


def converted_for_each_reader(scope, x):
    """Builds a Swish whose two reads of x each have a DequantizeLinear of their own.

    The integers come from the caller, since quantizing would magnify any rounding.
    """
    if not scope.is_main:
        return x
    scale, zero = scope.constant(np.float32(1e-4)), scope.constant(np.int32(0))
    wide = scope.cast("a", "int32")
    first, second = (scope.op("DequantizeLinear", wide, scale, zero) for _ in range(2))
    scope.show(scope.op("Mul", second, scope.op("Sigmoid", first)), "float32")
    return x


def stale(scope, x):
    """Declares a stale shape from a batch of one, with slices that cover only that one row."""
    width = scope.plan.width
    scope.plan.has_stale_sizes = True
    whole = scope.op("Tanh", scope.op("Concat", x, x, axis=1))
    scope.value_info.append(helper.make_tensor_value_info(whole, code(scope.dtype), [1, 2 * width]))
    cuts = ((0, 0), (1, width)), ((0, width), (1, 2 * width))
    parts = [scope.op("Slice", whole, *(scope.integers(*end) for end in cut)) for cut in cuts]
    return gated(scope, *parts)


def lone(scope, x):
    """Applies any ungated activation, including those that have no GLU."""
    plan = scope.plan
    if scope.dtype == "float64" or plan.chance(0.7):
        return product(scope, *plan.pick(swish_factors, relu_factors, gelu_factors)(scope, x))
    form = plan.pick("Sigmoid", "Clip", "HardSwish", "HardSigmoid", "LeakyRelu", "PRelu")
    if form == "PRelu":
        return scope.op("PRelu", x, scope.scalar(0.25))
    if form == "Clip":
        return scope.op("Clip", x, scope.scalar(-0.5), plan.pick(scope.scalar(6), ""))
    if form == "HardSwish":
        return scope.op("Mul", x, leaky(scope, scope.op("HardSigmoid", x, alpha=1 / 6)))
    return scope.op(form, x)


STAGES = [swish, glu, glu, packed, packed_rows, packed_rank_by_input, alpha_from_shape]
STAGES += [converted_for_each_reader, stale]

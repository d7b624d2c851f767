"""Stages with weights: Linear, the MLPs and embeddings, or nearly."""

import functools
import math

import numpy as np

from support.generator.sites import (
    again,
    cumsum,
    doubtful,
    gated,
    gelu_factors,
    halves,
    leaky,
    packed,
    product,
    relu_factors,
    swish,
    swish_factors,
)


def dense(scope, x, depth, width, biased):
    plan = scope.plan
    weight = plan.random.standard_normal((depth, width)) / math.sqrt(2 * depth)
    weight = weight.astype(plan.pick("float32", "float16", "bfloat16")).astype(scope.dtype)
    bias = [scope.constant(plan.random.uniform(-1, 1, width).astype(scope.dtype))] if biased else []
    form = plan.pick("MatMul", "MatMul", "MatMul", "Gemm", "Transpose", "Einsum", "FusedMatMul")
    if form == "Einsum" and plan.opset >= 12 and scope.dtype != "float16":
        return scope.op("Einsum", x, scope.constant(weight.T), equation="...k,nk->...n")
    if form == "FusedMatMul" and scope.dtype == "float32":
        return scope.op("com.microsoft.FusedMatMul", x, scope.constant(weight), alpha=0.5)
    if form == "Gemm":
        return scope.op(
            "Gemm", x, scope.constant(weight.T), *bias, transB=1, alpha=plan.pick(1.0, 0.5)
        )
    matrix = (
        scope.op("Transpose", scope.constant(weight.T))
        if form == "Transpose"
        else scope.constant(weight)
    )
    result = scope.op("MatMul", x, leaky(scope, again(scope, matrix)))
    return scope.op("Add", result, *bias) if biased else result


def four_bit(scope, x, depth, width, biased, level, zero_points):
    random, blocks = scope.plan.random, -(-depth // 32)
    stored = [random.integers(0, 256, (width, blocks, 16), np.uint8)]
    stored += [(random.uniform(-0.2, 0.2, width * blocks) / math.sqrt(depth)).astype(scope.dtype)]
    stored += [random.integers(0, 256, width * -(-blocks // 2), np.uint8)] if zero_points else []
    sizes = {"K": depth, "N": width, "bits": 4, "block_size": 32, "accuracy_level": level}
    result = scope.op("com.microsoft.MatMulNBits", x, *map(scope.constant, stored), **sizes)
    return scope.op("Add", result, scope.number(0.25)) if biased else result


def projector(scope):
    """Makes projections of one format, from an input, its width and theirs."""
    plan, form = scope.plan, {"biased": scope.plan.chance()}
    if plan.chance(0.75) or scope.dtype == "float64":
        return functools.partial(dense, scope, **form)
    # Without its optimizations, ONNX Runtime gives zeros for some float16 nodes of level 4.
    level = plan.pick(0, 0, 4) if scope.dtype == "float32" else 0
    plan.quantizes |= level == 4
    return functools.partial(four_bit, scope, level=level, zero_points=plan.chance(), **form)


def normalized(scope, x):
    """Often not at all. A large epsilon keeps a row near zero from magnifying its rounding."""
    plan = scope.plan
    form = plan.pick("none", "none", "none", "formula", "op", "skip")
    if form == "none" or scope.dtype == "float64":
        return x
    gain = scope.constant(plan.random.uniform(0.5, 1.5, plan.width).astype(scope.dtype))
    if form == "op" and not scope.is_function:
        return leaky(scope, scope.op("SimplifiedLayerNormalization", x, gain, epsilon=0.25))
    if form == "skip":
        name = "com.microsoft.SkipSimplifiedLayerNormalization"
        return leaky(scope, scope.op(name, x, scope.op("Tanh", x), gain, epsilon=0.25))
    squares = scope.op("Pow", x, scope.scalar(2)) if plan.chance() else scope.op("Mul", x, x)
    axes = [plan.pick(-1, -1, 1, 0)]
    if plan.opset < 18:
        mean = scope.op("ReduceMean", squares, axes=axes)
    else:
        mean = scope.op("ReduceMean", squares, scope.integers(*axes))
    root = leaky(scope, scope.op("Sqrt", scope.op("Add", mean, scope.number(0.25))))
    return leaky(scope, product(scope, x, scope.op("Reciprocal", root), gain))


def activated(scope, x):
    return product(scope, *scope.plan.pick(swish_factors, relu_factors, gelu_factors)(scope, x))


def finished(scope, result, x):
    """Perhaps scaled, and with a residual that may have one row."""
    plan = scope.plan
    if plan.chance(0.2):
        result = scope.op(plan.pick("Mul", "Div"), leaky(scope, result), doubtful(scope, 1.5))
    if plan.chance():
        other = plan.pick(lambda: x, lambda: scope.op("Neg", x), lambda: scope.slice(x, 0, 1, 0))()
        result = scope.op("Add", leaky(scope, result), again(scope, other))
    return result


def linear(scope, x):
    width = scope.plan.width
    result = projector(scope)(normalized(scope, x), width, width)
    return finished(scope, activated(scope, result) if scope.plan.chance() else result, x)


def siblings(scope, x):
    """Several projections of one input, with other work between them."""
    plan, rows, project = scope.plan, normalized(scope, x), projector(scope)
    result = scope.op("Tanh", project(rows, plan.width, plan.width))
    for _ in range(plan.pick(1, 2, 3)):
        other = (projector(scope) if plan.chance(0.2) else project)(
            again(scope, rows), plan.width, plan.width
        )
        result = scope.op(plan.pick("Sub", "Sub", "Add"), result, leaky(scope, other))
    return result


def shared_weight(scope, x):
    plan = scope.plan
    weight = plan.random.standard_normal((plan.width, plan.width)) / plan.width
    stored = scope.constant(weight.astype(plan.pick("float32", "bfloat16")).astype(scope.dtype))
    hidden = plan.pick(activated, lambda s, v: s.op("Tanh", v))(
        scope, scope.op("MatMul", x, stored)
    )
    return scope.op("Gemm", hidden, leaky(scope, stored), transB=plan.pick(0, 1))


def plain_mlp(scope, x):
    project, width, hidden = projector(scope), scope.plan.width, scope.plan.pick(5, 32, 70)
    inner = activated(scope, leaky(scope, project(normalized(scope, x), width, hidden)))
    return finished(scope, project(leaky(scope, inner), hidden, width), x)


def mlp(scope, x):
    plan, project, rows = scope.plan, projector(scope), normalized(scope, x)
    hidden = plan.pick(5, 32, 70)
    if plan.chance(0.4):
        pair = halves(scope, project(rows, plan.width, 2 * hidden), hidden)
    else:
        pair = [leaky(scope, project(again(scope, rows), plan.width, hidden)) for _ in "gv"]
    return finished(scope, project(leaky(scope, gated(scope, *pair)), hidden, plan.width), x)


def embedding(scope, x):
    """One entry for each row, and perhaps a head with the same table."""
    plan, count = scope.plan, scope.plan.pick(5, 33)
    values = plan.random.standard_normal((count, plan.width)) / math.sqrt(plan.width)
    table = scope.constant(
        values.astype(plan.pick("float32", "float16", "bfloat16")).astype(scope.dtype)
    )
    zero, one = (scope.constant(np.int64(number)) for number in (0, 1))
    positions = scope.op("Range", zero, scope.op("Gather", scope.op("Shape", x), zero), one)
    indices = scope.op("Sub", scope.op("Mod", positions, scope.integers(count)), scope.integers(2))
    x = scope.op(
        "Add", x, scope.op("Gather", table, scope.cast(indices, plan.pick("int32", "int64")))
    )
    if plan.chance():
        logits = scope.op("MatMul", x, scope.op("Transpose", leaky(scope, table)))
        x = dense(scope, scope.op("Tanh", logits), count, plan.width, False)
    return x


def beyond_float16(scope, x):
    """Sites whose inputs and results pass 65,504, as ONNX Runtime lets them between nodes."""
    plan = scope.plan
    if not scope.is_main or scope.dtype != "float16":
        return x

    def moved(value):
        return plan.pick(lambda: value, lambda: scope.as_rows(value))()

    value = moved(scope.op("Mul", scope.op("Tanh", x), scope.number(plan.pick(300, 60000))))
    value = moved(scope.op("Mul", value, scope.number(4)))
    for _ in range(plan.pick(1, 1, 2)):
        value = plan.pick(swish, cumsum, packed, lambda s, v: gated(s, v, x))(scope, value)
    value = moved(mlp(scope, value)) if plan.chance() else moved(value)
    for _ in range(3):
        value = scope.op("Mul", value, scope.number(1e-2))
    scope.show(scope.op("Neg", value))
    scope.outputs[-1].doc_string = "may overflow"
    return x


STAGES = [linear, linear, siblings, shared_weight, plain_mlp, mlp, mlp, embedding, beyond_float16]

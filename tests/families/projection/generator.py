"""The stages with Linears, MLPs, embeddings and their near misses, for the graph generator."""

import functools
import math

import ml_dtypes
import numpy as np
from families.activation.generator import gated, halves, lone, packed, swish
from families.reductions.generator import cumsum
from support.generator.sites import again, doubtful, leaky, product


def dense(scope, x, K, N, biased):
    plan = scope.plan
    weight = plan.random.standard_normal((K, N)) / math.sqrt(2 * K)
    weight = weight.astype(plan.pick("float32", "float16", "bfloat16")).astype(scope.dtype)
    bias = [scope.constant(plan.random.uniform(-1, 1, N).astype(scope.dtype))] if biased else []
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


def nbits(scope, x, K, N, biased, level, zero_points):
    plan, random = scope.plan, scope.plan.random
    bits = 4 if zero_points == "float" else plan.pick(4, 8)
    block_size = plan.pick(16, 32, 32, 256)
    blocks, max_scale = -(-K // block_size), 3.2 / 2**bits / math.sqrt(K)
    stored = [random.integers(0, 256, (N, blocks, block_size * bits // 8), np.uint8)]
    stored += [random.uniform(-max_scale, max_scale, N * blocks).astype(scope.dtype)]
    if zero_points == "float":
        stored += [random.uniform(0, 15, N * blocks).astype(scope.dtype)]
    elif zero_points:
        stored += [random.integers(0, 256, N * -(-blocks * bits // 8), np.uint8)]
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block_size}
    tensors = map(scope.constant, stored)
    result = scope.op("com.microsoft.MatMulNBits", x, *tensors, **sizes, accuracy_level=level)
    return scope.op("Add", result, scope.number(0.25)) if biased else result


def dequantized(scope, x, K, N, biased, transposed):
    plan, random, has_blocks = scope.plan, scope.plan.random, scope.plan.opset >= 21
    dtype = plan.pick(np.int8, np.uint8, *[ml_dtypes.int4, ml_dtypes.uint4] * has_blocks)
    min_code, end = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max) + 1
    block_size = plan.pick(0, 16, 32, 24) if has_blocks else 0
    shape = (-(-K // block_size), N) if block_size else plan.pick((N,), (N,), ())
    max_scale = 2.4 / (end - min_code) / math.sqrt(K)
    stored = [random.integers(min_code, end, (K, N)).astype(dtype)]
    stored += [np.asarray(random.uniform(max_scale / 4, max_scale, shape)).astype(scope.dtype)]
    stored += [np.asarray(random.integers(min_code, end, shape)).astype(dtype)] * plan.chance()
    attributes = {"axis": int(transposed == bool(block_size))}
    attributes |= {"block_size": block_size} if block_size else {}
    tensors = [scope.constant(array.T.copy() if transposed else array) for array in stored]
    matrix = leaky(scope, scope.op("DequantizeLinear", *tensors, **attributes))
    if transposed:
        result = scope.op("Gemm", x, matrix, transB=1)
    else:
        result = scope.op(plan.pick("MatMul", "MatMul", "Gemm"), x, matrix)
    return scope.op("Add", result, scope.number(0.25)) if biased else result


def projector(scope):
    """Returns a function of (x, K, N) that adds a projection, always in the same random format."""
    plan, form = scope.plan, {"biased": scope.plan.chance()}
    if plan.chance(0.65) or scope.dtype == "float64":
        return functools.partial(dense, scope, **form)
    if plan.chance(0.35) and plan.opset >= (13 if scope.dtype == "float32" else 19):
        transposed = plan.chance()
        plan.quantizes |= not transposed
        return functools.partial(dequantized, scope, transposed=transposed, **form)
    # Without its optimizations, ONNX Runtime gives zeros for some float16 nodes of level 4.
    level = plan.pick(0, 0, 4) if scope.dtype == "float32" else 0
    plan.quantizes |= level == 4
    zero_points = plan.pick(False, False, True, True, "float")
    return functools.partial(nbits, scope, level=level, zero_points=zero_points, **form)


def normalized(scope, x):
    """Returns x, or at random its RMS or layer normalization.

    A large epsilon keeps a row near zero from magnifying its rounding error.
    """
    plan = scope.plan
    form = plan.pick("none", "none", "none", "none", "formula", "op", "skip", "layer")
    if form == "none" or scope.dtype == "float64":
        return x
    gain = scope.constant(plan.random.uniform(0.5, 1.5, plan.width).astype(scope.dtype))
    if form == "layer":
        return leaky(scope, layer_normalized(scope, x))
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


def layer_normalized(scope, x):
    plan = scope.plan
    gain, shift = (
        scope.constant(plan.random.uniform(0.5, 1.5, plan.width).astype(scope.dtype)) for _ in "gs"
    )
    if plan.opset >= 17 and plan.chance():
        return scope.op("LayerNormalization", x, gain, shift, epsilon=0.25)
    if plan.chance():
        name = "com.microsoft.SkipLayerNormalization"
        return scope.op(name, x, scope.op("Tanh", x), gain, shift, gain, epsilon=0.25)

    def mean(value):
        if plan.opset < 18:
            return scope.op("ReduceMean", value, axes=[plan.pick(-1, -1, 1, 0)])
        return scope.op("ReduceMean", value, scope.integers(-1))

    centered = leaky(scope, scope.op("Sub", x, mean(x)))
    variance = mean(scope.op("Pow", centered, scope.scalar(2)))
    unit = scope.op(
        "Div", centered, scope.op("Sqrt", scope.op("Add", variance, scope.number(0.25)))
    )
    return scope.op("Add", scope.op("Mul", unit, gain), shift)


def finished(scope, result, x):
    """At random, scales the result, adds a residual that may have one row, and normalizes."""
    plan = scope.plan
    if plan.chance(0.2):
        result = scope.op(plan.pick("Mul", "Div"), leaky(scope, result), doubtful(scope, 1.5))
    if plan.chance():
        other = plan.pick(lambda: x, lambda: scope.op("Neg", x), lambda: scope.slice(x, 0, 1, 0))()
        result = scope.op("Add", leaky(scope, result), again(scope, other))
    if scope.dtype != "float64" and plan.chance(0.2):
        result = layer_normalized(scope, leaky(scope, result))
    return result


def linear(scope, x):
    width = scope.plan.width
    result = projector(scope)(normalized(scope, x), width, width)
    return finished(scope, lone(scope, result) if scope.plan.chance() else result, x)


def siblings(scope, x):
    """Adds several projections of one input, with other work between them."""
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
    hidden = plan.pick(lone, lambda s, v: s.op("Tanh", v))(scope, scope.op("MatMul", x, stored))
    return scope.op("Gemm", hidden, leaky(scope, stored), transB=plan.pick(0, 1))


def plain_mlp(scope, x):
    project, width, hidden = projector(scope), scope.plan.width, scope.plan.pick(5, 32, 70)
    inner = lone(scope, leaky(scope, project(normalized(scope, x), width, hidden)))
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
    """Looks up one entry for each row, and may add a head with the same table."""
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
    """Adds sites whose values exceed 65,504, as ONNX Runtime allows between float16 nodes."""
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


def deep(scope, x):
    """Adds a projection whose K is large enough for a few rows to be multiplied as digits."""
    width, K = scope.plan.width, scope.plan.pick(256, 300)
    return projector(scope)(scope.op("Tanh", dense(scope, x, width, K, False)), K, width)


def selected(scope, x):
    """Adds projections of which one row is read, and adds that row to all those of x."""
    plan, result = scope.plan, x
    for _ in range(plan.pick(1, 2)):
        result = leaky(scope, plan.pick(linear, siblings, mlp)(scope, result))
    last = scope.op("Sub", scope.rows(x), scope.integers(1))
    row = plan.pick(
        lambda: scope.op("Gather", result, scope.integers(plan.pick(0, -1))),
        lambda: scope.op("Gather", result, last),
        lambda: scope.slice(result, 0, 1, 0),
        lambda: scope.op("GatherND", result, last),
    )()
    return scope.op("Add", x, scope.op("Tanh", row))


STAGES = [linear, linear, siblings, shared_weight, plain_mlp, mlp, mlp, embedding, beyond_float16]
STAGES += [deep, selected]

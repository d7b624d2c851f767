"""Stages of attention among the rows, which are cut into heads."""

import numpy as np
from support.generator.sites import END, again, doubtful, leaky


def _heads(scope, x, count):
    """[1, count, rows, depth]"""
    depth = scope.plan.width // count
    rows = scope.plan.pick(scope.integers(-1), scope.rows(x))
    shape = scope.op("Concat", scope.integers(1), rows, scope.integers(count, depth), axis=0)
    return scope.op("Transpose", scope.op("Reshape", x, shape), perm=[0, 2, 1, 3])


def _size(scope, x, axis):
    return scope.op("Gather", scope.op("Shape", x), scope.integers(axis))


def _shared(scope, x):
    """One head for two, perhaps repeated by hand."""
    plan, depth = scope.plan, scope.plan.width // 2
    if plan.chance(0.3):
        return x
    copies = scope.op("Expand", scope.with_axes("Unsqueeze", x, [2]), scope.integers(2, 1, 1))
    length = plan.pick(scope.integers(-1), _size(scope, x, 2))
    shape = scope.op("Concat", scope.integers(1, 2), length, scope.integers(depth), axis=0)
    return leaky(scope, scope.op("Reshape", copies, shape))


def _turned(scope, key):
    if scope.plan.chance(0.7):
        return scope.op("Transpose", key, perm=[0, 1, 3, 2])
    shape = scope.op("Shape", key)
    first, length, depth = (scope.slice(shape, *ends, 0) for ends in ((0, 2), (2, 3), (3, END)))
    flat = scope.op("Reshape", key, scope.op("Concat", scope.integers(-1), length, depth, axis=0))
    # A Reshape alone has the same shape, and other values.
    flat = scope.op("Transpose", flat, perm=[0, 2, 1]) if scope.plan.chance(0.8) else flat
    return scope.op("Reshape", flat, scope.op("Concat", first, depth, length, axis=0))


def _is_seen(scope, query, key):
    """Causal, or one row for all queries, or with a first row that sees nothing."""
    zero, one = (scope.constant(np.int64(number)) for number in (0, 1))
    ends = (
        scope.op("Gather", scope.op("Shape", x), scope.constant(np.int64(2))) for x in (query, key)
    )
    queries, keys = (scope.op("Range", zero, end, one) for end in ends)
    form = scope.plan.pick("causal", "causal", "row", "blind")
    if form == "row":
        return scope.op("Less", keys, scope.constant(np.int64(2)))
    reach = queries if form == "blind" else scope.op("Add", queries, one)
    return scope.op("Less", keys, scope.with_axes("Unsqueeze", reach, [1]))


def _masked(scope, scores, is_seen):
    """Also whether a row can become NaN."""
    plan = scope.plan
    # A row that a moderate number hides would lose the bits that the comparison needs.
    lowest = -np.inf if scope.dtype == "float16" else np.finfo(np.float32).min
    hidden = plan.pick(lowest, -np.inf)
    form = plan.pick("none", "added", "added", "selected", "inverted")
    if form == "added":
        mask = scope.op("Where", is_seen, scope.scalar(0), scope.scalar(hidden))
        scores = scope.op("Add", scores, mask)
    elif form == "selected":
        scores = scope.op("Where", is_seen, scores, scope.scalar(hidden))
    elif form == "inverted":
        scores = scope.op("Where", scope.op("Not", is_seen), scope.scalar(hidden), scores)
    return scores, hidden == -np.inf


def spelled(scope, x):
    plan = scope.plan
    if scope.dtype == "float64":
        return x
    query = _heads(scope, x, 2)
    key, value = (_heads(scope, scope.op(curve, x), 2) for curve in ("Tanh", "Sin"))
    if plan.chance(0.2):
        key = value = query
    is_grouped = plan.chance(0.4)
    if is_grouped:
        key, value = (scope.slice(part, 0, 1, 1) for part in (key, value))
    if plan.chance():
        key, value = (scope.op("Concat", scope.op("Neg", v), v, axis=2) for v in (key, value))
        for present in (key, value) if plan.chance() else ():
            scope.show(present)
    if is_grouped:
        key, value = _shared(scope, key), _shared(scope, value)
    is_seen, scale = _is_seen(scope, query, key), (plan.width / 2) ** -0.5
    query = scope.op("Mul", query, doubtful(scope, scale)) if plan.chance() else query
    scores = leaky(scope, scope.op("MatMul", query, _turned(scope, key)))
    scores = scope.op("Div", scores, doubtful(scope, 2)) if plan.chance() else scores
    if plan.chance(0.2):
        scores = scope.op("Mul", scope.op("Tanh", scores), doubtful(scope, 1.5))
    scores, may_be_nan = _masked(scope, scores, is_seen)
    axis = plan.pick(-1, -1, -1, 3, 3, 2)
    weights = again(scope, scope.op("Softmax", scores, axis=axis))
    if may_be_nan:
        weights = scope.op("Where", scope.op("IsNaN", weights), scope.scalar(0), weights)
    result = scope.op("MatMul", leaky(scope, weights), value)
    return scope.as_rows(scope.op("Transpose", leaky(scope, result), perm=[0, 2, 1, 3]))


def multi_head(scope, x):
    if scope.dtype == "float64":
        return x
    query = scope.op("Reshape", x, scope.integers(1, -1, scope.plan.width))
    key, value = (scope.op(curve, query) for curve in ("Tanh", "Sin"))
    settings = {"num_heads": scope.plan.pick(1, 2), "unidirectional": scope.plan.pick(0, 1)}
    return scope.as_rows(
        scope.op("com.microsoft.MultiHeadAttention", query, key, value, **settings)
    )


def group_query(scope, x):
    """A prompt. Its heads need a depth of 8 or more."""
    plan = scope.plan
    if scope.dtype == "float64" or plan.width != 16:
        return x
    query = scope.op("Reshape", x, scope.integers(1, -1, 16))
    key, value = (scope.slice(scope.op(curve, query), 0, 8, 2) for curve in ("Tanh", "Sin"))
    fresh = plan.pick([query, key, value], [scope.op("Concat", query, key, value, axis=2), "", ""])
    past = scope.constant(np.ones((1, 1, plan.pick(0, 5), 8), scope.dtype))
    total = scope.cast(scope.rows(x), "int32")
    last = scope.op("Sub", total, scope.constant(np.int32(1)))
    settings = {"num_heads": 2, "kv_num_heads": 1, "local_window_size": plan.pick(-1, 2)}
    result, *presents = scope.op(
        "com.microsoft.GroupQueryAttention", *fresh, past, past, last, total, outputs=3, **settings
    )
    for present in presents if plan.chance() else ():
        scope.show(present)
    return scope.as_rows(result)


def attention(scope, x):
    return scope.plan.pick(spelled, spelled, spelled, multi_head, group_query)(scope, x)


STAGES = [attention, attention, attention]

"""Attention stages for the random graph generator. They split each row into heads."""

import numpy as np
from support.generator.sites import END, again, doubtful, leaky


def _heads(scope, x, count):
    """Splits rows into heads, as [1, count, rows, head_dim]."""
    head_dim = scope.plan.width // count
    rows = scope.plan.pick(scope.integers(-1), scope.rows(x))
    shape = scope.op("Concat", scope.integers(1), rows, scope.integers(count, head_dim), axis=0)
    return scope.op("Transpose", scope.op("Reshape", x, shape), perm=[0, 2, 1, 3])


def _size(scope, x, axis):
    return scope.op("Gather", scope.op("Shape", x), scope.integers(axis))


def _repeat_kv_head(scope, x):
    """Returns one KV head for two query heads, either as it is or repeated with an Expand."""
    plan, head_dim = scope.plan, scope.plan.width // 2
    if plan.chance(0.3):
        return x
    copies = scope.op("Expand", scope.with_axes("Unsqueeze", x, [2]), scope.integers(2, 1, 1))
    length = plan.pick(scope.integers(-1), _size(scope, x, 2))
    shape = scope.op("Concat", scope.integers(1, 2), length, scope.integers(head_dim), axis=0)
    return leaky(scope, scope.op("Reshape", copies, shape))


def _transposed(scope, key):
    if scope.plan.chance(0.7):
        return scope.op("Transpose", key, perm=[0, 1, 3, 2])
    shape = scope.op("Shape", key)
    first, length, head_dim = (scope.slice(shape, *ends, 0) for ends in ((0, 2), (2, 3), (3, END)))
    flat = scope.op(
        "Reshape", key, scope.op("Concat", scope.integers(-1), length, head_dim, axis=0)
    )
    # Without the Transpose, the Reshapes give the same shape but other values.
    flat = scope.op("Transpose", flat, perm=[0, 2, 1]) if scope.plan.chance(0.8) else flat
    return scope.op("Reshape", flat, scope.op("Concat", first, head_dim, length, axis=0))


def _is_seen(scope, query, key):
    """Returns a mask that is causal, or one row for all queries, or causal with row 0 empty."""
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
    """Returns the masked scores, and whether a row of their softmax can be NaN."""
    plan = scope.plan
    # A row masked by a moderate number would lose the bits that the comparison needs.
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
    key, value = (_heads(scope, scope.op(op_type, x), 2) for op_type in ("Tanh", "Sin"))
    if plan.chance(0.2):
        key = value = query
    is_grouped = plan.chance(0.4)
    if is_grouped:
        key, value = (scope.slice(part, 0, 1, 1) for part in (key, value))
    if plan.chance():
        key, value = (scope.op("Concat", scope.op("Neg", v), v, axis=2) for v in (key, value))
        if plan.chance():
            scope.show(key)
            scope.show(value)
    if is_grouped:
        key, value = _repeat_kv_head(scope, key), _repeat_kv_head(scope, value)
    is_seen, scale = _is_seen(scope, query, key), (plan.width / 2) ** -0.5
    query = scope.op("Mul", query, doubtful(scope, scale)) if plan.chance() else query
    has_einsum = plan.opset >= 12 and scope.dtype == "float32" and not is_grouped
    if has_einsum and plan.chance(0.3):
        scores = leaky(scope, scope.op("Einsum", query, key, equation="bhqd,bhkd->bhqk"))
    else:
        scores = leaky(scope, scope.op("MatMul", query, _transposed(scope, key)))
    if plan.chance(0.2):
        scores = scope.op("Add", scores, scope.cast(is_seen, scope.dtype))
    scores = scope.op("Div", scores, doubtful(scope, 2)) if plan.chance() else scores
    if plan.chance(0.2):
        scores = scope.op("Mul", scope.op("Tanh", scores), doubtful(scope, 1.5))
    scores, may_be_nan = _masked(scope, scores, is_seen)
    axis = plan.pick(-1, -1, -1, 3, 3, 2)
    weights = again(scope, scope.op("Softmax", scores, axis=axis))
    if may_be_nan:
        weights = scope.op("Where", scope.op("IsNaN", weights), scope.scalar(0), weights)
    elif plan.chance(0.3):
        weights = scope.op("Where", is_seen, weights, scope.scalar(0))
    if plan.chance(0.2):
        swapped = (scope.op("Transpose", v, perm=[0, 1, 3, 2]) for v in (value, weights))
        return scope.as_rows(scope.op("Transpose", scope.op("MatMul", *swapped), perm=[0, 3, 1, 2]))
    result = scope.op("MatMul", leaky(scope, weights), value)
    return scope.as_rows(scope.op("Transpose", leaky(scope, result), perm=[0, 2, 1, 3]))


def multi_head(scope, x):
    if scope.dtype == "float64":
        return x
    query = scope.op("Reshape", x, scope.integers(1, -1, scope.plan.width))
    key, value = (scope.op(op_type, query) for op_type in ("Tanh", "Sin"))
    settings = {"num_heads": scope.plan.pick(1, 2), "unidirectional": scope.plan.pick(0, 1)}
    return scope.as_rows(
        scope.op("com.microsoft.MultiHeadAttention", query, key, value, **settings)
    )


def packed(scope, x):
    plan, width = scope.plan, scope.plan.width
    if scope.dtype == "float64":
        return x
    weights = plan.random.standard_normal((width + 1, 3 * width)).astype(scope.dtype) / width
    inputs = [scope.op("Reshape", x, scope.integers(1, -1, width))]
    inputs += [scope.constant(weights[1:]), scope.constant(weights[0])]
    inputs += [scope.constant(np.int32([2]))] * plan.chance()
    return scope.as_rows(scope.op("com.microsoft.Attention", *inputs, num_heads=plan.pick(1, 2)))


def group_query(scope, x):
    """Adds a GroupQueryAttention in prefill. It needs a head_dim of 8, so a width of 16."""
    plan = scope.plan
    if scope.dtype == "float64":
        return x
    query = scope.op("Reshape", x, scope.integers(1, -1, 16))
    key, value = (scope.slice(scope.op(op_type, query), 0, 8, 2) for op_type in ("Tanh", "Sin"))
    fresh = plan.pick([query, key, value], [scope.op("Concat", query, key, value, axis=2), "", ""])
    past = scope.constant(np.ones((1, 1, plan.pick(0, 5), 8), scope.dtype))
    total = scope.cast(scope.rows(x), "int32")
    last = scope.op("Sub", total, scope.constant(np.int32(1)))
    settings = {"num_heads": 2, "kv_num_heads": 1, "local_window_size": plan.pick(-1, 2)}
    result, *presents = scope.op(
        "com.microsoft.GroupQueryAttention", *fresh, past, past, last, total, outputs=3, **settings
    )
    if plan.chance():
        for present in presents:
            scope.show(present)
    return scope.as_rows(result)


def attention(scope, x):
    if scope.plan.width == 16 and scope.plan.chance(0.6):
        return group_query(scope, x)
    return scope.plan.pick(spelled, spelled, spelled, multi_head, packed)(scope, x)


STAGES = [attention, attention, attention]

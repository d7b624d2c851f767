"""CumSum and ReduceXorSum stages for the random graph generator."""

import numpy as np


def cumsum(scope, x):
    plan = scope.plan
    if scope.dtype == "float16" and plan.opset < 14:
        return x
    flags = {name: int(plan.chance()) for name in ("exclusive", "reverse")}
    sums = scope.op("CumSum", x, scope.constant(np.int64(plan.pick(0, 1, -1))), **flags)
    return scope.op("Mul", sums, scope.number(0.25))


def xor_sum(scope, x):
    plan = scope.plan
    if scope.is_main and plan.opset >= 18:
        other, dtype = (
            plan.pick("b", "b", "a", scope.slice("b", 0, 1, 0)),
            plan.pick("int32", "int64"),
        )
        axes = plan.pick([], [scope.integers(0, 1)], [scope.integers(-1)])
        wide = scope.cast(scope.op("BitwiseXor", "a", other), dtype)
        total = scope.op("ReduceSum", wide, *axes, keepdims=plan.pick(0, 1))
        if plan.chance():
            limits = (scope.constant(np.array(limit, dtype)) for limit in (-(2**15), 2**15 - 1))
            total, dtype = scope.cast(scope.op("Clip", total, *limits), "int16"), "int16"
        scope.show(total, dtype)
    return x


STAGES = [cumsum, xor_sum]

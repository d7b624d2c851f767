"""Stages that make sizes hard to know, or show a wrong one."""

import numpy as np

from support.generator.sites import END


def first_rows(scope, x):
    return scope.slice(x, 0, scope.plan.pick(2, 512, END), 0)


def first_columns(scope, x):
    """More are asked for than there are."""
    hidden = scope.op("Reshape", x, scope.op("Abs", scope.op("Shape", x)))
    return scope.slice(hidden, 0, scope.plan.width + scope.plan.pick(2, 8), 1)


def uneven_split(scope, x):
    if scope.plan.opset < 13:
        return x
    rows = scope.rows(x)
    sizes = scope.op("Concat", rows, scope.op("Add", rows, rows), axis=0)
    return scope.op("Split", scope.op("Concat", x, x, x, axis=0), sizes, outputs=2)[0]


def squeezed(scope, x):
    return scope.as_rows(scope.op("Squeeze", scope.with_axes("Unsqueeze", x, [0])))


def reshaped(scope, x):
    last = scope.integers(scope.plan.pick(-1, 0, scope.plan.width))
    return scope.op("Reshape", x, scope.op("Concat", scope.rows(x), last, axis=0))


def resized(scope, x):
    if scope.dtype == "float64":
        return x
    scales = scope.constant(np.float32([scope.plan.pick(1.5, 2), 1]))
    scales = scope.op("Abs", scales) if scope.plan.chance() else scales
    return scope.op("Resize", x, scope.constant(np.float32([])), scales, mode="nearest")


def divided_by_rows(scope, x):
    """ONNX Runtime folds this to whatever size a model declares."""
    scope.show(scope.op("Shape", x), "int64")
    return scope.op("Div", x, scope.cast(scope.rows(x), scope.dtype))


STAGES = [first_rows, first_columns, uneven_split, squeezed, reshaped, resized]

"""Convolution stages for the random graph generator. Each row becomes a line of an image."""

import numpy as np
from families.activation import generator as activations
from support.generator.sites import leaky


def _weights(scope, *shape):
    array = scope.plan.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return scope.constant(array.astype(scope.dtype))


def _convolve(scope, x, channels=None):
    """Adds a Conv to `plan.width` channels, perhaps with a Pad, a norm and an activation."""
    plan, width = scope.plan, scope.plan.width
    groups = 1 if channels else plan.pick(1, 1, 1, width, 2)
    side = plan.pick(1, 3, 3)
    padding = plan.pick({"pads": [side // 2] * 4}, {"auto_pad": "SAME_UPPER"})
    if side == 3 and plan.chance(0.3):
        fill = scope.constant(np.array(plan.pick(0, 0, 0, 1), scope.dtype))
        x = leaky(scope, scope.op("Pad", x, scope.integers(0, 0, 0, 1, 0, 0, 1, 0), fill))
        padding = {"pads": [1, 0, 0, 1]}
    inputs = [x, _weights(scope, width, (channels or width) // groups, side, side)]
    inputs += [scope.constant(np.full(width, 0.25, scope.dtype))] * plan.chance()
    sums = leaky(scope, scope.op("Conv", *inputs, group=groups, **padding))
    if plan.chance(0.2):
        numbers = [scope.constant(np.linspace(1, 2, width, dtype=scope.dtype)) for _ in range(4)]
        sums = scope.op("BatchNormalization", sums, *numbers)
    activation = plan.pick("Swish", "Swish", "Swish", "any", "any", "Tanh", "Identity")
    if activation == "any":
        return activations.lone(scope, sums)
    if activation == "Swish":
        return scope.op("Mul", sums, scope.op("Sigmoid", sums))
    return scope.op(activation, sums)


def _residual(scope, x):
    return scope.op(scope.plan.pick("Add", "Add", "Mul"), leaky(scope, _convolve(scope, x)), x)


def _crossed(scope, x):
    width = scope.plan.width
    if scope.plan.chance():
        first, second = scope.halve(x, scope.plan.pick(1, -3))
    else:
        first, second = scope.slice(x, 0, width // 2, 1), scope.slice(x, width // 2, width, 1)
    second = scope.plan.pick(second, scope.op("Relu", second))
    parts = scope.plan.pick([second, first, x], [first, second, x])
    return _convolve(scope, leaky(scope, scope.op("Concat", *parts, axis=1)), 2 * width)


def _excited(scope, x):
    gate = scope.op("Sigmoid", _convolve(scope, scope.op("GlobalAveragePool", x)))
    return _convolve(scope, leaky(scope, scope.op("Mul", x, gate)))


def _pooled(scope, x):
    pool = scope.plan.pick("MaxPool", "AveragePool")
    return scope.op(pool, x, kernel_shape=[3, 3], pads=[1] * 4)


def _enlarged(scope, x):
    region, scales = (scope.constant(np.float32(numbers)) for numbers in ([], [1, 1, 2, 2]))
    large = scope.op(
        "Resize", x, region, scales, mode=scope.plan.pick("nearest", "nearest", "linear")
    )
    large = scope.op("Tanh", large) if scope.plan.chance(0.3) else large
    return scope.op("MaxPool", _convolve(scope, large), kernel_shape=[2, 2], strides=[2, 2])


def _interrupted(scope, x):
    """Adds an op that ends the region, and then a convolution that starts another."""
    plan = scope.plan
    ones = np.ones(plan.width, scope.dtype)
    form = plan.pick("Resize", "Pad", "CenterCropPad", "other") if plan.opset >= 18 else "other"
    if form == "Resize":
        large = scope.op("Resize", x, "", scope.constant(np.float32([2, 3])), axes=[2, 3])
        return scope.op("MaxPool", _convolve(scope, large), kernel_shape=[2, 3], strides=[2, 3])
    if form == "Pad":
        wide = scope.op("Pad", x, scope.integers(1, 2), "", scope.integers(3), mode="edge")
        return scope.slice(_convolve(scope, wide), 1, 3, 3)
    if form == "CenterCropPad":
        wide = scope.op("CenterCropPad", x, scope.integers(4), axes=[3])
        return scope.slice(_convolve(scope, wide), 1, 3, 3)
    op_type, inputs, attributes = plan.pick(
        ("Softmax", [], {"axis": 1}),
        ("Abs", [], {}),
        ("PRelu", [ones[:, None, None] / 4], {}),
        ("Gather", [np.int64([1, 0])], {"axis": 3}),
        ("ConvTranspose", [ones.reshape(-1, 1, 1, 1)], {"group": plan.width}),
    )
    return _convolve(scope, scope.op(op_type, x, *map(scope.constant, inputs), **attributes))


STEPS = [_convolve, _residual, _crossed, _excited, _pooled, _enlarged, _interrupted, _interrupted]


def region(scope, x):
    if scope.dtype == "float64":  # ONNX Runtime has no float64 Conv
        return activations.swish(scope, x)
    plan = scope.plan
    columns = scope.op("Reshape", x, scope.integers(1, -1, 1, plan.width))
    pixels = scope.op("Concat", columns, scope.op("Neg", columns), axis=2)
    image = _convolve(scope, scope.op("Transpose", pixels, perm=[0, 3, 1, 2]))
    for _ in range(plan.pick(1, 2, 3)):
        image = plan.pick(*STEPS)(scope, image)
        if plan.chance(0.15):
            scope.show(image)
    return scope.as_rows(scope.op("Transpose", scope.slice(image, 0, 1, 3), perm=[0, 2, 3, 1]))


STAGES = [region, region]

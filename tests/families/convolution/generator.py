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
    return _activate(scope, sums)


def _activate(scope, sums, rank=4):
    plan = scope.plan
    activation = plan.pick("Swish", "Swish", "any", "any", "PRelu", "Tanh", "Identity")
    if activation == "PRelu":
        slopes = np.linspace(-1, 1, plan.width, dtype=scope.dtype).reshape(-1, *[1] * (rank - 2))
        return scope.op("PRelu", sums, scope.constant(slopes))
    if activation == "any":
        return activations.lone(scope, sums)
    if activation == "Swish":
        return scope.op("Mul", sums, scope.op("Sigmoid", sums))
    return scope.op(activation, sums)


def _residual(scope, x):
    other = scope.op("GlobalAveragePool", x) if scope.plan.chance(0.2) else x
    total = scope.op(scope.plan.pick("Add", "Add", "Mul"), leaky(scope, _convolve(scope, x)), other)
    return _activate(scope, leaky(scope, total)) if scope.plan.chance() else total


def _normalized(scope, x, rank=4):
    plan, groups = scope.plan, scope.plan.pick(1, 2)
    vectors = np.linspace([1, -1], [2, 1], plan.width, dtype=scope.dtype).T
    # A large epsilon keeps a group of nearly equal values from magnifying their rounding errors.
    grouped = scope.op("Reshape", x, scope.integers(0, groups, -1))
    scale, shift = (scope.constant(vector[:groups].copy()) for vector in vectors)
    normal = leaky(scope, scope.op("InstanceNormalization", grouped, scale, shift, epsilon=0.5))
    result = scope.op("Reshape", normal, scope.op("Shape", x))
    for op_type, vector in zip(("Mul", "Add"), vectors, strict=True):
        column = scope.constant(vector.reshape(-1, *[1] * (rank - 2)).copy())
        result = scope.op(op_type, leaky(scope, result), column)
    return _activate(scope, result, rank)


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
STEPS += [_normalized]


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


def _convolve_sequence(scope, x):
    plan, width = scope.plan, scope.plan.width
    taps, dilation, form = (
        plan.pick(1, 3, 4, 7),
        plan.pick(1, 1, 3),
        plan.pick("dense", "depthwise", "GLU"),
    )
    groups, span = width if form == "depthwise" else 1, (taps - 1) * dilation
    weights = _weights(scope, width * (2 if form == "GLU" else 1), width // groups, taps)
    window = {"dilations": [dilation], "pads": [span // 2, span - span // 2]}
    sums = leaky(scope, scope.op("Conv", x, weights, group=groups, **window))
    if form != "GLU":
        return _activate(scope, sums, 3)
    value, gate = scope.slice(sums, 0, width, 1), scope.slice(sums, width, 2 * width, 1)
    return scope.op("Mul", value, leaky(scope, activations.lone(scope, gate)))


def sequence(scope, x):
    """Treats all the rows as one sequence."""
    if scope.dtype == "float64":
        return activations.swish(scope, x)
    plan = scope.plan
    rows = scope.op("Reshape", x, scope.integers(1, -1, plan.width))
    image = _convolve_sequence(scope, scope.op("Transpose", rows, perm=[0, 2, 1]))
    for _ in range(plan.pick(0, 1, 2)):
        step = plan.pick("residual", "norm", "mask", "plain")
        if step == "mask":
            image = scope.op("Mul", image, scope.op("Sigmoid", scope.slice(image, 0, 1, 1)))
        result = (
            _normalized(scope, image, 3) if step == "norm" else _convolve_sequence(scope, image)
        )
        image = scope.op("Add", result, image) if step == "residual" else result
        if plan.chance(0.15):
            scope.show(image)
    return scope.as_rows(scope.op("Transpose", image, perm=[0, 2, 1]))


STAGES = [region, region, sequence]

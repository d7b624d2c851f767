"""Tests convolutions that write their result over their residual."""

import dataclasses

import numpy as np
import onnx
import pytest
from families.convolution import convolutions
from families.convolution.convolutions import ConvLayer, channels_last
from families.convolution.test_kernel import LAYERS, SAME
from support import models
from support.driver import ARM, IS_X86

RANDOM = np.random.default_rng(0)
SHAPES = {f"w{n}": (8, 8, n, n) for n in (1, 2, 3)} | {"each": (8,), "single": (8, 1, 1, 1)}
SHAPES |= {"wide": (16, 8, 1, 1), "narrow": (8, 16, 1, 1)}
CONSTANTS = {name: RANDOM.standard_normal(shape, "f4") / 4 for name, shape in SHAPES.items()}
CONSTANTS |= {"twice": np.float32([1, 1, 2, 2]), "start": [0], "end": [8], "axis": [1]}


def run_over_residual(layer, feeds, shape, index=4):
    """Runs the fused node alone, with its output bound to its residual or to another input."""
    model = convolutions.fused(layer)
    model = type(model).FromString(model.SerializeToString())
    (node,) = models.fused_nodes(model)
    arrays = dict(
        zip(node.input[4:], (channels_last(feeds[n]) for n in sorted(feeds)), strict=True)
    )
    float32, graph = onnx.TensorProto.FLOAT, model.graph
    inputs = [onnx.helper.make_tensor_value_info(name, float32, None) for name in arrays]
    output = onnx.helper.make_tensor_value_info(node.output[0], float32, None)
    graph.CopyFrom(onnx.helper.make_graph([node], "alone", inputs, [output], graph.initializer))
    session = models.session(model, plugin=True)
    binding = session.io_binding()
    for name, array in arrays.items():
        binding.bind_input(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    memory = arrays[node.input[index]]
    binding.bind_output(output.name, "cpu", 0, np.float32, shape, memory.ctypes.data)
    session.run_with_iobinding(binding)
    return memory.reshape(shape)


def assert_works_in_place(layer, feeds):
    exact = channels_last(layer.exact(feeds))
    assert models.error(run_over_residual(layer, feeds, exact.shape), exact) < 1e-5


@pytest.mark.parametrize(
    "name",
    [
        "in place",
        "a ReLU of a sum",
        "a plain sum",
        "slopes",
        "a GLU",
        "Winograd, deep",
        "Winograd, dilated",
        "depthwise, wide",
        "depthwise",
    ],
)
def test_each_method_works_in_place(kernel, name, monkeypatch):
    if kernel.name == "portable16" or (IS_X86 and kernel.name in ARM):
        pytest.skip("only the test host has this instruction set")
    monkeypatch.setenv("GLUFUSE_ISA", kernel.name)
    layer = dataclasses.replace(LAYERS[name], residual=True)
    for sides in ((2, 2), (13, 41)):
        assert_works_in_place(layer, layer.feeds(*sides))


@pytest.mark.parametrize("name", ["a ReLU of a sum", "a plain sum", "slopes", "a GLU"])
def test_the_direct_method_works_in_place(any_kernel, name):
    layer = dataclasses.replace(LAYERS[name], channels=(2200,))
    feeds = layer.feeds(13, 41)
    assert layer.run(any_kernel, feeds).peak_scratch  # No other method needs any for a 1x1 window.
    assert_works_in_place(layer, feeds)


@pytest.mark.parametrize("index", [4, 5, 12])
def test_the_output_may_lie_over_any_of_many_inputs(index):
    """The guard against aliasing allocates for more than six buffers, and must not lose any."""
    layer = ConvLayer((16,) * 8, 16, (3, 3), pads=SAME, residual=True)
    feeds = layer.feeds(5, 9)
    exact = channels_last(layer.exact(feeds))
    assert models.error(run_over_residual(layer, feeds, exact.shape, index), exact) < 1e-5


def test_a_result_that_is_broadcast_over_its_residual():
    layer = LAYERS["in place"]
    assert_works_in_place(layer, layer.feeds(1, 5, batch=1) | {"r": layer.feeds(4, 5)["r"]})


def test_a_slice_of_one_pixel_that_is_as_large_as_the_result():
    layer = ConvLayer((8,), 5, (3, 3), pads=SAME, sliced=True, residual=True)
    assert_works_in_place(layer, layer.feeds(1, 2) | {"r": layer.feeds(1, 1)["r"]})


def residual_block(branches, batch="N"):
    """`branches` turns t into a and b, whose sum another convolution reads."""
    body = f"c = Conv(x, w1) t = Relu(c) {branches} s = Add(a, b) r = Relu(s) y = Conv(r, w1)"
    used = {name: constant for name, constant in CONSTANTS.items() if f" {name}" in body}
    sides = "H,W" if batch == "N" else "3,3"
    inputs = f"T[{batch},8,{sides}] x" + ", T[?,8,1,1] other" * ("other" in body)
    return models.parse(f"({inputs}) => (T[?,8,?,?] y)", body, used, opset=21)


def shares_its_shape(fused):
    """Whether ONNX Runtime can tell that the last residual is as large as its result."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in fused.graph.value_info}
    *_, node = (n for n in models.fused_nodes(fused) if models.attributes(n).get("adds_residual"))
    residual, result = (
        [dim.dim_param or dim.dim_value for dim in shapes.get(name, ())]
        for name in (node.input[4], node.output[0])
    )
    return all(result) and residual == result


PADDED, HALVED = "pads=[1,1,1,1]", "strides=[2,2]"
SKIP = "a = Conv(h, w1) b = Identity(t)"
BRANCHES = {
    f"h = Conv<{PADDED}>(t, w3) {SKIP}": True,
    f"h = GroupNormalization<num_groups=2>(t, each, each) {SKIP}": True,
    f"a = Conv<{PADDED}, {HALVED}>(t, w3) b = Conv<{HALVED}>(t, w1)": True,
    f'a = Conv<auto_pad="SAME_UPPER", {HALVED}>(t, w2) b = Conv<{HALVED}>(t, w1)': True,
    f"h = Conv<{HALVED}>(t, w1) a = Conv<{HALVED}>(h, w1) b = Conv<strides=[4,4]>(t, w1)": True,
    # These sizes are equal for some inputs, and broadcast for others.
    f"a = Conv<{HALVED}>(t, w1) b = Conv<{HALVED}>(t, w2)": False,
    f"a = Conv<{HALVED}>(t, w2) b = Conv<{HALVED}>(t, w1)": False,
    f"a = Conv<{PADDED}>(t, w3) b = Conv(t, w3)": False,
    f"g = Conv(t, w1) h = Add(g, other) {SKIP}": False,
    f"g = Conv(t, w1) f = Sigmoid(other) h = Mul(g, f) {SKIP}": False,
    # These differ, unless the image has one pixel or the slice takes all channels.
    "g = Conv(t, w3) f = Conv(g, w1) h = Resize(f, , twice) a = Conv(h, w1) b = Identity(g)": False,
    "g = Conv(t, wide) a = Conv(g, narrow) b = Slice(g, start, end, axis)": False,
}


@pytest.mark.parametrize(("branches", "are_equal"), BRANCHES.items())
def test_only_sizes_that_are_proved_equal_get_one_name(branches, are_equal):
    original = residual_block(branches)
    fused = models.fuse(original)[0]
    assert shares_its_shape(fused) == are_equal
    for sides in ((3, 3), (8, 11)) if are_equal else ((3, 3),):
        feeds = {"x": RANDOM.standard_normal((1, 8, *sides), "f4")}
        if "other" in branches:
            feeds["other"] = RANDOM.standard_normal((3, 8, 1, 1), "f4")
        models.assert_same_results(original, fused, feeds)


@pytest.mark.parametrize("batch", ["N", 2])
def test_only_a_dense_convolution_is_planned_in_place(batch):
    for last, is_dense in (("Conv(h, w1)", True), ("Conv<group=8>(h, single)", False)):
        original = residual_block(f"h = Conv(t, w1) a = {last} b = Identity(t)", batch)
        assert shares_its_shape(models.fuse(original)[0]) == is_dense


def test_two_merged_models_share_no_names():
    first = residual_block(f"h = Conv(t, w1) {SKIP}")
    second = residual_block(f"h = Conv(t, w1, each) {SKIP}")
    names = []
    for original in (first, second):
        shapes = (x.type.tensor_type.shape for x in models.fuse(original)[0].graph.value_info)
        names.append({dim.dim_param for shape in shapes for dim in shape.dim} - {""})
    assert all(names) and names[0].isdisjoint(names[1])


def test_a_residual_that_is_read_again_is_spared():
    body = "t = Conv(x, w1) h = Conv(t, w1) a = Conv(h, w1) s = Add(a, t) g = Conv(s, w1)"
    body += " u = Add(g, t) y = Conv(u, w1)"
    original = models.parse("(T[N,8,H,W] x) => (T[?,8,?,?] y)", body, {"w1": CONSTANTS["w1"]})
    feeds = {"x": RANDOM.standard_normal((2, 8, 5, 6), "f4")}
    models.assert_same_results(original, models.fuse(original)[0], feeds)


def test_the_names_do_not_reach_the_outputs():
    body = "t = Conv(x, w1) h = Conv(t, w1) a = Conv(h, w1) y = Add(a, t)"
    original = models.parse("(T[?,8,?,?] x) => (T[?,8,?,?] y)", body, {"w1": CONSTANTS["w1"]})
    session = models.session(models.fuse(original)[0], plugin=True)
    assert session.get_outputs()[0].shape == [None, 8, None, None]

"""Tests how regions of convolutions are found, kept channels-last and restored."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from families.convolution.convolutions import ACTIVATIONS, ConvLayer
from support import models
from support.breaks import after, fields

from glufuse import tiling
from glufuse.families.convolution import conv, match_conv, pieces, windows
from glufuse.families.convolution.site import Window

RANDOM = np.random.default_rng(0)
SHAPES = {"w": (16, 16, 1, 1), "w3": (16, 16, 3, 3), "wide": (16, 32, 1, 1), "half": (16, 8, 3, 3)}
SHAPES |= {"each": (16, 1, 1), "u": (16,), "v": (16,), "row": (6,)}
CONSTANTS = {name: RANDOM.standard_normal(size, "f4") / 4 for name, size in SHAPES.items()}
CONSTANTS |= {"ones": np.ones(16, "f4"), "two": 2.0, "zero": [0], "eight": [8], "end": [99]}
CONSTANTS |= {"one": [1], "step": [2], "sides": [2, -1], "none": np.float32([])}
CONSTANTS |= {"twice": np.float32([1, 1, 2, 2]), "taller": np.float32([1, 1, 3, 1])}
CONSTANTS |= {"edges": [0, 0, 0, 2, 0, 0, 1, 1], "four": [1, 0, 2, 1], "naught": 0.0}
CONSTANTS |= {"crop": [0, 0, -1, 0, 0, 0, 0, 1], "spread": [0, 8, 0, 0, 0, 8, 0, 0]}
CONSTANTS |= {"endless": np.full((16, 16, 1, 1), np.inf, "f4")}
SWISH = "a = Conv(x, w) s = Sigmoid(a) t = Mul(a, s) "


def graph(body, outputs="y", dtype="float32", opset=20):
    constants = {name: x for name, x in CONSTANTS.items() if f" {name}" in body}
    for name, x in constants.items():
        is_float = isinstance(x, np.ndarray) and name not in ("twice", "taller", "none")
        constants[name] = x.astype(dtype) if is_float else x
    results = ", ".join(f"T[?,?,?,?] {name}" for name in outputs.split())
    return models.parse(
        f"(T[N,16,H,W] x) => ({results})", body, constants, opset=opset, dtype=dtype
    )


def others(model):
    """Counts the standard nodes that remain, except Constants and the two border Transposes.

    A Reorder counts as a Transpose.
    """
    kept = Counter(node.op_type for node in model.graph.node if node.domain != "glufuse")
    kept["Transpose"] += len(models.reorders(model))
    return dict(kept - Counter(Transpose=2, Constant=99))


def assert_faithful(original, fused, folder):
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 16, 4, 6), "f4")}
    models.assert_same_results(original, fused, feeds)
    restored = models.restored(fused, folder)
    models.assert_close(models.run(restored, feeds), models.run(original, feeds), 1e-5)
    before, after = (Counter(models.op_types(model)) for model in (original, restored))
    assert (after["Conv"], after["Transpose"]) == (before["Conv"], before["Transpose"])


# Each case has the nodes that follow SWISH, and the standard nodes that remain after fusion.
REGIONS = {
    "a residual": ("c = Conv(t, w) y = Add(t, c)", {}),
    "two sums": ("c = Conv(t, w) d = Conv(t, w) y = Add(c, d)", {}),
    "a batch norm": (
        "c = Conv(t, w, u) n = BatchNormalization(c, u, v, u, ones) y = Relu(n)",
        {},
    ),
    "a scale and a shift": ("c = Conv(t, w) d = Mul(c, each) e = Add(d, two) y = Sigmoid(e)", {}),
    "a shift along a row": ("c = Conv(t, w) y = Add(c, row)", {"Add": 1}),
    "a spelled HardSwish": (
        "c = Conv(t, w) h = HardSigmoid<alpha=0.16666667>(c) y = Mul(h, c)",
        {},
    ),
    "a ReLU of a sum": ("c = Conv(t, w) d = Add(c, t) y = Relu(d)", {}),
    "a PRelu": ("c = Conv(t, w) y = PRelu(c, each)", {}),
    "a PRelu of one slope": ("c = Conv(t, w) y = PRelu(c, two)", {}),
    "a PRelu along a row": ("c = Conv(t, w) y = PRelu(c, row)", {"PRelu": 1}),
    "a PRelu before a Conv": (
        "p = PRelu(t, each) c = Conv(p, w) y = Add(c, t)",
        {"PRelu": 1, "Unsqueeze": 1, "Transpose": 1, "Flatten": 1, "Shape": 1, "Reshape": 1},
    ),
    "a Swish of a difference": (
        "c = Conv(t, w) d = Sub(c, t) e = Sigmoid(d) f = Mul(d, e) y = Conv(f, w)",
        {"Sub": 1},
    ),
    "a time embedding": ("g = GlobalAveragePool(t) c = Conv(t, w) y = Add(c, g)", {}),
    "a GLU": (
        """c = Conv(t, w) p, q = Split<axis=1, num_outputs=2>(c) g = Sigmoid(q) m = Mul(p, g)
        y = Conv(m, half)""",
        {},
    ),
    "a pool with auto_pad": ('y = MaxPool<kernel_shape=[2,3], auto_pad="SAME_LOWER">(t)', {}),
    "another HardSigmoid": (
        "c = Conv(t, w) h = HardSigmoid(c) m = Mul(h, c) y = Conv(m, w)",
        {"HardSigmoid": 1, "Mul": 1},
    ),
    "halves": (
        """p, q = Split<axis=1, num_outputs=2>(t) c = Conv<pads=[1,1,1,1]>(q, half)
        j = Concat<axis=1>(p, q, c) y = Conv(j, wide)""",
        {},
    ),
    "quarters": (
        """p, q, r, k = Split<axis=1, num_outputs=4>(t) j = Concat<axis=1>(k, q)
        y = Conv(j, half)""",
        {},
    ),
    "a gated residual": (
        "g = GlobalAveragePool(t) p = Mul(t, g) c = Conv(p, w) y = Add(c, p)",
        {"Mul": 1},
    ),
    "a part of a Concat": (
        """j = Concat<axis=1>(t, t) k = Slice(j, eight, end, one) l = Slice(k, eight, end, one)
        y = Conv(l, w)""",
        {"Concat": 1},
    ),
    "every other channel": (
        "k = Slice(t, zero, end, one, step) y = Conv(k, half)",
        {"Slice": 1},
    ),
    "every other line": ("k = Slice(t, zero, end, step, step) y = Conv(k, w)", {"Slice": 1}),
    "a Concat of lines": ("j = Concat<axis=-2>(t, t) y = Conv(j, w)", {"Concat": 1}),
    "a Resize": ("r = Resize(t, none, twice) y = Conv(r, w3)", {}),
    "a Resize of one side": ("r = Resize(t, none, taller) y = Conv(r, w)", {"Resize": 1}),
    "a Resize that shifts": (
        'r = Resize<nearest_mode="floor">(t, none, twice) y = Conv(r, w)',
        {"Resize": 1},
    ),
    "squeeze-excite": (
        """m = ReduceMean(t, sides) c = Conv(m, w) d = Sigmoid(c) e = Mul(c, d) f = Conv(e, w)
        g = Sigmoid(f) h = Mul(g, t) y = Conv(h, w)""",
        {},
    ),
    "a Swish after a sum": (
        "c = Conv(t, w) d = Add(c, t) e = Sigmoid(d) f = Mul(d, e) y = Conv(f, w)",
        {},
    ),
    "a pool of a Concat": (
        "j = Concat<axis=1>(t, t) p = MaxPool<kernel_shape=[2,2]>(j) y = Conv(p, wide)",
        {"Concat": 1},
    ),
    "a Pad": ("p = Pad(t, edges) y = Conv<pads=[1,0,0,1], strides=[2,2]>(p, w3)", {}),
    "a Pad of some axes": ("p = Pad(t, four, naught, sides) y = Conv(p, w3)", {}),
    "a Pad of a gated image": (
        "g = GlobalAveragePool(t) m = Mul(t, g) p = Pad(m, edges) y = Conv(p, w3)",
        {},
    ),
    "a Shape": (
        "n = Shape<start=-3>(t) c = Conv(t, w) y = Expand(c, n)",
        {"Shape": 2, "Gather": 1, "Identity": 1, "Flatten": 1, "Reshape": 1, "Expand": 1},
    ),
}


@pytest.mark.parametrize("name", REGIONS)
def test_a_region_has_transposes_only_at_its_borders(name, tmp_path):
    body, left = REGIONS[name]
    original = graph(SWISH + body)
    fused, report = models.fuse(original)
    assert (others(fused), report.warnings) == (left, [])
    assert_faithful(original, fused, tmp_path)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("Conv<group=2>(t, half)", "its groups are neither"),
        ('Conv<auto_pad="SAME_UPPER", strides=[4,4]>(t, w)', "less than nothing"),
        ("Conv<pads=[40,0,0,0]>(t, w)", "longer than 32"),
        ("MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(t)", "ceil_mode"),
    ],
)
def test_what_has_no_kernel_ends_the_region(node, reason, tmp_path):
    original = graph(f"{SWISH} c = {node} d = Conv(c, w) e = Sigmoid(d) y = Mul(d, e)")
    fused, report = models.fuse(original)
    assert (report.counts, others(fused)["Transpose"]) == ({"Conv": 2}, 2)
    assert reason in models.reasons(report)
    assert_faithful(original, fused, tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Pad(t, edges, two) c = Conv(p, w3)",
        'p = Pad<mode="edge">(t, edges) c = Conv(p, w3)',
        "p = Pad(t, crop) c = Conv(p, w3)",
        "p = Pad(t, spread) c = Conv(p, wide)",
        'p = Pad(t, edges) c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(p, w3)',
        "p = Pad(t, edges) k = Conv(p, w) c = Add(k, p)",
    ],
)
def test_a_pad_that_no_window_can_do_stays(nodes, tmp_path):
    original = graph(f"{SWISH} {nodes} e = Sigmoid(c) y = Mul(c, e)")
    fused, report = models.fuse(original)
    assert (others(fused)["Pad"], report.warnings) == (1, [])
    assert_faithful(original, fused, tmp_path)


def test_a_pad_that_names_an_axis_twice_stays():
    body = "twins = Constant<value_ints=[2,-2]>() p = Pad(t, four, naught, twins) y = Conv(p, w3)"
    assert others(models.fuse(graph(SWISH + body))[0])["Pad"] == 1


def test_pads_as_pytorchs_tracer_works_them_out(tmp_path):
    """PyTorch lists pads in pairs from the last axis back, and its export reorders them."""
    body = """n = Constant<value_ints=[4]>() pairs = Constant<value_ints=[-1, 2]>()
        back = Constant<value_ints=[-1]>() past = Constant<value_ints=[-99]>()
        zeros = ConstantOfShape<value=int64[1] {0}>(n) all = Concat<axis=0>( four, zeros)
        q = Reshape(all, pairs) r = Slice(q, back, past, zero, back) k = Transpose<perm=[1,0]>(r)
        flat = Reshape(k, back) p = Pad(t, flat) y = Conv(p, w3)"""
    original = graph(SWISH + body)
    fused = models.fuse(original)[0]
    assert others(fused) == {}
    assert models.attributes(models.fused_nodes(fused)[1])["pads"] == [2, 1, 1, 0]
    models.assert_same_results(original, fused, models.draw(original))


@pytest.mark.parametrize("shown", ["a", "t", "c", "j"])
def test_an_inner_image_that_the_caller_reads(shown, tmp_path):
    body = "c = Conv(t, w) d = Add(c, t) j = Concat<axis=1>(d, t) y = Conv(j, wide)"
    original = graph(SWISH + body, f"y {shown}")
    fused, report = models.fuse(original)
    assert report.counts["Conv"] == 3
    assert_faithful(original, fused, tmp_path)


def test_a_branch_that_returns_an_image_through_two_transposes(tmp_path):
    branch = """g () => (float[?,?,?,?] o) {
        q = Transpose<perm=[0,2,3,1]>(t) o = Transpose<perm=[0,3,1,2]>(q) }"""
    choice = f"n = Size(x) b = Cast<to=9>(n) y = If<then_branch={branch}, else_branch={branch}>(b)"
    original = graph(SWISH + choice)
    feeds, restored = models.draw(original), models.restored(models.fuse(original)[0], tmp_path)
    models.assert_close(models.run(restored, feeds), models.run(original, feeds), 1e-5)


def test_convolutions_that_share_weights_share_their_panels():
    fused = models.fuse(graph(SWISH + REGIONS["two sums"][0]))[0]
    assert len({node.input[0] for node in models.fused_nodes(fused)}) == 1


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_the_fallback_at_each_opset(opset, tmp_path):
    layer = ConvLayer((9, 4), 8, (3, 2), pads="SAME_LOWER", upsampled=True, sliced=True, gated=True)
    original, feeds = layer.model(opset), layer.feeds(4, 6)
    fused, report = models.fuse(original)
    assert report.counts == {"Conv": 1}
    models.assert_same_results(original, fused, feeds)
    restored = models.restored(fused, tmp_path)
    assert models.error(models.run(restored, feeds)[0], layer.exact(feeds)) < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_restoring_gives_back_the_weights(activation, dtype, tmp_path):
    layer = ConvLayer((9,), 35, (3, 2), activation=activation)
    original = layer.model(dtype=dtype)
    fused = models.fuse(original)[0]
    restored = models.restored(fused, tmp_path).graph.initializer
    (weights,) = (onnx.numpy_helper.to_array(x) for x in restored if len(x.dims) == 4)
    assert weights.tobytes() == layer.constants["w"].astype(dtype).tobytes()
    feeds = {name: x.astype(dtype) for name, x in layer.feeds(5, 6).items()}
    models.assert_same_results(original, fused, feeds, 1e-5 if dtype == "float32" else 2e-3)


def test_a_constant_between_two_convolutions_is_folded_and_is_no_gate():
    weights = {"w": CONSTANTS["w"], "factors": CONSTANTS["each"][None]}
    body = "a = Conv(x, w) m = Mul(a, factors) y = Conv(m, w)"
    fused, report = models.fuse(models.parse("(T[N,16,H,W] x) => (T[N,16,H,W] y)", body, weights))
    assert report.counts == {"Conv": 2} and others(fused) == {}
    assert not any(models.attributes(node)["is_gated"] for node in models.fused_nodes(fused))


@pytest.mark.parametrize("opset", [13, 14])
def test_an_empty_image_in_wide_padding_passes_the_barriers(opset):
    original = graph("k = Max(x, x) p = Pad(k, edges) y = Conv(p, w)", opset=opset)
    fused, report = models.fuse(original)
    assert report.counts == {"Conv": 1} and ("Pad" in others(fused)) == (opset == 13)
    models.assert_same_results(original, fused, {"x": np.zeros((2, 16, 3, 0), "f4")})


def test_the_checks_sample_of_a_long_stride_and_dilation_stays_small():
    window = Window((2,), (1024,), (1000,), (0, 0))
    assert window.sample_sides()[0] < 30_000


def test_a_conformers_module_needs_no_transpose(tmp_path):
    shapes = {"wide": (64, 32, 1), "taps": (32, 1, 15), "last": (32, 32, 1)}
    constants = {name: RANDOM.standard_normal(shape, "f4") / 4 for name, shape in shapes.items()}
    body = """t = Transpose<perm=[0,2,1]>(x) a = Conv(t, wide)
        p, q = Split<axis=1, num_outputs=2>(a)
        g = Sigmoid(q) h = Mul(p, g) m = Mul(h, mask) d = Conv<group=32, pads=[7,7]>(m, taps)
        s = Sigmoid(d) e = Mul(d, s) c = Conv(e, last) y = Transpose<perm=[0,2,1]>(c)"""
    original = models.parse("(T[N,L,32] x, T[N,1,L] mask) => (T[N,L,32] y)", body, constants)
    fused, _ = models.fuse(original, everywhere=False)
    assert Counter(models.op_types(fused)) - Counter(Identity=1, Flatten=1, Shape=1, Reshape=1) == {
        "Convolution": 3,
        "Mul": 1,
        "Transpose": 1,  # of the mask
    }
    feeds = models.draw(original)
    models.assert_same_results(original, fused, feeds)
    restored = models.restored(fused, tmp_path)
    models.assert_close(models.run(restored, feeds), models.run(original, feeds), 1e-5)


@pytest.mark.parametrize(
    ("original", "options", "reason"),
    [
        (lambda: graph(SWISH + "y = Conv(t, w3)"), {"skip": "Conv"}, ""),
        (lambda: graph("y = Conv(x, w3)", dtype="double"), {}, "no kernel takes it in float64"),
        (lambda: graph(SWISH.replace(" w)", " endless)"), "t"), {}, "not finite"),
        (lambda: graph(SWISH, "t"), {"workspace_budget": 100}, "needs a workspace"),
        (lambda: graph(SWISH, "t"), {"everywhere": False}, "at its borders"),
    ],
)
def test_left_to_onnx_runtime(original, options, reason):
    report = models.fuse(original(), **options)[1]
    assert "Conv" not in report.counts
    assert reason in models.reasons(report)


def test_winograd_needs_room():
    layer, minimum = (
        ConvLayer((64,), 64, (3, 3)),
        tiling.plan("Conv", [None, 576, 64], "float32", winograd=True).workspace_min,
    )
    for budget, is_winograd in ((minimum, 1), (minimum - 1, 0)):
        (node,) = models.fused_nodes(models.fuse(layer.model(), workspace_budget=budget)[0])
        assert models.attributes(node)["winograd"] == is_winograd


BREAKS = {
    "the pads": after(windows, "_read_window", fields(pads=(0, 2, 2, 0))),
    "the activation": after(
        conv, "epilogue_attributes", lambda stated: {**stated, "activation": "TanhGELU"}
    ),
    "the bias": after(
        windows,
        "read_convolution",
        lambda site: replace(site, filters=replace(site.filters, bias=np.zeros(16))),
    ),
    "the order of the pieces": after(match_conv, "pieces_of", lambda found: found[::-1]),
    "the rounding of a Resize": lambda patch: patch.setattr(
        pieces, "_REPEATING", {("half_pixel", "floor")}
    ),
    "the fallback": after(
        conv, "references", lambda found: {k: x for k, x in found.items() if k != "pads"}
    ),
}


@pytest.mark.parametrize("name", BREAKS)
def test_the_check_sees_a_break_and_the_whole_region_stays(name, monkeypatch):
    body = """r = Resize<nearest_mode="floor">(t, none, twice) k = Conv<pads=[1,1,1,1]>(r, w3, u)
        l = Relu(k) m = Conv(l, w) j = Concat<axis=1>(m, l) y = Conv(j, wide)"""
    original = graph(SWISH + body)
    assert models.fuse(original)[1].counts == {"Conv": 4}
    BREAKS[name](monkeypatch)
    report = models.fuse(original)[1]
    assert "Conv" not in report.counts
    assert "the Conv at" in report.warnings[0]
    assert {place.code for place in report.left_alone if place.share} == {"check"}


def test_a_second_activation_leaves_the_convolution_without_one():
    body = "a = Conv(x, w) s = Sigmoid(a) t = Mul(a, s) r = Relu(a) y = Add(t, r)"
    weights = {"w": np.ones((8, 8, 1, 1), "f4")}
    original = models.parse("(T[N,8,H,W] x) => (T[N,8,H,W] y)", body, weights)
    fused, report = models.fuse(original)
    assert report.counts["Conv"] == 1
    models.assert_same_results(original, fused)

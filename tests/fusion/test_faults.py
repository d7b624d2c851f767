"""Models that ONNX Runtime runs, but that tempt a wrong size, a refusal or a hang."""

import chains
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from families.activation import gates
from families.projection.blocks import Block
from support import models, samples

import glufuse


@pytest.mark.parametrize("everywhere", [True, False])
@pytest.mark.parametrize(("path", "entry"), samples.listed("tests/faults"))
def test_fault(path, entry, everywhere, tmp_path):
    fused, again, back = (tmp_path / f"{name}.onnx" for name in "abc")
    report = glufuse.optimize(path, fused, everywhere=everywhere)
    assert not report.warnings
    assert report.sites or not entry["must_fuse"]
    glufuse.optimize(fused, again, everywhere=everywhere)
    assert again.read_bytes() == fused.read_bytes()
    glufuse.restore(fused, back)
    feeds = samples.inputs(entry)
    expected = models.run(samples.load(path), feeds, optimized=False)
    tolerance = 2e-3 if "cast" in path.name else 1e-5
    for result, plugin in ((fused, True), (fused, False), (back, False)):
        for optimized in (True, False):
            actual = models.run(onnx.load(result), feeds, plugin=plugin, optimized=optimized)
            models.assert_close(actual, expected, tolerance)


def old(model):
    model.ir_version = 3
    for tensor in model.graph.initializer:
        info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(info)
    return model


def test_weights_of_ir_version_3_are_fused_and_stay_constant():
    block = Block((24, 72, 24), opset=11)
    block.constants["outer"] = np.eye(24, dtype=np.float32)
    block.body, block.signature = block.body + "z = MatMul(y, outer)", "(T[N,24] x) => (T[N,24] z)"
    original = old(block.model())
    model, report = models.fuse(original, skip=["Linear"])
    assert report.counts == {"MLP": 1}
    assert not models.session(model, plugin=True).get_overridable_initializers()
    models.assert_same_results(original, model)


def test_a_model_of_ir_version_3_with_nothing_to_fuse_keeps_its_inputs():
    original = old(models.parse("(T[2] x) => (T[2] y)", "y = Add(x, w)", {"w": np.ones(2, "f")}))
    model = models.fuse(original)[0]
    assert (model.ir_version, model.graph.input) == (3, original.graph.input)


def test_four_bit_ops_need_no_import():
    original = Block((32, 64, 32), block_size=32).model()
    del original.opset_import[1:]
    model, report = models.fuse(original)
    assert report.counts == {"MLP": 1}
    models.assert_same_results(original, model)


@pytest.mark.parametrize(
    "size",
    [
        # ONNX Runtime does not round the product to float16, and so gets 2.
        "h = Cast<to=10>(thirty) p = Mul(h, tenth) n = Cast<to=7>(p) a = Slice(x, zero, n)",
        'a = Resize(x, "", scales)',
        "a = Slice(x, last, end, zero, last)",
    ],
)
def test_sizes_that_onnx_runtime_works_out_in_its_own_way(size):
    numbers = {"thirty": [30], "tenth": np.float16([0.1]), "zero": [0], "last": [-1]}
    numbers |= {"scales": np.float32([0.7, 1]), "end": [2**63 - 1]}
    body = (
        f"{size} r = Shape<end=1>(a) k = Cast<to=1>(r) z = Mul(a, k) s = Sigmoid(z) y = Mul(a, s)"
    )
    original = models.parse("(T[10,4] x) => (T[?,4] y)", body, numbers)
    feeds = models.draw(original)
    actual = models.run(models.fuse(original)[0], feeds, plugin=True, optimized=False)
    models.assert_close(actual, models.run(original, feeds, optimized=False), 1e-5)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("t = local.Mystery(x) s = Sigmoid(t) u = Mul(t, s) v = Transpose(u) y = Neg(v)", "Swish"),
        ("t = Squeeze(x) y = CumSum(t, one)", "CumSum"),
        ("c = Cast<to=8>(one) k = CastLike(c, x) s = Sigmoid(x) y = Mul(x, s)", "Swish"),
        ("a, b = Split<num_outputs=2>(few) t = Relu(a) y = Mul(t, b)", "ReGLU"),
        (
            "q = Cast<to=3>(x) a = DequantizeLinear(q, many) b = DequantizeLinear(q, same)"
            " s = Sigmoid(a) y = Mul(b, s)",
            "Swish",
        ),
    ],
)
def test_sites_of_which_little_is_known(body, kind):
    numbers = {"one": np.int64(1), "few": np.arange(8, dtype="f")}
    numbers |= dict.fromkeys(["many", "same"], np.full(99, 0.1, "f"))
    report = models.fuse(models.parse("(T[N,99] x) => (T[] y)", body, numbers))[1]
    assert (report.counts, report.warnings) == ({kind: 1}, [])


def test_a_size_that_contradicts_a_proved_one_is_not_kept():
    original = models.parse("(T[4,8] x) => (T[4,8] y)", "a = Neg(x) s = Sigmoid(a) y = Mul(a, s)")
    original.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [1, 8]))
    (info,) = models.fuse(original)[0].graph.value_info
    assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == [4, 8]


def test_a_chain_of_products_of_one_gate_fuses_whole():
    report = models.fuse(chains.chain("products of one gate", 90))[1]
    assert report.counts == {"SwiGLU": 30}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_site_beside_a_sequence_map(dtype):
    """In float16, QuickGelu runs as a function."""
    body = """s = Sigmoid(x) t = Mul(x, s) q = SequenceConstruct(t, t)
        r = SequenceMap(q) <body = each (T[3] e) => (T[3] o) { o = com.microsoft.QuickGelu(e) }>
        y = ConcatFromSequence<axis=0>(r)"""
    original = models.parse("(T[3] x) => (T[6] y)", body, dtype=dtype)
    model, report = models.fuse(original)
    assert len(report.sites) == (dtype == "float32")
    if report.sites:
        models.assert_same_results(original, model)


def test_restore_keeps_the_proved_shape_of_a_result(tmp_path):
    block = Block()
    block.body, block.signature = block.body + "z = Neg(y)", "(T[N,24] x) => (T[N,40] z)"
    onnx.save(models.fuse(block.model())[0], path := tmp_path / "model.onnx")
    glufuse.restore(path, path)
    graph = onnx.load(path).graph
    (info,) = (info for info in graph.value_info if info.name == graph.node[-1].input[0])
    assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == [0, 40]


def test_conversions_that_differ_are_not_taken_for_one():
    body = "a = DequantizeLinear(q, k) b = DequantizeLinear(q, other) s = Sigmoid(a) y = Mul(b, s)"
    original = models.parse("(uint8[N] q) => (T[N] y)", body, {"k": 0.05, "other": 0.06})
    assert not models.fuse(original)[1].sites


def test_a_name_that_a_loop_reuses_does_not_hide_an_operand():
    body = """p = Identity(a) y = Loop(n, go, b) <body = step (int64 i, bool c, T[3] a)
        => (bool d, T[3] out) { d = Identity(c) r = Relu(p) out = Mul(r, a) }>"""
    constants = {"n": np.int64(2), "go": np.array(True)}
    original = models.parse("(T[3] a, T[3] b) => (T[3] y)", body, constants)
    model, report = models.fuse(original)
    assert report.counts == {"ReGLU": 1}
    models.assert_same_results(
        original, model, {"a": np.float32([1, 2, 3]), "b": np.float32([4, 5, 6])}
    )


@pytest.mark.parametrize(
    ("reader", "is_left"),
    [
        ("q, k, z = DynamicQuantizeLinear(h)", True),
        ("u = Transpose(h) q, k, z = DynamicQuantizeLinear(u)", True),
        ("q = local.Quantize(h)", True),
        ("u = MatMul(h, b) q, k, z = DynamicQuantizeLinear(u)", False),
        ("q, k, z = DynamicQuantizeLinear(a)", False),
    ],
)
def test_an_activation_that_feeds_a_dynamic_quantizer(reader, is_left):
    body = f"{gates.SPELLINGS['SwiGLU']} {reader}"
    function = """ <domain: "local", opset_import: ["": 20]>
        Quantize (x) => (q) { q, k, z = DynamicQuantizeLinear(x) }"""
    signature = "(T[8,8] a, T[8,8] b) => (T[8,8] h, uint8[8,8] q)"
    original = models.parse(signature, body, functions=function)
    report = models.fuse(original, everywhere=False)[1]
    assert ("dynamic quantizer" in models.reasons(report), not report.sites) == (is_left, is_left)
    assert models.fuse(original)[1].counts == {"SwiGLU": 1}


@pytest.mark.parametrize("dtype", models.FLOATS)
@pytest.mark.parametrize(
    ("body", "scale", "kind"),
    [
        ("h = com.microsoft.ScaledSiLU(a)", 1, "Swish"),
        ("h = com.microsoft.ScaledSiLU<alpha=0.5>(a)", 0.5, "Swish"),
        ("t = com.microsoft.ScaledSiLU<alpha=0.5>(a, k) h = Mul(t, b)", 1.5, "SwiGLU"),
    ],
)
def test_scaled_silu(body, scale, kind, dtype):
    original = models.parse("(T[N,9] a, T[N,9] b) => (T[N,9] h)", body, {"k": 1.5}, dtype=dtype)
    model, report = models.fuse(original)
    assert report.counts == {kind: 1}
    feeds = models.draw(original)
    exact = gates.swish(scale * feeds["a"].astype(float)) * (
        feeds["b"].astype(float) if "Mul" in body else 1
    )
    for plugin in (True, False):
        actual = models.run(model, feeds, plugin=plugin)
        models.assert_close(actual, [exact.astype(dtype)], models.TOLERANCE[dtype])


def test_a_scale_that_is_an_input_is_left_alone():
    original = models.parse("(T[N] a, float k) => (T[N] h)", "h = com.microsoft.ScaledSiLU(a, k)")
    assert not models.fuse(original)[1].sites


@pytest.mark.skipif(ort.__version__ < "1.32", reason="needs ScaledSiLU")
def test_scaled_silu_in_a_block():
    block = Block(biased=True)
    block.body = block.body.replace(
        "s = Sigmoid(a) t = Mul(a, s)", "t = com.microsoft.ScaledSiLU<alpha=0.7>(a)"
    )
    model = models.fuse(block.model())[0]
    assert models.op_types(model) == ["GatedMLP"]
    models.assert_same_results(block.model(), model)


@pytest.mark.parametrize("operands", ["a, b", "x"])
@pytest.mark.parametrize(
    ("limit", "beta", "op"), [(0, 0, "SwiGLU"), (-1, 0.5, "ClampedSwiGLU"), (2, 1, "ClampedSwiGLU")]
)
def test_onnx_runtimes_swiglu(limit, beta, op, operands):
    """It has no kernel on the CPU, so the reference is the formula in its schema."""
    attributes = f"activation_alpha=1.702, activation_beta={beta:f}, limit={limit:f}"
    body = f"h = com.microsoft.SwiGLU<{attributes}>({operands})"
    model = models.fuse(models.parse("(T[N,9] a, T[N,9] b, T[N,18] x) => (T[N,9] h)", body))[0]
    assert models.op_types(model) == [("Packed" if operands == "x" else "") + op]
    feeds = models.draw(model)
    gate, value = np.split(feeds["x"], 2, -1) if operands == "x" else (feeds["a"], feeds["b"])
    if limit > 0:
        gate, value = np.minimum(gate, limit), np.clip(value, -limit, limit)
    exact = gates.swish(gate.astype(float), 1.702) * (value + beta)
    for plugin in (True, False):
        models.assert_close(models.run(model, feeds, plugin=plugin), [exact.astype("f")], 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "body",
    [
        "t = Clip(a, zero) h = Mul(t, b)",
        "t = Max(a, zero) h = Mul(t, b)",
        'g = Clip(a, "", high) s = Sigmoid(g) t = Mul(g, s) h = Mul(t, b)',
        "g = Min(a, high) v = Clip(b, zero) s = Sigmoid(g) t = Mul(g, s) h = Mul(t, v)",
    ],
)
def test_what_is_finite_at_infinity_stays_finite(body, dtype):
    original = models.parse(
        "(T[N] a, T[N] b) => (T[N] h)", body, {"zero": 0.0, "high": 7.0}, dtype=dtype
    )
    feeds = {"a": [np.inf, np.inf, -np.inf, 0.5], "b": [0, 0.5, 0, np.inf]}
    feeds = {name: np.array(values, dtype) for name, values in feeds.items()}
    (expected,) = models.run(original, feeds, optimized=False)
    for plugin in (True, False):
        (actual,) = models.run(models.fuse(original)[0], feeds, plugin=plugin)
        finite = np.isfinite(expected)
        np.testing.assert_allclose(actual[finite], expected[finite], rtol=2e-3)

import numpy as np
import onnx
import pytest
from families.activation import gates
from support import models

import glufuse
from glufuse import GlufuseError, library

PAIR = "(T[N,37] a, T[N,37] b) => (T[N,37] y)"
NUMBERS = {"one": 1.0, "half": 0.5, "zero": 0.0, "two": 2.0, "alpha": 1.702, "root": 2**0.5}
NUMBERS |= {"endless": np.inf}
BIAS = {"bias": np.linspace(-1, 1, 37, dtype=np.float32)}


def pair(body, **options):
    used = {name: x for name, x in (NUMBERS | BIAS).items() if name in body}
    return models.parse(PAIR, body, used, **options)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = com.microsoft.QuickGelu(a) y = Mul(b, t)", ["SwiGLU"]),
        ("y = com.microsoft.QuickGelu<alpha=0.5>(a)", ["Swish"]),
        ("t = com.microsoft.Gelu(a) y = Mul(b, t)", ["GeGLU"]),
        ("t = com.microsoft.BiasGelu(a, bias) y = Mul(b, t)", ["Add", "GeGLU"]),
        ("t = com.microsoft.FastGelu(a, bias) y = Mul(b, t)", ["Add", "TanhGeGLU"]),
        ("t = Clip(a, zero, endless) y = Mul(t, b)", ["ReGLU"]),
        ("t = Relu(a) y = Mul(t, a)", ["ReGLU"]),
        ("n = Neg(a) e = Exp(n) d = Add(e, one) r = Reciprocal(d) y = Mul(r, a)", ["Swish"]),
        ("n = Neg(a) e = Exp(n) d = Add(e, one) p = Mul(a, b) y = Div(p, d)", ["SwiGLU"]),
        ("z = Div(a, alpha) s = Sigmoid(z) y = Mul(s, a)", ["Swish"]),
        ("z = Mul(a, alpha) s = Sigmoid(z) y = Mul(s, z)", ["Mul", "Swish"]),
        ("s = Sigmoid(a) t = Mul(a, s) v = Mul(b, half) y = Mul(t, v)", ["Mul", "SwiGLU"]),
        ("s = Sigmoid(a) t = Mul(a, s) u = Mul(t, b) y = Mul(u, b)", ["SwiGLU", "Mul"]),
        (
            "s = Sigmoid(a) t = Mul(a, s) r = Sigmoid(b) u = Mul(b, r) y = Mul(t, u)",
            ["Swish", "SwiGLU"],
        ),
        (
            "r = Sqrt(two) z = Div(a, r) e = Erf(z) p = Add(one, e) g = Mul(a, p)"
            " v = Mul(half, b) y = Mul(g, v)",
            ["GeGLU"],
        ),
        (
            "z = Div(a, root) e = Erf(z) h = Mul(e, half) p = Add(h, half)"
            " g = Mul(a, p) y = Mul(g, b)",
            ["GeGLU"],
        ),
        (
            "c = Constant<value=double{1.702}>() k = CastLike(c, a) z = Mul(k, a) s = Sigmoid(z)"
            " y = Mul(a, s)",
            ["Swish"],
        ),
        ("i = Identity(a) s = Sigmoid(i) t = Mul(a, s) y = Cast<to=1>(t)", ["Swish", "Cast"]),
    ],
)
def test_spellings(body, expected):
    original = pair(body)
    model = models.fuse(original)[0]
    assert models.op_types(model) == expected
    models.assert_same_results(original, model)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_widen_compute_narrow(dtype):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    body = f"g = Cast<to=1>(a) v = Cast<to=1>(b) t = Gelu(g) p = Mul(t, v) y = Cast<to={code}>(p)"
    model, report = models.fuse(pair(body, dtype=dtype))
    assert models.op_types(model) == ["GeGLU"]
    assert report.sites[0].dtype == dtype


@pytest.mark.parametrize("op", ["QuickGelu", "Gelu", "FastGelu"])
def test_bfloat16_is_checked_where_onnx_runtime_has_no_kernel(op):
    report = models.fuse(pair(f"t = com.microsoft.{op}(a) y = Mul(t, b)", dtype="bfloat16"))[1]
    assert report.checks == 1
    assert 0 < report.worst_error < 1e-2


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("s = Sigmoid(a) y = Mul(s, b)", ""),
        ("y = Gelu(a)", ""),
        ("t = Relu(a) y = Mul(t, half)", ""),
        ("t = Max(a, half) y = Mul(t, b)", ""),
        ("t = Relu(a) y = Div(b, t)", ""),
        ("s = Sigmoid(a) h = Cast<to=10>(s) w = Cast<to=1>(h) y = Mul(a, w)", ""),
        (
            "t = Relu(a) u = Mul(t, b) y = Add(u, t)",
            "ReGLU: the result of its Relu is read elsewhere",
        ),
        ("t = Relu(a) y = Mul(t, bias)", "do not have one shape"),
        ("t = Clip(a, zero) y = Mul(t, b)", "its Clip turns infinity into the largest number"),
        ("z = Add(a, one) s = Sigmoid(z) y = Mul(a, s)", "not Swish's or GELU's"),
        ("s = Sigmoid(a) h = Mul(s, half) y = Mul(a, h)", "Swish: it is multiplied by 0.5"),
        (
            "z = Div(a, alpha) e = Erf(z) p = Add(e, one) g = Mul(a, p) y = Mul(g, b)",
            "inside its Erf",
        ),
    ],
)
def test_near_misses(body, reason):
    original = pair(body)
    model, report = models.fuse(original)
    assert models.op_types(model) == models.op_types(original)
    assert reason in models.reasons(report)
    assert bool(reason) == bool(report.left_alone)


def test_a_float16_constant_is_no_gelu_constant_in_float32():
    body = (
        "z = Div(a, root) e = Erf(z) p = Add(e, one) h = Mul(a, half) g = Mul(h, p) y = Mul(g, b)"
    )
    numbers = {"one": 1.0, "half": 0.5, "root": float(np.float16(2**0.5))}
    assert not models.fuse(models.parse(PAIR, body, numbers))[1].sites
    assert models.fuse(models.parse(PAIR, body, numbers, dtype="float16"))[1].sites


def test_statically_empty_site():
    assert "statically empty" in models.reasons(models.fuse(gates.swish_model(shape="0,4"))[1])


def test_skip():
    assert models.fuse(gates.glu_model("SwiGLU"), skip=["SwiGLU"])[1].counts == {"Swish": 1}
    assert not models.fuse(gates.glu_model("SwiGLU"), skip=["SwiGLU", "Swish"])[1].sites
    with pytest.raises(GlufuseError, match="cannot skip 'swiglu'"):
        glufuse.FusePass(skip=["swiglu"])


GATED = " t = Relu(a) y = Mul(t, b)"
INDICES = {"zero": [0], "one": [1], "two": [2], "last": [-1], "six": [6], "end": [2**63 - 1]}
INDICES |= {"minus_six": [-6], "even": list(range(0, 12, 2)), "odd": list(range(1, 12, 2))}
INDICES |= {
    "starts": [0, 0],
    "middles": [0, 6],
    "gate_ends": [2**63 - 1, 6],
    "ends": [2**63 - 1] * 2,
}


@pytest.mark.parametrize(
    ("split", "is_packed"),
    [
        ("b, a = Split<axis=1, num_outputs=2>(x)", True),
        ("a = Slice(x, minus_six, end, last) b = Slice(x, zero, minus_six, one)", True),
        ("a = Slice(x, starts, gate_ends) b = Slice(x, middles, ends)", True),
        ("a = Gather<axis=1>(x, odd) b = Gather<axis=-1>(x, even)", True),
        (
            "s = Shape<start=-1>(x) h = Div(s, two)"
            " a = Slice(x, zero, h, last) b = Slice(x, h, s, last)",
            True,
        ),
        ("a = Slice(x, zero, six, last) b = Slice(x, zero, six, last)", False),
        ("a = Slice(x, zero, six, last) b = Slice(x, one, end, last, two)", False),
        ("n = Neg(x) a = Slice(x, zero, six, last) b = Slice(n, six, end, last)", False),
    ],
)
def test_packed(split, is_packed):
    used = {
        name: value
        for name, value in INDICES.items()
        if name in split.replace(",", " ").replace(")", " ").split()
    }
    original = models.parse("(T[N,12] x) => (T[N,6] y)", split + GATED, used)
    model = models.fuse(original)[0]
    assert (models.op_types(model) == ["PackedReGLU"]) == is_packed
    assert len(models.fused_nodes(model)) == 1
    assert not (is_packed and model.graph.initializer)
    models.assert_same_results(original, model)


def test_a_half_with_another_reader_keeps_its_split():
    body = "a, b = Split<axis=1, num_outputs=2>(x)" + GATED
    original = models.parse("(T[N,12] x) => (T[N,6] y, T[N,6] b)", body)
    assert models.op_types(models.fuse(original)[0]) == ["Split", "ReGLU"]


def test_an_odd_split_that_broadcasts_is_not_packed():
    original = models.parse(
        "(T[2,N] x) => (T[2,?] y)", "a, b = Split<axis=1, num_outputs=2>(x)" + GATED
    )
    model = models.fuse(original)[0]
    assert "Split" in models.op_types(model)
    models.assert_same_results(original, model, models.draw(original, size=3))


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 21])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_body_serves_mixed_alphas_and_axes_at_every_opset(opset, dtype):
    body = "a = Slice(x, zero, one, zero) b = Slice(x, one, two, zero) z = Mul(a, alpha)"
    body += " s = Sigmoid(z) t = Mul(a, s) h = Mul(t, b) c = Slice(h, zero, six, last)"
    body += " d = Slice(h, six, end, last) r = Sigmoid(d) u = Mul(d, r) y = Mul(u, c)"
    used = {name: INDICES[name] for name in ("zero", "one", "two", "last", "six", "end")}
    signature = "(T[2,5,12] x) => (T[1,5,6] y)"
    original = models.parse(signature, body, used | {"alpha": 0.3}, opset=opset, dtype=dtype)
    model = models.fuse(original)[0]
    assert [op for op in models.op_types(model) if op != "Cast"] == ["PackedSwiGLU"] * 2
    assert len(model.functions) == 1
    # Up to 1.21, ONNX Runtime gives the same name to the nodes that it makes from two unnamed pairs
    # of Slices.
    for node in original.graph.node:
        node.name = node.output[0]
    models.assert_same_results(original, model, tolerance=models.TOLERANCE[dtype])


def test_old_opsets_are_left_alone():
    report = models.fuse(pair("s = Sigmoid(a) y = Mul(a, s)", opset=10))[1]
    assert not report.sites
    assert "below opset 11" in report.warnings[0]


def test_an_opset_that_onnx_runtime_refuses_is_checked_at_another():
    if library.loads(29):
        pytest.skip("this ONNX Runtime loads opset 29")
    model, report = models.fuse(pair('y = GeGLU<approximate="tanh">(a, b)', opset=29))
    assert models.op_types(model) == ["TanhGeGLU"]
    assert model.opset_import[0].version == 29
    assert report.checks == 1
    assert "refuses opset 29" in report.warnings[0]


def test_names_and_metadata_stay_and_so_do_unrelated_dead_nodes():
    original = pair("dead = Neg(b) s = Sigmoid(a) t = Mul(a, s) y = Add(t, b)")
    original.doc_string, original.graph.node[2].name = "about", "mlp/act"
    onnx.helper.set_metadata_props(original.graph.node[2], {"origin": "layer 0"})
    model = models.fuse(original)[0]
    (node,) = models.fused_nodes(model)
    assert models.op_types(model) == ["Neg", "Swish", "Add"]
    assert (model.doc_string, node.name, list(node.output)) == ("about", "mlp/act", ["t"])
    assert node.metadata_props == original.graph.node[2].metadata_props
    assert [value.name for value in model.graph.value_info] == ["t"]

"""No op with weights, no convolution and no attention is passed over in the report."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema
from support import models

import glufuse
from glufuse.families import FAMILIES
from glufuse.fusion import other_products
from glufuse.report import text

MS = "com.microsoft"
ROWS, IMAGE = "T[N,64] x", "T[N,8,H,W] x"


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def codes(*shape):
    return np.ones(shape, np.uint8)


def report_of(inputs, body, constants=None, opset=20, functions="", **options):
    signature = f"({inputs}) => (float[] y)"
    model = models.parse(signature, body, constants, opset=opset, functions=functions)
    model.opset_import.extend(onnx.helper.make_opsetid(d, 1) for d in ("other", "ai.onnx.ml"))
    return models.fuse(model, **options)[1]


# The input, the node, its weights, its kind and its multiply-adds for one token or input pixel.
UNFUSED = {
    "weights on the left": ("T[64,N] x", "y = MatMul(w, x)", {"w": floats(9, 64)}, "Linear", 576),
    "a batch of matrices": (ROWS, "y = MatMul(x, w)", {"w": floats(3, 64, 5)}, "Linear", 960),
    "a bias of two axes": (
        "T[64,4] x",
        "y = Gemm<transA=1>(x, w, b)",
        {"w": floats(64, 5), "b": floats(4, 5)},
        "Linear",
        320,
    ),
    "Einsum": (
        ROWS,
        'y = Einsum<equation="nk,khd->nhd">(x, w)',
        {"w": floats(64, 2, 3)},
        "Linear",
        384,
    ),
    "MatMulBnb4": (
        ROWS,
        f"y = {MS}.MatMulBnb4<K=64, N=32, block_size=64, quant_type=1>(x, w, s)",
        {"w": codes(1024), "s": floats(32)},
        "Linear",
        2048,
    ),
    "MatMulNBits of 2 bits": (
        ROWS,
        f"y = {MS}.MatMulNBits<K=64, N=32, block_size=64, bits=2>(x, w, s)",
        {"w": codes(32, 1, 16), "s": floats(32, 1)},
        "Linear",
        2048,
    ),
    "DynamicQuantizeMatMul": (
        ROWS,
        f"y = {MS}.DynamicQuantizeMatMul(x, w, s)",
        {"w": codes(64, 32), "s": floats(1, 32)},
        "Linear",
        2048,
    ),
    "Attention": (
        "T[N,S,64] x",
        f"y = {MS}.Attention<num_heads=4, do_rotary=1>(x, w, b)",
        {"w": floats(64, 192), "b": floats(192)},
        "Attention",
        64 * 192,
    ),
    "two of eight experts": (
        f"{ROWS}, T[N,8] r",
        f'y = {MS}.MoE<k=2, use_sparse_mixer=1>(x, r, up, "", down)',
        {"up": floats(8, 32, 64), "down": floats(8, 64, 32)},
        "MoE",
        2 * 2 * 2048,
    ),
    "four of 32 quantized experts": (
        f"{ROWS}, T[N,32] r",
        f'y = {MS}.QMoE<k=4, expert_weight_bits=4>(x, r, up, s, "", down, s)',
        {"up": codes(32, 64, 32), "down": codes(32, 64, 16), "s": floats(32, 64)},
        "MoE",
        4 * (64 * 64 + 64 * 32),
    ),
    "LSTM": (
        "T[S,N,64] x",
        '"", y = LSTM<hidden_size=8>(x, w, r, b)',
        {"w": floats(1, 32, 64), "r": floats(1, 32, 8), "b": floats(1, 64)},
        "LSTM",
        32 * 72,
    ),
    "Conv": (
        IMAGE,
        "y = Conv<strides=[2,2], group=2>(x, w)",
        {"w": floats(8, 4, 3, 3)},
        "Conv",
        72,
    ),
    "Conv without stored filters": (f"{IMAGE}, T[4,8,1,1] w", "y = Conv(x, w)", {}, "Conv", 32),
    "3-D Conv": ("T[N,8,D,H,W] x", "y = Conv(x, w)", {"w": floats(4, 8, 3, 1, 1)}, "Conv", 96),
    "ConvTranspose": (
        IMAGE,
        "y = ConvTranspose<strides=[2,2]>(x, w)",
        {"w": floats(8, 4, 2, 2)},
        "Conv",
        128,
    ),
    "Conv after a bilinear Resize": (
        IMAGE,
        'r = Resize<mode="linear">(x, "", twice) y = Conv<group=2>(r, w)',
        {"w": floats(8, 4, 1, 1), "twice": np.float32([1, 1, 2, 2])},
        "Conv",
        128,
    ),
    "LinearRegressor": (
        "T[N,2] x",
        "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0]>(x)",
        {},
        "LinearRegressor",
        2,
    ),
    "weights that are chosen at run time": (
        "T[N,1,64] x, int64[N] i",
        "m = Gather(w, i) y = MatMul(x, m)",
        {"w": floats(8, 64, 9)},
        "Linear",
        576,
    ),
    "a Resize by infinity": (
        IMAGE,
        'r = Resize(x, "", scales) y = Conv<group=2>(r, w)',
        {"w": floats(8, 4, 1, 1), "scales": np.float32([1, 1, np.inf, 2])},
        "Conv",
        32,
    ),
    "a mean over three rows": (
        "T[N,3,64] x",
        "m = ReduceMean(x, one) y = MatMul(m, w)",
        {"w": floats(2, 64, 3), "one": [1]},
        "Linear",
        128,
    ),
    "an unknown op": (ROWS, "y = other.Mixer(x, w)", {"w": floats(64, 9)}, "Mixer", 576),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_it_is_listed_and_counted(name):
    inputs, body, constants, kind, multiply_adds = UNFUSED[name]
    report = report_of(inputs, body, constants)
    (place,) = report.left_alone
    assert (place.kind, place.output, place.share) == (kind, "y", 1)
    assert place.multiply_adds == report.multiply_adds == multiply_adds
    assert f"such as a {kind}: {place.reason}" in str(report).splitlines()[0]


def test_each_of_onnx_runtimes_products_has_a_rule():
    counted = other_products.STOCK_OPS | FAMILIES.stock_ops
    names = set()
    for schema in get_all_operator_schema():
        is_product = any(part in schema.name for part in ("MatMul", "Gemm", "Conv", "LSTM", "GRU"))
        if is_product and schema.domain in ("", MS):
            names.add(f"{schema.domain}.{schema.name}".lstrip("."))
    assert len(names) > 25
    without_weights = {"ConvStateReplay", "GemmaRotaryEmbedding", "GRUUnit"}
    assert {name.rpartition(".")[2] for name in names - counted.keys()} <= without_weights


def test_tables_and_small_tensors_are_no_products():
    body = f"r = {MS}.RotaryEmbedding(x, p, c, c) s = other.Scale(r, k) y = MatMul(s, s)"
    constants = {"c": floats(99, 8), "k": floats(4), "p": [0]}
    report = report_of("T[N,16,16] x", body, constants)
    assert (report.left_alone, report.multiply_adds) == ([], 0)


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(x, x) p = Softmax(s) q = Mul(p, x) y = MatMul(q, x)",
        's = Einsum<equation="qd,ke->qk">(x, x) p = Softmax(s) y = MatMul(p, x)',
        "s = MatMul(x, x) t = Sin(s) p = Softmax(t) y = Gemm(p, x)",
    ],
)
def test_a_softmax_between_two_products_is_listed(body):
    (place,) = report_of("T[8,8] x", body).left_alone
    assert (place.kind, place.output, place.code) == ("Attention", "p", "variant")


def test_a_classifiers_softmax_is_not():
    assert not report_of("T[8,8] x", "s = MatMul(x, x) y = Softmax(s)").left_alone


CHAIN = "a = MatMul(u, x) b = MatMul(v, a) c = MatMul(b, w) d = Relu(c) y = MatMul(d, z)"
WEIGHTS = {"u": floats(4, 64), "v": floats(256, 4), "w": floats(8, 32), "z": floats(32, 8)}


def test_the_largest_share_comes_first_and_all_add_up():
    report = report_of("T[64,8] x", CHAIN, WEIGHTS)
    assert [(place.output, place.multiply_adds) for place in report.left_alone] == [
        ("b", 1024),
        ("a", 256),
    ]
    assert report.coverage == 512 / 1792
    assert "Left alone: Linear at b, a (71% of the multiply-adds): its weight" in str(report)


@pytest.mark.parametrize(
    ("options", "code"),
    [({"skip": ["MLP"]}, "skipped"), ({"everywhere": False}, "no_gain"), ({"opset": 9}, "variant")],
)
def test_whatever_keeps_a_site_unfused_it_is_listed_once(options, code):
    report = report_of("T[64,8] x", CHAIN, WEIGHTS, **options)
    places = {place.output: place for place in report.left_alone if place.share}
    assert places["y"].code == code
    assert sum(place.share for place in places.values()) == pytest.approx(1)


def test_what_a_function_holds_is_listed():
    function = '<domain: "local", opset_import: ["": 20]> '
    function += "F (x, w) => (y) { y = Conv<group=2>(x, w) }"
    body, weights = "t = local.F(x, w) y = local.F(t, w)", {"w": floats(8, 4, 1, 2)}
    report = report_of(IMAGE, body, weights, functions=function)
    assert [(place.kind, place.multiply_adds) for place in report.left_alone] == [("Conv", 64)] * 2


def test_a_head_alone_is_nothing_worth_having(tmp_path):
    body = "a = Conv<group=2>(x, w) p = GlobalAveragePool(a) f = Flatten(p) y = MatMul(f, head)"
    weights = {"w": floats(64, 4, 3, 6), "head": floats(64, 2048)}
    onnx.save(models.parse(f"({IMAGE}) => (T[N,2048] y)", body, weights), tmp_path / "model.onnx")
    for source in (tmp_path, tmp_path / "model.onnx"):
        report = glufuse.optimize(source, None, everywhere=True)
        first, _, step, *_ = str(report).splitlines()
        assert first.startswith("Nothing worth having is gained. What is fused is 0.06% of")
        assert (step, report.is_worthwhile) == ("Next: keep using the original.", False)
        assert "register" not in str(report)
    assert "restore" in glufuse.optimize(tmp_path, tmp_path, everywhere=True).next_step


def test_fused_attention_is_worth_having_without_any_weights():
    body = "k = Transpose(x) s = MatMul(x, k) p = Softmax(s) a = MatMul(p, x) y = MatMul(w, a)"
    report = report_of("T[8,8] x", body, {"w": floats(512, 8)})
    assert (report.counts, report.coverage, report.is_worthwhile) == ({"Attention": 1}, 0, True)


@pytest.mark.parametrize(
    ("share", "words"),
    [(0, "0%"), (1e-6, "under 0.01%"), (0.0005, "0.05%"), (0.5, "50%"), (0.996, "over 99%")],
)
def test_no_share_is_rounded_to_what_it_is_not(share, words):
    assert text.percent(share) == words


def test_the_weights_that_a_scan_steps_through_are_listed():
    step = "step (T[N,64] s, T[64,64] m) => (T[N,64] t) { t = MatMul(s, m) }"
    body = f"y = Scan<num_scan_inputs=1, body={step}>(x, w)"
    (place,) = report_of(ROWS, body, {"w": floats(3, 64, 64)}).left_alone
    assert (place.kind, place.output, place.multiply_adds) == ("Linear", "t", 64 * 64)


def test_a_softmax_beside_a_fused_product_is_listed():
    body = "s = MatMul(x, w) p = Softmax(s) y = MatMul(p, x)"
    report = report_of("T[8,8] x", body, {"w": floats(8, 8)})
    assert (report.counts, [place.output for place in report.left_alone]) == ({"Linear": 1}, ["p"])

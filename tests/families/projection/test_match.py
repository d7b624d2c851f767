"""Matching and restoring Linear, and the MLP without a gate."""

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from families.projection.projections import ACTIVATIONS, NORMS, Layer
from support import models

RANDOM = np.random.default_rng(0)
SHAPES = {"w": (6, 10), "w2": (6, 10), "v": (6, 4), "z": (6, 3), "wt": (10, 6), "square": (6, 6)}
SHAPES |= {"bias": (10,), "gain": (6,), "rows": (3, 10), "stack": (2, 6, 10), "vector": (6,)}
CONSTANTS = {name: RANDOM.standard_normal(size).astype("float32") for name, size in SHAPES.items()}
CONSTANTS |= {
    "eighth": 0.125,
    "huge": 1e30,
    "up": 1.5 * 2**23,
    "down": -1.5 * 2**23,
    "two": 2.0,
    "three": 3.0,
    "shift": np.linspace(-1, 1, 6, dtype=np.float32),
    "epsilon": 1e-5,
}
CONSTANTS |= {
    "low": -0.5,
    "high": 1.5,
    "last": [-1],
    "first": [0],
    "cube": [1, 3, 10],
    "flat": [3, 10],
}


def layer_model(body, outputs="T[3,10] y", inputs=""):
    words = set(body.replace(",", " ").replace(")", " ").replace("(", " ").split())
    used = {name: array for name, array in CONSTANTS.items() if name in words}
    return models.parse(f"(T[3,6] x, T[3,10] r{inputs}) => ({outputs})", body, used)


def assert_fuses_to(original, expected, folder, **options):
    """Asserts the op types, and that the kernel, fallback and restored model match the original."""
    model, report = models.fuse(original, **options)
    assert models.op_types(model) == expected
    assert not report.warnings
    feeds = models.draw(original)
    wanted = models.run(original, feeds)
    forms = (model, True), (model, False), (models.restored(model, folder), False)
    for form, plugin in forms:
        models.assert_close(models.run(form, feeds, plugin=plugin), wanted, 1e-5)
    return report


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "y = Gemm<transB=1, alpha=0.3, beta=-2.0>(x, wt, bias)",
        "y = Gemm<beta=0.0>(x, w, bias)",
        "y = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, wt)",
        'y = Einsum<equation="bk,kh->bh">(x, w)',
        'y = Einsum<equation="...k,hk->...h">(x, wt)',
        "p = MatMul(x, w) q = Add(bias, p) y = Mul(q, eighth)",
        "p = MatMul(x, w) q = Div(p, three) y = Add(q, bias)",
        "p = MatMul(x, w) y = Add(r, p)",
        "p = MatMul(x, w) q = com.microsoft.BiasGelu(p, bias) y = Add(q, r)",
        "p = MatMul(x, w) y = com.microsoft.FastGelu(p, bias)",
        "p = MatMul(x, w) y = com.microsoft.QuickGelu<alpha=1.702>(p)",
        *(f"a = Gemm(x, w, bias) {text} y = Add(t, r)" for text in ACTIVATIONS.values()),
        *(f"{text} y = MatMul(n, w)" for text in NORMS.values()),
    ],
)
def test_one_linear(body, tmp_path):
    assert_fuses_to(layer_model(body), ["Linear"], tmp_path)


@pytest.mark.parametrize(
    ("body", "outputs", "rest"),
    [
        ("p = MatMul(x, w) y = Add(p, rows)", "", ["Add"]),
        ("p = MatMul(x, w) y = Div(three, p)", "", ["Div"]),
        ("p = MatMul(x, w) y = Mul(p, huge)", "", ["Mul"]),
        ("p = MatMul(x, w) y = Mul(p, bias)", "", ["Mul"]),
        ("p = MatMul(x, w) q = Add(p, up) y = Add(q, down)", "", ["Add"]),
        ("p = MatMul(x, w) y = Add(p, p)", "", ["Add"]),
        ("p = MatMul(x, w) y = Add(p, bias)", ", T[3,10] p", ["Add"]),
        ("p = MatMul(x, w) y = Relu(p)", ", T[3,10] p", ["Relu"]),
        ("p = MatMul(x, w) q = Relu(p) y = Add(q, p)", "", ["Relu", "Add"]),
        ("p = MatMul(x, w) q = Add(p, r) y = Relu(q)", "", ["Relu"]),
        ("p = MatMul(x, w) q = Tanh(p) y = Add(q, r)", "", ["Tanh", "Add"]),
    ],
)
def test_what_is_no_epilogue_stays_outside(body, outputs, rest, tmp_path):
    assert_fuses_to(layer_model(body, "T[3,10] y" + outputs), ["Linear", *rest], tmp_path)


@pytest.mark.parametrize(
    ("body", "outputs", "code"),
    [
        ("y = MatMul(x, stack)", "T[2,3,10] y", "shape"),
        ("y = MatMul(x, vector)", "T[3] y", "shape"),
        ("n = Transpose(x) y = Gemm<transA=1>(n, w)", "T[3,10] y", "shape"),
        ("y = Gemm(x, w, r)", "T[3,10] y", "not_constant"),
        ("y = Gemm<beta=0.0>(x, w, r)", "T[3,10] y", "not_constant"),
        ("n = Neg(w) y = MatMul(x, n)", "T[3,10] y", "not_constant"),
        ("y = MatMul(square, w)", "T[6,10] y", "no_gain"),
        ("y = MatMul(x, w)", "T[3,10] y", "no_gain"),
        ('y = Einsum<equation="bk,kh->hb">(x, w)', "T[10,3] y", "variant"),
        ("n = Transpose(r) y = MatMul(n, x)", "T[10,6] y", None),
    ],
)
def test_products_that_are_left_alone(body, outputs, code):
    report = models.fuse(layer_model(body, outputs), everywhere=False)[1]
    assert not report.sites
    assert [near.code for near in report.left_alone] == [code] * bool(code)


def test_projections_of_one_input_share_a_node(tmp_path):
    body = "a = MatMul(x, w) n = Neg(a) b = Gemm(x, w2, bias) c = MatMul(x, v) d = MatMul(x, z)"
    original = layer_model(body, "T[3,10] n, T[3,10] b, T[3,4] c, T[3,3] d")
    assert_fuses_to(original, ["Linear3", "Neg", "Linear"], tmp_path)


def test_a_projection_may_read_what_its_sibling_gives(tmp_path):
    original = layer_model("a = MatMul(x, w) n = Neg(a) b = MatMul(x, w2) y = Add(b, n)")
    assert_fuses_to(original, ["Linear", "Neg", "Linear"], tmp_path)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (NORMS["op"], ", T[3,6] n"),
        (NORMS["formula"], ", T[3,1] root"),
        (NORMS["formula"].replace("q, last", "q, first"), ""),
        (NORMS["formula"].replace("x, two", "x, epsilon").replace("Pow", "Max"), ""),
        (NORMS["op"].replace("ion(", "ion<axis=0>(").replace("gain", "x"), ""),
        ("n = LayerNormalization<stash_type=11>(x, gain)", ""),
    ],
)
def test_other_normalizations_stay_outside(body, outputs, tmp_path):
    original = layer_model(f"{body} y = MatMul(n, w)", "T[3,10] y" + outputs)
    assert_fuses_to(original, [*models.op_types(original)[:-1], "Linear"], tmp_path)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("storage", [{}, {"block_size": 32, "zero_points": True}], ids=str)
def test_an_mlp_without_a_gate(activation, storage, tmp_path):
    layer = Layer(40, (70,), activation, 40, "op", residual=True, biased=True, **storage)
    report = assert_fuses_to(layer.model(), ["MLPQZ" if storage else "MLP"], tmp_path)
    assert report.counts == {"MLP": 1}


def test_an_mlp_whose_hidden_layer_is_reshaped_and_measured(tmp_path):
    """GPT-2's Conv1D layers are exported in this form."""
    body = "p = Gemm(x, w, bias) a = Reshape(p, cube) h = Relu(a) s = Shape(h)"
    original = layer_model(body + " k = Reshape(h, flat) y = Gemm(k, wt)", "T[3,6] y, int64[3] s")
    model = models.fuse(original)[0]
    assert models.fused_types(model) == ["MLP"]
    models.assert_same_results(original, model)


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (["MLP"], ["MatMul", "Swish", "MatMul", "Linear"]),
        (["Linear"], ["MLP", "MatMul"]),
        (["Swish"], ["Linear", "Sigmoid", "Mul", "Linear", "Linear"]),
    ],
)
def test_skipping(skip, expected, tmp_path):
    body = "a = MatMul(x, w) s = Sigmoid(a) h = Mul(a, s) k = MatMul(h, wt) y = MatMul(k, w2)"
    assert_fuses_to(layer_model(body), expected, tmp_path, skip=skip)


def test_a_weight_is_stored_once_for_all_its_readers(tmp_path):
    body = "a = MatMul(x, square) n = Neg(a) b = MatMul(n, square) h = Relu(b)"
    original = layer_model(body + " y = MatMul(h, square)", "T[3,6] y")
    assert_fuses_to(original, ["Linear", "Neg", "MLP"], tmp_path)
    model = models.fuse(original)[0]
    for form in (model, models.restored(model, tmp_path)):
        assert len([tensor for tensor in form.graph.initializer if tensor.dims]) == 1


@pytest.mark.parametrize("rank", [0, 4])
def test_adapters_given_as_inputs_work_beside_a_fused_weight(rank):
    """Olive writes LoRA in this form: each adapter is an input whose default is empty."""
    body = "p = MatMul(x, w) l = MatMul(x, lora_a) m = MatMul(l, lora_b) y = Add(p, m)"
    original = layer_model(body, inputs=", T[6,R] lora_a, T[R,10] lora_b")
    for name, shape in (("lora_a", (6, 0)), ("lora_b", (0, 10))):
        original.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape, "f"), name))
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["MatMul", "MatMul", "Linear"]
    feeds = models.draw(original)
    if rank:
        feeds |= {"lora_a": RANDOM.random((6, rank), "f"), "lora_b": RANDOM.random((rank, 10), "f")}
    models.assert_same_results(original, model, feeds)


def test_an_adapter_inside_a_gated_mlp_leaves_its_parts_fused():
    block = Block()
    block.body = block.body.replace(" a = MatMul(x, a_weight) ", " p = MatMul(x, a_weight) ")
    block.body = block.body.replace(" b = ", " l = MatMul(x, lora) a = Add(p, l) b = ")
    block.signature = block.signature.replace(" x)", " x, T[24,72] lora)")
    model, report = models.fuse(block.model())
    assert report.counts == {"Linear": 3, "SwiGLU": 1}
    models.assert_same_results(block.model(), model)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_models(dtype):
    layer = Layer(widths=(40, 7), biased=True, dtype=dtype)
    model = models.fuse(layer.model())[0]
    assert [name[:7] for name in models.fused_types(model)] == ["Linear2"]
    (x,) = layer.operands(5)
    expected = [result.astype(dtype) for result in layer.exact(x)]
    for plugin in (True, False):
        actual = models.run(model, {"x": x}, plugin=plugin)
        models.assert_close(actual, expected, models.TOLERANCE[dtype])


def test_a_budget_too_small_for_a_linear_leaves_it_alone():
    report = models.fuse(Layer().model(), workspace_budget=255)[1]
    assert [near.code for near in report.left_alone] == ["budget"]


def test_weights_that_cannot_be_rounded_stay_wide_with_a_note():
    layer = Layer()
    layer.constants["a_weight"][0, 0] = 1e6
    (site,) = models.fuse(layer.model(), weights="float16")[1].sites
    assert site.weights == "float32"
    assert "does not fit float16" in site.note


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Layer(384, (384,), biased=True), None),
        (Layer(576, (576,), residual=True), None),
        (Layer(576, (576, 192, 192)), None),
        (Layer(768, (2304,)), None),
        (Layer(384, (1536,), "GELU", 384), None),
        (Layer(64, (64,), block_size=32, level=4), None),
        (Layer(384, (384,)), "nothing around it"),
        (Layer(2000, (5,), biased=True), "too narrow"),
        (Layer(2000, (5,), block_size=32, level=4), "too narrow"),
        (Layer(15, (64,), block_size=32, level=4), "too shallow"),
        (Layer(5000, (96,), "GELU", 96), "among threads"),
        (Layer(4, (4096,), "GELU", biased=True), "too shallow"),
    ],
)
def test_by_default_only_where_it_pays(layer, reason):
    report = models.fuse(among_other_weights(layer.model()), everywhere=False)[1]
    assert len(report.sites) == (reason is None)
    assert (reason or "") in models.reasons(report)


def among_other_weights(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1 << 19, "f4"), "others"))
    model.graph.node.append(onnx.helper.make_node("Abs", ["others"], ["rest"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("rest", 1, [1 << 19]))
    return model


def test_text_among_the_constants_is_no_obstacle():
    model = Layer(768, (768,), biased=True).model()
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["words"], value_strings=["é"]))
    model.graph.node.append(onnx.helper.make_node("Size", ["words"], ["count"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("count", 7, []))
    assert models.fuse(model, everywhere=False)[1].sites


def test_a_model_that_stays_in_the_cache_keeps_its_float_products():
    report = models.fuse(Layer(384, (384,), biased=True).model(), everywhere=False)[1]
    assert not report.sites
    assert "stays in the cache" in models.reasons(report)


@pytest.mark.parametrize("norm", ["", "op"])
def test_the_fallback_after_two_casts_that_cancel(norm):
    layer = Layer(32, (32,), norm=norm, residual=True)
    casts = "wide = Cast<to=11>(given) x = Cast<to=1>(wide) r = Cast<to=1>(wide) "
    original = models.parse("(T[N,32] given) => (T[N,32] y)", casts + layer.body, layer.constants)
    fused, x = models.fuse(original)[0], layer.operands(3)[0]
    assert (
        models.error(*models.run(fused, {"given": x}, optimized=False), *layer.exact(x, x)) < 1e-5
    )


def test_a_cheap_activation_does_not_split_a_group(tmp_path):
    body = "p = MatMul(x, w) s = Sigmoid(p) q = MatMul(x, w2) y = Mul(s, q)"
    assert_fuses_to(layer_model(body), ["Linear2", "Sigmoid", "Mul"], tmp_path)

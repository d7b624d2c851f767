"""`precision="int16"`: what it changes, what it says, and what stays in float."""

import json

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from families.projection.projections import Layer, embedding_model
from support import cli, models

import glufuse

SIZES = (256, 512, 256)


def lowered(original, **options):
    return models.fuse(original, precision="int16", **options)


def weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def test_it_is_never_on_by_default():
    model, report = models.fuse(Block(SIZES).model())
    assert (models.fused_types(model), report.precision) == (["GatedMLP"], None)


def test_it_halves_the_weights_and_states_the_error():
    block = Block(SIZES)
    model, report = lowered(block.model(), everywhere=False)
    assert [(site.op, site.weights) for site in report.sites] == [("MLP_1", "int16, rounded")]
    assert weight_bytes(model) < 0.51 * weight_bytes(block.model())
    x = block.rows(27)
    error = models.error(*models.run(model, {"x": x}, plugin=True), block.exact(x))
    assert report.precision == "int16"
    assert 1e-5 < error / 3 < report.rounding_error < 3 * error < 3e-3


@pytest.mark.parametrize("opset", [11, 20])
def test_the_fallback_and_restore_use_the_rounded_weights_in_float(opset, tmp_path):
    layer = Layer(130, (33,), opset=opset)
    model = lowered(layer.model())[0]
    onnx.checker.check_model(model, full_check=True)
    back = models.restored(model, tmp_path)
    assert models.op_types(back) == ["MatMul"]
    rounded = onnx.numpy_helper.to_array(back.graph.initializer[0])
    assert 1e-6 < np.abs(rounded - layer.matrices["a"]).max() < 2e-5
    (x,) = layer.operands(5)
    for form in (model, back):
        assert models.error(*models.run(form, {"x": x}), x.astype(float) @ rounded) < 1e-6


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_models(dtype):
    block = Block(dtype=dtype)
    model, x = lowered(block.model())[0], block.rows(5)
    assert models.fused_types(model) == ["GatedMLPI16"]
    for plugin in (False, True):
        (actual,) = models.run(model, {"x": x}, plugin=plugin)
        assert models.error(actual, block.exact(x)) < models.TOLERANCE[dtype]


def test_a_tied_table_is_stored_once(tmp_path):
    original = embedding_model("transposed", 96, 128, exact_in="float32")
    model = lowered(original)[0]
    assert models.op_types(model) == ["TiedEmbeddingI16", "Neg", "LinearI16"]
    assert weight_bytes(model) < 0.52 * weight_bytes(original)
    models.assert_same_results(original, model, {"i": np.array([0, 95, -3])}, 1e-3)
    assert weight_bytes(models.restored(model, tmp_path)) == weight_bytes(original)


@pytest.mark.parametrize("storage", [{"block_size": 32}, {"dequantized": "signed", "bits": 8}])
def test_quantized_weights_are_left_as_they_are(storage):
    original = Block(**storage).model()
    model, report = lowered(original)
    assert (model, report.precision) == (models.fuse(original)[0], None)


@pytest.mark.parametrize(
    ("where", "value", "reason"),
    [
        ((3, 5), np.inf, "huge or not finite"),
        ((3, 5), np.nan, "huge or not finite"),
        ((3, 5), 1e35, "huge or not finite"),
        ((3, 5), 1e4, "too wide a range"),
        (3, -1e4, "too wide a range"),
        (..., 1e-36, "too wide a range"),
    ],
)
def test_weights_that_do_not_fit_stay_in_float(where, value, reason):
    layer = Layer(140, (40,))
    layer.constants["a_weight"][where] = value
    model, report = lowered(layer.model())
    assert model == models.fuse(layer.model())[0]
    (site,) = report.sites
    assert site.note.startswith("stays in float")
    assert reason in site.note
    assert report.precision is None


def test_large_and_dead_columns_fit():
    layer = Layer(140, (40,))
    layer.constants["a_weight"][:, :3] *= np.float32([1e6, 1e-33, 0])
    assert models.op_types(lowered(layer.model())[0]) == ["LinearI16"]


def test_a_site_whose_measured_error_is_large_stays_in_float():
    """One channel is huge after the normalization, and its weights make up for that."""
    layer = Layer(128, (40,), norm="op")
    layer.constants["gain"][0] = 3e4
    layer.constants["a_weight"][0] /= 3e4
    layer.body += " b = MatMul(x, other)"
    layer.constants["other"] = np.ones((128, 8), np.float32)
    layer.signature = "(T[N,128] x) => (T[N,40] a, T[N,8] b)"
    model, report = lowered(layer.model())
    assert models.op_types(model) == ["Linear", "LinearI16"]
    assert "would move its results" in report.sites[0].note
    assert report.rounding_error < 1e-3
    assert not report.warnings


def test_results_near_the_bend_of_a_relu_pass_the_check():
    for seed in range(4):
        model, report = lowered(Layer(32, (16384,), "ReLU", seed=seed).model())
        assert (models.fused_types(model), report.warnings) == (["LinearI16"], [])


def test_a_model_that_is_already_fused_gets_a_warning(tmp_path):
    onnx.save(models.fuse(Block().model())[0], tmp_path / "fused.onnx")
    (warning,) = glufuse.optimize(tmp_path / "fused.onnx", None, precision="int16").warnings
    assert "restore" in warning


def test_the_commands(tmp_path):
    source, out = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(Block(SIZES).model(), source)
    assert "results change" in cli.glufuse("optimize", source, out, "--precision", "int16").stdout
    facts = json.loads(cli.glufuse("inspect", source, "--precision", "int16", "--json").stdout)
    assert facts["precision"] == "int16"
    assert cli.glufuse("verify", source, out).returncode == 0
    assert cli.glufuse("verify", source, out, "--tolerance", "1e-5").returncode == 1
    onnx.save(Block(SIZES, seed=1).model(), source)
    assert cli.glufuse("verify", source, out).returncode == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["int8"], "not 'int8'"), ([""], "not ''"), (["int16", "--weights", "float16"], "choose one")],
)
def test_bad_options(flags, cause, tmp_path):
    onnx.save(Block().model(), tmp_path / "in.onnx")
    result = cli.glufuse(
        "optimize", tmp_path / "in.onnx", tmp_path / "out.onnx", "--precision", *flags
    )
    cli.assert_error(result, cause)
    assert not (tmp_path / "out.onnx").exists()


def test_a_session():
    block = Block(SIZES)
    source, x = block.model().SerializeToString(), block.rows(3)
    session = glufuse.InferenceSession(source, precision="int16")
    assert session.report.precision == "int16"
    assert 1e-5 < models.error(*session.run(None, {"x": x}), block.exact(x)) < 1e-3
    with pytest.raises(glufuse.GlufuseError, match="the only precision"):
        glufuse.InferenceSession(source, precision="int4")

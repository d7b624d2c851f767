"""`accuracy_level=4` rounds the activations of every product with quantized weights."""

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from families.projection.projections import Layer
from support import cli, models

import glufuse
from glufuse import library

SIZES = (64, 96, 64)


def levels(model):
    stated = (models.attributes(node).get("accuracy_level") for node in model.graph.node)
    return [level for level in stated if level is not None]


def test_it_gives_what_the_attribute_gives():
    block = Block(SIZES, block_size=32)
    raised, report = models.fuse(block.model(), accuracy_level=4)
    stated, other = models.fuse(Block(SIZES, block_size=32, level=4).model(), accuracy_level=4)
    feeds = {"x": block.rows(27)}
    (actual,) = models.run(raised, feeds, plugin=True)
    np.testing.assert_array_equal(actual, *models.run(stated, feeds, plugin=True))
    assert report.accuracy_level == 4 and report.lossless
    assert 1 / 4 < report.activation_error / models.error(actual, block.exact(feeds["x"])) < 4
    assert f"results change by up to {report.activation_error:.1e}" in str(report)
    assert (other.accuracy_level, other.activation_error) == (None, None)
    assert "results change" not in str(other)


@pytest.mark.parametrize("storage", [{"bits": 8}, {"block_size": 16}])
def test_dequantized_weights(storage, tmp_path):
    layer = Layer(64, (40,), dequantized="signed", transposed=True, **storage)
    model, report = models.fuse(layer.model(), accuracy_level=4)
    (x,) = layer.operands(5)
    assert levels(model) == [4] and report.activation_error
    assert 1e-4 < models.error(*models.run(model, {"x": x}, plugin=True), *layer.exact(x)) < 2e-2
    # The restored model has no level, so `restore` has nothing to warn of.
    onnx.save(model, tmp_path / "model.onnx")
    assert not cli.as_json("restore", tmp_path / "model.onnx", tmp_path / "back.onnx")["warnings"]


def test_nodes_that_stay_unfused_get_it_too():
    original = Block(SIZES, block_size=32).model()
    model, report = models.fuse(
        original, accuracy_level=4, skip=["MLP", "Linear", "SwiGLU", "Swish"]
    )
    assert levels(model) == [4] * 3 and report.has_changed
    assert "so results change" in str(report)


@pytest.mark.parametrize("storage", [{}, {"block_size": 32, "zero_points": "float"}])
def test_other_weights_stay_in_float(storage):
    block = Block(SIZES, **storage)
    model, report = models.fuse(block.model(), accuracy_level=4)
    assert report.accuracy_level is None and 4 not in levels(model)
    assert report.warnings == ["the model has no product that accuracy level 4 applies to"]
    assert not models.fuse(model, accuracy_level=4)[1].has_changed


def test_an_unfused_dequantizer_is_named():
    original = Layer(64, (40,), dequantized="signed", bits=8).model()
    (warning,) = models.fuse(original, accuracy_level=4, skip=["Linear"])[1].warnings
    assert "1 unfused DequantizeLinear" in warning


def test_an_optimized_model_is_fused_again():
    fused = models.fuse(Block(SIZES, block_size=32).model())[0]
    model, report = models.fuse(fused, accuracy_level=4)
    assert levels(model) == [4] and report.activation_error
    assert models.fuse(model, accuracy_level=4)[0] == model


def test_a_session_option_overrules_it(tmp_path):
    block = Block((256, 512, 256), block_size=32)
    onnx.save(block.model(), path := tmp_path / "model.onnx")
    x, errors = block.rows(9), []
    for entry in (None, "session.disable_prepacking"):
        options = library.session_options(plugin=False)
        if entry:
            options.add_session_config_entry(entry, "1")
        session = glufuse.InferenceSession(path, options, accuracy_level=4, cache_dir=tmp_path)
        errors.append(models.error(session.run(None, {"x": x})[0], block.exact(x)))
    assert errors[0] > 1e-3 and errors[1] < 1e-5


def test_the_commands(tmp_path):
    source, fused, back = (tmp_path / f"{name}.onnx" for name in ("in", "fused", "back"))
    onnx.save(Block(SIZES, block_size=32).model(), source)
    report = cli.as_json("optimize", source, fused, "--accuracy-level", "4", "--everywhere")
    assert report["accuracy_level"] == 4 and 1e-3 < report["activation_error"] < 5e-2
    assert 1e-3 < cli.as_json("verify", source, fused)["outputs"][0]["error"] < 5e-2
    assert "stay at accuracy level 4" in cli.glufuse("restore", fused, back).stdout
    assert cli.as_json("verify", source, back)["passed"]
    cli.assert_error(cli.glufuse("inspect", source, "--accuracy-level", "2"), "is 4, not 2")


@pytest.mark.parametrize("sizes", [(64, (8,)), (8, (64,))])
def test_a_dequantizer_is_fused_even_where_that_would_not_pay(sizes):
    original = Layer(*sizes, dequantized="signed", bits=8, transposed=True).model()
    assert not models.fuse(original, everywhere=False)[1].sites
    model, report = models.fuse(original, everywhere=False, accuracy_level=4)
    assert levels(model) == [4] and not report.warnings

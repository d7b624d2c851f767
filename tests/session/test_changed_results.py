"""An option that changes ONNX Runtime's results gives the same on every route, or an error."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from families.activation import gates
from families.attention.attention import GroupQuery
from families.projection.projections import Layer
from support import models

import glufuse
from glufuse import GlufuseError, session_options
from glufuse.families import FAMILIES
from glufuse.session.caller_options import CallerOptions
from glufuse.session_options import OPTIMIZATION_LEVEL, OPTIONS, Effect

RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))
VALUES = {
    "session.gqa_value_layout": "BNHS",
    session_options.DISABLED_OPTIMIZERS: "QDQSelectorActionTransformer",
    OPTIMIZATION_LEVEL: "ORT_ENABLE_BASIC",
}
NBITS = Layer(1024, (512,), activation="ReLU", block_size=32, level=4)
DEQUANTIZED = Layer(1024, (512,), activation="ReLU", block_size=32, dequantized="signed")
each_option = pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)


def value_of(option):
    return VALUES.get(option.name, "1")


def options_with(option, *, library=False):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if option.name == OPTIMIZATION_LEVEL:
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, value_of(option))
    else:
        options.add_session_config_entry(option.name, value_of(option))
    if library:
        options.register_custom_ops_library(glufuse.library_path())
    return options


def cases(option):
    """Models that it changes, their feeds, and their results under it."""
    pairs = [(GroupQuery().model(), GroupQuery().feeds(1, [16], 16))]
    if option.effect in (Effect.FLOAT_ACTIVATIONS, Effect.FLOAT_BEFORE_DEQUANTIZER):
        layers = (
            (DEQUANTIZED, NBITS) if option.effect is Effect.FLOAT_ACTIVATIONS else [DEQUANTIZED]
        )
        pairs = [(layer.model(), {"x": layer.operands(300)[0]}) for layer in layers]
    if option.effect is Effect.APPROXIMATE_GELU:
        originals = gates.glu_model("GeGLU"), Layer(64, (64,), activation="GELU").model()
        pairs = [(original, models.draw(original)) for original in originals]
    for original, feeds in pairs:
        stock = ort.InferenceSession(original.SerializeToString(), options_with(option))
        yield original, feeds, stock.run(None, feeds)


@each_option
@pytest.mark.parametrize("is_optimized", [False, True])
def test_our_session(option, is_optimized, tmp_path):
    for original, feeds, expected in cases(option):
        source = (models.fuse(original)[0] if is_optimized else original).SerializeToString()
        glufuse.InferenceSession(source, cache_dir=tmp_path)
        for _ in range(2):  # the second comes from the cache
            session = glufuse.InferenceSession(source, options_with(option), cache_dir=tmp_path)
            models.assert_close(session.run(None, feeds), expected, 1e-5)
            assert session.report.sites or bool(FAMILIES.kinds_skipped_for({option.effect: ""}))


@pytest.mark.skipif(RELEASE < (1, 24), reason="a kernel cannot read the options")
@pytest.mark.parametrize(
    "option", [o for o in OPTIONS if o.name != OPTIMIZATION_LEVEL], ids=lambda option: option.name
)
def test_the_library_alone(option):
    for original, feeds, expected in cases(option):
        fused = models.fuse(original)[0]
        del fused.functions[:]
        arguments = fused.SerializeToString(), options_with(option, library=True)
        if FAMILIES.kinds_skipped_for({option.effect: ""}):
            with pytest.raises(Exception, match=f"session option {option.name}"):
                ort.InferenceSession(*arguments)
        else:
            models.assert_close(ort.InferenceSession(*arguments).run(None, feeds), expected, 1e-5)


@pytest.mark.skipif(RELEASE < (1, 24), reason="a kernel cannot read the options")
def test_a_plan_for_one_row_has_no_room_for_floats():
    fused = models.fuse(NBITS.model(), dims={"N": 1})[0].SerializeToString()
    with pytest.raises(Exception, match=f"too small for the session option {OPTIONS[0].name}"):
        ort.InferenceSession(fused, options_with(OPTIONS[0], library=True))


@each_option
@pytest.mark.parametrize("is_optimized", [False, True])
def test_genai_configuration(option, is_optimized, tmp_path):
    """The result needs no help from the options to compute as they ask."""
    decoder = {"filename": "model.onnx", "session_options": {option.name: value_of(option)}}
    for original, feeds, expected in cases(option):
        (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
        onnx.save(models.fuse(original)[0] if is_optimized else original, tmp_path / "model.onnx")
        glufuse.optimize(tmp_path, tmp_path, everywhere=True)
        is_skipped = bool(FAMILIES.kinds_skipped_for({option.effect: ""}))
        options = options_with(option) if is_skipped else ort.SessionOptions()
        options.register_custom_ops_library(glufuse.library_path())
        session = ort.InferenceSession(tmp_path / "model.onnx", options)
        models.assert_close(session.run(None, feeds), expected, 1e-5)


def replacing(name, array):
    options = ort.SessionOptions()
    options.add_initializer(name, value := ort.OrtValue.ortvalue_from_numpy(array))
    return options, value  # which has to outlive the session


@pytest.mark.parametrize("name", ["w", "shared"])
def test_a_weight_inside_a_fused_node_cannot_be_replaced(name, tmp_path):
    """The shared one is still there, but its product has a packed copy."""
    weights = dict.fromkeys(("w", "shared", "outside"), np.eye(32, dtype="f4"))
    body = "a = MatMul(x, w) b = MatMul(a, shared) c = Sub(b, shared) y = Sub(c, outside)"
    fused = models.fuse(models.parse("(T[32,32] x) => (T[32,32] y)", body, weights))[0]
    ones = np.ones((32, 32), "f4")
    for cache in (None, tmp_path, tmp_path):
        glufuse.InferenceSession(fused.SerializeToString(), cache_dir=cache)
        options, _kept = replacing(name, ones)
        with pytest.raises(GlufuseError, match=f"add_initializer cannot replace '{name}'"):
            glufuse.InferenceSession(fused.SerializeToString(), options, cache_dir=cache)
    options, _kept = replacing("outside", ones)
    with warnings.catch_warnings(action="ignore"):
        session = glufuse.InferenceSession(fused.SerializeToString(), options)
    np.testing.assert_array_equal(session.run(None, {"x": ones})[0], -np.eye(32))


@pytest.mark.parametrize("route", ["another provider", "ep.context_enable", "session.compile_only"])
def test_a_replaced_weight_is_noticed_where_nothing_is_fused_anew(route, tmp_path, monkeypatch):
    ones = np.ones((32, 32), "f4")
    model = models.parse("(T[32,32] x) => (T[32,32] y)", "y = MatMul(x, w)", {"w": ones})
    options, _kept = replacing("w", ones)
    if route == "another provider":
        monkeypatch.setattr(CallerOptions, "runs_on_cpu", lambda *_: False)
    else:
        options.add_session_config_entry(route, "1")
        options.add_session_config_entry("ep.context_file_path", str(tmp_path / "compiled.onnx"))
    with pytest.raises(GlufuseError, match="add_initializer cannot replace 'w'"):
        glufuse.InferenceSession(models.fuse(model)[0].SerializeToString(), options)
    assert route == "another provider" or options.get_session_config_entry(route) == "1"
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_be_optimized_again_names_the_option():
    fused = models.fuse(NBITS.model())[0]
    del fused.functions[:]
    with pytest.raises(GlufuseError, match=OPTIONS[0].name):
        glufuse.InferenceSession(fused.SerializeToString(), options_with(OPTIONS[0]))


def test_external_initializers_are_refused_for_an_optimized_model():
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.ones(3, "f4"))
    options.add_external_initializers(["a_weight"], [value])
    with pytest.raises(GlufuseError, match="add_external_initializers cannot"):
        glufuse.InferenceSession(models.fuse(NBITS.model())[0].SerializeToString(), options)


def test_onnx_runtime_may_save_over_an_optimized_model(tmp_path):
    layer, path, options = Layer(), tmp_path / "model.onnx", ort.SessionOptions()
    onnx.save(models.fuse(layer.model())[0], path)
    options.optimized_model_filepath = str(path)
    with pytest.warns(UserWarning, match="without their functions"):
        glufuse.InferenceSession(path, options)
    (x,) = layer.operands(2)
    assert models.error(*models.run(onnx.load(path), {"x": x}), *layer.exact(x)) < 1e-5


@pytest.mark.parametrize("target", ["sub", "sub/model.onnx"])
def test_a_configuration_in_a_folder_above(target, tmp_path):
    options = {"config_entries": {"optimization.enable_gelu_approximation": "1"}}
    decoder = {"filename": "sub/model.onnx", "session_options": options}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
    (tmp_path / "sub").mkdir()
    onnx.save(gates.glu_model("GeGLU"), tmp_path / "sub/model.onnx")
    assert not glufuse.optimize(tmp_path / target, tmp_path / target).sites

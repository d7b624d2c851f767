"""The check passes every right fusion, and leaves only a failing site alone."""

import dataclasses
import tracemalloc

import numpy as np
import onnx
import pytest
from families.activation import gates
from families.projection.blocks import Block
from support import models

import glufuse
from glufuse import GlufuseError
from glufuse.families.activation import spellings, table
from glufuse.families.projection import match_mlp


def assert_passes(model, counts, **options):
    fused, report = models.fuse(model, **options)
    assert (report.counts, report.warnings) == (counts, [])
    return fused


def chain(step, count, constants):
    body = " ".join(step.replace("#", str(n)).replace("NEXT", f"x{n + 1}") for n in range(count))
    return models.parse(f"(T[N,8] x0) => (T[N,8] x{count})", body, constants)


def test_identical_sites_share_a_check():
    step = "z# = Mul(x#, k#) s# = Sigmoid(z#) NEXT = Mul(x#, s#)"
    report = models.fuse(chain(step, 6, {f"k{n}": 1.0 + n % 2 for n in range(6)}))[1]
    assert (len(report.sites), report.checks) == (6, 2)


def test_each_block_is_checked_with_its_own_weights():
    step = "a# = MatMul(x#, g#) b# = MatMul(x#, u#) r# = Relu(a#)"
    step += " h# = Mul(r#, b#) NEXT = MatMul(h#, d#)"
    random = np.random.default_rng(0)
    weights = {f"{w}{n}": random.random((8, 8), np.float32) for w in "gud" for n in range(3)}
    assert models.fuse(chain(step, 3, weights))[1].checks == 3


def test_a_failing_site_is_left_alone_and_the_rest_is_fused(monkeypatch, tmp_path):
    monkeypatch.setitem(spellings.ACTIVATION_OPS, "Gelu", spellings._plain(table.TANH_GELU))
    body = "t = Gelu(a) h = Mul(t, b) s = Sigmoid(h) y = Mul(h, s)"
    original = models.parse("(T[N,9] a, T[N,9] b) => (T[N,9] y)", body)
    onnx.save(original, path := tmp_path / "model.onnx")
    report = glufuse.optimize(path, path)
    assert models.op_types(onnx.load(path)) == ["Gelu", "Mul", "Swish"]
    assert models.reasons(report) == "GeGLU: it did not pass the check"
    (warning,) = report.warnings
    assert warning.startswith("the GeGLU at 'h' is left alone: its kernel differs")
    models.assert_same_results(original, onnx.load(path))


def test_a_failing_mlp_leaves_its_parts_to_be_fused(monkeypatch):
    monkeypatch.setattr(
        match_mlp, "ups_of", lambda *given, right=match_mlp.ups_of: right(*given)[::-1]
    )
    model, report = models.fuse(Block().model())
    assert (report.counts, len(report.warnings)) == ({"SwiGLU": 1, "Linear": 2}, 1)
    models.assert_same_results(Block().model(), model)


def test_a_wrong_function_that_the_model_brings_is_not_called():
    function = ' <domain: "glufuse", opset_import: ["": 20]> ReGLU (a, b) => (y) { y = Mul(a, b) }'
    model = models.parse(
        "(T[N] a, T[N] b) => (T[N] h)", gates.SPELLINGS["ReGLU"], functions=function
    )
    report = models.fuse(model)[1]
    assert not report.sites
    assert "its fallback differs" in report.warnings[0]


def test_a_library_that_does_not_load_is_an_error(monkeypatch):
    monkeypatch.setenv("GLUFUSE_ISA", "mmx")
    with pytest.raises(GlufuseError, match=r"cannot load the library: .*GLUFUSE_ISA"):
        models.fuse(gates.swish_model())


@pytest.mark.parametrize("dtype", models.FLOATS)
@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("r = Relu(x) y = Mul(r, r)", "ReGLU"),
        ("r = Gelu(x) y = Mul(r, r)", "GeGLU"),
        ("z = Mul(x, k) s = Sigmoid(z) t = Mul(x, s) y = Mul(t, z)", "SwiGLU"),
        ("r = Relu(x) v = Exp(x) y = Mul(r, v)", "ReGLU"),
        ("r = Relu(x) y = Mul(r, c)", "ReGLU"),
        ("r = Relu(c) y = Mul(r, x)", "ReGLU"),
        ("z = Mul(c, k) s = Sigmoid(z) t = Mul(c, s) y = Add(t, x)", "Swish"),
    ],
)
def test_operands_that_are_derived_or_constant(body, kind, dtype):
    constants = {"k": 1.5, "c": np.array([-2, -0.5, 1, 3], dtype)}
    original = models.parse("(T[4] x) => (T[4] y)", body, constants, dtype=dtype)
    model = assert_passes(original, {kind: 1})
    if dtype != "bfloat16":
        models.assert_same_results(original, model, tolerance=models.TOLERANCE[dtype])


def test_a_squared_relu_saves_nothing():
    original = models.parse("(T[N] x) => (T[N] y)", "r = Relu(x) y = Mul(r, r)")
    assert "no work would be saved" in models.reasons(models.fuse(original, everywhere=False)[1])


FORMS = [
    Block((64, 256, 48), biased=True),
    Block((64, 256, 48), biased=True, dtype="float16"),
    Block((64, 256, 48), biased=True, dtype="bfloat16"),
    Block((64, 256, 48), biased=True, block_size=32),
    Block((64, 256, 48), biased=True, block_size=32, level=4),
    Block((128, 256, 48), biased=True, block_size=128, zero_points=True, level=4),
]


def scale_floats(block, projection, factor, columns=slice(None)):
    if block.block_size:
        block.constants[f"{projection}_scales"][columns] *= factor
    else:
        block.constants[f"{projection}_weight"][:, columns] *= factor


def mostly_off(block):
    block.constants["a_bias"][:] = -5.5
    block.constants["y_bias"][:] = 0


def one_large_unit(block):
    scale_floats(block, "b", 300, 7)


def all_of(factor):
    return lambda block: [scale_floats(block, projection, factor) for projection in "aby"]


def one_value(block):
    for array in block.constants.values():
        array[...] = array.flat[0]


def cancelling(block):
    """The sums of the down projection grow large, and then come back to almost nothing."""
    one_value(block)
    if not block.block_size:
        block.constants["y_weight"][128:] *= -1


@pytest.mark.parametrize("gate", ["GeGLU", "SwiGLU", "ReGLU"])
@pytest.mark.parametrize("form", range(len(FORMS)))
@pytest.mark.parametrize(
    "change",
    [mostly_off, one_large_unit, all_of(300), all_of(1e-4), all_of(0), one_value, cancelling],
)
def test_awkward_weights(change, form, gate):
    block = dataclasses.replace(FORMS[form], gate=gate)
    change(block)
    assert_passes(block.model(), {"MLP": 1})


@pytest.mark.parametrize("size", [4098, 2**33, 2**40 + 2])
@pytest.mark.parametrize("layout", range(4))
def test_memory_does_not_grow_with_a_declared_size(size, layout):
    model = gates.packed_model("GeGLU", [5, size, 6], 1, gates.layouts(size // 2)[layout])
    tracemalloc.start()
    try:
        fused = assert_passes(model, {"GeGLU": 1})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert models.op_types(fused) == ["PackedGeGLU"]
    assert peak < 50e6

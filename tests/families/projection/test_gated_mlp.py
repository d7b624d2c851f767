"""Matching, packing and restoring gated MLPs."""

import numpy as np
import pytest
from families.activation import gates
from families.projection.blocks import Block
from onnx import numpy_helper
from support import models

from glufuse import GlufuseError

RANDOM = np.random.default_rng(0)
SHAPES = {"wg": (6, 10), "wu": (6, 10), "wd": (10, 6), "tg": (10, 6), "td": (6, 10), "wp": (6, 20)}
SHAPES |= {
    "bg": (10,),
    "row": (1, 10),
    "bd": (6,),
    "rows": (3, 6),
    "lifted": (1, 1, 6),
    "wq": (10, 20),
}
WEIGHTS = {name: RANDOM.standard_normal(shape).astype(np.float32) for name, shape in SHAPES.items()}
WEIGHTS |= {
    "half": WEIGHTS["tg"].astype(np.float16),
    "fine": WEIGHTS["wu"].astype(np.float64) * 1.1,
}
UP, GLU, DOWN = "b = MatMul(x, wu) ", " t = Relu(a) h = Mul(t, b) ", "y = MatMul(h, wd)"
GATE = "a = MatMul(x, wg) "


def block_model(body, outputs="T[3,6] y"):
    words = set(body.replace(",", " ").replace(")", " ").replace("(", " ").split())
    used = {name: array for name, array in WEIGHTS.items() if name in words}
    return models.parse(f"(T[3,6] x, T[3,6] other) => ({outputs})", body, used)


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize(
    "body",
    [
        "a = Gemm<transB=1, alpha=0.3, beta=2.0>(x, tg, bg) "
        + UP
        + GLU
        + "y = Gemm<alpha=-2.0>(h, wd, bd)",
        "w = Transpose(tg) a = MatMul(x, w) "
        + UP
        + GLU
        + "v = Transpose(wd) y = Gemm<transB=1>(h, v)",
        "c = Cast<to=1>(half) w = Transpose(c) a = MatMul(x, w)"
        " v = Cast<to=1>(fine) b = MatMul(x, v)" + GLU + DOWN,
        "p = MatMul(x, wg) a = Add(row, p) " + UP + GLU + "q = MatMul(h, wd) y = Add(q, bd)",
        "a = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(x, tg) " + UP + GLU + DOWN,
        'a = Einsum<equation="...k,hk->...h">(x, tg) ' + UP + GLU + DOWN,
        GATE + UP + "t = com.microsoft.BiasGelu(a, bg) h = Mul(t, b) " + DOWN,
        GATE + "b = MatMul(x, wg)" + GLU + DOWN,
        "p = MatMul(x, wp) b, a = Split<axis=1, num_outputs=2>(p)" + GLU + DOWN,
    ],
)
def test_spellings(body):
    original = block_model(body)
    model, report = models.fuse(original, everywhere=False)
    assert report.counts == {"MLP": 1}
    assert len(model.graph.node) == 1
    assert set(stored(model)) == set(model.graph.node[0].input[1:])
    models.assert_same_results(original, model)


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        (GATE + "b = MatMul(other, wu)" + GLU + DOWN, "", "projections of different inputs"),
        (GATE + UP + GLU + DOWN, ", T[3,10] a", "the result of its MatMul is read elsewhere"),
        (GATE + UP + GLU + "n = Neg(h) y = MatMul(n, wd)", "", "no down projection"),
        (GATE + UP + GLU + "w = Neg(wd) y = MatMul(h, w)", "", "not a stored constant"),
        (
            GATE + UP + GLU + DOWN + " z = Neg(wg)",
            ", T[6,10] z",
            "'wg' is read elsewhere",
        ),
        (
            "n = Transpose(x) a = Gemm<transA=1>(n, wg) " + UP + GLU + DOWN,
            "",
            "transposes its input",
        ),
        (GATE + UP + GLU + "y = Gemm(h, wd, rows)", "", "not one value for each column"),
    ],
)
def test_what_cannot_grow_stays_elementwise(body, outputs, reason):
    original = block_model(body, "T[3,6] y" + outputs)
    model, report = models.fuse(original, everywhere=False)
    assert report.counts.keys() - {"Linear"} == {"ReGLU"}
    assert reason in models.reasons(report)
    models.assert_same_results(original, model)


@pytest.mark.parametrize("addend", ["rows", "lifted"])
def test_an_add_that_is_no_bias_stays_outside(addend):
    output = "T[1,3,6] z" if addend == "lifted" else "T[3,6] z"
    original = block_model(GATE + UP + GLU + DOWN + f" z = Add(y, {addend})", output)
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["GatedMLP", "Add"]
    models.assert_same_results(original, model)


def test_a_projection_between_two_blocks_joins_one():
    body = GATE + UP + GLU + "p = MatMul(h, wq) c, d = Split<axis=1, num_outputs=2>(p)"
    original = block_model(body + " r = Relu(c) k = Mul(r, d) y = MatMul(k, wd)")
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["Linear2", "ReGLU", "GatedMLP"]
    models.assert_same_results(original, model)


@pytest.mark.parametrize("shape", ["24", "2,0,24", "2,3,5,24"])
def test_any_rank(shape):
    block = Block(biased=True)
    block.signature = f"(T[{shape.replace('0', 'N')}] x) => (T[{shape.replace('0', 'N')[:-2]}40] y)"
    original = block.model()
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["GatedMLP"]
    models.assert_same_results(original, model, models.draw(original, size=0))


@pytest.mark.parametrize(
    ("exact_in", "opset"),
    [
        (("bfloat16",) * 3, 13),
        (("float16",) * 3, 11),
        (("bfloat16", "float32", "bfloat16"), 20),
        (("float16", "bfloat16", "float32"), 20),
        (("float32",) * 3, 11),
    ],
)
def test_weights_narrow_only_without_loss(exact_in, opset, tmp_path):
    original = Block(exact_in=exact_in, opset=opset).model()
    model, report = models.fuse(original)
    weights = [array for name, array in stored(model).items() if ".weights" in name]
    assert [array.dtype.name for array in weights] == list(exact_in)
    assert report.rounding_error is None
    models.assert_same_results(original, model)
    back = models.restored(model, tmp_path)
    assert models.op_types(back) == ["MatMul", "MatMul", "Sigmoid", "Mul", "Mul", "MatMul"]
    assert contents(back) == contents(original)


def contents(model):
    return sorted((array.dtype.name, array.tobytes()) for array in stored(model).values())


def test_one_inexact_value_keeps_a_weight_wide():
    block = Block((1100, 1000, 8), exact_in=("bfloat16",) * 3)
    block.constants["b_weight"][-1, -1] = 1 + 2**-20
    assert models.fuse(block.model())[1].sites[0].weights == "bfloat16 and float32"


def test_bfloat16_is_not_stored_before_opset_13():
    block = Block(exact_in=("bfloat16",) * 3, opset=12)
    for weight in block.constants.values():
        weight[0, 0] = 2.0**-40
    assert models.fuse(block.model())[1].sites[0].weights == "float32"
    with pytest.raises(GlufuseError, match="need opset 13"):
        models.fuse(block.model(), weights="bfloat16")


@pytest.mark.parametrize(("weights", "error"), [("bfloat16", 4e-3), ("float16", 5e-4)])
def test_rounding_is_asked_for_and_reported(weights, error):
    block = Block()
    model, report = models.fuse(block.model(), weights=weights)
    assert report.sites[0].weights == f"{weights}, rounded"
    assert error / 4 < report.rounding_error < error * 4
    models.assert_same_results(Block(exact_in=(weights,) * 3).model(), model)


def test_rounding_spares_what_is_exact_and_refuses_what_overflows():
    report = models.fuse(Block(dtype="float16").model(), weights="bfloat16")[1]
    assert (report.sites[0].weights, report.rounding_error) == ("float16", None)
    block = Block()
    block.constants["y_weight"][0, 0] = 1e6
    with pytest.raises(GlufuseError, match="does not fit float16"):
        models.fuse(block.model(), weights="float16")


def test_float16_weights_are_restored_as_float16(tmp_path):
    original = Block(dtype="float16").model()
    assert contents(models.restored(models.fuse(original)[0], tmp_path)) == contents(original)


@pytest.mark.parametrize("gate", list(gates.SPELLINGS))
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("zero_points", [False, True])
def test_four_bit_blocks_keep_their_bits(gate, dtype, zero_points, tmp_path):
    exact_in = ("bfloat16",) * 3 if gate == "SwiGLU" else ()
    block = Block(
        (70, 130, 33), gate, dtype=dtype, exact_in=exact_in, block_size=32, zero_points=zero_points
    )
    original = block.model()
    model, report = models.fuse(original, weights="bfloat16")
    assert report.counts == {"MLP": 1}
    models.assert_same_results(original, model, tolerance=models.TOLERANCE[dtype])
    back = models.restored(model, tmp_path)
    for before, after in zip(
        *([n for n in m.graph.node if n.op_type == "MatMulNBits"] for m in (original, back)),
        strict=True,
    ):
        assert models.attributes(after) == models.attributes(before)
        for old, new in zip(before.input[1:], after.input[1:], strict=True):
            expected = stored(original)[old]
            widened = expected.astype(np.float32) if expected.dtype == np.float16 else expected
            np.testing.assert_array_equal(stored(back)[new], widened, strict=True)


def test_four_bit_bias_input_and_flat_scales():
    block = Block((64, 64, 32), block_size=32, level=4, packed=True)
    block.constants["ab_scales"] = block.constants["ab_scales"].ravel()
    block.constants["bias"] = np.linspace(-1, 1, 128, dtype=np.float32)
    block.body = block.body.replace("ab_scales)", 'ab_scales, "", "", bias)')
    model = models.fuse(block.model())[0]
    assert models.op_types(model) == ["GatedMLPQ"]
    models.assert_same_results(block.model(), model, tolerance=3e-2)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("bits=4", "bits=2", "2 bits"),
        ("block_size=32", "block_size=8", "hold 8 weights"),
        ("a_scales)", 'a_scales, "", order)', "g_idx"),
        ("a_scales)", "a_scales, order)", "zero points are of a type"),
        ("accuracy_level=0", "accuracy_level=4", "mix weight formats"),
        ("K=64", "K=640", "do not have the sizes"),
    ],
)
def test_other_quantized_formats_stay_elementwise(old, new, reason):
    block = Block((64, 64, 32), block_size=32)
    block.constants["order"] = np.zeros(64, np.int32)
    block.body = block.body.replace(old, new, 1)
    report = models.fuse(block.model())[1]
    assert report.counts == {"SwiGLU": 1, "Linear": 3 if "level" in old else 2}
    assert reason in models.reasons(report)


def test_a_starved_budget_is_reported():
    assert "may be slower" in models.fuse(Block().model(), workspace_budget=2000)[1].sites[0].note
    with pytest.raises(GlufuseError, match="minimum of 256 for MLP"):
        models.fuse(Block().model(), workspace_budget=255)

"""The figures and the words of a report."""

import shutil

import numpy as np
import onnx
import pytest
from support import ROOT, cli, models

import glufuse

RANDOM = np.random.default_rng(0)


def two_products(exact=True):
    """The second's weight is also an input, so it cannot be fused."""
    first = RANDOM.standard_normal((64, 96), "f4")
    first = first.astype(models.BFLOAT16).astype("f4") if exact else first
    weights = {"w": first, "v": RANDOM.standard_normal((96, 192), "f4")}
    body = "h = MatMul(x, w) y = MatMul(h, v)"
    return models.parse("(T[N,64] x, T[96,192] v) => (T[N,192] y)", body, weights)


def test_it_leads_with_coverage_weights_and_the_next_step():
    report = models.fuse(two_products())[1]
    assert (report.coverage, report.lossless) == (0.25, True)
    assert report.weight_bytes_before == 4 * (64 * 96 + 96 * 192)
    assert report.weight_bytes_after == 2 * 64 * 96 + 4 * 96 * 192 + 4
    lines = str(report).splitlines()
    assert lines[0] == "Fused: 25% of the multiply-adds with weights, at 1 site."
    assert lines[1] == "Weights: 98.3 kB -> 86.0 kB, lossless."
    assert lines[2].startswith("Next: register the library")
    assert lines[-1].startswith("Left alone: Linear at y")


@pytest.mark.parametrize("options", [{"weights": "bfloat16"}, {"precision": "int16"}])
def test_rounding_is_not_lossless(options):
    report = models.fuse(two_products(exact=False), **options)[1]
    assert (report.lossless, "lossy" in str(report).splitlines()[1]) == (False, True)


def test_a_convolution_counts_for_each_of_its_pixels():
    shapes = {"w": (8, 4, 3, 3), "grouped": (8, 4, 1, 1), "head": (8, 1000)}
    body = """a = Conv<strides=[2,2]>(x, w) s = Sigmoid(a) t = Mul(a, s)
        c = Conv<group=2, strides=[2,2]>(t, grouped) p = GlobalAveragePool(c) f = Flatten(p)
        y = MatMul(f, head)"""
    weights = {name: RANDOM.standard_normal(shape, "f4") for name, shape in shapes.items()}
    model = models.parse("(T[N,4,H,W] x) => (T[N,1000] y)", body, weights)
    fused, total = 288 * 112**2, 288 * 112**2 + 32 * 56**2 + 8000
    assert models.fuse(model, skip="Linear")[1].coverage == pytest.approx(fused / total)


@pytest.mark.parametrize("name", ["SwiGLUMLP", "SwiGLUMLPQ4"])
def test_a_model_of_version_1_is_covered(name):
    report = glufuse.optimize(ROOT / f"tests/frozen/{name}.onnx", None)
    assert (report.coverage, report.why_nothing) == (1, "The model is optimized already")
    assert "register" in report.next_step


@pytest.mark.parametrize(
    ("model", "options", "why"),
    [
        (models.parse("(T[3] x) => (T[3] y)", "y = Relu(x)"), {}, "no site of any kind"),
        (models.parse("(T[3] x) => (T[3] y)", "y = Relu(x)", opset=9), {}, "opset is 9"),
        (two_products(), {"skip": ["Linear", "MLP"]}, "skipped"),
        (two_products(), {"everywhere": False}, "Each candidate is left alone"),
    ],
)
def test_if_nothing_fuses_it_says_why(model, options, why):
    report = models.fuse(model, **options)[1]
    first, second, *_ = str(report).splitlines()
    assert first.startswith("Nothing to fuse. ") and why in first
    assert (second, report.coverage) == ("Next: keep using the original.", 0)


def test_print_gives_the_commands_text_and_a_folder_has_the_totals(tmp_path):
    onnx.save(two_products(), tmp_path / "a.onnx")
    onnx.save(models.fuse(two_products())[0], tmp_path / "b.onnx")
    shutil.copy(ROOT / "tests/frozen/SwiGLUMLP.onnx", tmp_path / "c.onnx")
    report = glufuse.optimize(tmp_path, None, everywhere=True)
    assert cli.glufuse("inspect", tmp_path, "--everywhere").stdout == f"{report}\n"
    old = 34 * (2 * 9 + 5)
    assert report.coverage == pytest.approx((2 * 64 * 96 + old) / (8 * 64 * 96 + old))
    for key in ("weight_bytes_before", "weight_bytes_after"):
        assert getattr(report, key) == sum(getattr(own, key) for own in report.models.values())

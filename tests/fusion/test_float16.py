"""Between the nodes of a float16 model, values may pass 65,504. They still may once it is fused."""

import numpy as np
import onnx
import pytest
from families.attention.attention import floats
from families.projection.blocks import Block
from support import models

import glufuse
from glufuse import library

NUMBERS = {
    "large": 1000.0,
    "small": 1e-3,
    "two": 2.0,
    "axis": np.int64(1),
    "shape": [-1, 4],
    "last": [-1],
}
NUMBERS |= {
    "up": np.eye(4, dtype="f2") * 8,
    "down": np.eye(4, dtype="f2") / 8,
    "ones": np.ones(4, "f2"),
}
# From `a` and `x`, which are 100,000 and 100 in the first row, to `h`.
SITES = {
    "Swish": "s = Sigmoid(a) h = Mul(a, s)",
    "SwiGLU": "s = Sigmoid(a) t = Mul(a, s) h = Mul(t, x)",
    "GeGLU": "t = com.microsoft.BiasGelu(a, ones) h = Mul(t, x)",
    "CumSum": "h = CumSum(a, axis)",
    "MLP": "g = MatMul(a, down) v = MatMul(a, down) t = Relu(g) k = Mul(t, v) h = MatMul(k, down)",
    "two sites": "r = Sigmoid(a) b = Mul(a, r) c = CumSum(b, axis) s = Sigmoid(c) h = Mul(c, s)",
    "widened by Casts": "w = Cast<to=1>(a) s = Sigmoid(w) t = Mul(w, s) h = Cast<to=10>(t)",
}
# From `x` to `a`.
BEFORE = {
    "Mul": "a = Mul(x, large)",
    "Reshape": "p = Mul(x, large) a = Reshape(p, shape)",
    "Cast": "p = Mul(x, large) q = Cast<to=1>(p) n = Abs(q) a = Cast<to=10>(n)",
}
# From `h` to `z`.
AFTER = {
    "Mul": "z = Mul(h, small)",
    "Reshape": "u = Reshape(h, shape) z = Mul(u, small)",
    "Cast": "u = Cast<to=1>(h) o = Abs(u) z = Cast<to=10>(o)",
    "LayerNormalization": "z = LayerNormalization(h, ones)",
    "a normalization that ONNX Runtime fuses": """m = ReduceMean(h, last) d = Sub(h, m)
        e = Pow(d, two) f = ReduceMean(e, last) i = Add(f, small) j = Sqrt(i) l = Div(d, j)
        o = Mul(l, ones) z = Add(o, ones)""",
}
X = {"x": np.float16([[100, 50, 80, 70], [90, 95, 10, 1]])}


def assert_as_stock(original, folder, tolerance=2e-3, feeds=X):
    """Returns whether stock's results were finite, and so were compared."""
    onnx.save(original, folder / "model.onnx")
    report = glufuse.optimize(folder / "model.onnx", folder / "fused.onnx", everywhere=True)
    assert report.sites
    glufuse.restore(folder / "fused.onnx", folder / "back.onnx")
    fused, restored = (onnx.load(folder / f"{name}.onnx") for name in ("fused", "back"))
    onnx.checker.check_model(fused, full_check=True)
    compared = False
    for optimized in (True, False):
        expected = models.run(original, feeds, optimized=optimized)
        if np.isfinite(expected).all():
            compared = True
            for model, plugin in ((fused, True), (fused, False), (restored, False)):
                if plugin and report.warnings:
                    assert library.library_narrows_float16()
                    continue
                actual = models.run(model, feeds, plugin=plugin, optimized=optimized)
                models.assert_close(actual, expected, tolerance)
    return compared


@pytest.mark.parametrize("site", SITES)
def test_no_site_overflows_where_the_original_does_not(site, tmp_path):
    compared = 0
    for before in BEFORE.values():
        for after in AFTER.values():
            if "Casts" in site and "ReduceMean" in after:  # which ONNX Runtime fuses wrongly
                continue
            body = f"{before} {SITES[site]} {after} z2 = Mul(z, small) y = Mul(z2, small)"
            original = models.parse("(T[N,4] x) => (T[N,4] y)", body, NUMBERS, dtype="float16")
            compared += assert_as_stock(original, tmp_path)
    assert compared >= (1 if "Casts" in site else 15)


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, large) b = Mul(x, small) t = Relu(a) y = Mul(t, b)",
        "t = Relu(x) q = Mul(x, large) h = Mul(t, x) k = Mul(h, q)"
        " u = Mul(k, small) y = Mul(u, small)",
        "g = MatMul(x, up) v = MatMul(x, up) t = Relu(g) k = Mul(t, v)"
        " h = MatMul(k, up) y = Mul(h, small)",
    ],
)
def test_a_site_at_the_graphs_input_or_output(body, tmp_path):
    original = models.parse("(T[N,4] x) => (T[N,4] y)", body, NUMBERS, dtype="float16")
    assert assert_as_stock(original, tmp_path)


def test_a_cache_of_which_only_the_keys_are_read(tmp_path):
    body = """keys = Concat<axis=2>(past_k, k) values = Concat<axis=2>(past_v, v)
        t = Transpose<perm=[0,1,3,2]>(keys) s = MatMul(q, t) p = Softmax(s) a = MatMul(p, values)
        m = ReduceMax(keys) y = Mul(a, m)"""
    feeds = floats(0, "float16", **dict.fromkeys(["q", "k", "v", "past_k", "past_v"], (1, 2, 3, 4)))
    inputs = ", ".join(f"T[1,2,?,4] {name}" for name in feeds)
    original = models.parse(f"({inputs}) => (T[1,2,?,4] y)", body, dtype="float16")
    assert "CachedAttention" in models.op_types(models.fuse(original)[0])
    assert assert_as_stock(original, tmp_path, feeds=feeds)


def test_copies_are_made_only_where_they_are_needed():
    body = f"{BEFORE['Cast']} {SITES['two sites']} y = Mul(h, small)"
    model = models.fuse(models.parse("(T[N,4] x) => (T[N,4] y)", body, NUMBERS, dtype="float16"))[0]
    assert models.op_types(model) == [
        "Mul",
        "Cast",
        "Abs",
        "Swish",
        "CumSum",
        "Swish",
        "Cast",
        "Mul",
    ]


@pytest.mark.parametrize("level", [0, 4])
def test_the_four_bit_fallback_needs_no_optimizations(level):
    block = Block((64, 96, 32), dtype="float16", block_size=32, level=level)
    x = block.rows(3)
    actual = models.run(models.fuse(block.model())[0], {"x": x}, optimized=False)
    models.assert_close(actual, [block.exact(x).astype("f2")], 3e-2 if level else 2e-3)


@pytest.mark.filterwarnings("ignore:glufuse left the model as it is")
def test_a_session_overflows_on_no_version():
    body = f"{BEFORE['Reshape']} {SITES['Swish']} y = Mul(h, small)"
    original = models.parse("(T[N,4] x) => (T[N,4] y)", body, NUMBERS, dtype="float16")
    session = glufuse.InferenceSession(original.SerializeToString())
    models.assert_close(session.run(None, X), [X["x"]], 2e-3)
    assert (session.report is None) == library.library_narrows_float16()
    report = models.fuse(original, everywhere=False)[1]
    assert bool(report.sites) != library.library_narrows_float16()

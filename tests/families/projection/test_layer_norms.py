"""Which projection takes in a layer normalization, and the Split of packed projections."""

import numpy as np
import pytest
from support import models

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(0, 0.2, (32, 32)).astype("f") for name in ("u", "w")}
WEIGHTS |= {name: RANDOM.normal(0, 1, 32).astype("f") for name in ("gain", "shift", "bias")}
WEIGHTS |= {"packed": RANDOM.normal(0, 0.2, (32, 128)).astype("f"), "sizes": [64, 32, 32]}
WEIGHTS |= {"wide_gain": RANDOM.normal(0, 1, (3, 32)).astype("f"), "uneven": [100, 28]}
SKIP = "com.microsoft.SkipLayerNormalization<epsilon=0.01>"


def build(body, outputs="y", opset=20, dtype="float32"):
    used = {name: x for name, x in WEIGHTS.items() if f" {name}," in body or f" {name})" in body}
    used = {name: x if isinstance(x, list) else x.astype(dtype) for name, x in used.items()}
    results = ", ".join(f"T[N,3,?] {name}" for name in outputs.split())
    signature = f"(T[N,3,32] x, T[N,3,32] r) => ({results})"
    return models.parse(signature, body, used, opset=opset, dtype=dtype)


@pytest.mark.parametrize(
    ("body", "outputs", "left"),
    [
        ("n = LayerNormalization(x, gain) y = MatMul(n, w)", "y", []),
        ("a = MatMul(x, w) y = LayerNormalization(a, gain, shift)", "y", []),
        # As in BERT, the normalized rows are the next residual too.
        (
            "a = MatMul(x, u) b = Add(a, r) n = LayerNormalization(b, gain, shift)"
            " c = MatMul(n, w) y = Add(c, n)",
            "y",
            [],
        ),
        ("y = MatMul(x, w) z = LayerNormalization(y, gain, shift)", "y z", ["LayerNormalization"]),
        ("z = LayerNormalization(x, gain, shift) y = MatMul(z, w)", "y z", ["LayerNormalization"]),
        ("a = MatMul(x, w) y, z = LayerNormalization(a, gain)", "y z", ["LayerNormalization"]),
        (
            "a = MatMul(x, w) y = LayerNormalization<axis=1>(a, wide_gain)",
            "y",
            ["LayerNormalization"],
        ),
        ("a = MatMul(x, packed) y, z, t = Split<axis=2>(a, sizes)", "y z t", []),
        ("a = MatMul(x, packed) y, z = Split<axis=2>(a, uneven)", "y z", ["Split"]),
    ],
)
def test_what_is_taken_in(body, outputs, left, tmp_path):
    original = build(body, outputs)
    model, _ = models.fuse(original)
    assert [node.op_type for node in model.graph.node if node.domain != "glufuse"] == left
    models.assert_same_results(original, model)
    feeds = models.draw(original)
    restored = models.restored(model, tmp_path)
    models.assert_close(models.run(restored, feeds), models.run(original, feeds), 1e-5)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    ("body", "outputs", "left"),
    [
        (f"a = MatMul(x, w) y = {SKIP}(a, r, gain, shift, bias)", "y", []),
        (f"a = MatMul(x, w) y = {SKIP}(r, a, gain, shift, bias)", "y", []),
        (
            f'a = MatMul(x, u) n, "", "", z = {SKIP}(a, r, gain, shift, bias) y = MatMul(n, w)',
            "y z",
            [],
        ),
        (f"n = {SKIP}(x, r, gain) y = MatMul(n, w)", "y", ["Add"]),
        (f"y = {SKIP}(x, r, gain, shift)", "y", ["SkipLayerNormalization"]),
    ],
)
def test_skip_layer_normalization(body, outputs, left, opset):
    original = build(body, outputs, opset)
    model, _ = models.fuse(original)
    assert [node.op_type for node in model.graph.node if node.domain != "glufuse"] == left
    models.assert_same_results(original, model)


def test_in_float16_only_its_sum_is_taken_in():
    original = build(f"a = MatMul(x, w) y = {SKIP}(a, r, gain, shift, bias)", dtype="float16")
    model, _ = models.fuse(original)
    assert {"Add", "SkipLayerNormalization"}.isdisjoint(models.op_types(model))
    models.assert_same_results(original, model, tolerance=4e-3)

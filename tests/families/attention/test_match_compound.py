"""Attention that hides in com.microsoft Attention, in Einsums or in FusedMatMuls."""

import numpy as np
import onnx
import pytest
from families.attention.attention import floats, one_node
from onnx import helper
from support import models

BATCH, TOKENS = 3, 9
PADDING = (np.arange(TOKENS) < np.array([[9], [4], [0]])).astype(np.int32)
MASKS = {
    "none": None,
    "padding": PADDING,
    "left padding": PADDING[:, ::-1].copy(),
    "for each query": np.random.default_rng(0).integers(0, 2, (BATCH, TOKENS, TOKENS), np.int32),
    "lengths": np.int32([9, 4, 0]),
    "ends and starts": np.int32([9, 4, 7, 0, 1, 5]),
    "lengths and more": np.int32([9, 4, 7, 0, 9, 13, 20, 0, 9, 13, 20]),
    "one column": np.int32([[1], [0], [1]]),
}
LOWEST = float(np.finfo(np.float32).min)


def packed(mask=None, *, added=False, widths=(64, 64, 64), dtype="float32", opset=20, **attributes):
    feeds = floats(0, dtype, x=(BATCH, TOKENS, 24))
    feeds |= {} if mask is None else {"mask": mask}
    feeds |= floats(1, dtype, bias_mask=(1, 2, TOKENS, TOKENS)) if added else {}
    names = ["x", "w", "b", "mask" * (mask is not None), "", "bias_mask" * added]
    if len(set(widths)) > 1:
        attributes["qkv_hidden_sizes"] = widths
    node = helper.make_node(
        "Attention", names, ["y"], domain="com.microsoft", num_heads=2, **attributes
    )
    model = one_node(node, feeds, [3], opset)
    for name, x in floats(2, w=(24, sum(widths)), b=sum(widths)).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array((x / 5).astype(dtype), name))
    return model, feeds


@pytest.mark.parametrize("mask", MASKS)
def test_packed_attention_with_each_mask(mask, tmp_path):
    original, feeds = packed(MASKS[mask], mask_filter_value=LOWEST, opset=11)
    model, report = models.fuse(original)
    assert report.counts == {"Linear": 1, "Attention": 1} and report.coverage == 1
    assert {"Split", "Transpose"}.isdisjoint(models.op_types(model))
    models.assert_same_results(original, model, feeds)
    restored = models.restored(model, tmp_path)
    models.assert_close(models.run(restored, feeds), models.run(original, feeds), 1e-5)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"added": True, "scale": 0.3}, 1e-5),
        ({"widths": (32, 32, 96)}, 1e-5),
        ({"unidirectional": 1}, 1e-5),
        ({"unidirectional": 2}, 1e-5),
        # Scores that are added to -10,000 keep only three digits.
        ({"mask": PADDING, "unidirectional": 1, "added": True}, 1e-3),
        ({"mask": PADDING, "dtype": "float16", "mask_filter_value": LOWEST}, 4e-3),
    ],
)
def test_packed_attention_with_its_attributes(options, tolerance):
    original, feeds = packed(**options)
    model, report = models.fuse(original)
    assert report.counts == {"Linear": 1, "Attention": 1}
    models.assert_same_results(original, model, feeds, tolerance)


@pytest.mark.parametrize(
    ("attributes", "options", "reason"),
    [
        ({"do_rotary": 1}, {}, "no kernel takes it"),
        ({"future_attribute": 0}, {}, "no kernel takes it"),
        (
            {"mask": PADDING, "unidirectional": 1, "mask_filter_value": LOWEST},
            {},
            "no kernel takes",
        ),
        ({}, {"skip": ["Attention"]}, "skipped"),
        ({"widths": (64, 64, 64)}, {"everywhere": False}, "too small"),
    ],
)
def test_packed_attention_that_is_left_alone(attributes, options, reason):
    original, _ = packed(**{"widths": (512, 512, 512), **attributes})
    model, report = models.fuse(original, **options)
    assert models.op_types(model) == ["Attention"] and reason in models.reasons(report)


def einsum(equation, *inputs):
    return f'Einsum<equation="{equation}">({", ".join(inputs)})'


def spelled(scores, result, shape="B,2,S,8", between="p = Softmax<axis=-1>(s)", extra=""):
    inputs = ", ".join(f"T[{shape}] {name}" for name in "qkv")
    signature = f"({inputs}{extra}) => (T[{','.join('?' * len(shape.split(',')))}] y)"
    constants = {"zero": 0.0, "fill": -1e4, "root": 3.0}
    used = {name: x for name, x in constants.items() if name in between}
    return models.parse(signature, f"s = {scores} {between} y = {result}", used)


@pytest.mark.parametrize(
    ("scores", "result", "shape"),
    [
        (einsum("bhqd,bhkd->bhqk", "q", "k"), einsum("bhqk,bhkd->bhqd", "p", "v"), "B,2,S,8"),
        (einsum("bkhd,bqhd->bhqk", "k", "q"), einsum("bkhd,bhqk->bqhd", "v", "p"), "B,S,2,8"),
        (einsum("b i d, b j d -> b i j", "q", "k"), "MatMul(p, v)", "B,S,8"),
        (einsum("...qd,...kd->...qk", "q", "k"), einsum("...qk,...kd->...qd", "p", "v"), "B,2,S,8"),
        (einsum("bhdi,bhdj->bhij", "q", "k"), einsum("bhij,bhdj->bhdi", "p", "v"), "B,2,8,S"),
        ("com.microsoft.FusedMatMul<transB=1, alpha=0.3>(q, k)", "MatMul(p, v)", "B,2,S,8"),
        (
            "com.microsoft.FusedMatMul<transA=1>(q, k)",
            "com.microsoft.FusedMatMul<transB=1>(v, p)",
            "B,2,8,S",
        ),
    ],
)
def test_other_products(scores, result, shape):
    original = spelled(scores, result, shape)
    model, report = models.fuse(original, everywhere=False)
    assert models.op_types(model) == ["Attention"], models.reasons(report)
    models.assert_same_results(original, model, models.draw(original, size=5, scale=1))


@pytest.mark.parametrize(
    ("scores", "result"),
    [
        (einsum("bhqd,bhkd->bhqk", "q", "k"), einsum("bhqk,bhqd->bhkd", "p", "v")),
        (einsum("bhqd,bhke->bhqk", "q", "k"), "MatMul(p, v)"),
    ],
)
def test_einsums_that_are_no_attention_stay(scores, result):
    original = spelled(scores, result)
    model, report = models.fuse(original)
    assert models.op_types(model) == models.op_types(original)
    assert not report.sites and report.left_alone


@pytest.mark.parametrize(("second", "is_fused"), [("pad", True), ("other", False)])
def test_conformer(second, is_fused):
    between = "a = Add(s, bias) b = Div(a, root) c = Where(pad, fill, b) w = Softmax(c)"
    between += f" p = Where({second}, zero, w)"
    extra = ", T[B,2,S,S] bias, bool[B,1,1,S] pad, bool[B,1,1,S] other"
    original = spelled(
        einsum("bhqd,bhkd->bhqk", "q", "k"), "MatMul(p, v)", between=between, extra=extra
    )
    model, report = models.fuse(original)
    assert bool(report.sites) == is_fused
    assert is_fused or "not the boolean mask before it" in models.reasons(report)
    feeds = models.draw(original, size=4, scale=1)
    feeds["pad"] = np.arange(4) >= np.arange(4).reshape(4, 1, 1, 1)
    models.assert_same_results(original, model, feeds)

"""Tests which Transposes at a region's borders become a Reorder."""

import numpy as np
import onnx
import pytest
from support import models

from glufuse.families.convolution.reorder import Reordering

SWAP, IN, OUT = (0, 2, 1), (0, 2, 3, 1), (0, 3, 1, 2)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.standard_normal((8, 8, 1, 1), "f4"),
    "thin": RANDOM.standard_normal((1, 8, 1, 1), "f4"),
    "gray": RANDOM.standard_normal((8, 1, 3, 3), "f4"),
    "line": RANDOM.standard_normal((8, 8, 1), "f4"),
    "image": RANDOM.standard_normal((1, 8, 5, 6), "f4"),
}


def network(body, x="?,8,?,?", y="?,8,?,?", dtype="float32"):
    used = {name: array.astype(dtype) for name, array in CONSTANTS.items() if f" {name})" in body}
    return models.parse(f"(T[{x}] x) => (T[{y}] y)", body, used, dtype=dtype)


def perms_of(model):
    return [tuple(models.attributes(node)["perm"]) for node in models.reorders(model)]


SEQUENCE = "?,8,?"
BORDERS = {
    "an image": (network("y = Conv(x, w)"), [IN, OUT]),
    "a sequence": (network("y = Conv(x, line)", SEQUENCE, SEQUENCE), [SWAP] * 2),
    "float16": (network("y = Conv(x, w)", dtype="float16"), [IN, OUT]),
    "a barrier": (network("c = Conv(x, w) y = Softmax<axis=2>(c)"), [IN, OUT]),
    "one channel": (network("y = Conv(x, thin)", y="?,1,?,?"), [IN]),
    "an entry of one channel": (network("y = Conv(x, gray)", x="?,1,?,?"), [IN, OUT]),
    "a constant residual": (network("c = Conv(x, w) y = Add(c, image)"), [IN, OUT]),
    "a Transpose below": (
        network("c = Conv(x, w) r = Sin(c) y = Transpose<perm=[0,1,3,2]>(r)"),
        [IN],
    ),
    "an Identity": (network("i = Identity(x) y = Conv(i, w)"), [IN, OUT]),
    "a shortcut": (network("c = Conv(x, w) y = Add(c, x)"), [IN, OUT]),
    "a float16 shortcut": (network("c = Conv(x, w) y = Add(c, x)", dtype="float16"), [IN, OUT]),
    "a Transpose above": (network("t = Transpose<perm=[0,1,3,2]>(x) y = Conv(t, w)"), [OUT]),
}


@pytest.mark.parametrize("name", BORDERS)
def test_a_border_gets_one_unless_the_runtime_may_do_better(name, tmp_path):
    original, perms = BORDERS[name]
    fused, report = models.fuse(original)
    assert perms_of(fused) == perms
    assert report.counts == {"Conv": 1} and not report.warnings
    declared = original.graph.input[0].type.tensor_type
    channels = declared.shape.dim[1].dim_value
    shape = (2, channels, 8) if len(declared.shape.dim) == 3 else (2, channels, 5, 6)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    models.assert_same_results(original, fused, {"x": RANDOM.standard_normal(shape).astype(dtype)})
    restored = models.op_types(models.restored(fused, tmp_path))
    assert restored.count("Transpose") == models.op_types(original).count("Transpose")
    assert models.fuse(fused)[0].SerializeToString() == fused.SerializeToString()


def test_branches_enter_once_and_the_runtime_may_merge_their_exits():
    original = network("a = Conv(x, w) b = Conv(x, w) y = Mul(a, b)")
    fused = models.fuse(original)[0]
    assert perms_of(fused) == [IN] and models.op_types(fused).count("Transpose") == 2
    models.assert_same_results(original, fused, {"x": RANDOM.standard_normal((2, 8, 5, 6), "f4")})


def test_a_later_pass_cancels_it_against_a_new_region():
    first = network("y = Conv(x, w)")
    second = onnx.compose.add_prefix(first, "second_")
    second.ir_version = (fused := models.fuse(first)[0]).ir_version
    joins = [("y", "second_x")]
    first.ir_version = fused.ir_version
    both = models.fuse(onnx.compose.merge_models(fused, second, joins))[0]
    assert perms_of(both) == [IN, OUT] and "Transpose" not in models.op_types(both)
    feeds = {"x": RANDOM.standard_normal((2, 8, 5, 6), "f4")}
    models.assert_same_results(onnx.compose.merge_models(first, second, joins), both, feeds)


def test_one_that_fails_the_check_stays_a_transpose(monkeypatch):
    monkeypatch.setattr(Reordering, "body", lambda self, op, inputs: [op.Identity(inputs["x"])])
    fused, report = models.fuse(network("y = Conv(x, w)"))
    assert models.op_types(fused).count("Transpose") == 2 and not models.reorders(fused)
    assert len(report.warnings) == 2 and "its fallback differs" in report.warnings[0]

"""A session reports the output shapes of a fused model as exactly as those of its original."""

import numpy as np
import pytest
from families.attention.attention import GroupQuery
from support import models

W = np.random.default_rng(0).standard_normal((64, 48), "f4")
CONSTANTS = {"w": W, "last": [-1], "one": [1], "end": [2**62], "square": W @ W.T}
HEADS = {
    "unnamed rows": "y = MatMul(x, w)",
    "the last token": "g = Gather<axis=1>(x, last) y = MatMul(g, w)",
    "after a fused node": "h = MatMul(x, square) g = Gather<axis=1>(h, last) y = MatMul(g, w)",
    "after an op of ONNX Runtime": "h = MatMul(x, w) y = com.microsoft.FastGelu(h)",
    "attention": "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)",
}


@pytest.mark.parametrize("declared", ["T[?,?,?]", "T[batch,length,width]", None])
@pytest.mark.parametrize("rows", ["?,?", "B,S"])
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_a_head(head, rows, declared):
    constants = {name: x for name, x in CONSTANTS.items() if f" {name})" in head}
    original = models.parse(f"(T[{rows},64] x) => ({declared or 'T[]'} y)", head, constants)
    if declared is None:
        original.graph.output[0].type.tensor_type.ClearField("shape")
    fused, report = models.fuse(original)
    assert report.sites
    models.assert_shapes_reported(original, fused)


@pytest.mark.parametrize("packed", [False, True])
def test_a_cache(packed):
    original = GroupQuery(packed=packed).model()
    models.assert_shapes_reported(original, models.fuse(original)[0])


def test_a_flipped_four_bit_matrix_gives_its_depth():
    body = """h = com.microsoft.MatMulBnb4
        <K=64, N=32, block_size=16, quant_type=1, transB=0>(x, q, s)
        a, b = Split<axis=-1, num_outputs=2>(h) c = Sigmoid(a) d = Mul(a, c) y = Mul(d, b)"""
    constants = {"q": np.arange(1024).astype(np.uint8), "s": np.ones(128, "f4")}
    original = models.parse("(T[M,32] x) => (T[M,?] y)", body, constants)
    fused, feeds = models.fuse(original)[0], models.draw(original)
    assert models.op_types(fused)[-1] == "PackedSwiGLU"
    assert fused.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 32
    for plugin in (True, False):
        assert (
            models.run(fused, feeds, plugin=plugin)[0].shape == models.run(original, feeds)[0].shape
        )

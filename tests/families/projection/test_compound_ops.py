"""ONNX Runtime's ops that hold parts of several sites."""

import numpy as np
import onnx_ir as ir
import pytest
from families.projection.blocks import Block
from families.projection.projections import Layer
from support import models

import glufuse

SKIP = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.001>"


def around_a_skip(body, outputs):
    constants = {"w": np.eye(8, k=1, dtype="f") + 0.1, "gain": np.linspace(1, 2, 8, dtype="f")}
    return models.parse(f"(T[1,N,8] x, T[1,N,8] r) => ({outputs})", body, constants)


def test_a_skip_normalization_is_a_residual_and_the_next_normalization():
    body = f'p = MatMul(x, w) n, "", "", s = {SKIP}(p, r, gain) y = MatMul(n, w)'
    original = around_a_skip(body, "T[1,N,8] y, T[1,N,8] s")
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["Linear", "Linear"]
    models.assert_same_results(original, model)


def test_one_that_no_site_takes_is_put_back():
    body = f'a = Sigmoid(x) b = Mul(a, x) n, "", "", s = {SKIP}(b, r, gain) y = Mul(n, s)'
    original = around_a_skip(body, "T[1,N,8] y")
    model = models.fuse(original)[0]
    assert model.graph.node[1] == original.graph.node[2]
    assert models.op_types(model) == ["Swish", "SkipSimplifiedLayerNormalization", "Mul"]
    models.assert_same_results(original, model)


@pytest.mark.parametrize(("bias", "outputs"), [("", ", T[1,N,1] v"), (", gain", "")])
def test_one_with_a_bias_or_whose_statistics_are_read_stays(bias, outputs):
    results = 'n, "", v' if outputs else "n"
    body = f"p = MatMul(x, w) {results} = {SKIP}(p, r, gain{bias}) y = MatMul(n, w)"
    model = models.fuse(around_a_skip(body, "T[1,N,8] y" + outputs))[0]
    assert models.op_types(model) == ["Linear", "SkipSimplifiedLayerNormalization", "Linear"]


def four_bit_mlp(first, activation="silu"):
    block = Block((64, 96, 64), block_size=32)
    block.constants["gain"] = Layer(64, norm="op").constants["gain"]
    attributes = f'K=64, N=96, bits=4, block_size=32, activation="{activation}"'
    inputs = f'{first}, a_weight, a_scales, "", b_weight, b_scales'
    down = block.body[block.body.index(" y = ") :]
    block.body = f"h = com.microsoft.MatMulNBitsMlp<{attributes}>({inputs}) {down}"
    block.signature = "(T[N,64] x, T[N,64] r) => (T[N,64] y)"
    return block


@pytest.mark.parametrize("first", ['x, "", ""', 'x, "", gain', "x, r, gain"])
def test_matmulnbitsmlp(first):
    block = four_bit_mlp(first)
    model = models.fuse(block.model())[0]
    assert models.op_types(model) == ["Add"] * (" r" in first) + ["GatedMLPQ"]
    feeds = models.draw(model)
    x = (feeds["x"] + (" r" in first) * feeds["r"]).astype(float)
    if "gain" in first:
        x *= block.constants["gain"] / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    for plugin in (True, False):
        assert models.error(*models.run(model, feeds, plugin=plugin), block.exact(x)) < 1e-5


def test_matmulnbitsmlp_with_another_activation_stays():
    model = models.fuse(four_bit_mlp('x, "", ""', "relu").model())[0]
    assert models.op_types(model) == ["MatMulNBitsMlp", "LinearQ"]


def test_an_error_leaves_the_callers_model_as_it_was():
    model = ir.from_proto(four_bit_mlp("x, r, gain").model())
    with pytest.raises(glufuse.GlufuseError, match="minimum of 256"):
        glufuse.FusePass(everywhere=True, workspace_budget=8)(model)
    assert [node.op_type for node in model.graph] == ["MatMulNBitsMlp", "MatMulNBits"]

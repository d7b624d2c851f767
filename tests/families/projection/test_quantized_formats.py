"""Quantized weights as they arrive: what fuses, what comes back, and what is left alone."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from families.projection.blocks import Block
from families.projection.projections import (
    Layer,
    needs_eight_bits,
    needs_gather_of_bytes,
    quantized_embedding,
)
from onnx import numpy_helper
from support import models

import glufuse
from glufuse.compare import pairs, verify
from glufuse.progress import silent

INT4 = {"dequantized": "signed", "block_size": 32}


def stored(model):
    return sorted(
        (t.data_type, numpy_helper.to_array(t).tobytes()) for t in model.graph.initializer
    )


def level_of(model):
    return models.attributes(models.fused_nodes(model)[0])["accuracy_level"]


def weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


@pytest.mark.parametrize(
    ("storage", "op"),
    [
        pytest.param({"bits": 8}, "Q", marks=needs_eight_bits),
        pytest.param({"bits": (4, 8, 4), "zero_points": True}, "QZ", marks=needs_eight_bits),
        ({"block_size": 16, "zero_points": True}, "QZ"),
        ({"block_size": (256, 16, 64)}, "Q"),
        ({"zero_points": "float"}, "QF"),
    ],
)
def test_matmul_nbits_keeps_its_bits(storage, op, tmp_path):
    original = Block((70, 90, 33), **{"block_size": 32, **storage}).model()
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["GatedMLP" + op]
    models.assert_same_results(original, model)
    assert set(stored(original)) <= set(stored(models.restored(model, tmp_path)))


def test_float_zero_points_that_cancel_their_codes_pass_the_check():
    report = models.fuse(Layer(2, (4096,), block_size=16, zero_points="float").model())[1]
    assert (report.counts, report.warnings) == ({"Linear": 1}, [])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("block_size", [0, 16, 128])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("codes", ["signed", "unsigned"])
def test_dequantized_weights(codes, bits, block_size, zero_points, transposed, tmp_path):
    storage = {"bits": bits, "block_size": block_size, "zero_points": zero_points}
    layer = Layer(70, (33,), dequantized=codes, transposed=transposed, **storage)
    original, (x,) = layer.model(), layer.operands(5)
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["LinearDQ"]
    onnx.checker.check_model(model, full_check=True)
    back = models.restored(model, tmp_path)
    onnx.checker.check_model(back, full_check=True)
    assert {node.domain for node in back.graph.node} == {""}
    assert weight_bytes(back) < 1.2 * weight_bytes(original)
    identity = {"x": np.eye(70, dtype=np.float32)}
    for form in (model, back):
        (matrix,) = models.run(form, identity, optimized=False)
        np.testing.assert_array_equal(matrix, layer.matrices["a"].astype(np.float32))
    again = models.fuse(back)[0]
    assert models.op_types(again) == ["LinearDQ"]
    # With the library or without, no form is less accurate than stock.
    limit = 3e-2 if level_of(model) else 1e-5
    for form, plugin in ((model, True), (model, False), (back, False), (again, True)):
        assert models.error(*models.run(form, {"x": x}, plugin=plugin), *layer.exact(x)) < limit


WEIGHTS = {"w": np.random.default_rng(0).integers(-7, 8, (64, 64)), "z": np.zeros(64)}
WEIGHTS |= {"w2": -WEIGHTS["w"]}
SCALES = {"s": np.linspace(1, 2, 64), "s2": np.linspace(2, 3, 64), "blocks": np.ones((2, 64))}
SCALES |= {"one": np.array(0.5), "same": np.array(0.5), "single": np.array([0.25])}
BLOCKED = "d = DequantizeLinear<axis=0, block_size=32>(w, blocks) "
SECOND = " p = MatMul(x, d) q = MatMul(x, e) y = Sub(p, q)"
GRAPHS = {
    "plain": BLOCKED + "y = MatMul(x, d)",
    "per column": "d = DequantizeLinear(w, s, z) y = MatMul(x, d)",
    "a bias": BLOCKED + "p = MatMul(x, d) y = Add(p, s)",
    "a number added": BLOCKED + "p = MatMul(x, d) y = Add(p, single)",
    "a residual": BLOCKED + "p = MatMul(x, d) y = Add(p, x)",
    "a residual after an Identity": BLOCKED + "p = MatMul(x, d) i = Identity(p) y = Add(x, i)",
    "an Identity before": BLOCKED + "i = Identity(d) y = MatMul(x, i)",
    "Gemm": BLOCKED + "y = Gemm(x, d, s)",
    "a scaled Gemm": BLOCKED + "y = Gemm<alpha=0.5>(x, d)",
    "Einsum": BLOCKED + 'y = Einsum<equation="mk,kn->mn">(x, d)',
    "a negative axis": "d = DequantizeLinear<axis=-1>(w, s) y = MatMul(x, d)",
    "blocks on a negative axis": BLOCKED.replace("axis=0", "axis=-2") + "y = MatMul(x, d)",
    "a scale of shape [1]": "d = DequantizeLinear(w, single) y = MatMul(x, d)",
    "one scale": "d = DequantizeLinear(w, one) y = MatMul(x, d)",
    "a Transpose": "d = DequantizeLinear<axis=0>(w, s, z) t = Transpose(d) y = MatMul(x, t)",
    "one scale and a Transpose": "d = DequantizeLinear(w, one) t = Transpose(d) y = MatMul(x, t)",
    "a Gemm that transposes": "d = DequantizeLinear<axis=0>(w, s) y = Gemm<transB=1>(x, d)",
    "equal scales": "d = DequantizeLinear(w, one) e = DequantizeLinear(w2, same)" + SECOND,
    "shared zero points": "d = DequantizeLinear(w, s, z) e = DequantizeLinear(w2, s2, z)" + SECOND,
    "shared scales": "d = DequantizeLinear(w, s) e = DequantizeLinear(w2, s)" + SECOND,
    "two readers": BLOCKED + "n = Tanh(x) p = MatMul(x, d) q = MatMul(n, d) y = Sub(p, q)",
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("codes", [ml_dtypes.int4, np.int8])
def test_rows_are_rounded_exactly_where_stock_rounds_them(codes, name):
    constants = {key: array.astype(codes) for key, array in WEIGHTS.items()}
    constants |= {key: array.astype(np.float32) for key, array in SCALES.items()}
    used = {key: array for key, array in constants.items() if key in re.split(r"\W", GRAPHS[name])}
    original = models.parse("(T[N,64] x, bool go) => (T[N,64] y)", GRAPHS[name], used, opset=21)
    feeds = models.draw(original) | {"go": np.array(True)}
    stock, exact = (models.run(original, feeds, optimized=flag)[0] for flag in (True, False))
    assert level_of(models.fuse(original)[0]) == (4 if models.error(stock, exact) > 1e-4 else 0)


def test_the_fallback_loads_in_a_subgraph(tmp_path):
    layer = Layer(64, (64,), **INT4)
    original, (x,) = layer.model(), layer.operands(3)
    branch = onnx.helper.make_graph(
        original.graph.node, "g", [], original.graph.output, original.graph.initializer
    )
    choice = onnx.helper.make_node("If", ["go"], ["y"], then_branch=branch, else_branch=branch)
    original = models.parse("(T[N,64] x, bool go) => (T[N,64] y)", "", opset=21)
    original.graph.node.append(choice)
    model, feeds = models.fuse(original)[0], {"x": x, "go": np.array(True)}
    assert level_of(model) == 4
    for form, plugin in ((model, True), (model, False), (models.restored(model, tmp_path), False)):
        assert models.error(*models.run(form, feeds, plugin=plugin), *layer.exact(x)) < 3e-2


def test_one_scale_for_a_whole_matrix_at_an_old_opset():
    constants = {"w": np.arange(-60, 60, dtype=np.int8).reshape(12, 10), "s": 0.25, "z": np.int8(3)}
    body = "d = DequantizeLinear(w, s, z) y = Gemm<transB=1>(x, d)"
    original = models.parse("(T[N,10] x) => (T[N,12] y)", body, constants, opset=13)
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["LinearDQ"]
    models.assert_same_results(original, model)


def test_onnx_runtimes_own_quantizer(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    block = Block((64, 96, 64), opset=21)
    quantizer = quantization.MatMulNBitsQuantizer(
        block.model(), block_size=32, quant_format=quantization.QuantFormat.QDQ
    )
    quantizer.process()
    onnx.save(quantizer.model.model, tmp_path / "in.onnx")
    glufuse.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert models.fused_types(onnx.load(tmp_path / "out.onnx")) == ["GatedMLPDQ"]
    (pair,) = pairs.find_pairs(tmp_path / "in.onnx", tmp_path / "out.onnx", None, {}, 0)
    (output,) = verify.verify(pair, None, None, silent).outputs
    assert output.passed


@pytest.mark.parametrize("setting", ["level", "entry"])
def test_a_session_that_would_not_round_the_rows_does_not(setting):
    layer, options = Layer(1024, (512,), **INT4), ort.SessionOptions()
    if setting == "level":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    else:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = glufuse.InferenceSession(layer.model().SerializeToString(), options)
    (x,) = layer.operands(3)
    assert session.report.counts == {"Linear": 1}
    assert models.error(*session.run(None, {"x": x}), *layer.exact(x)) < 1e-5


@needs_gather_of_bytes
@pytest.mark.parametrize("zero_points", [False, True])
def test_an_eight_bit_table_is_stored_once(zero_points, tmp_path):
    original = quantized_embedding(96, 96, bits=8, zero_points=zero_points).model()
    model, suffix = models.fuse(original)[0], "QZ" if zero_points else "Q"
    assert models.op_types(model) == ["TiedEmbedding" + suffix, "Neg", "Linear" + suffix]
    assert weight_bytes(model) <= weight_bytes(original)
    models.assert_same_results(original, model, {"i": np.array([0, 95, -3])})
    assert weight_bytes(models.restored(model, tmp_path)) <= weight_bytes(original)


BYTES = {"w": np.ones((32, 8), np.int8), "s": 0.5, "z": np.int8(0), "u": np.uint8(0)}
BYTES |= {"rows": np.ones(32, np.float32), "blocks": np.ones((2, 8), np.float32)}
BYTES |= {"wide": np.ones((32, 8), np.int16), "short": np.ones(7, np.float32)}
BYTES |= {"codes": np.ones((8, 1, 8), np.uint8), "scales": np.ones(8, np.float32)}
BYTES |= {"nibbles": np.ones((8, 1, 16), np.uint8), "order": np.zeros(32, np.int32)}
NBITS = "y = com.microsoft.MatMulNBits<K=32, N=8, block_size=32, bits="
PRODUCT = " y = MatMul(x, d)"
LEFT_ALONE = {
    "g_idx": ("format", NBITS + '4>(x, nibbles, scales, "", order)'),
    "2 bits": ("format", NBITS + "2>(x, codes, scales)"),
    "already runs fast": (
        "quantizer",
        "q, a, b = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, b) y = Cast<to=1>(i)",
    ),
    "activations are quantized too": (
        "quantizer",
        "q = QuantizeLinear(x, s, u) r = DequantizeLinear(q, s, u) d = DequantizeLinear(w, s, z)"
        " y = MatMul(r, d)",
    ),
    "are quantized too": (
        "quantizer",
        "d = DequantizeLinear(w, s, z) p = MatMul(x, d) q = QuantizeLinear(p, s, u)"
        " y = DequantizeLinear(q, s, u)",
    ),
    "spans several columns": ("format", "d = DequantizeLinear<axis=0>(w, rows)" + PRODUCT),
    "hold 24 weights": (
        "format",
        "d = DequantizeLinear<axis=0, block_size=24>(w, blocks)" + PRODUCT,
    ),
    "lacks an input": ("malformed", "d = DequantizeLinear(w)" + PRODUCT),
    "int16": ("format", "d = DequantizeLinear(wide, s)" + PRODUCT),
    "do not fit together": ("malformed", "d = DequantizeLinear(w, short)" + PRODUCT),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_left_alone(reason):
    code, body = LEFT_ALONE[reason]
    report = models.fuse(models.parse("(T[N,32] x) => (T[N,8] y)", body, BYTES, opset=21))[1]
    (near,) = report.left_alone
    assert (report.counts, near.kind, near.code) == ({}, "Linear", code)
    assert reason in near.reason

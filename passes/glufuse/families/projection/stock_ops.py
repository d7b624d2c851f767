"""The ops that multiply rows by a matrix, with their multiply-adds for one row."""

from __future__ import annotations

import math
from collections.abc import Callable

from glufuse.families.projection import linear
from glufuse.fusion.op_info import StockOp, Use, weights_at
from glufuse.graph import ops
from glufuse.graph.facts import operands, optional
from glufuse.graph.refusals import Code, Refused


def _why_float(use: Use) -> Refused:
    if use.node.op_type != "Einsum" and not use.is_weight(1):
        return Refused(Code.VARIANT, "its weights are on the left of the product")
    return Refused(Code.VARIANT, f"no kernel takes this form of {use.node.op_type}")


def _why_integer(use: Use) -> Refused:
    reason = "its activations are quantized to 8 bits, which ONNX Runtime already runs fast"
    return Refused(Code.QUANTIZER, reason)


def _einsum(use: Use) -> float | None:
    """An Einsum of one input only moves or sums values, so it is not counted."""
    count = len(use.node.inputs)
    return weights_at(*range(count))(use) if count > 1 else None


def _by_attributes(*N_attributes: str) -> Callable[[Use], float]:
    """Counts an op with packed weights, whose attributes give K and the N of each matrix."""
    return lambda use: use.attribute("K") * sum(map(use.attribute, N_attributes))


def _by_result(use: Use) -> float:
    """Counts an op with packed weights from the lengths of its input's and its result's rows."""
    K = (use.facts.shape(operands(use.node, 1)[0]) or (None,))[-1]
    N = (use.facts.shape(use.node.outputs[0]) or (None,))[-1]
    return K * N if K and N else use.size(1)


def _by_stated_shape(use: Use) -> float:
    shape = optional(use.node, 2)
    return math.prod((shape and use.facts.integers(shape)) or [2 * use.size(1)])


def _with_adapter(use: Use) -> float:
    adapter = (use.size(3) + use.size(5)) * 8 // max(use.attribute("lora_bits", 8), 1)
    return use.attribute("K") * use.attribute("N") + adapter


def _stock_ops() -> dict[str, StockOp]:
    floats = StockOp(linear.KIND, weights_at(0, 1), _why_float)
    integers = StockOp(linear.KIND, weights_at(0, 1), _why_integer)
    scaled_integers = StockOp(linear.KIND, weights_at(0, 3), _why_integer)
    microsoft = {
        "DynamicQuantizeMatMul": integers,
        "FusedMatMul": floats,
        "MatMulInteger16": StockOp(linear.KIND, weights_at(0, 1)),
        "MatMulIntegerToFloat": integers,
        "QGemm": scaled_integers,
        "QOrderedMatMul": StockOp(linear.KIND, weights_at(0, 2), _why_integer),
    }
    counts: dict[str, Callable[[Use], float | None]] = {
        "FusedGemm": weights_at(0, 1),
        "FusedMatMulActivation": weights_at(0, 1),
        "GemmFastGelu": weights_at(0, 1),
        "GemmFloat8": weights_at(0, 1),
        "MatMulBlockQuantizedFp4Weight": lambda use: 2 * use.size(1),
        "MatMulBlockQuantizedFp8Weight": weights_at(1),
        "MatMulBnb4": _by_attributes("N"),
        "MatMulFpQ4": _by_stated_shape,
        "MatMulNBits": _by_attributes("N"),
        "MatMulNBitsMlp": _by_attributes("N", "N"),
        "MatMulNBitsQLoRA": _with_adapter,
        "MatMulNBitsQkv": _by_attributes("Nq", "Nkv", "Nkv"),
        "MatMulPacked": _by_result,
        "SparseToDenseMatMul": weights_at(0, 1),
        "TransposeMatMul": weights_at(0, 1),
    }
    microsoft |= {name: StockOp(linear.KIND, count) for name, count in counts.items()}
    return {
        "Einsum": StockOp(linear.KIND, _einsum, _why_float),
        "Gemm": floats,
        "MatMul": floats,
        "MatMulInteger": integers,
        "QLinearMatMul": scaled_integers,
        **{f"{ops.MICROSOFT}.{name}": op for name, op in microsoft.items()},
    }


STOCK_OPS = _stock_ops()

"""Reads the ops that multiply rows by a float matrix, be that stored or dequantized."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import onnx_ir as ir

from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.weights.matrix import Matrix, Product

FLOAT_PRODUCTS = ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "Einsum")
# Reads the matrix, given the product's second input and whether the product transposes it.
Reader = Callable[[Facts, ir.Value, bool], Matrix]


def read_float_product(facts: Facts, node: ir.Node, read: Reader) -> Product | None:
    """Reads a MatMul, Gemm, FusedMatMul or Einsum.

    The first three share one reader, as each has a subset of the same attributes and inputs.
    """
    if node.op_type == "Einsum":
        return _read_einsum(facts, node, read)
    attributes, subject = node.attributes, f"{node.op_type} '{node.name}'"
    matrix = read(facts, operands(node, 2)[1], bool(attributes.get_int("transB")))
    if any(attributes.get_int(name) for name in ("transA", "transBatchA", "transBatchB")):
        raise Refused(Code.SHAPE, f"{subject} transposes its input")
    scale, beta = attributes.get_float("alpha", 1.0), attributes.get_float("beta", 1.0)
    if not math.isfinite(scale):
        raise Refused(Code.NEAR_MISS, f"the scale of {subject} is not finite")
    bias = optional(node, 2)
    if bias and not beta and not facts.is_constant(bias):
        raise Refused(Code.NOT_CONSTANT, f"the bias '{bias.name}' is not a stored constant")
    return Product(matrix, scale, bias if beta else None, beta)


def _read_einsum(facts: Facts, node: ir.Node, read: Reader) -> Product | None:
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    parsed = re.fullmatch(r"((?:\.\.\.)?\w*)(\w),(\w)(\w)->\1(\w)", equation)
    if parsed is None or not (sizes := facts.shape(operands(node, 1)[0])):
        return None
    row_labels, k_label, first, second, n_label = parsed.groups()
    labels = row_labels.replace(".", "") + k_label + n_label
    if len(set(labels)) != len(labels) or {first, second} != {k_label, n_label}:
        return None
    matrix = read(facts, operands(node, 2)[1], first == n_label)
    # Unlike MatMul, Einsum broadcasts the dimension that it sums over.
    return Product(matrix) if sizes[-1] == matrix.K else None

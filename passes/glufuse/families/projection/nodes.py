"""What generic code may know about the nodes of projections and embeddings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from glufuse.families.activation.site import ignores_gelu_approximation
from glufuse.families.projection import embedding, linear, mlp
from glufuse.fusion.op_info import INT8_TOLERANCE, INT16_TOLERANCE, OpInfo, stated_type
from glufuse.graph import ops
from glufuse.graph.shapes.known import Dims, Known
from glufuse.graph.shapes.other_ops import with_last_size
from glufuse.session_options import Effect
from glufuse.weights.dequantized import Dequantized
from glufuse.weights.int16 import Int16
from glufuse.weights.nbits import FLOAT_ZERO_POINTS


def matrix_sizes(node: ir.Node, K_prefix: str = "K", N_prefix: str = "N") -> list[tuple[int, int]]:
    """Returns (K, N) of each of a node's matrices, from the attributes with these prefixes."""
    sizes: list[tuple[int, int]] = []
    while N := node.attributes.get_int(f"{N_prefix}_{len(sizes)}"):
        sizes.append((node.attributes.get_int(f"{K_prefix}_{len(sizes)}", 0), N))
    return sizes


SizeReader = Callable[[ir.Node], list[tuple[int, int]]]


def product_info(kind: str, read_sizes: SizeReader) -> OpInfo:
    def infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
        """The last axis of each output has the N of one of the node's last matrices, in order."""
        last = read_sizes(node)[-len(node.outputs) :]
        results = [with_last_size(inputs[0], N) for _, N in last]
        if node.attributes.get_int("adds_residual"):
            return [results[0].with_dims(_broadcast(results[0].dims, inputs[2].dims))]
        return results

    return OpInfo(
        kind,
        infer,
        lambda use: sum(map(math.prod, read_sizes(use.node))),
        row_inputs=lambda facts, node: (0, 2) if node.attributes.get_int("adds_residual") else (0,),
    )


def embedding_info(read_sizes: SizeReader) -> OpInfo:
    def infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
        dims = inputs[0].dims
        return [Known(stated_type(node), None if dims is None else (*dims, read_sizes(node)[0][0]))]

    def table_size(node: ir.Node) -> int | None:
        return next((N for _, N in read_sizes(node)), None)

    return OpInfo(linear.KIND, infer, table_size=table_size)


def rounds_rows(node: ir.Node) -> bool:
    return node.attributes.get_int("accuracy_level") == ops.INTEGER_ACCURACY_LEVEL


def format_could_round(node: ir.Node, format_name: str | None) -> bool:
    """Whether a node keeps its rows in float32, although its format has an 8-bit kernel."""
    has_level = "accuracy_level" in node.attributes
    return has_level and not rounds_rows(node) and format_name != FLOAT_ZERO_POINTS


def format_tolerance(node: ir.Node, format_name: str | None) -> float:
    """Returns how far a format may move results beyond the original nodes' own arithmetic.

    A MatMulNBits states its own rounding, but a DequantizeLinear and a MatMul do not.
    """
    if format_name == Dequantized.FORMAT and rounds_rows(node):
        return INT8_TOLERANCE
    return INT16_TOLERANCE if format_name == Int16.FORMAT else 0


def format_ignores(node: ir.Node, effect: Effect, format_name: str | None) -> bool:
    if effect is Effect.FLOAT_BEFORE_DEQUANTIZER:
        return rounds_rows(node) and format_name == Dequantized.FORMAT
    return rounds_rows(node) and effect is Effect.FLOAT_ACTIVATIONS


def _tolerance(node: ir.Node) -> float:
    return format_tolerance(node, node.attributes.get_string("format"))


def _could_round(node: ir.Node) -> bool:
    return format_could_round(node, node.attributes.get_string("format"))


def _ignores(node: ir.Node, effect: Effect) -> bool:
    format_name = node.attributes.get_string("format")
    return format_ignores(node, effect, format_name) or ignores_gelu_approximation(node, effect)


def _broadcast(first: Dims | None, second: Dims | None) -> Dims | None:
    if first is None or second is None:
        return None
    dims: list[int | str | None] = []
    for a, b in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        fixed = [size for size in (a, b) if isinstance(size, int) and size != 1]
        if fixed:
            dims.append(fixed[0])
        elif b in (1, a):
            dims.append(a)
        else:
            dims.append(b if a == 1 else None)
    return tuple(dims[::-1])


def op_infos() -> dict[str, OpInfo]:
    infos: dict[str, OpInfo] = {}
    for module in (linear, mlp):
        info = product_info(module.KIND, matrix_sizes)
        info = replace(
            info, takes_kept=True, tolerance=_tolerance, ignores=_ignores, could_round=_could_round
        )
        infos |= dict.fromkeys(module.POOL.names, info)
    lookup = replace(embedding_info(matrix_sizes), tolerance=_tolerance)
    return infos | dict.fromkeys(embedding.POOL.names, lookup)

"""The op names that the pass no longer writes, and what generic code may know about them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from glufuse.families.attention.nodes import DOT_PRODUCT_INFO, group_query_info
from glufuse.families.convolution.nodes import CONVOLUTION_INFO, upsampled_rows
from glufuse.families.projection.nodes import (
    embedding_info,
    format_could_round,
    format_ignores,
    format_tolerance,
    matrix_sizes,
    product_info,
)
from glufuse.fusion.op_info import OpInfo, Use, stated_type
from glufuse.graph.shapes.known import Known
from glufuse.graph.shapes.other_ops import declared_head_dim, with_last_size
from glufuse.session_options import Effect

_GLUS = ("SwiGLU", "ClampedSwiGLU", "ReGLU", "GeGLU", "TanhGeGLU")
# Maps each op name suffix of format version 2 to the current name of its weight format.
_FORMATS = {"": "float", "Q": "Q", "QZ": "QZ", "QF": "QF", "DQ": "DQ", "I16": "I16"}
_KINDS = {"Linear": "Linear", "Linear2": "Linear", "Linear3": "Linear"}
_KINDS |= {"MLP": "MLP", "GatedMLP": "MLP"}
_GELU_CODE = 4  # the value of a projection's attribute `activation` that means GELU


def _stored_integer(node: ir.Node, name: str) -> int | None:
    tensor = node.attributes.get_tensor(name)
    return int(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _version_1_mlp(glu: str) -> OpInfo:
    def infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
        x = Known(stated_type(node), inputs[0].dims)
        return [with_last_size(x, node.attributes.get_int("output_size"))]

    def multiply_adds(use: Use) -> float:
        sides = 2 * use.attribute("input_size") + use.attribute("output_size")
        return use.attribute("hidden_size") * sides

    def ignores(node: ir.Node, effect: Effect) -> bool:
        if effect is Effect.APPROXIMATE_GELU:
            return glu == "GeGLU"
        return format_ignores(node, effect, None)

    return OpInfo(
        "MLP",
        infer,
        multiply_adds,
        ignores=ignores,
        could_round=functools.partial(format_could_round, format_name=None),
        row_inputs=lambda facts, node: (0,),
    )


def _version_2_sizes(node: ir.Node) -> list[tuple[int, int]]:
    return matrix_sizes(node, "depth", "width")


def _version_2_product(kind: str, format_name: str) -> OpInfo:
    def ignores(node: ir.Node, effect: Effect) -> bool:
        if effect is Effect.APPROXIMATE_GELU:
            return _stored_integer(node, "activation") == _GELU_CODE
        return format_ignores(node, effect, format_name)

    return replace(
        product_info(kind, _version_2_sizes),
        tolerance=functools.partial(format_tolerance, format_name=format_name),
        ignores=ignores,
        could_round=functools.partial(format_could_round, format_name=format_name),
    )


def _infer_convolution(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [Known(stated_type(node), (None, None, None, (inputs[0].dims or (None,))[0]))]


def _op_names(name: str, suffix: str) -> list[str]:
    """Returns an op name and its `Half` form for float16 tensors, which the format I16 lacks."""
    return [name + suffix] if suffix == "I16" else [name + suffix, f"{name}{suffix}Half"]


def op_infos() -> dict[str, OpInfo]:
    infos: dict[str, OpInfo] = {}
    for glu, suffix in itertools.product(_GLUS, ("", "Q4", "Q4Z")):
        infos |= dict.fromkeys(_op_names(f"{glu}MLP", suffix), _version_1_mlp(glu))
    lookup = embedding_info(_version_2_sizes)
    infos |= dict.fromkeys(_op_names("Embedding", ""), lookup)
    for suffix, format_name in _FORMATS.items():
        for name, kind in _KINDS.items():
            infos |= dict.fromkeys(_op_names(name, suffix), _version_2_product(kind, format_name))
        if suffix not in ("QF", "DQ"):
            tolerance = functools.partial(format_tolerance, format_name=format_name)
            tied = replace(lookup, tolerance=tolerance)
            infos |= dict.fromkeys(_op_names("TiedEmbedding", suffix), tied)
    for name in ("Attention", "CachedAttention", "CachedAttentionHalf"):
        infos[name] = DOT_PRODUCT_INFO
    for prefix, suffix in itertools.product(("", "Packed"), ("", "Rotary")):
        head_dim = functools.partial(declared_head_dim, is_packed=bool(prefix))
        info = group_query_info(1 if prefix else 3, head_dim)
        infos |= dict.fromkeys(_op_names(f"{prefix}GroupQueryAttention", suffix), info)
    convolution = replace(
        CONVOLUTION_INFO,
        infer=_infer_convolution,
        multiply_adds=lambda use: use.size(0),
        rows=lambda use: upsampled_rows(use, _stored_integer(use.node, "upsampling_0") or 1),
        ignores=lambda node, effect: False,
    )
    for count in ("", *range(2, 9)):
        infos[f"Convolution{count}"] = convolution
    return {name: replace(info, is_legacy=True) for name, info in infos.items()}

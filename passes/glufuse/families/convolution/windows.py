"""Reads a single Conv or pool node into a site, or refuses it."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution.conv import Convolution, Piece
from glufuse.families.convolution.filters import Filters
from glufuse.families.convolution.layouts import IMAGE_RANK, RANKS
from glufuse.families.convolution.pooling import GLOBAL, Pooling
from glufuse.families.convolution.site import Padding, Window
from glufuse.graph.body import FIRST_OPSET_WITH_ALLOWZERO
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.stock_nodes import require_float
from glufuse.weights.stored import read_weight

POOLS = ("AveragePool", "MaxPool", GLOBAL, "ReduceMean")
# The limit on a window's side, a stride and a pad, by rank. The check's samples grow with them.
MAX_SIDES = {3: 1024, 4: 32}


def is_convolution(facts: Facts, node: ir.Node) -> bool:
    weight = optional(node, 1) if op_name(node) == "Conv" and len(node.outputs) == 1 else None
    return weight is not None and len(facts.shape(weight) or ()) in RANKS


def read_convolution(facts: Facts, node: ir.Node) -> Convolution:
    x, filters = operands(node, 2)
    dtype = require_float(facts, filters)
    weight, group = read_weight(facts, filters), node.attributes.get_int("group", 1)
    out_channels, group_channels, *sides = weight.shape
    if not weight.size:
        raise Refused(Code.SHAPE, "it is statically empty")
    if group != 1 and (group, 1) != (out_channels, group_channels):
        raise Refused(Code.VARIANT, "its groups are neither one nor single channels")
    given = optional(node, 2)
    bias = np.zeros(out_channels) if given is None else read_weight(facts, given, "bias").read()
    window = _read_window(node, tuple(sides), len(sides))
    if bias.shape != (out_channels,) or window.kernel_shape != tuple(sides):
        raise Refused(Code.MALFORMED, "its bias or its kernel_shape does not fit its weights")
    if _may_meet_empty_barrier(facts, x, window):
        raise Refused(Code.VARIANT, "below opset 14, its padding must be shorter than its window")
    # ONNX Runtime's kernels differ on whether they multiply the padding by such a weight.
    if not all(np.isfinite(piece).all() for piece in weight.pieces()):
        raise Refused(Code.VARIANT, "a weight is not finite")
    return Convolution(
        pieces=(Piece.whole(facts.through_casts(x), group_channels * group),),
        filters=Filters(weight, np.ones(out_channels), bias.astype(np.float64)),
        window=window,
        is_depthwise=group > 1,
        result=node.outputs[0],
        dtype=dtype,
    )


def _may_meet_empty_barrier(facts: Facts, image: ir.Value, window: Window) -> bool:
    """The Reshape of a barrier (see borders.py) needs `allowzero` for an empty side."""
    has_pixels = all((facts.shape(image) or (None,) * window.rank)[2:])
    is_old = facts.opsets[""] < FIRST_OPSET_WITH_ALLOWZERO
    return is_old and window.fits_in_padding and not has_pixels


def read_pool(facts: Facts, node: ir.Node) -> Pooling | None:
    """Reads a pool of an image. Returns None for a ReduceMean that is no global pool."""
    x, result = facts.through_casts(operands(node, 1)[0]), node.outputs[0]
    if node.op_type == "ReduceMean":
        given = optional(node, 1)
        axes = facts.integers(given) if given else node.attributes.get_ints("axes")
        is_global = sorted(axis + IMAGE_RANK * (axis < 0) for axis in axes or ()) == [2, 3]
        if not is_global or not node.attributes.get_int("keepdims", 1):
            return None
    dtype = require_float(facts, x)
    if node.op_type in ("ReduceMean", GLOBAL):
        return Pooling(GLOBAL, x, result, dtype, Window((1, 1)))
    window = _read_window(node, (), 2)
    if window.padding and window.strides == (1, 1):
        window = _with_stated_pads(window)
    if node.attributes.get_int("ceil_mode") or window.padding or window.dilations != (1, 1):
        raise Refused(Code.VARIANT, "its pool has ceil_mode, dilations, or auto_pad with a stride")
    if len(node.outputs) > 1:
        raise Refused(Code.VARIANT, "its pool also gives indices")
    if any(pad >= side for pad, side in zip(window.pads, window.kernel_shape * 2, strict=True)):
        raise Refused(Code.MALFORMED, "a pad is as long as its pool's window")
    counts_padding = bool(node.attributes.get_int("count_include_pad"))
    return Pooling(node.op_type, x, result, dtype, window, counts_padding)


def _with_stated_pads(window: Window) -> Window:
    """With strides of 1, the padding does not depend on the image's size."""
    fewer = [(side - 1) // 2 for side in window.kernel_shape]
    more = [side // 2 for side in window.kernel_shape]
    pads = (*fewer, *more) if window.padding is Padding.SAME_UPPER else (*more, *fewer)
    return dataclasses.replace(window, pads=pads, padding=Padding.NOTSET)


def padded(facts: Facts, node: ir.Node, window: Window) -> Window | None:
    """Returns the window with this node's padding added, if it pads the pixels with zeros."""
    given, fill, named_axes = (optional(node, index) for index in (1, 2, 3))
    if op_name(node) != "Pad" or given is None or window.padding:
        return None
    if node.attributes.get_string("mode", "constant") != "constant":
        return None
    counts, rank = facts.integers(given), window.rank
    axes = range(rank) if named_axes is None else facts.integers(named_axes)
    if counts is None or axes is None or (fill is not None and facts.scalar(fill) != 0):
        return None
    if len(counts) != 2 * len(axes) or not all(-rank <= axis < rank for axis in axes):
        return None
    if len({axis % rank for axis in axes}) != len(axes):
        return None
    ends = np.zeros((2, rank), np.int64)
    ends[:, list(axes)] = np.reshape(counts, (2, -1))
    max_extra = MAX_SIDES[rank] - np.reshape(window.pads, (2, -1))
    if ends[:, :2].any() or (ends < 0).any() or (ends[:, 2:] > max_extra).any():
        return None
    wider = dataclasses.replace(window, pads=tuple((ends[:, 2:].ravel() + window.pads).tolist()))
    return None if _may_meet_empty_barrier(facts, operands(node, 1)[0], wider) else wider


def _read_window(node: ir.Node, kernel: tuple[int, ...], dimensions: int) -> Window:
    def sides(name: str, default: tuple[int, ...], count: int, minimum: int) -> tuple[int, ...]:
        values = tuple(node.attributes.get_ints(name, default))
        if len(values) != count or min(values) < minimum:
            raise Refused(Code.MALFORMED, f"its {name} is not that of an image")
        return values

    mode = node.attributes.get_string("auto_pad", "NOTSET")
    window = Window(
        sides("kernel_shape", kernel, dimensions, 1),
        sides("strides", (1,) * dimensions, dimensions, 1),
        sides("dilations", (1,) * dimensions, dimensions, 1),
        sides("pads", (0, 0) * dimensions, 2 * dimensions, 0),
        Padding.__members__.get(mode, Padding.NOTSET),
    )
    if mode not in ("VALID", *Padding.__members__) or (mode != "NOTSET" and any(window.pads)):
        raise Refused(Code.MALFORMED, "its auto_pad is unknown, or comes with pads")
    if window.padding and max(window.dilations) > 1:
        raise Refused(Code.VARIANT, "ONNX Runtime takes no dilations with its auto_pad")
    gaps = [stride - side for stride, side in zip(window.strides, window.kernel_shape, strict=True)]
    if window.padding and max(gaps) > 1:
        raise Refused(
            Code.VARIANT, "with its auto_pad, ONNX Runtime would pad by less than nothing"
        )
    limit = MAX_SIDES[window.rank]
    if max(*window.spans, *window.strides, *window.dilations, *window.pads) > limit:
        raise Refused(Code.SHAPE, f"its window, a stride or a pad is longer than {limit}")
    return window

"""Estimates how much faster a fused region is than ONNX Runtime's own layout and kernels.

Costs are in multiply-adds, and are fitted to benchmarks/sweep.py. Each is for one pixel.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from glufuse.families.activation import table
from glufuse.families.activation.site import ActivationSite
from glufuse.families.convolution import layouts
from glufuse.families.convolution.conv import Convolution
from glufuse.families.convolution.group_norm import GroupNorm
from glufuse.families.convolution.plan import LINE_TAPS
from glufuse.families.convolution.site import ChannelsLastSite
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.weights.layout import PANEL, round_up

# These are for each value.
_TRANSPOSE_COST = 55
_PASS_COST = 26  # an elementwise node of its own
_EPILOGUE_COST = 6  # our stores to a channels-last image, beyond those to a blocked one
_NORM_COST = 60  # ONNX Runtime's passes for a group norm, beyond ours
_REORDER_COST = 30  # ONNX Runtime's own conversion to or from its blocked layout
_RESIZE_COST = 600  # a Resize outside that layout, beyond one inside it
# These are for each value of a window. We copy the windows of a wide convolution, and count that
# for every one. ONNX Runtime copies those of a sequence.
_COPY_COST, _STOCK_COPY_COST, _STOCK_DEPTHWISE_COST = 4, 14, 10

_LANES = 16  # of the widest vectors
_STOCK_PANEL = 16  # ONNX Runtime pads an image's output channels to a multiple of this
# The time of a multiply-add in each of our methods, relative to ONNX Runtime's. Winograd's methods
# are taken at their gain on a small image.
_DIRECT_TIME, _SQUARE_TIME, _LINE_TIME = 1.01, 0.55, 0.7
# A low image takes tiles along its rows. Their products take this share of the time, and their
# transforms as long as this many more filters.
_LOW_TIME, _LOW_TRANSFORM_COST = 0.55, 14
_MARGIN = 0.02  # the share of its multiply-adds that a region must save beyond its costs
_EMPTY_HALF_SAVING = 0.35  # the share of its time that a half-empty panel saves
# ONNX Runtime keeps its blocked layout through these.
_BLOCKED_OPS = ("AveragePool", "Conv", "GlobalMaxPool", "MaxPool")


def saving(facts: Facts, site: ChannelsLastSite) -> float:
    """Returns what a site saves for one pixel of its result."""
    if isinstance(site, GroupNorm):
        return site.channels * (_NORM_COST + _PASS_COST * _passes(site.activation))
    if not isinstance(site, Convolution):
        return 0
    passes = _passes(site.activation) + (site.slopes is not None) + 3 * (site.filters.parts - 1)
    if site.rank == layouts.SEQUENCE_RANK or site.is_residual_per_image:
        passes += site.residual is not None
    saved = site.out_channels * (_PASS_COST * passes - _EPILOGUE_COST)
    saved += _saving_in_product(site, _low_height(facts, site))
    return saved + site.in_channels * _PASS_COST * (site.gate is not None)


def margin(site: ChannelsLastSite) -> float:
    """Returns what a site must save for one pixel, so that it still gains on a busy machine."""
    return _MARGIN * site.filters.weight.size if isinstance(site, Convolution) else 0


def global_pool_saving(channels: int) -> float:
    """Returns what is saved for one pixel of a global pool's input, inside a squeeze-excite.

    ONNX Runtime leaves its blocked layout to scale that image, and then enters it again.
    """
    return 2 * _REORDER_COST * channels


def _passes(activation: ActivationSite | None) -> float:
    """ONNX Runtime's convolutions apply most cheap activations themselves, at almost no cost."""
    if activation is None:
        return 0
    if activation.function is table.HARD_SWISH:
        return 0.5
    return 0 if activation.function.is_cheap else 1


def _low_height(facts: Facts, site: Convolution) -> int | None:
    """Returns the height of an image that the model declares to be lower than the window.

    One that is narrower too does not count, since ONNX Runtime is slow at a row's ends.
    """
    hint = facts.hint(site.pieces[0].value)
    if site.rank != layouts.IMAGE_RANK or not hint or len(hint.sizes) != site.rank:
        return None
    height, width = ((size or 0) * site.pieces[0].upsampling for size in hint.sizes[2:])
    rows, columns = site.window.kernel_shape
    return height if 0 < height < rows and not 0 < width < columns else None


def _saving_in_product(site: Convolution, low_height: int | None) -> float:
    n, k, window = site.filters.count, site.filters.k, site.window
    is_sequence = site.rank == layouts.SEQUENCE_RANK
    if site.is_depthwise:
        # Our kernel takes as long for a part of a vector as for a whole one.
        unused = (round_up(n, _LANES) - n) * (k + _TRANSPOSE_COST)
        return n * k * _STOCK_DEPTHWISE_COST - unused if is_sequence else 0
    stock = n if n < _STOCK_PANEL else round_up(n, _STOCK_PANEL)
    if math.prod(window.kernel_shape + window.strides) > 1:
        stock += _STOCK_COPY_COST * is_sequence - _COPY_COST
    time = _DIRECT_TIME
    if site.is_winograd:
        axes = zip(window.kernel_shape, window.strides, strict=True)
        # A filter is filled up to whole groups of three taps.
        waste = min(
            round_up(taps, 3) / taps for taps, step in axes if step == 1 and taps in LINE_TAPS
        )
        is_square = window.spans == [3, 3] and math.prod(window.strides) == 1
        time = _SQUARE_TIME if is_square else _LINE_TIME * waste
        if low_height:
            time = min(_DIRECT_TIME, (_LOW_TIME + _LOW_TRANSFORM_COST / n) * waste)
    ours: float = round_up(n, PANEL)
    if not site.is_winograd and ours - n >= PANEL / 2:
        ours -= _EMPTY_HALF_SAVING * PANEL
    live_share = low_height / window.kernel_shape[0] if low_height else 1
    return k * live_share * (stock - ours * time)


def border_cost(facts: Facts, neighbour: ir.Node | None, rank: int, *, is_reader: bool) -> float:
    """Returns the cost of one value that crosses a region's border, to or from a stock node."""
    cancelling = layouts.to_last(rank) if is_reader else layouts.to_first(rank)
    # In float16, a Cast keeps our Transpose from cancelling against the model's.
    if neighbour and layouts.is_transpose(neighbour, cancelling):
        return 0 if facts.dtype(neighbour.outputs[0]) == ops.FLOAT32 else _TRANSPOSE_COST
    if neighbour is None or rank != layouts.IMAGE_RANK:
        return _TRANSPOSE_COST
    if op_name(neighbour) in _BLOCKED_OPS:
        return _TRANSPOSE_COST + _REORDER_COST
    if is_reader and op_name(neighbour) == "Resize":
        return _TRANSPOSE_COST + _RESIZE_COST * _blocked_growth(facts, neighbour)
    return _TRANSPOSE_COST


def _blocked_growth(facts: Facts, resize: ir.Node) -> float:
    """Returns by how much a Resize enlarges an image, if the blocked layout has a kernel for it."""
    before, after = (facts.hint(x) if x else None for x in (resize.inputs[0], resize.outputs[0]))
    scales = layouts.resize_scales(facts, resize)
    if scales is None and before and after and len(before.sizes) == len(after.sizes):
        sizes = zip(before.sizes[2:], after.sizes[2:], strict=True)
        scales = [new / old if new and old else 0 for old, new in sizes]
    is_whole = scales and all(float(scale).is_integer() for scale in scales)
    is_known = resize.attributes.get_string("mode", "nearest") in ("linear", "nearest")
    return math.prod(scales) if scales and is_whole and is_known else 0

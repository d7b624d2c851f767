"""Traces an image's channels back through Concat, Split, Slice and Resizes that repeat pixels."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import onnx_ir as ir

from glufuse.families.activation.halves import part_of
from glufuse.families.convolution import layouts
from glufuse.families.convolution.conv import MAX_PIECES, Piece
from glufuse.families.convolution.layouts import IMAGE_RANK, channels_of
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands

_MAX_NODES = 32
# The check's samples grow with the channels and the upsampling, so both are limited.
_MAX_CHANNELS, _MAX_UPSAMPLING = 1 << 13, 8
# The pairs of coordinate_transformation_mode and nearest_mode with which an integer scale repeats
# each pixel.
_REPEATING = {("asymmetric", "floor")} | {
    (transformation, rounding)
    for transformation in ("half_pixel", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


def pieces_of(facts: Facts, whole: Piece, rank: int, *, only_slices: bool) -> tuple[Piece, ...]:
    """Returns the pieces of earlier images whose concatenation is `whole`.

    With `only_slices`, it follows only Slice and Split, so it returns one piece with no upsampling.
    """
    pending, found, visits = [whole], list[Piece](), 0
    while pending:
        piece, visits = pending.pop(), visits + 1
        found_sources = _source_pieces(facts, piece, rank, only_slices)
        sources = list(found_sources) if visits <= _MAX_NODES else []
        if sources:
            pending += reversed(sources)
        elif found and _continues(found[-1], piece):
            channels = range(found[-1].channels.start, piece.channels.stop)
            found[-1] = dataclasses.replace(piece, channels=channels)
        else:
            found.append(piece)
    scales = {piece.value: piece.upsampling for piece in found}
    is_consistent = all(scales[piece.value] == piece.upsampling for piece in found)
    return tuple(found) if len(found) <= MAX_PIECES and is_consistent else (whole,)


def _continues(first: Piece, second: Piece) -> bool:
    is_alike = (first.value, first.upsampling) == (second.value, second.upsampling)
    return is_alike and first.channels.stop == second.channels.start


def _source_pieces(facts: Facts, piece: Piece, rank: int, only_slices: bool) -> Iterator[Piece]:
    """Yields the pieces that this piece is copied from, if its producer only moves values."""
    node, chosen = piece.value.producer(), piece.channels
    if node is None or op_name(node) not in ("Concat", "Resize", "Slice", "Split"):
        return
    # A Resize's output has no proved sizes, so its input's channels are checked below instead.
    if node.op_type != "Resize" and channels_of(facts, piece.value, rank) != piece.total_channels:
        return
    if part := part_of(facts, piece.value):
        if part.axis == 1 - rank and part.indices.step == 1 and part.size <= _MAX_CHANNELS:
            channels = part.indices[chosen.start : chosen.stop]
            yield Piece(part.whole, part.size, channels, piece.upsampling)
    elif only_slices:
        return
    elif node.op_type == "Resize":
        source = facts.through_casts(operands(node, 1)[0])
        upsampling = piece.upsampling * _repeats(facts, node)
        if (
            0 < upsampling <= _MAX_UPSAMPLING
            and channels_of(facts, source, rank) == piece.total_channels
        ):
            yield Piece(source, piece.total_channels, chosen, upsampling)
    # Taking a part of a Concat would leave some of its inputs unread, and their sizes unchecked.
    elif op_name(node) == "Concat" and len(chosen) == piece.total_channels:
        counts = [
            (value, channels_of(facts, value, rank) or 0) for value in facts.data_inputs(node)
        ]
        if node.attributes.get_int("axis") in (1, 1 - rank) and all(n for _, n in counts):
            yield from (Piece(value, n, range(n), piece.upsampling) for value, n in counts)


def _repeats(facts: Facts, resize: ir.Node) -> int:
    """Returns how often a Resize repeats each pixel along H and W, or 0 for any other Resize."""
    scales = layouts.nearest_scales(facts, resize) or [0] * IMAGE_RANK
    modes = (
        resize.attributes.get_string("coordinate_transformation_mode", "half_pixel"),
        resize.attributes.get_string("nearest_mode", "round_prefer_floor"),
    )
    # Only scales of 2, 4 and 8 are taken, because dividing by them is exact.
    if modes in _REPEATING and scales in ([1, 1, 2, 2], [1, 1, 4, 4], [1, 1, 8, 8]):
        return int(scales[-1])
    return 0

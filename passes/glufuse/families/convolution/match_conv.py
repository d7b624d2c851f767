"""Extends a Conv into the largest site that the kernel supports.

1. It folds in a BatchNormalization, and constants that scale or shift each channel.
2. It absorbs the activation or the GLU after those, and an Add of another image. The activation may
   also follow that Add.
3. It absorbs a Pad of zeros before the Conv, and a Mul by one factor for each channel, as in
   squeeze-excite.
4. It reads its input and its residual in place, without the nodes that only copy their channels.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.families.activation.halves import find_halves
from glufuse.families.activation.site import ActivationSite, Halves
from glufuse.families.convolution import affine, windows
from glufuse.families.convolution.conv import Convolution, Piece
from glufuse.families.convolution.layouts import channels_of
from glufuse.families.convolution.pieces import pieces_of
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.patterns import next_reader, other_operand
from glufuse.graph.refusals import Refused
from glufuse.weights.stored import read_weight


class _Glu(NamedTuple):
    activation: ActivationSite
    halves: Halves
    result: ir.Value


class ConvMatcher:
    def __init__(self, facts: Facts, activations: Mapping[ir.Value, ActivationSite]) -> None:
        """`activations` maps the input of each activation to its site."""
        self._facts, self._activations = facts, activations
        self._activated = {site.result for site in activations.values()}
        self._glus: dict[ir.Value, _Glu] = {}  # keyed by the tensor that has both halves
        for gate, activation in activations.items():
            product = next_reader(facts, activation.result)
            with contextlib.suppress(Refused):  # raised if a node lacks an input
                if product and op_name(product) == "Mul":
                    value = other_operand(facts, product, activation.result)
                    if found := find_halves(facts, gate, value):
                        self._glus[found[0]] = _Glu(activation, found[1], product.outputs[0])
        self.claimed: set[ir.Node] = set()

    def grow(self, site: Convolution) -> Convolution:
        start = affine.Affine(site.filters.scales, site.filters.bias, site.result)
        scales, bias, result = affine.fold(self._facts, start, site.rank, self._activations)
        filters = dataclasses.replace(site.filters, scales=scales, bias=bias)
        site = dataclasses.replace(site, filters=filters, result=result)
        for step in (
            self._with_glu,
            self._with_activation,
            self._with_residual,
            self._with_activation,  # it may also follow the residual
            self._with_pad,
            self._with_gate,
        ):
            grown = step(site)
            site = grown if grown and self._is_free(grown) else site
        self.claimed.update(self._facts.work_of(site))
        return self._with_pieces(site)

    def _is_free(self, site: Convolution) -> bool:
        return self._facts.is_exclusive(site) and self.claimed.isdisjoint(self._facts.work_of(site))

    def _with_glu(self, site: Convolution) -> Convolution | None:
        glu = self._glus.get(site.result)
        if glu is None or site.is_depthwise:
            return None
        if glu.halves.axis != 1 - site.rank or glu.halves.gate.step != 1:
            return None
        filters = dataclasses.replace(site.filters, gate_half=int(glu.halves.gate.start > 0))
        return dataclasses.replace(
            site, filters=filters, activation=glu.activation, result=glu.result
        )

    def _with_activation(self, site: Convolution) -> Convolution | None:
        if site.is_activated:
            return None
        site = dataclasses.replace(site, activates_sum=site.residual is not None)
        if activation := self._activations.get(site.result):
            return dataclasses.replace(site, activation=activation, result=activation.result)
        node = next_reader(self._facts, site.result)
        given = optional(node, 1) if node and op_name(node) == "PRelu" else None
        if node is None or given is None:
            return None
        slopes = affine.channel_vector(self._facts, given, site.out_channels, site.rank)
        if slopes is None or not np.isfinite(slopes).all():
            return None
        return dataclasses.replace(site, slopes=slopes.astype(np.float32), result=node.outputs[0])

    def _with_residual(self, site: Convolution) -> Convolution | None:
        facts, add = self._facts, next_reader(self._facts, site.result)
        if add is None or op_name(add) != "Add" or None in add.inputs[:2]:
            return None
        other = other_operand(facts, add, site.result)
        is_per_image = _has_one_pixel(facts, other, site.out_channels, site.rank)
        if channels_of(facts, other, site.rank) != site.out_channels:
            return None
        if not is_per_image and facts.one_broadcasts(site.result, other):
            return None
        # The check could not draw one tensor in two shapes.
        is_per_image &= other is not site.pieces[0].value
        residual = Piece.whole(other, site.out_channels)
        return dataclasses.replace(
            site, residual=residual, is_residual_per_image=is_per_image, result=add.outputs[0]
        )

    def _with_pad(self, site: Convolution) -> Convolution | None:
        pad = site.pieces[0].value.producer()
        window = None if pad is None else windows.padded(self._facts, pad, site.window)
        if pad is None or window is None or not self._facts.sole_reader(pad.outputs[0]):
            return None
        image = Piece.whole(self._facts.through_casts(operands(pad, 1)[0]), site.in_channels)
        return dataclasses.replace(site, pieces=(image,), window=window)

    def _with_gate(self, site: Convolution) -> Convolution | None:
        facts, product = self._facts, site.pieces[0].value.producer()
        if site.is_depthwise or product is None or op_name(product) != "Mul":
            return None
        # On an image of one pixel, a Swish looks like a gate too.
        if product.outputs[0] in self._activated or not facts.sole_reader(product.outputs[0]):
            return None
        factors = facts.data_inputs(product)
        # A constant is better folded into the convolution before it.
        if len(factors) != 2 or any(map(self._is_stored, factors)):
            return None
        for image, gate in (factors, factors[::-1]):
            is_gate = _has_one_pixel(facts, gate, site.in_channels, site.rank) and image is not gate
            if is_gate and channels_of(facts, image, site.rank) == site.in_channels:
                pieces = (Piece.whole(image, site.in_channels),)
                return dataclasses.replace(site, pieces=pieces, gate=gate)
        return None

    def _is_stored(self, value: ir.Value) -> bool:
        try:
            read_weight(self._facts, value)
        except Refused:
            return False
        return True

    def _with_pieces(self, site: Convolution) -> Convolution:
        facts, residual = self._facts, site.residual
        pieces = pieces_of(facts, site.pieces[0], site.rank, only_slices=site.is_depthwise)
        residual = residual and pieces_of(facts, residual, site.rank, only_slices=True)[0]
        grown = dataclasses.replace(site, pieces=pieces, residual=residual)
        # The check cannot both draw a value at random and compute it from other operands.
        return site if _derives_an_operand(facts, site, grown) else grown


def _has_one_pixel(facts: Facts, value: ir.Value, channels: int, rank: int) -> bool:
    return (facts.shape(value) or ())[1:] == (channels, *[1] * (rank - 2))


def _derives_an_operand(facts: Facts, site: Convolution, grown: Convolution) -> bool:
    """Whether an operand of `grown` is also computed by one of the nodes that it bypasses."""
    operands = set(grown.operands)
    own = {piece.value for piece in grown.pieces}
    passed = facts.between(own, site.pieces[0].value)
    if site.residual and grown.residual:
        passed += facts.between([grown.residual.value], site.residual.value)
    return any(not operands.isdisjoint(node.outputs) for node in passed)

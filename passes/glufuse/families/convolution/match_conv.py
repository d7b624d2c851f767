"""Extends a Conv into the largest site that the kernel supports.

1. It folds in a BatchNormalization, and constants that scale or shift each channel.
2. It absorbs the activation after those, and then an Add of another image.
3. It absorbs a Pad of zeros before the Conv, and a Mul by one factor for each channel, as in
   squeeze-excite.
4. It reads its input and its residual in place, without the nodes that only copy their channels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from glufuse.families.activation.site import ActivationSite
from glufuse.families.convolution import windows
from glufuse.families.convolution.conv import Convolution, Piece
from glufuse.families.convolution.layouts import RANK
from glufuse.families.convolution.pieces import channels_of, pieces_of
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands
from glufuse.graph.patterns import next_reader, other_operand
from glufuse.graph.refusals import Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights.stored import read_weight

_MAX_FOLDS = 4
# A folded scale must lie between this and its reciprocal. The scaled weights then neither overflow
# nor underflow where the scaled sums would not.
_MAX_SCALE = 2.0**30


class ConvMatcher:
    def __init__(self, facts: Facts, activations: Mapping[ir.Value, ActivationSite]) -> None:
        """`activations` maps the input of each activation to its site."""
        self._facts, self._activations = facts, activations
        self._activated = {site.result for site in activations.values()}
        self.claimed: set[ir.Node] = set()

    def grow(self, site: Convolution) -> Convolution:
        for _ in range(_MAX_FOLDS):
            if site.result in self._activations or (folded := self._folded(site)) is None:
                break
            site = folded
        for step in (self._with_activation, self._with_residual, self._with_pad, self._with_gate):
            grown = step(site)
            site = grown if grown and self._is_free(grown) else site
        self.claimed.update(self._facts.work_of(site))
        return self._with_pieces(site)

    def _is_free(self, site: Convolution) -> bool:
        return self._facts.is_exclusive(site) and self.claimed.isdisjoint(self._facts.work_of(site))

    def _folded(self, site: Convolution) -> Convolution | None:
        node = next_reader(self._facts, site.result)
        try:
            affine = None if node is None else self._affine(site, node)
        except Refused:
            return None
        if node is None or affine is None:
            return None
        scales, shifts = affine
        scales_so_far = scales * site.scales
        sizes, bias = np.abs(scales_so_far), site.bias * scales + shifts
        is_in_range = (sizes == 0) | ((sizes > 1 / _MAX_SCALE) & (sizes < _MAX_SCALE))
        if not is_in_range.all() or not (np.abs(bias) < ops.FLOAT32_MAX).all():
            return None
        return dataclasses.replace(
            site,
            scales=scales_so_far,
            bias=bias,
            result=node.outputs[0],
        )

    def _affine(self, site: Convolution, node: ir.Node) -> tuple[Array, Array] | None:
        """Returns (scales, shifts) if the node only scales and shifts each channel."""
        facts, ones = self._facts, np.ones(site.out_channels)
        if op_name(node) in ("Add", "Mul"):
            weight = read_weight(facts, other_operand(facts, node, site.result))
            shape = (1,) * (RANK - len(weight.shape)) + weight.shape
            if shape not in ((1, site.out_channels, 1, 1), (1,) * RANK):
                return None
            values = ones * weight.read().ravel()
            return (ones, values) if node.op_type == "Add" else (values, 0 * ones)
        if op_name(node) != "BatchNormalization" or node.attributes.get_int("training_mode"):
            return None
        weights = [read_weight(facts, value) for value in operands(node, 5)[1:]]
        if any(weight.shape != (site.out_channels,) for weight in weights):
            return None
        scale, shift, mean, variance = (ones * weight.read() for weight in weights)
        with np.errstate(all="ignore"):
            scale /= np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            return scale, shift - mean * scale

    def _with_activation(self, site: Convolution) -> Convolution | None:
        activation = self._activations.get(site.result)
        if activation is None:
            return None
        return dataclasses.replace(site, activation=activation, result=activation.result)

    def _with_residual(self, site: Convolution) -> Convolution | None:
        facts, add = self._facts, next_reader(self._facts, site.result)
        if add is None or op_name(add) != "Add" or None in add.inputs[:2]:
            return None
        other = other_operand(facts, add, site.result)
        if channels_of(facts, other) != site.out_channels or facts.one_broadcasts(
            site.result, other
        ):
            return None
        residual = Piece.whole(other, site.out_channels)
        return dataclasses.replace(site, residual=residual, result=add.outputs[0])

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
        if len(factors) != 2:
            return None
        for image, gate in (factors, factors[::-1]):
            is_gate = (facts.shape(gate) or ())[1:] == (site.in_channels, 1, 1)
            if is_gate and image is not gate and channels_of(facts, image) == site.in_channels:
                pieces = (Piece.whole(image, site.in_channels),)
                return dataclasses.replace(site, pieces=pieces, gate=gate)
        return None

    def _with_pieces(self, site: Convolution) -> Convolution:
        facts, residual = self._facts, site.residual
        pieces = pieces_of(facts, site.pieces[0], only_slices=site.is_depthwise)
        residual = residual and pieces_of(facts, residual, only_slices=True)[0]
        grown = dataclasses.replace(site, pieces=pieces, residual=residual)
        # The check cannot both draw a value at random and compute it from other operands.
        return site if _derives_an_operand(facts, site, grown) else grown


def _derives_an_operand(facts: Facts, site: Convolution, grown: Convolution) -> bool:
    """Whether an operand of `grown` is also computed by one of the nodes that it bypasses."""
    operands = set(grown.operands)
    own = {piece.value for piece in grown.pieces}
    passed = facts.between(own, site.pieces[0].value)
    if site.residual and grown.residual:
        passed += facts.between([grown.residual.value], site.residual.value)
    return any(not operands.isdisjoint(node.outputs) for node in passed)

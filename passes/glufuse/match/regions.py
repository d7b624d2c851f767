"""Connected convolutions that hold a Swish, which are fused together or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from glufuse import layouts, ops
from glufuse.facts import Facts, operands
from glufuse.families import conv_costs
from glufuse.families.convolution import Convolution, Curve
from glufuse.families.elementwise import Elementwise
from glufuse.families.imaging import Imaging
from glufuse.families.pooling import GLOBAL
from glufuse.graphs import op_name
from glufuse.match import activations, windows
from glufuse.match.convolutions import Grower
from glufuse.match.obstacles import Obstacles
from glufuse.match.pieces import width_of
from glufuse.options import Options
from glufuse.refusals import Code, Refusal, Refused
from glufuse.tiling import conv
from glufuse.tiling.conv import KIND

_GLU_KINDS = ("SwiGLU", "ReGLU", "GeGLU")
# Of an image with one pixel, beside the region's input.
_POOLED_AREA = 1e-4


class Regions:
    """An image is inside if it would be held channels-last. Its area is an estimate, for one pixel
    of the region's input."""

    def __init__(self, facts: Facts, options: Options, obstacles: Obstacles) -> None:
        self._facts, self._options, self._obstacles = facts, options, obstacles
        self.sites: list[Imaging] = []
        self.refusals: list[Refusal] = []
        self.claimed: set[ir.Node] = set()
        self._sites: dict[ir.Value, Imaging] = {}  # by their results
        self._ends: dict[ir.Node, Refusal] = {}
        self._areas: dict[ir.Value, float] = {}  # of the images inside
        self._parents: dict[ir.Value, ir.Value] = {}
        nodes = [node for node in facts.nodes if windows.is_convolution(facts, node)]
        is_wanted = nodes and options.skip.isdisjoint((KIND, "Swish"))
        self._swishes = {s.inputs[0]: s for s in _find_swishes(facts)} if is_wanted else {}
        if self._swishes:
            self._find(nodes)

    def _find(self, convolutions: list[ir.Node]) -> None:
        grown = self._grow(convolutions)
        for node in self._facts.nodes:
            if node.outputs and (node not in grown or node.outputs[0] in self._sites):
                with self._ending_at(node):
                    self._enter(node)
        regions: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for image in self._areas:
            regions[self._root(image)].append(image)
        for images in regions.values():
            if any(map(self._has_swish, images)):
                self._add(images)
        self._report_ends()

    def _grow(self, convolutions: list[ir.Node]) -> set[ir.Node]:
        """Makes a site of each. Returns the nodes that those hold."""
        grower = Grower(self._facts, self._swishes)
        for node in reversed(convolutions):
            with self._ending_at(node):
                bare = windows.read_convolution(self._facts, node)
                self._obstacles.require_none(bare)
                site = self._with_method(grower.grow(bare))
                self._sites[site.result] = site
        return grower.claimed

    def _report_ends(self) -> None:
        """Only those that would have been fused: before a Swish, or after a fused region."""
        fused = {self._root(site.result) for site in self.sites}
        for node, refusal in self._ends.items():
            follows_region = any(self._root(value) in fused for value in node.inputs if value)
            if follows_region or node.outputs[0] in self._swishes:
                self.refusals.append(refusal)

    @contextlib.contextmanager
    def _ending_at(self, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except Refused as refused:
            self._ends[node] = refused.at(KIND, node.outputs[0])

    def _with_method(self, site: Convolution) -> Convolution:
        room = conv.room(self._options.target, self._options.workspace_budget)
        fits = conv.winograd_workspace(conv.LEAST_TILES, site.depth) <= room
        return dataclasses.replace(site, is_winograd=site.suits_winograd and fits)

    def _enter(self, node: ir.Node) -> None:
        site = self._sites.get(node.outputs[0])
        if isinstance(site, Convolution):
            area = max(self._areas.get(p.value, 1) * p.upsampling**2 for p in site.pieces)
            self._join(node, site.operands, area / math.prod(site.window.strides))
        elif op_name(node) in windows.POOLS:
            self._enter_pool(node)
        elif self._are_inside(node, images := layouts.images_of(self._facts, node)):
            growth = math.prod(layouts.nearest_scales(self._facts, node) or ())
            self._join(node, images, growth * max(self._areas[image] for image in images))

    def _enter_pool(self, node: ir.Node) -> None:
        images = operands(node, 1)
        if self._are_inside(node, images) and (pool := windows.read_pool(self._facts, node)):
            self._obstacles.require_none(pool)
            self._sites[pool.result] = pool
            area = self._areas[images[0]] / math.prod(pool.window.strides)
            self._join(node, images, _POOLED_AREA if pool.op_type == GLOBAL else area)

    def _are_inside(self, node: ir.Node, images: Sequence[ir.Value]) -> bool:
        return bool(images) and all(x in self._areas and x.graph is node.graph for x in images)

    def _join(self, node: ir.Node, images: Sequence[ir.Value], area: float) -> None:
        for value in (*node.outputs, *filter(self._areas.__contains__, images)):
            self._parents[self._root(value)] = self._root(node.outputs[0])
        self._areas |= dict.fromkeys(node.outputs, area)

    def _root(self, value: ir.Value) -> ir.Value:
        while (parent := self._parents.get(value, value)) is not value:
            self._parents[value] = self._parents.get(parent, parent)
            value = self._parents[value]
        return value

    def _has_swish(self, image: ir.Value) -> bool:
        site = self._sites.get(image)
        return image in self._swishes or (
            isinstance(site, Convolution) and site.curve is Curve.SWISH
        )

    def _add(self, images: list[ir.Value]) -> None:
        sites = [self._sites[image] for image in images if image in self._sites]
        if any(map(self._obstacles.has_failed, sites)):
            return
        convolutions = [(s, self._areas[s.result]) for s in sites if isinstance(s, Convolution)]
        work = {node for site in sites for node in self._facts.work_of(site)}
        borders = self._entering(convolutions) + self._leaving(images, work)
        if not self._options.everywhere and (
            reason := conv_costs.why_slower(convolutions, borders)
        ):
            self.refusals.append(Refusal(KIND, sites[0].result, Code.NO_GAIN, reason))
            return
        self.sites += sites
        self.claimed |= work

    def _entering(self, convolutions: list[tuple[Convolution, float]]) -> float:
        """How many values Transposes would move into the region."""
        sizes: dict[ir.Value, float] = {}
        for site, area in convolutions:
            sizes |= {piece.value: piece.width for piece in site.pieces}
            sizes |= {site.residual.value: site.residual.width * area} if site.residual else {}
        return sum(size for image, size in sizes.items() if image not in self._areas)

    def _leaving(self, images: list[ir.Value], work: set[ir.Node]) -> float:
        inside, total = work | {image.producer() for image in images}, 0.0
        for image in images:
            if image.is_graph_output() or not inside.issuperset(self._facts.data_readers(image)):
                total += (width_of(self._facts, image) or 0) * self._areas[image]
        return total


def _find_swishes(facts: Facts) -> Iterator[Elementwise]:
    for node in facts.nodes:
        if op_name(node) not in activations.ROOTS or not node.outputs:
            continue
        try:
            found = list(activations.match(facts, node, _GLU_KINDS))
        except Refused:  # a node that lacks an input
            continue
        for site in found:
            if isinstance(site, Elementwise) and site.gate is ops.SWIGLU and not site.prepares_gate:
                yield site

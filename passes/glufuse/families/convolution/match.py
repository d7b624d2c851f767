"""Finds regions of connected convolutions that include a Swish, to be fused all or nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from glufuse.families.activation import table
from glufuse.families.activation.match import lone_activations
from glufuse.families.convolution import costs, layouts, windows
from glufuse.families.convolution.conv import Convolution
from glufuse.families.convolution.match_conv import ConvMatcher
from glufuse.families.convolution.pieces import channels_of
from glufuse.families.convolution.plan import KIND
from glufuse.families.convolution.pooling import GLOBAL
from glufuse.families.convolution.site import ChannelsLastSite
from glufuse.fusion.op_info import POOLED_ROWS
from glufuse.fusion.search import Search
from glufuse.graph.editing import op_name
from glufuse.graph.facts import operands
from glufuse.graph.refusals import SKIPPED, Code, Refusal, Refused


class Regions:
    """Groups a model's convolutions and pools into regions, and decides which to fuse.

    An image is inside a region if it would be held channels-last. Its area is its estimated number
    of pixels for one pixel of the region's input.
    """

    def __init__(self, search: Search) -> None:
        facts, options = search.facts, search.options
        self._facts, self._options, self._eligibility = facts, options, search.eligibility
        self.sites: list[ChannelsLastSite] = []
        self.refusals: list[Refusal] = []
        self.claimed: set[ir.Node] = set()
        self._sites: dict[ir.Value, ChannelsLastSite] = {}  # keyed by their results
        self._ends: dict[ir.Node, Refusal] = {}  # the refused nodes, at which regions end
        self._areas: dict[ir.Value, float] = {}  # for each image inside a region
        self._parents: dict[ir.Value, ir.Value] = {}  # a union-find of the images, by region
        nodes = [node for node in facts.nodes if windows.is_convolution(facts, node)]
        if not options.skip.isdisjoint((KIND, "Swish")):
            self.refusals = [SKIPPED.at(KIND, node.outputs[0]) for node in nodes]
            return
        # Skipping ReGLU does not keep a ReLU out of a convolution.
        skip = options.skip - {table.RELU.kind}
        self._activations = lone_activations(facts, skip) if nodes else {}
        self._swishes = {x for x, site in self._activations.items() if site.function is table.SWISH}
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
        """Makes a site of each convolution, and returns the nodes that those sites contain."""
        matcher = ConvMatcher(self._facts, self._activations)
        for node in reversed(convolutions):
            with self._ending_at(node):
                bare = windows.read_convolution(self._facts, node)
                self._eligibility.require(bare)
                site = self._with_method(matcher.grow(bare))
                self._sites[site.result] = site
        return matcher.claimed

    def _report_ends(self) -> None:
        """Reports every refused convolution, but a refused pool only after a fused region."""
        fused = {self._root(site.result) for site in self.sites}
        for node, refusal in self._ends.items():
            follows_region = any(self._root(value) in fused for value in node.inputs if value)
            if follows_region or op_name(node) == "Conv":
                self.refusals.append(refusal)

    @contextlib.contextmanager
    def _ending_at(self, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except Refused as refused:
            self._ends[node] = refused.at(KIND, node.outputs[0])

    def _with_method(self, site: Convolution) -> Convolution:
        return dataclasses.replace(site, is_winograd=site.suits_winograd(self._options))

    def _enter(self, node: ir.Node) -> None:
        site = self._sites.get(node.outputs[0])
        if isinstance(site, Convolution):
            area = max(self._areas.get(p.value, 1) * p.upsampling**2 for p in site.pieces)
            self._join(node, site.operands, area / math.prod(site.window.strides))
        elif op_name(node) in windows.POOLS:
            self._enter_pool(node)
        elif self._are_inside(node, images := layouts.images_of(self._facts, node)):
            area_scale = math.prod(layouts.nearest_scales(self._facts, node) or ())
            self._join(node, images, area_scale * max(self._areas[image] for image in images))

    def _enter_pool(self, node: ir.Node) -> None:
        images = operands(node, 1)
        if self._are_inside(node, images) and (pool := windows.read_pool(self._facts, node)):
            self._eligibility.require(pool)
            self._sites[pool.result] = pool
            area = self._areas[images[0]] / math.prod(pool.window.strides)
            self._join(node, images, POOLED_ROWS if pool.op_type == GLOBAL else area)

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
        return image in self._swishes or (isinstance(site, Convolution) and site.has_swish)

    def _add(self, images: list[ir.Value]) -> None:
        sites = [self._sites[image] for image in images if image in self._sites]
        convolutions = [(s, self._areas[s.result]) for s in sites if isinstance(s, Convolution)]
        work = {node for site in sites for node in self._facts.work_of(site)}
        borders = self._entering(convolutions) + self._leaving(images, work)
        refused = None
        if any(map(self._eligibility.has_failed, sites)):
            refused = Refused(Code.CHECK, "another site of its region is left alone")
        elif not self._options.everywhere and (reason := costs.why_slower(convolutions, borders)):
            refused = Refused(Code.NO_GAIN, reason)
        if refused:
            self.refusals.append(refused.at(KIND, sites[0].result, work))
            return
        self.sites += sites
        self.claimed |= work

    def _entering(self, convolutions: list[tuple[Convolution, float]]) -> float:
        """Returns the number of values that Transposes would move into the region."""
        sizes: dict[ir.Value, float] = {}
        for site, area in convolutions:
            sizes |= {piece.value: piece.total_channels for piece in site.pieces}
            if site.residual:
                sizes[site.residual.value] = site.residual.total_channels * area
        return sum(size for image, size in sizes.items() if image not in self._areas)

    def _leaving(self, images: list[ir.Value], work: set[ir.Node]) -> float:
        inside, total = work | {image.producer() for image in images}, 0.0
        for image in images:
            if image.is_graph_output() or not inside.issuperset(self._facts.data_readers(image)):
                total += (channels_of(self._facts, image) or 0) * self._areas[image]
        return total

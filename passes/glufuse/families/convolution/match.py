"""Finds regions of connected convolutions, each of which is fused whole if it pays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from glufuse.families.activation import table
from glufuse.families.activation.match import lone_activations
from glufuse.families.convolution import costs, group_norm, layouts, windows
from glufuse.families.convolution.conv import Convolution
from glufuse.families.convolution.match_conv import ConvMatcher
from glufuse.families.convolution.plan import KIND
from glufuse.families.convolution.pooling import GLOBAL, Pooling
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
        self._ranks: dict[ir.Value, int] = {}  # for each image inside a region
        self._parents: dict[ir.Value, ir.Value] = {}  # a union-find of the images, by region
        nodes = [node for node in facts.nodes if windows.is_convolution(facts, node)]
        norms = [node for node in facts.nodes if group_norm.is_group_norm(facts, node)]
        if KIND in options.skip:
            self.refusals = [SKIPPED.at(KIND, node.outputs[0]) for node in nodes]
            return
        # Skipping ReGLU does not keep a ReLU out of a convolution.
        skip = options.skip - {table.RELU.kind}
        if nodes or norms:
            self._activations = lone_activations(facts, skip)
            self._find(self._grow(nodes, norms))

    def _find(self, grown: set[ir.Node]) -> None:
        for node in self._facts.nodes:
            if node.outputs and (node not in grown or node.outputs[0] in self._sites):
                with self._ending_at(node):
                    self._enter(node)
        regions: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for image in self._areas:
            regions[self._root(image)].append(image)
        for images in regions.values():
            self._add(images)
        self._report_ends()

    def _grow(self, convolutions: list[ir.Node], norms: list[ir.Node]) -> set[ir.Node]:
        """Makes a site of each of these nodes, and returns the nodes that those sites contain."""
        matcher = ConvMatcher(self._facts, self._activations)
        for node in norms:
            with self._ending_at(node):
                norm = group_norm.read_group_norm(self._facts, node, self._activations)
                self._eligibility.require(norm)
                self._sites[norm.result] = norm
                matcher.claimed.update(self._facts.work_of(norm))
        for node in reversed(convolutions):
            with self._ending_at(node):
                bare = windows.read_convolution(self._facts, node)
                self._eligibility.require(bare)
                site = self._with_method(matcher.grow(bare))
                self._sites[site.result] = site
        return matcher.claimed

    def _report_ends(self) -> None:
        """Reports every refused convolution, but another node only after a fused region."""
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
            self._join(node, site.operands, area / math.prod(site.window.strides), site.rank)
        elif site:
            self._join(node, site.operands, self._areas.get(site.operands[0], 1), site.rank)
        elif inside := [x for x in node.inputs if x and self._is_inside(node, x)]:
            enter = self._enter_pool if op_name(node) in windows.POOLS else self._enter_other
            enter(node, self._ranks[inside[0]])

    def _enter_pool(self, node: ir.Node, rank: int) -> None:
        (image,) = operands(node, 1)
        if rank == layouts.IMAGE_RANK and (pool := windows.read_pool(self._facts, node)):
            self._eligibility.require(pool)
            self._sites[pool.result] = pool
            area = self._areas.get(image, 1) / math.prod(pool.window.strides)
            self._join(node, [image], POOLED_ROWS if pool.op_type == GLOBAL else area, rank)

    def _enter_other(self, node: ir.Node, rank: int) -> None:
        facts, axes = self._facts, layouts.to_last(rank)
        images = layouts.images_of(facts, node, rank)
        inside = [x for x in images if self._is_inside(node, x) and self._ranks[x] == rank]
        if inside and all(
            x in inside or layouts.is_free_to_move(facts, node, x, axes) for x in images
        ):
            area_scale = math.prod(layouts.nearest_scales(facts, node) or ())
            self._join(node, inside, area_scale * max(self._areas[x] for x in inside), rank)

    def _is_inside(self, node: ir.Node, image: ir.Value) -> bool:
        return image in self._areas and image.graph is node.graph

    def _join(self, node: ir.Node, images: Sequence[ir.Value], area: float, rank: int) -> None:
        for value in (*node.outputs, *filter(self._areas.__contains__, images)):
            self._parents[self._root(value)] = self._root(node.outputs[0])
        self._areas |= dict.fromkeys(node.outputs, area)
        self._ranks |= dict.fromkeys(node.outputs, rank)

    def _root(self, value: ir.Value) -> ir.Value:
        while (parent := self._parents.get(value, value)) is not value:
            self._parents[value] = self._parents.get(parent, parent)
            value = self._parents[value]
        return value

    def _add(self, images: list[ir.Value]) -> None:
        sites = [self._sites[image] for image in images if image in self._sites]
        work = {node for site in sites for node in self._facts.work_of(site)}
        refused = None
        if any(map(self._eligibility.has_failed, sites)):
            refused = Refused(Code.CHECK, "another site of its region is left alone")
        elif not self._options.everywhere:
            saved = sum(
                costs.saving(self._facts, site) * self._areas[site.result] for site in sites
            )
            saved -= sum(costs.margin(site) * self._areas[site.result] for site in sites)
            saved += sum(map(self._saving_in_excitation, sites))
            if saved <= self._entering(sites) + self._leaving(images, work):
                reason = "its region saves less than the Transposes at its borders would cost"
                refused = Refused(Code.NO_GAIN, reason)
        if refused:
            self.refusals.append(refused.at(KIND, sites[0].result, work))
            return
        self.sites += sites
        self.claimed |= work

    @functools.cached_property
    def _multiplied(self) -> set[ir.Value]:
        """The values that a Mul reads, as it does the image that a squeeze-excite scales."""
        products = (node for node in self._facts.nodes if op_name(node) == "Mul")
        return {image for node in products for image in self._facts.data_inputs(node)}

    def _saving_in_excitation(self, site: ChannelsLastSite) -> float:
        if (
            not isinstance(site, Pooling)
            or site.op_type != GLOBAL
            or site.x not in self._multiplied
        ):
            return 0
        channels = layouts.channels_of(self._facts, site.x, site.rank) or 0
        return costs.global_pool_saving(channels) * self._areas.get(site.x, 0)

    def _entering(self, sites: list[ChannelsLastSite]) -> float:
        """Returns the cost of moving images into the region."""
        sizes: dict[ir.Value, float] = {}
        for site in sites:
            area = self._areas[site.result]
            if isinstance(site, group_norm.GroupNorm):
                sizes[site.x] = site.channels * area
            elif isinstance(site, Convolution):
                before = area * math.prod(site.window.strides)
                sizes |= {p.value: p.total_channels * before / p.upsampling**2 for p in site.pieces}
                if site.residual and not site.is_residual_per_image:
                    sizes[site.residual.value] = site.residual.total_channels * area
        total, rank = 0.0, sites[0].rank
        for image, size in sizes.items():
            if image not in self._areas:
                total += size * costs.border_cost(
                    self._facts, image.producer(), rank, is_reader=False
                )
        return total

    def _leaving(self, images: list[ir.Value], work: set[ir.Node]) -> float:
        facts, inside, total = self._facts, work | {image.producer() for image in images}, 0.0
        for image in images:
            readers = [node for node in facts.data_readers(image) if node not in inside]
            outside = [*readers, None] if image.is_graph_output() else readers
            rank = self._ranks[image]
            each = [costs.border_cost(facts, node, rank, is_reader=True) for node in outside]
            size = (layouts.channels_of(facts, image, rank) or 0) * self._areas[image]
            total += size * max(each, default=0)
        return total

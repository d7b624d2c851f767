"""Matches each projection into the largest site that it can join, and at least into a Linear.

1. An activation with projections on both sides becomes an MLP.
2. Any other projection takes in the activation and the residual Add that follow it.
3. Projections with no activation or residual share a node with others that have the same input.
   A Split of one projection's columns counts as several projections.
4. A site takes in a normalization of its input that nothing else reads, and a layer normalization
   of its result if nothing else reads that result.
5. An embedding reads the packed copy of a projection's weights, or a 16-bit table of its own.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from glufuse.families.activation.site import ActivationSite
from glufuse.families.projection import linear, match_embedding, match_mlp, match_norm, mlp
from glufuse.families.projection.linear import Linear
from glufuse.families.projection.precision import Precision
from glufuse.families.projection.site import Normalization, ProjectionSite
from glufuse.fusion.search import Search
from glufuse.fusion.site import Site
from glufuse.graph import ops, row_ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import optional
from glufuse.graph.patterns import next_reader, other_operand
from glufuse.graph.refusals import SKIPPED, Code, Refusal, Refused
from glufuse.graph.stock_nodes import last_size
from glufuse.weights import affine
from glufuse.weights.affine import AffineMap
from glufuse.weights.layout import PANEL
from glufuse.weights.sharing import held_twice

_SiteT = TypeVar("_SiteT", bound=ProjectionSite)


# Leaving one weight alone can split a site, and so change how another weight would be packed.
_MAX_ATTEMPTS = 4


def match_projections(search: Search) -> Iterator[Site | Refusal]:
    """Yields the sites and refusals of all projections and embeddings.

    If a weight would be held twice, it is left alone and the matching starts again without it.
    """
    facts, left_alone = search.facts, set[ir.Value]()
    for _ in range(_MAX_ATTEMPTS):
        matcher = ProjectionMatcher(search, left_alone)
        matrices = [matrix for site in matcher.sites for matrix in site.matrices]
        twice = set() if search.options.everywhere else held_twice(facts, matrices, matcher.fused)
        if not twice:
            break
        left_alone |= twice
    search.absorbed |= matcher.absorbed
    search.claimed |= matcher.fused
    yield from matcher.sites
    yield from matcher.refusals


class ProjectionMatcher:
    """One attempt at matching, which leaves the stored tensors in `shared` as they are."""

    def __init__(self, search: Search, shared: Container[ir.Value]) -> None:
        self._facts, self._eligibility, self._shared = search.facts, search.eligibility, shared
        options = search.options
        self._precision = Precision(self._facts, options, search.store, search.failures.imprecise)
        self._claimed, self._skipped = set(search.claimed), set[ir.Node]()
        self.sites: list[Site] = []
        self.fused: set[ir.Node] = set()  # the nodes of those sites
        self.absorbed: set[Site] = set()
        self.refusals: list[Refusal] = []
        activations = []
        for earlier in search.sites:
            if isinstance(earlier, ActivationSite) and not self._would_split_group(earlier):
                activations.append(earlier)
        if mlp.KIND in options.skip:
            self._skip_mlps()
        else:
            for activation in activations:
                self._add_mlp(activation)
        if linear.KIND not in options.skip:
            self._add_linears({site.inputs[0]: site for site in activations if not site.has_value})
            packed = dict.fromkeys(matrix for site in self.sites for matrix in site.matrices)
            for site in match_embedding.find(self._facts, search.store, packed, self._claimed):
                self._add_if_allowed(site)

    def _would_split_group(self, activation: ActivationSite) -> bool:
        """Whether it follows one of several projections of one input, and is too cheap to take in.

        A projection with an activation has a node of its own, which reads the input again.
        """
        if activation.function.glu is not None or not activation.function.is_cheap:
            return False
        try:
            projection = affine.ending_in(self._facts, activation.inputs[0])
        except Refused:
            return False
        readers = self._facts.readers(projection.input) if projection else []
        return sum(op_name(node) in affine.PRODUCTS for node in readers) > 1

    def _skip_mlps(self) -> None:
        self._skipped = match_mlp.products_in_mlps(self._facts)
        for node in self._skipped:
            if self._eligibility.is_weight(optional(node, 1)):
                self.refusals.append(SKIPPED.at(mlp.KIND, node.outputs[0]))

    def _add_mlp(self, activation: ActivationSite) -> None:
        try:
            site = match_mlp.find_mlp(self._facts, activation, self._claimed)
            if site is not None:
                self._add_if_allowed(self._with_normalization(self._with_residual(site)))
        except Refused as refused:
            # Many ungated activations follow a projection without being part of an MLP, so most of
            # their refusals are not worth reporting.
            if activation.has_value or refused.code == Code.FORMAT:
                self.refusals.append(refused.at(mlp.KIND, activation.result))

    def _add_linears(self, activations: Mapping[ir.Value, ActivationSite]) -> None:
        without_epilogue: dict[object, list[AffineMap]] = defaultdict(list)
        for node in reversed(self._facts.nodes):
            if op_name(node) not in affine.PRODUCTS or node in self.fused or node in self._skipped:
                continue
            try:
                site = self._read_linear(node)
            except Refused as refused:
                # A product of two run-time tensors is no near miss, so it is not reported.
                if self._eligibility.is_weight(optional(node, 1)):
                    self.refusals.append(refused.at(linear.KIND, node.outputs[0]))
                continue
            if site is None:
                continue
            extended = self._with_residual(
                self._with_activation(site, activations.get(site.output))
            )
            if extended is site:
                extended = self._with_split(site)
            if extended is site:
                (projection,) = site.projections
                key = node.graph, site.x, projection.matrix.K, projection.matrix.format
                without_epilogue[key].append(projection)
            else:
                self._add_if_allowed(self._with_normalization(extended))
        for siblings in without_epilogue.values():
            self._add_groups(siblings[::-1])

    def _read_linear(self, node: ir.Node) -> Linear | None:
        projection = affine.read_product(self._facts, node)
        if projection is None:
            return None
        dtype = self._facts.dtype(projection.input)
        if dtype is None:
            raise Refused(Code.TYPE, "its input's type is unknown")
        if dtype not in ops.FLOAT_TYPES:
            raise Refused(Code.TYPE, f"no kernel takes {ops.type_name(dtype)}")
        projection = affine.extend(self._facts, projection, self._claimed)
        return Linear(projections=(projection,), results=(projection.output,), dtype=dtype)

    def _add_groups(self, siblings: Sequence[AffineMap]) -> None:
        dtype = self._facts.dtype(siblings[0].input) or ops.FLOAT32

        def site_of(members: Sequence[AffineMap]) -> Linear:
            results = tuple(member.output for member in members)
            return Linear(projections=tuple(members), results=results, dtype=dtype)

        # Whether fusing pays is decided for the whole group, not for each member.
        allowed = [
            member for member in siblings if self._is_allowed(site_of([member]), is_whole=False)
        ]
        for start in range(0, len(allowed), linear.MAX_PROJECTIONS):
            group = site_of(allowed[start : start + linear.MAX_PROJECTIONS])
            self._add_if_allowed(self._with_normalization(group))

    def _with_activation(self, site: Linear, activation: ActivationSite | None) -> Linear:
        if activation is None or activation in self.absorbed or activation.dtype != site.dtype:
            return site
        try:
            ups = tuple(match_mlp.ups_of(self._facts, activation, None))
        except Refused:
            return site
        extended = dataclasses.replace(
            site, projections=ups, results=activation.outputs, activation=activation
        )
        return extended if ups and self._facts.is_exclusive(extended) else site

    def _with_split(self, site: Linear) -> Linear:
        """Takes in a Split of the columns, as of packed queries, keys and values."""
        facts, (whole,) = self._facts, site.projections
        split = facts.sole_reader(site.output)
        if split is None or op_name(split) != "Split" or split in self._claimed:
            return site
        widths = [last_size(facts, output) or 0 for output in split.outputs]
        is_last = row_ops.is_last_axis(facts, split, split.attributes.get_int("axis", 0))
        fits = 1 < len(widths) <= linear.MAX_PROJECTIONS and sum(widths) == whole.matrix.N
        # Each part is padded to whole panels by itself, which would add work.
        if not is_last or not fits or any(not width or width % PANEL for width in widths):
            return site
        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        parts = tuple(affine.columns(whole, slice(*each)) for each in bounds)
        return dataclasses.replace(site, projections=parts, results=tuple(split.outputs))

    def _with_residual(self, site: _SiteT) -> _SiteT:
        facts = self._facts
        add = next_reader(facts, site.output)
        if add is None or op_name(add) != "Add" or add in self._claimed or None in add.inputs[:2]:
            return site
        residual = other_operand(facts, add, site.output)
        if self._eligibility.is_stored(residual) or facts.one_broadcasts(site.output, residual):
            return site
        extended = dataclasses.replace(site, results=tuple(add.outputs), residual=residual)
        return extended if self._facts.is_exclusive(extended) else site

    def _with_normalization(self, site: _SiteT) -> _SiteT:
        if site.dtype != ops.FLOAT32:
            return site
        facts = self._facts
        if found := match_norm.ending_in(facts, site.x, site.matrices[0].K):
            site = self._if_free(found, site, dataclasses.replace(site, normalization=found))
        if site.has_epilogue and (
            found := match_norm.starting_at(facts, site.output, site.matrices[-1].N)
        ):
            extended = dataclasses.replace(
                site, results=(found.output,), output_normalization=found
            )
            site = self._if_free(found, site, extended)
        return site

    def _if_free(self, norm: Normalization, site: _SiteT, extended: _SiteT) -> _SiteT:
        """Returns the site with the normalization if nothing else needs that, or else without."""
        nodes = self._facts.between([norm.input], norm.output)
        if any(node in self._claimed or site.residual in node.outputs for node in nodes):
            return site
        return extended if self._facts.is_exclusive(extended) else site

    def _why_shared(self, site: Site) -> Refusal | None:
        sources = [weight.source for matrix in site.matrices for weight in matrix.stored]
        for source in sources:
            if source in self._shared:
                reason = f"the weight '{source.name}' is read elsewhere, so it would be held twice"
                nodes = self._facts.work_of(site)
                return Refused(Code.HELD_TWICE, reason).at(site.kind, site.output, nodes)
        return None

    def _is_allowed(self, site: Site, *, is_whole: bool = True) -> bool:
        refusal = self._why_shared(site) or self._eligibility.refusal(site, is_whole=is_whole)
        if refusal:
            self.refusals.append(refusal)
            return False
        return not self._eligibility.has_failed(site)

    def _add_if_allowed(self, site: Site) -> None:
        if isinstance(site, ProjectionSite):
            site = self._precision.applied_to(site)
        if not self._is_allowed(site):
            return
        nodes = self._facts.work_of(site)
        self.fused.update(nodes)
        self._claimed.update(nodes)
        self.sites.append(site)
        if isinstance(site, ProjectionSite) and site.activation:
            self.absorbed.add(site.activation)

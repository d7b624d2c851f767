"""Growing projections into the largest sites that they can be. What cannot grow stays a Linear.

1. An activation with projections on both sides becomes an MLP.
2. Any other projection takes in the activation and the residual Add that follow it.
3. Projections with neither share a node with others of their input.
4. A site takes in a normalization that nothing else reads.
5. An embedding reads the packed copy of a projection's weights, or a 16-bit table of its own.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from glufuse import ops
from glufuse.facts import Facts, optional
from glufuse.families import linear, mlp
from glufuse.families.elementwise import Elementwise
from glufuse.families.linear import Linear
from glufuse.families.projecting import Projecting, Projection
from glufuse.families.site import Site
from glufuse.formats.store import Store
from glufuse.graphs import op_name
from glufuse.match import embeddings, normalizations, projections
from glufuse.match import mlp as mlp_rules
from glufuse.match.obstacles import Obstacles
from glufuse.match.precision import Precision
from glufuse.refusals import Code, Refusal, Refused

_Kind = TypeVar("_Kind", bound=Projecting)


class Growth:
    """`claimed` are the nodes of other sites, those of `activations` included."""

    def __init__(
        self,
        facts: Facts,
        store: Store,
        precision: Precision,
        obstacles: Obstacles,
        activations: Sequence[Elementwise],
        claimed: Collection[ir.Node],
        skip: Collection[str],
    ) -> None:
        self._facts, self._obstacles, self._precision = facts, obstacles, precision
        self._claimed, self._taken = set(claimed), set[ir.Node]()
        self.sites: list[Site] = []
        self.absorbed: set[Site] = set()
        self.refusals: list[Refusal] = []
        if mlp.KIND in skip:
            self._taken = mlp_rules.products_in_mlps(facts)
        else:
            for activation in activations:
                self._add_mlp(activation)
        if linear.KIND not in skip:
            self._add_linears({site.inputs[0]: site for site in activations if not site.has_value})
            packed = dict.fromkeys(matrix for site in self.sites for matrix in site.matrices)
            for site in embeddings.find(facts, store, packed, self._claimed):
                self._admit(site)

    def _add_mlp(self, activation: Elementwise) -> None:
        try:
            site = mlp_rules.grow(self._facts, activation, self._claimed)
            if site is not None:
                self._admit(self._with_normalization(self._with_residual(site)))
        except Refused as refused:
            # Many an activation follows a projection, and is no MLP's.
            if activation.has_value or refused.code == Code.FORMAT:
                self.refusals.append(refused.at(mlp.KIND, activation.result))

    def _add_linears(self, activations: Mapping[ir.Value, Elementwise]) -> None:
        bare: dict[object, list[Projection]] = defaultdict(list)
        for node in reversed(self._facts.nodes):
            self._explain_integer_product(node)
            if op_name(node) not in projections.PRODUCTS or node in self._taken:
                continue
            try:
                site = self._read_linear(node)
            except Refused as refused:
                # The product of two activations is not nearly a projection.
                if self._obstacles.is_weight(optional(node, 1)):
                    self.refusals.append(refused.at(linear.KIND, node.outputs[0]))
                continue
            if site is None:
                continue
            grown = self._with_residual(self._with_activation(site, activations.get(site.output)))
            if grown is site:
                (projection,) = site.projections
                bare[node.graph, site.x, projection.matrix.depth, projection.matrix.format].append(
                    projection
                )
            else:
                self._admit(self._with_normalization(grown))
        for siblings in bare.values():
            self._add_groups(siblings[::-1])

    def _explain_integer_product(self, node: ir.Node) -> None:
        index = projections.INTEGER_PRODUCTS.get(op_name(node))
        if index and node.outputs and self._obstacles.is_weight(optional(node, index)):
            reason = "its activations are quantized to 8 bits, which ONNX Runtime already runs fast"
            self.refusals.append(Refusal(linear.KIND, node.outputs[0], Code.QUANTIZER, reason))

    def _read_linear(self, node: ir.Node) -> Linear | None:
        projection = projections.read_product(self._facts, node)
        if projection is None:
            return None
        dtype = self._facts.dtype(projection.input)
        if dtype is None:
            raise Refused(Code.TYPE, "its input's type is unknown")
        if dtype not in ops.FLOAT_TYPES:
            raise Refused(Code.TYPE, f"no kernel takes {ops.type_name(dtype)}")
        projection = projections.extend(self._facts, projection, self._claimed)
        return Linear(projections=(projection,), results=(projection.output,), dtype=dtype)

    def _add_groups(self, siblings: Sequence[Projection]) -> None:
        dtype = self._facts.dtype(siblings[0].input) or ops.FLOAT32

        def site_of(members: Sequence[Projection]) -> Linear:
            results = tuple(member.output for member in members)
            return Linear(projections=tuple(members), results=results, dtype=dtype)

        # Whether they pay is asked of the group.
        allowed = [
            member for member in siblings if self._is_allowed(site_of([member]), is_whole=False)
        ]
        for start in range(0, len(allowed), linear.MOST_PROJECTIONS):
            group = site_of(allowed[start : start + linear.MOST_PROJECTIONS])
            self._admit(self._with_normalization(group))

    def _with_activation(self, site: Linear, activation: Elementwise | None) -> Linear:
        if activation is None or activation in self.absorbed or activation.dtype != site.dtype:
            return site
        try:
            ups = tuple(mlp_rules.ups_of(self._facts, activation, None))
        except Refused:
            return site
        grown = dataclasses.replace(
            site, projections=ups, results=activation.outputs, activation=activation
        )
        return grown if ups and self._facts.is_exclusive(grown) else site

    def _with_residual(self, site: _Kind) -> _Kind:
        facts = self._facts
        add = projections.next_reader(facts, site.output)
        if add is None or op_name(add) != "Add" or add in self._claimed or None in add.inputs[:2]:
            return site
        residual = projections.other_operand(facts, add, site.output)
        if self._obstacles.is_stored(residual) or facts.one_broadcasts(site.output, residual):
            return site
        grown = dataclasses.replace(site, results=tuple(add.outputs), residual=residual)
        return grown if self._facts.is_exclusive(grown) else site

    def _with_normalization(self, site: _Kind) -> _Kind:
        found = None
        if site.dtype == ops.FLOAT32:
            found = normalizations.ending_in(self._facts, site.x, site.matrices[0].depth)
        if found is None:
            return site
        nodes = self._facts.between([found.input], found.output)
        if any(node in self._claimed or site.residual in node.outputs for node in nodes):
            return site
        grown = dataclasses.replace(site, normalization=found)
        return grown if self._facts.is_exclusive(grown) else site

    def _is_allowed(self, site: Site, *, is_whole: bool = True) -> bool:
        try:
            self._obstacles.require_none(site, is_whole=is_whole)
        except Refused as refused:
            self.refusals.append(refused.at(site.kind, site.output))
            return False
        return not self._obstacles.has_failed(site)

    def _admit(self, site: Site) -> None:
        if isinstance(site, Projecting):
            site = self._precision.applied_to(site)
        if not self._is_allowed(site):
            return
        nodes = self._facts.work_of(site)
        self._taken.update(nodes)
        self._claimed.update(nodes)
        self.sites.append(site)
        if isinstance(site, Projecting) and site.activation:
            self.absorbed.add(site.activation)

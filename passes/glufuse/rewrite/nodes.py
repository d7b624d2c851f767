"""A site, planned and packed: all that its node needs, still apart from the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.match.facts import Facts
from glufuse.match.sites import Site
from glufuse.options import Options
from glufuse.rewrite.packing import PackedBlock, pack
from glufuse.tiling.planner import product

_INTEGER_ACCURACY_LEVEL = 4


@dataclass(frozen=True)
class Replacement:
    site: Site
    op: str
    plan: tiling.Plan
    attributes: Mapping[str, int | str | ir.TensorProtocol]
    packed: PackedBlock | None

    @property
    def weights(self) -> Mapping[str, ir.TensorProtocol]:
        return self.packed.tensors if self.packed else {}

    def make_nodes(
        self, operands: Sequence[ir.Value], weights: Sequence[ir.Value]
    ) -> list[ir.Node]:
        """New nodes that read these values as the site's operands. The fused one is last."""
        inputs, nodes = list(operands), []
        if self.site.gate_bias:
            nodes.append(ir.node("Add", [inputs[0], inputs.pop()]))
            inputs[0] = nodes[0].outputs[0]
        return [*nodes, ir.node(self.op, [*inputs, *weights], self.attributes, domain=ops.DOMAIN)]


def computes_in_integers(site: Site) -> bool:
    return site.attributes.get("accuracy_level") == _INTEGER_ACCURACY_LEVEL


def prepare(facts: Facts, sites: Sequence[Site], options: Options) -> Iterator[Replacement]:
    # Blocks with the same weights, as in the two branches of a merged decoder, share one copy.
    shared: dict[object, PackedBlock] = {}
    for site in sites:
        plan, packed = _plan(facts, site, options), None
        if block := site.block:
            projections = (block.gate, block.value, block.down)
            key = (*block.stored, *((repr(p.columns), p.bias.tobytes()) for p in projections))
            if key not in shared:
                shared[key] = pack(block, facts.opsets[""], options.weights)
            packed = shared[key]
        attributes: dict[str, int | str | ir.TensorProtocol] = {
            name: value if isinstance(value, int) else ir.tensor(value)
            for name, value in site.attributes.items()
        }
        attributes |= {
            "T": int(facts.dtype(site.output) or site.dtype),
            "target": options.target.name,
            "tile": plan.tile,
            "workspace_bytes": plan.workspace_bytes,
            "workspace_min": plan.workspace_min,
            **({} if plan.workspace_max is None else {"workspace_max": plan.workspace_max}),
            **plan.attributes,
        }
        yield Replacement(
            site, site.op + (packed.suffix if packed else ""), plan, attributes, packed
        )


def _bound(dim: int | ir.SymbolicDim, bounds: Mapping[str, int]) -> int | None:
    if isinstance(dim, int):
        return dim if dim > 0 else None
    return bounds.get(dim.value or "")


def _plan(facts: Facts, site: Site, options: Options) -> tiling.Plan:
    dims = facts.shape(site.inputs[0])
    shape: list[int | None] = (
        [None] if dims is None else [_bound(dim, options.dims) for dim in dims]
    )
    last_axis = True
    if site.block:
        rows = None if dims is None else product(shape[:-1])
        shape = [rows, site.block.gate.depth, site.block.gate.size, site.block.down.size]
    elif site.halves:
        shape[site.halves.axis] = site.halves.size // 2
        shape += [None] if dims is None else []
    elif site.kind == "CumSum":
        axis = int(site.attributes["axis"]) % len(shape)
        last_axis = product(shape[axis + 1 :]) == 1
        split = axis if last_axis else axis + 1
        shape = [product(shape[:split]), product(shape[split:])]
    return tiling.plan(
        site.kind,
        shape,
        ops.type_name(site.dtype),
        target=options.target.name,
        workspace_budget=options.workspace_budget,
        last_axis=last_axis,
        integer=computes_in_integers(site),
    )

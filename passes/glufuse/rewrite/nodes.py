"""A site, planned and packed: all that its node needs, still apart from the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.match.facts import Facts
from glufuse.match.sites import Site
from glufuse.options import Options
from glufuse.rewrite import float16
from glufuse.rewrite.bodies import Body, make_function
from glufuse.rewrite.packing import PackedBlock, pack
from glufuse.tiling.planner import product


@dataclass(frozen=True)
class Replacement:
    site: Site
    op: str
    plan: tiling.Plan
    attributes: Mapping[str, int | str | ir.TensorProtocol]
    packed: PackedBlock | None
    is_widened: bool  # the site is 16-bit, and its node takes and gives float32

    @property
    def weights(self) -> Mapping[str, ir.TensorProtocol]:
        return self.packed.tensors if self.packed else {}

    def make_nodes(
        self, operands: Sequence[ir.Value], weights: Sequence[ir.Value]
    ) -> list[ir.Node]:
        """New nodes that read these values as the site's operands. The fused one is last.

        If the site prepares its gate, they are float32.
        """
        inputs, op = list(operands), Body()
        if self.site.gate_bias:
            inputs[0] = op.Add(inputs[0], inputs.pop())
        if self.site.gate_scale != 1:
            inputs[0] = op.Mul(inputs[0], op.number(self.site.gate_scale))
        return [
            *op.nodes,
            ir.node(self.op, [*inputs, *weights], self.attributes, domain=ops.DOMAIN),
        ]

    def function(self, model: ir.Model) -> ir.Function:
        """The one that the model has for this op, or else a new one."""
        if (existing := model.functions.get((ops.DOMAIN, self.op, ""))) is not None:
            return existing
        # onnx's reference evaluator wants every declared attribute on every node.
        attributes = sorted(self.attributes.keys() - {"workspace_max"})
        return make_function(
            self.op, self.site, list(self.weights), attributes, model.opset_imports
        )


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
        is_widened = float16.needs_float32(facts, site)
        attributes |= {
            "T": int(ops.FLOAT32 if is_widened else facts.dtype(site.output) or site.dtype),
            "target": options.target.name,
            "tile": plan.tile,
            "workspace_bytes": plan.workspace_bytes,
            "workspace_min": plan.workspace_min,
            **({} if plan.workspace_max is None else {"workspace_max": plan.workspace_max}),
            **plan.attributes,
        }
        name = site.op + (packed.suffix if packed else "")
        yield Replacement(site, name, plan, attributes, packed, is_widened)


def _bounds(facts: Facts, value: ir.Value, named: Mapping[str, int]) -> list[int | None] | None:
    """Proved sizes, and the caller's bounds. A plan for a stale size would be slow on real ones."""
    hint = facts.hint(value)
    if hint is None:
        return None
    proved = facts.shape(value) or (None,) * len(hint.dims)
    return [size or bound for size, bound in zip(proved, hint.bounds(named), strict=True)]


def _plan(facts: Facts, site: Site, options: Options) -> tiling.Plan:
    # Where gate and value may broadcast, the result has the larger shape.
    is_pair = site.gate is not None and len(site.inputs) == 2
    dims = _bounds(facts, site.output if is_pair else site.inputs[0], options.dims)
    shape: list[int | None] = [None] * site.assumed_rank if dims is None else dims
    last_axis = True
    if site.block:
        rows = None if dims is None else product(shape[:-1])
        shape = [rows, site.block.gate.depth, site.block.gate.size, site.block.down.size]
    elif site.halves:
        shape = [None, None] if facts.shape(site.inputs[0]) is None else shape
        shape[site.halves.axis] = site.halves.size // 2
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
        integer=site.attributes.get("accuracy_level") == ops.INTEGER_ACCURACY_LEVEL,
    )

"""What keeps a matched site from being fused."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from glufuse.fusion import profit
from glufuse.fusion.options import Options
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.editing import op_name, subgraphs
from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refusal, Refused
from glufuse.graph.shapes.standard_ops import find_schema
from glufuse.weights.dequantized import find_dequantizer
from glufuse.weights.layout import MAX_SIDE

Place = tuple[str, ir.Value]  # a site's kind, and one of its outputs

_HAVE_FLOAT32_KERNELS = {"Clip", "Gelu", "LayerNormalization", "QuickGelu", "Relu", "Softmax"}


class Eligibility:
    def __init__(self, facts: Facts, options: Options, failed: Collection[Place]) -> None:
        self._facts, self._options, self._failed = facts, options, failed
        self._folded = profit.folded_values(facts)
        self._quantized = profit.quantized_values(facts)
        self._mapped: set[ir.Graph] = set()
        self._refuses_functions = False
        for node in facts.nodes:
            if op_name(node) == "SequenceMap" or node.graph in self._mapped:
                self._mapped.update(subgraphs(node))
            self._refuses_functions |= node.graph in self._mapped and _may_expand(facts, node)
        self._misinlined = _misinlined_graphs(facts)
        called = (node for function in facts.functions.values() for node in function.all_nodes())
        self._needs_ranks = any(map(_infers_its_rank, (*facts.nodes, *called)))

    def refusal(self, site: Site, *, is_whole: bool = True) -> Refusal | None:
        """Returns why the site may not be fused, or None if it may."""
        try:
            self.require(site, is_whole=is_whole)
        except Refused as refused:
            return refused.at(site.kind, site.output, self._facts.work_of(site))
        return None

    def has_failed(self, site: Site) -> bool:
        return any((site.kind, output) in self._failed for output in site.outputs)

    def is_stored(self, value: ir.Value) -> bool:
        """Whether a value comes from the model's own tensors, even overridable ones."""
        return value in self._folded or value.is_initializer()

    def is_weight(self, value: ir.Value | None) -> bool:
        """Whether a value is stored in the model, or dequantized from a value that is."""
        dequantizer = find_dequantizer(self._facts, value)[0] if value else None
        source = optional(dequantizer, 0) if dequantizer else value
        return source is not None and self.is_stored(source)

    def _lacks_a_type(self, site: Site) -> bool:
        """Whether an operand's type is unknown, so that we cannot tell if it needs a Cast."""
        if not site.needs_float32(self._facts):
            return False
        return None in map(self._facts.dtype, set(site.operands).difference(site.unwidened))

    def require(self, site: Site, *, is_whole: bool = True) -> None:
        """Raises Refused if the site may not be fused.

        With `is_whole=False` the site is a part of a larger one, and need not pay by itself.
        """
        target = self._options.target
        if 0 in (self._facts.shape(site.operands[0]) or ()):
            raise Refused(Code.SHAPE, "it is statically empty")
        if any(max(matrix.K, matrix.N) > MAX_SIDE for matrix in site.matrices):
            raise Refused(Code.SHAPE, f"a side of its matrix is longer than {MAX_SIDE}")
        if site.dtype == ops.BFLOAT16 and not target.has_bfloat16:
            raise Refused(Code.TYPE, f"{target.name} has no bfloat16")
        if self._lacks_a_type(site):
            raise Refused(Code.TYPE, "the type of one of its inputs is unknown")
        if reason := self._why_unloadable(site):
            raise Refused(Code.RUNTIME, reason)
        self._require_budget(site)
        if not self._options.everywhere:
            self._require_profit(site)
            if is_whole and (slower := site.why_unprofitable(self._facts)):
                raise Refused(Code.NO_GAIN, slower)

    def _why_unloadable(self, site: Site) -> str | None:
        if site.output.graph in self._mapped:
            return "ONNX Runtime cannot call its fallback function from inside a SequenceMap"
        if site.output.graph in self._misinlined:
            return (
                "ONNX Runtime may inline an If around it, and gets that wrong for nested subgraphs"
            )
        if self._refuses_functions:
            return "with any function in it, ONNX Runtime may fail to load this model's SequenceMap"
        if self._needs_ranks and not all(map(self._will_state_rank, site.outputs)):
            return "its rank cannot be stated, and ONNX Runtime may have to infer a Scan's from it"
        return None

    def _will_state_rank(self, output: ir.Value) -> bool:
        """Whether the fused model will declare this output's rank for the nodes that read it.

        What a model declares of its graphs' outputs stays as it is.
        """
        if output.is_graph_output() and output.shape is None and self._facts.readers(output):
            return False
        return self._facts.shape(output) is not None

    def _require_budget(self, site: Site) -> None:
        budget = self._options.workspace_budget
        if budget is not None and budget < site.min_workspace:
            raise Refused(Code.BUDGET, f"it needs a workspace of {site.min_workspace} bytes")

    def _require_profit(self, site: Site) -> None:
        if self._folded.issuperset(site.operands):
            reason = "its inputs are constant, so ONNX Runtime computes it once when loading"
            raise Refused(Code.NO_GAIN, reason)
        if not site.IS_EXACT and not self._quantized.isdisjoint(site.outputs):
            reason = "it feeds a dynamic quantizer, so it would gain little and change predictions"
            raise Refused(Code.QUANTIZER, reason)


def _misinlined_graphs(facts: Facts) -> set[ir.Graph | None]:
    """Returns the graphs that may go wrong when ONNX Runtime inlines an If on a constant condition.

    A subgraph within such a branch would read the values of the branch's fallbacks instead of its
    own. A branch that holds another such If can fail to load once nodes are added to it.
    """
    inside: set[ir.Graph] = set()
    found: set[ir.Graph | None] = set()
    for node in facts.nodes:
        may_inline = op_name(node) == "If" and optional(node, 0) in facts.foldable
        if node.graph in inside:
            found.update(subgraphs(node))
            if may_inline:
                found.add(node.graph)
        if may_inline or node.graph in inside:
            inside.update(subgraphs(node))
    return found


def _infers_its_rank(node: ir.Node) -> bool:
    """Whether a node is a Scan whose body declares no shape for one of its outputs."""
    if op_name(node) != "Scan":
        return False
    return any(output.shape is None for body in subgraphs(node) for output in body.outputs)


def _may_expand(facts: Facts, node: ir.Node) -> bool:
    """Whether ONNX Runtime may run a node through a function, for want of a kernel."""
    if node.op_type in _HAVE_FLOAT32_KERNELS and facts.dtype(node.outputs[0]) == ops.FLOAT32:
        return False
    schema = find_schema(node.op_type, node.domain, facts.opsets.get(node.domain, 0))
    flags = ("has_function", "has_context_dependent_function")  # which onnx's type stubs lack
    return schema is None or any(getattr(schema, flag) for flag in flags)

"""Everything that the rules ask about a model, gathered once so that matching stays linear."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

import onnx_ir as ir

from glufuse import ops
from glufuse.match import shapes
from glufuse.match.constants import Constants, stored_tensor
from glufuse.match.sites import Array, Dims, Refused, Site


def op_name(node: ir.Node | None) -> str:
    """A standard op's type, or "domain.Type" for any other."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def operands(node: ir.Node, count: int) -> list[ir.Value]:
    """A node's first inputs. A malformed node that lacks one is no part of any site."""
    found = [value for value in node.inputs[:count] if value is not None]
    if len(found) < count:
        raise Refused(f"{node.op_type} '{node.name}' lacks an input")
    return found


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.opsets = dict(model.opset_imports)
        self.nodes = list(model.graph.all_nodes())
        self._inferred = shapes.infer(model)
        self._constants = Constants(self.opsets, self.dtype, self.shape)
        self._order = {node: index for index, node in enumerate(self.nodes)}
        self._readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            for value in filter(None, node.inputs):
                self._readers[value].append(node)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._inferred.get(value, (None, None))[0]

    def shape(self, value: ir.Value) -> Dims | None:
        return self._inferred.get(value, (None, None))[1]

    def constant(self, value: ir.Value) -> Array | None:
        return self._constants.get(value)

    def is_constant(self, value: ir.Value) -> bool:
        return stored_tensor(value) is not None or self.constant(value) is not None

    def scalar(self, value: ir.Value) -> float | None:
        array = self.constant(value)
        return None if array is None or array.size != 1 else float(array.reshape(()))

    def integers(self, value: ir.Value) -> list[int] | None:
        array = self.constant(value)
        return None if array is None or array.dtype.kind != "i" else array.ravel().tolist()

    def readers(self, value: ir.Value) -> list[ir.Node]:
        return self._readers.get(value, [])

    def sole_reader(self, value: ir.Value) -> ir.Node | None:
        readers, producer = self.readers(value), value.producer()
        alone = len(readers) == 1 and not value.is_graph_output()
        return readers[0] if alone and producer and readers[0].graph is producer.graph else None

    def same_shape(self, a: ir.Value, b: ir.Value) -> bool:
        dims = self.shape(a)
        named = dims is not None and all(isinstance(dim, int) or dim.value for dim in dims)
        return a is b or (named and dims == self.shape(b))

    def through_casts(self, value: ir.Value, narrow: ir.DataType | None = None) -> ir.Value:
        """The value behind Identities, no-op Casts, and Casts that widen `narrow` to float32."""
        while op_name(node := value.producer()) in ("Cast", "CastLike", "Identity"):
            source = optional(node, 0) if node else None
            if source is None or self.dtype(source) is None:
                break
            types = (self.dtype(source), self.dtype(value))
            if types[0] != types[1] and types != (narrow, ops.FLOAT32):
                break
            value = source
        return value

    def between(self, inputs: Collection[ir.Value], output: ir.Value) -> list[ir.Node]:
        """The nodes that compute `output` from `inputs` and constants, in the graph's order."""
        nodes: set[ir.Node] = set()
        pending = [output]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or node in nodes or value in inputs:
                continue
            if value is not output and self.is_constant(value):
                continue
            nodes.add(node)
            pending.extend(self.data_inputs(node))
        return sorted(nodes, key=self._order.__getitem__)

    @staticmethod
    def data_inputs(node: ir.Node) -> list[ir.Value]:
        """The inputs whose values matter: CastLike reads only the type of its second."""
        return list(filter(None, node.inputs[:1] if op_name(node) == "CastLike" else node.inputs))

    def freed_by(self, site: Site) -> set[ir.Node]:
        """The nodes that nothing reads once the site is replaced."""
        root = site.output.producer()
        assert root is not None
        freed, pending = {root}, [root]
        lost: Counter[ir.Value] = Counter()

        def unread(value: ir.Value) -> bool:
            kept = value in site.operands or value.is_graph_output()
            return not kept and lost[value] == len(self.readers(value))

        while pending:
            for value in filter(None, pending.pop().inputs):
                lost[value] += 1
                node = value.producer()
                if node and node not in freed and all(map(unread, node.outputs)):
                    freed.add(node)
                    pending.append(node)
        return freed

    def require_exclusive(self, site: Site) -> None:
        """Refuse a site whose work would still be done for another reader, or in another graph."""
        computed, work = set(site.operands), []
        for node in self.between(site.operands, site.output):
            if not computed.isdisjoint(self.data_inputs(node)):
                computed.update(node.outputs)
                if self.through_casts(node.outputs[0], site.dtype) not in site.operands:
                    work.append(node)
        freed = self.freed_by(site)
        for node in reversed(work):
            if node.graph is not site.output.graph:
                raise Refused(f"its {node.op_type} is outside the subgraph")
            if node not in freed:
                raise Refused(f"the result of its {node.op_type} is read elsewhere")

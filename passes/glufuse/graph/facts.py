"""Everything that the rules ask about a model, gathered once so that matching stays linear."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Protocol

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes import inference
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.graph.shapes.known import Array, Hint, Known, ShapeRules, Sizes, declared_dims
from glufuse.graph.shapes.symbols import Symbols

CASTS = ("Cast", "CastLike", "Identity")
QUANTIZERS = ("QuantizeLinear", f"{ops.MICROSOFT}.QuantizeLinear")
DEQUANTIZERS = ("DequantizeLinear", f"{ops.MICROSOFT}.DequantizeLinear")
# Converters and quantizers often write one of these for each reader.
_DUPLICATED = ("Cast", "CastLike", *QUANTIZERS, *DEQUANTIZERS)
_SOURCES = ("Constant", "Shape")


def operands(node: ir.Node, count: int) -> list[ir.Value]:
    """Returns a node's first `count` inputs. Raises Refused if one is missing."""
    found = [value for value in node.inputs[:count] if value is not None]
    if len(found) < count:
        raise Refused(Code.MALFORMED, f"{node.op_type} '{node.name}' lacks an input")
    return found


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """Returns a node's input at this index, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def has_output(node: ir.Node, index: int) -> bool:
    return index < len(node.outputs) and bool(node.outputs[index].name)


class Subgraph(Protocol):
    """What `Facts` needs to know of a site. `glufuse.fusion.site.Site` explains the members."""

    @property
    def dtype(self) -> ir.DataType: ...
    @property
    def operands(self) -> Collection[ir.Value]: ...
    @property
    def outputs(self) -> Collection[ir.Value]: ...
    @property
    def measured(self) -> Collection[ir.Value]: ...


class Facts:
    def __init__(self, model: ir.Model, fused_shapes: ShapeRules) -> None:
        """`fused_shapes` has the shape rule of each fused op.

        An op that it lacks has unknown shapes.
        """
        self.model, self.fused_shapes = model, fused_shapes
        self.opsets = dict(model.opset_imports)
        self.main_graph, self.functions = model.graph, model.functions
        self.nodes = list(model.graph.all_nodes())
        self._known = defaultdict(Known, inference.infer(model, fused_shapes))
        self._order = {node: index for index, node in enumerate(self.nodes)}
        self._readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._first_equal: dict[ir.Value, ir.Value] = {}
        conversions: dict[object, ir.Value] = {}
        for node in self.nodes:
            for value in filter(None, node.inputs):
                self._readers[value].append(node)
            if len(node.outputs) == 1 and (equal := self._find_equal(node, conversions)):
                self._first_equal[node.outputs[0]] = equal

    def renewed(self) -> Facts:
        """Gathers the facts of the same model again, after it has been edited."""
        return Facts(self.model, self.fused_shapes)

    def _find_equal(self, node: ir.Node, conversions: dict[object, ir.Value]) -> ir.Value | None:
        """Returns the first value that is known to equal this node's output, or None."""
        name, source, output = op_name(node), optional(node, 0), node.outputs[0]
        if source is None or self.dtype(output) is None:
            return None
        if name in CASTS and self.dtype(source) == self.dtype(output):
            return self.through_casts(source)
        if name not in _DUPLICATED:
            return None
        # A weight's scales can be large, so they are not read to be compared.
        is_weight = stored_tensor(source) is not None
        parameters = [value and self._content(value, is_weight) for value in node.inputs[1:]]
        attributes = {(key, str(attribute.value)) for key, attribute in node.attributes.items()}
        key = (node.graph, name, self.through_casts(source), *parameters, *sorted(attributes))
        return conversions.setdefault(key, output)

    def _content(self, value: ir.Value, only_if_small: bool) -> object:
        if self.constant(value) is not None:
            return self._known[value]
        tensor = None if only_if_small else stored_tensor(value)
        return value if tensor is None else (self._known[value], tensor.tobytes())

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        known = self._known[value]
        return None if known.is_sequence else known.dtype

    def shape(self, value: ir.Value) -> Sizes | None:
        """The rank and sizes that hold for every input that the model accepts."""
        known = self._known[value]
        return None if known.is_sequence else known.sizes

    @functools.cached_property
    def stored_size(self) -> int:
        """The total number of elements in the stored tensors that nodes read."""
        size = 0
        for value in self._readers:
            if value.is_initializer() or op_name(value.producer()) == "Constant":
                size += math.prod(side or 0 for side in self.shape(value) or ())
        return size

    @functools.cached_property
    def foldable(self) -> set[ir.Value]:
        """The values that ONNX Runtime may be able to compute as it loads the model.

        Their nodes' inputs come from stored tensors and shapes alone. What a subgraph reads from
        outside is not considered, since a branch that reads it may never be taken.
        """
        values: set[ir.Value] = set()
        for node in self.nodes:
            values.update(value for value in node.inputs if value and value.is_initializer())
            if op_name(node) in ("Shape", "Size") or values.issuperset(self.data_inputs(node)):
                values.update(node.outputs)
        return values

    @functools.cached_property
    def _constant_counts(self) -> Counter[Known]:
        stored = (value for value in self._readers if self.constant(value) is not None)
        return Counter(self._known[value] for value in stored)

    def has_equal_constant(self, value: ir.Value) -> bool:
        """Whether some node reads another small constant of the same type, shape and values."""
        return self._constant_counts[self._known[value]] > 1

    @functools.cached_property
    def symbols(self) -> Symbols:
        return Symbols(self.nodes, self._known)

    def blank_symbols(self) -> Symbols:
        """Returns symbols that have followed no node yet."""
        return Symbols((), self._known)

    def hint(self, value: ir.Value) -> Hint | None:
        """The proved shape, filled in with names and with what the file declares."""
        dims, declared = self._known[value].dims, declared_dims(value)
        if dims is None:
            return None if declared is None else Hint(declared)
        if declared is None or len(declared) != len(dims):
            return Hint(dims)
        return Hint(tuple(b if a is None else a for a, b in zip(dims, declared, strict=True)))

    def one_broadcasts(self, a: ir.Value, b: ir.Value) -> bool:
        """Whether the hints suggest that one of two values is broadcast against the other.

        A fused kernel would still be right, but would repeat work that the original does once.
        """
        first, second = self.hint(a), self.hint(b)
        if first is None or second is None:
            return False
        if len(first.dims) != len(second.dims):
            return True
        if (first.sizes[-1:] == [1]) != (second.sizes[-1:] == [1]):
            return True
        pairs = zip(first.sizes, second.sizes, strict=True)
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)

    def constant(self, value: ir.Value) -> Array | None:
        """Returns the elements of a small constant, or None for any other value."""
        return self._known[value].constant

    def is_constant(self, value: ir.Value) -> bool:
        return stored_tensor(value) is not None or self.constant(value) is not None

    def scalar(self, value: ir.Value) -> float | None:
        array = self.constant(value)
        return None if array is None or array.size != 1 else float(array.reshape(()))

    def integers(self, value: ir.Value) -> list[int] | None:
        array = self.constant(value)
        return None if array is None or array.dtype.kind != "i" else array.ravel().tolist()

    def position(self, value: ir.Value) -> int:
        """Returns the index of a value's producer among all nodes, or -1 if it has none."""
        node = value.producer()
        return -1 if node is None else self._order[node]

    def precedes(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether a node comes no later than the value's producer."""
        return self._order[node] <= self.position(value)

    def readers(self, value: ir.Value) -> list[ir.Node]:
        return self._readers.get(value, [])

    def data_readers(self, value: ir.Value) -> list[ir.Node]:
        """Returns a value's readers, except for Shape nodes in the value's own graph."""
        readers = self.readers(value)
        return [n for n in readers if op_name(n) != "Shape" or n.graph is not value.graph]

    def sole_reader(self, value: ir.Value) -> ir.Node | None:
        readers, producer = self.readers(value), value.producer()
        alone = len(readers) == 1 and not value.is_graph_output()
        return readers[0] if alone and producer and readers[0].graph is producer.graph else None

    def through_casts(self, value: ir.Value, narrow: ir.DataType | None = None) -> ir.Value:
        """The value behind Identities, no-op Casts, and a Cast that widens `narrow` to float32.

        Of several equal conversions of one value, it returns the first.
        """
        value = self._first_equal.get(value, value)
        node = value.producer()
        source = optional(node, 0) if narrow and node and op_name(node) in CASTS else None
        if source and (self.dtype(source), self.dtype(value)) == (narrow, ops.FLOAT32):
            return self.through_casts(source)
        return value

    def data_inputs(self, node: ir.Node) -> list[ir.Value]:
        """The inputs whose values matter: not those that only give a type or a shape."""
        is_unary = op_name(node) in ("CastLike", "Expand", "Reshape")
        inputs = node.inputs[:1] if is_unary else node.inputs
        return [self.through_casts(value) for value in inputs if value]

    def between(self, inputs: Collection[ir.Value], *outputs: ir.Value) -> list[ir.Node]:
        """The nodes that compute `outputs` from `inputs` and constants, in the graph's order."""
        # If an input is itself constant, other constants may be computed from it.
        has_constant = any(self.constant(value) is not None for value in inputs)
        nodes: set[ir.Node] = set()
        pending = list(outputs)
        while pending:
            value = pending.pop()
            node, array = value.producer(), self.constant(value)
            if node is None or node in nodes or value in inputs or op_name(node) in _SOURCES:
                continue
            is_known = array is not None and (array.size == 1 or not has_constant)
            if is_known and value not in outputs:
                continue
            nodes.add(node)
            pending.extend(self.data_inputs(node))
        return sorted(nodes, key=self._order.__getitem__)

    def freed_by(self, site: Subgraph) -> set[ir.Node]:
        """The nodes that nothing reads once the site is replaced."""
        pending = [node for value in site.outputs if (node := value.producer()) is not None]
        freed, operands, measured = set(pending), site.operands, site.measured
        lost: dict[ir.Value, set[ir.Node]] = defaultdict(set)

        def unread(value: ir.Value) -> bool:
            if value in operands or value.is_graph_output():
                return False
            readers = self.data_readers(value) if value in measured else self.readers(value)
            return all(reader in lost[value] for reader in readers)

        while pending:
            reader = pending.pop()
            for value in filter(None, reader.inputs):
                lost[value].add(reader)
                node = value.producer()
                if node and node not in freed and all(map(unread, node.outputs)):
                    freed.add(node)
                    pending.append(node)
        return freed

    def work_of(self, site: Subgraph) -> list[ir.Node]:
        """Returns a site's nodes that depend on its operands, except Casts that only widen them."""
        computed, work = set(site.operands), []
        for node in self.between(site.operands, *site.outputs):
            if not computed.isdisjoint(self.data_inputs(node)):
                computed.update(node.outputs)
                if self.through_casts(node.outputs[0], site.dtype) not in site.operands:
                    work.append(node)
        return work

    def is_exclusive(self, site: Subgraph) -> bool:
        try:
            self.require_exclusive(site)
        except Refused:
            return False
        return True

    def require_exclusive(self, site: Subgraph) -> None:
        """Refuse a site whose work would still be done for another reader, or in another graph."""
        freed, graph = self.freed_by(site), next(iter(site.outputs)).graph
        for node in reversed(self.work_of(site)):
            if node.graph is not graph:
                raise Refused(Code.READ_ELSEWHERE, f"its {node.op_type} is outside the subgraph")
            if node not in freed:
                reason = f"the result of its {node.op_type} is read elsewhere"
                raise Refused(Code.READ_ELSEWHERE, reason)

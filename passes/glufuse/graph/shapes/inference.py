"""Shape inference, in one walk through a model from its inputs and weights.

The shapes that the model declares for inner values may be stale or guessed, so only the names of
their dimensions are used.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name, subgraphs, values_of
from glufuse.graph.inlining import Expansion
from glufuse.graph.shapes import constants, other_ops, standard_ops
from glufuse.graph.shapes.known import Dims, Known, ShapeRules, declared_dims

# A loop's body is walked up to three times. So in loops that are nested deeper than this, the
# shapes of the carried values are taken for unknown.
_MAX_SETTLED_LOOPS = 3

Opsets = Mapping[str, int]


def infer(
    model: ir.Model, fused_shapes: ShapeRules, *, proves: bool = True
) -> dict[ir.Value, Known]:
    """Returns what is known of each value of the model.

    With `proves=False` it also believes what ONNX Runtime does: declared sizes, and sizes that
    depend on rounding.
    """
    # ONNX Runtime checks the static sizes of what a caller gives.
    inputs = []
    for value in model.graph.inputs:
        known = Known.of_declared_type(value)
        inputs.append(known if known.is_sequence else known.with_dims(declared_dims(value)))
    walk = _Walk(model, fused_shapes, proves)
    walk.graph(model.graph, inputs, model.opset_imports)
    for node in reversed(list(model.graph.all_nodes())):
        walk.pass_types_back(node, model.opset_imports)
    return walk.known


def dimension_names(model: ir.Model) -> set[str]:
    shapes = (declared_dims(value) for graph in model.graphs() for value in values_of(graph))
    return {dim for dims in shapes for dim in dims or () if isinstance(dim, str)}


class _Walk:
    def __init__(self, model: ir.Model, fused_shapes: ShapeRules, proves: bool) -> None:
        self._fused_shapes, self._proves = fused_shapes, proves
        self.known: dict[ir.Value, Known] = {}
        self._functions = model.functions
        self._results: dict[object, list[Known]] = {}
        self._open_loops = 0

    def graph(self, graph: ir.Graph, inputs: Sequence[Known], opsets: Opsets) -> list[Known]:
        """Infers the values of a graph, and returns what is known of its outputs."""
        for value in graph.initializers.values():
            if value.const_value is not None:
                self.known[value] = Known.of_tensor(value.const_value)
        self._record(graph.inputs, inputs)
        for node in graph:
            self._record(node.outputs, self._node(node, opsets))
        return self._read(graph.outputs)

    def pass_types_back(self, node: ir.Node, opsets: Opsets) -> None:
        """Gives a node's untyped inputs the types that they must share with its outputs.

        After an unknown op, a type shows only at the next weight or graph output.
        """
        if all(self.known.get(value, Known()).dtype for value in node.inputs if value):
            return
        schema = standard_ops.find_schema(node.op_type, node.domain, opsets.get(node.domain, 0))
        if schema and not subgraphs(node):
            inputs, outputs = self._read(node.inputs), self._read(node.outputs)
            self._write(node.inputs, standard_ops.types_from_outputs(schema, inputs, outputs))

    def _write(self, values: Sequence[ir.Value | None], results: Sequence[Known]) -> None:
        self.known.update((v, known) for v, known in zip(values, results, strict=True) if v)

    def _read(self, values: Sequence[ir.Value | None]) -> list[Known]:
        return [self.known.get(value, Known()) if value else Known() for value in values]

    def _record(self, values: Sequence[ir.Value], results: Sequence[Known]) -> None:
        for index, value in enumerate(values):
            known = results[index] if index < len(results) else Known()
            if known.dtype is None:
                known = Known.of_declared_type(value).with_dims(known.dims)
            named = declared_dims(value)
            if not self._proves and named is not None and not known.is_sequence:
                known = _with_declared_sizes(known, named)
            if known.dims and named and len(named) == len(known.dims):
                known = standard_ops.with_names(known, named)
            self.known[value] = known

    def _node(self, node: ir.Node, opsets: Opsets) -> list[Known]:
        inputs = self._read(node.inputs)
        if bodies := subgraphs(node):
            return self._control_flow(node, bodies, inputs, opsets)
        if node.domain != ops.DOMAIN and node.op_identifier() in self._functions:
            return self._call(node, inputs)
        # A node that no rule can follow only leaves its own outputs unknown.
        with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
            return self._op(node, inputs, opsets)
        return []

    def _op(self, node: ir.Node, inputs: list[Known], opsets: Opsets) -> list[Known]:
        if op_name(node) == "Constant":
            tensor = constants.stored_tensor(node.outputs[0])
            return [] if tensor is None else [Known.of_tensor(tensor)]
        if node.domain == ops.DOMAIN:
            rule = self._fused_shapes.get(node.op_type)
            return rule(node, inputs) if rule else []
        schema = standard_ops.find_schema(node.op_type, node.domain, opsets.get(node.domain, 0))
        if schema is None:
            results = other_ops.infer(node, inputs)
            if op_name(node) in other_ops.TYPED_BY_WEIGHTS and inputs[0].dtype is None:
                self._write(node.inputs[:1], [results[0].with_dims(inputs[0].dims)])
            return results
        if any(known.dtype is None for known in inputs):
            inputs = standard_ops.complete_types(schema, inputs)
            self._write(node.inputs, inputs)
        if standard_ops.is_disputed(node, inputs):
            return [inputs[0].with_dims(None)]
        proto = constants.lone_node(node)
        key = (schema.since_version, proto.SerializeToString(), *inputs)
        if key not in self._results:
            folded = constants.fold(node, inputs, opsets, proves=self._proves)
            if folded:
                self._results[key] = [folded]
            else:
                self._results[key] = standard_ops.infer(schema, proto, inputs, proves=self._proves)
        return self._results[key]

    def _call(self, node: ir.Node, inputs: list[Known]) -> list[Known]:
        function = self._functions[node.op_identifier()]
        stand_ins = [value and ir.Value(name="argument") for value in node.inputs]
        self._write(stand_ins, inputs)
        body = Expansion(function, node, stand_ins, str)
        for inner in body.nodes:
            self._record(inner.outputs, self._node(inner, function.opset_imports))
        # Matching reads constants through the nodes that give them, which a call hides.
        return [known.with_dims(known.dims) for known in self._read(body.outputs)]

    def _control_flow(
        self, node: ir.Node, bodies: list[ir.Graph], inputs: list[Known], opsets: Opsets
    ) -> list[Known]:
        name, inputs = op_name(node), [known.with_dims(known.dims) for known in inputs]
        if name == "Loop":
            counters = [Known(ir.DataType.INT64), Known(ir.DataType.BOOL)]
            return self._loop(node, counters, inputs[2:], [], opsets)
        if name == "Scan":
            first = len(inputs) - node.attributes.get_int("num_scan_inputs", 0)
            axes = node.attributes.get_ints("scan_input_axes") or [0] * len(inputs)
            slices = list(map(_without_axis, inputs[first:], axes))
            return self._loop(node, [], inputs[:first], slices, opsets)
        if name == "SequenceMap" and not self._proves:
            elements = [Known(known.dtype, known.dims) for known in inputs]
            results = self.graph(bodies[0], elements, opsets)
            return [Known(known.dtype, known.dims, is_sequence=True) for known in results]
        branches = [self.graph(body, [], opsets) for body in bodies]
        return list(map(Known.join, branches[0], branches[-1])) if name == "If" else []

    def _loop(
        self,
        node: ir.Node,
        counters: list[Known],
        carried: list[Known],
        slices: list[Known],
        opsets: Opsets,
    ) -> list[Known]:
        """Returns what is known of the outputs of a Loop or a Scan.

        A size of a carried value is proved if it holds at the start and each iteration keeps it.
        """
        body = subgraphs(node)[0]
        self._open_loops += 1
        for guesses_left in (2, 1, 0):
            if not guesses_left or self._open_loops > _MAX_SETTLED_LOOPS:
                carried = [known.with_dims(None) for known in carried]
            results = self.graph(body, [*counters, *carried, *slices], opsets)
            results = results[1:] if counters else results  # after Loop's condition
            assumed, carried = carried, list(map(Known.join, carried, results))
            if all(old.sizes == new.sizes for old, new in zip(assumed, carried, strict=False)):
                break
        self._open_loops -= 1
        # The other outputs are stacked, with one entry for each iteration that happens to run.
        stacked = results[len(carried) :]
        if self._proves:
            return carried + [known.with_dims(None) for known in stacked]
        axes = node.attributes.get_ints("scan_output_axes") or [0] * len(stacked)
        return carried + list(map(_with_axis, stacked, axes))


def _with_declared_sizes(known: Known, declared: Dims) -> Known:
    if known.dims is None:
        return known.with_dims(declared)
    if len(known.dims) != len(declared) or known.data is not None:
        return known
    dims = []
    for dim, given in zip(known.dims, declared, strict=True):
        dims.append(given if isinstance(given, int) and not isinstance(dim, int) else dim)
    return known.with_dims(tuple(dims))


def _with_axis(known: Known, axis: int) -> Known:
    if known.dims is None:
        return known.with_dims(None)
    axis %= len(known.dims) + 1
    return known.with_dims((*known.dims[:axis], None, *known.dims[axis:]))


def _without_axis(known: Known, axis: int) -> Known:
    if known.dims is None or not -len(known.dims) <= axis < len(known.dims):
        return known.with_dims(None)
    dims = list(known.dims)
    del dims[axis]
    return known.with_dims(tuple(dims))

"""Matches the MLP around an activation, down(act(x Wgate) * (x Wvalue)). It can be fused if:

1. the gate, and the value if there is one, are projections of one input, or the halves of one
   projection's columns;
2. the activation's only reader is another projection;
3. all have constant weights and biases, in one format;
4. nothing else reads a result inside the MLP.

Without a value, the hidden layer may be reshaped for the activation and back, if both projections
take matrices: their widths then make the two Reshapes cancel.
"""

from __future__ import annotations

from collections.abc import Container

import onnx_ir as ir

from glufuse.families.activation import spellings
from glufuse.families.activation.family import ActivationFamily
from glufuse.families.activation.site import ActivationSite
from glufuse.families.projection.mlp import Mlp
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, operands
from glufuse.graph.patterns import next_reader
from glufuse.graph.refusals import Code, Refused
from glufuse.weights import affine
from glufuse.weights.affine import AffineMap

_LINEAR_OPS = {*CASTS, "Add", "Gather", "Reshape", "SequenceAt", "Slice", "Split", "Sum"}
_LINEAR_OPS |= {"SplitToSequence"}
_OPS_IN_ACTIVATIONS = {"Div", "Erf", "Exp", "HardSigmoid", "Min", "Neg", "Pow", "Reciprocal"}
_OPS_IN_ACTIVATIONS |= {"Sub", "Tanh"}
_OPS_IN_ACTIVATIONS |= {*spellings.ACTIVATION_OPS, *spellings.GLU_OPS, *spellings.UNGATED_OPS}
_OPS_IN_ACTIVATIONS |= {f"{ops.DOMAIN}.{name}" for name in ActivationFamily.ops}
_MAX_HIDDEN_NODES = 128


def find_mlp(facts: Facts, activation: ActivationSite, claimed: Container[ir.Node]) -> Mlp | None:
    """Returns the MLP around an activation, or None if no projection feeds the activation.

    Raises Refused if the activation cannot be fused with its projections.
    """
    reshape = None if activation.has_value else _reshape_before(facts, activation)
    ups = ups_of(facts, activation, reshape)
    if not ups:
        return None
    down = _down_projection(facts, activation.result, claimed, reshape is not None)
    sizes = {(up.matrix.K, up.matrix.N) for up in ups}
    if len(sizes) > 1 or down.matrix.K != ups[0].matrix.N:
        raise Refused(Code.SHAPE, "the sizes of its projections do not fit together")
    if reshape and any(len(facts.shape(p.output) or ()) != 2 for p in (*ups, down)):
        raise Refused(Code.INCOMPLETE, "its hidden layer is reshaped")
    if facts.dtype(ups[0].input) != activation.dtype:
        raise Refused(Code.TYPE, "its projections compute in another type")
    if len({projection.matrix.format for projection in (*ups, down)}) > 1:
        raise Refused(Code.FORMAT, "its projections mix weight formats")
    site = Mlp(
        projections=(*ups, down),
        results=(down.output,),
        dtype=activation.dtype,
        activation=activation,
        reshape=reshape,
    )
    facts.require_exclusive(site)
    return site


def _reshape_before(facts: Facts, activation: ActivationSite) -> ir.Node | None:
    node = activation.inputs[0].producer()
    return node if op_name(node) == "Reshape" and activation.gate_bias is None else None


def ups_of(facts: Facts, activation: ActivationSite, reshape: ir.Node | None) -> list[AffineMap]:
    """Returns the up projections, which give the gate and any value.

    The activation's own bias and scale are folded into the gate's projection.
    """
    inputs = operands(reshape, 2)[:1] if reshape else activation.inputs
    found = [affine.ending_in(facts, operand) for operand in inputs]
    ups = list(filter(None, found))
    if not ups:
        return []
    if len(ups) < len(found):
        raise Refused(Code.INCOMPLETE, "only one of gate and value is a projection")
    if halves := activation.halves:
        if halves.axis != -1:
            raise Refused(
                Code.SHAPE, "gate and value divide the projection's rows, not its columns"
            )
        return [affine.columns(ups[0], halves.gate), affine.columns(ups[0], halves.value)]
    if ups[0].input is not ups[-1].input:
        raise Refused(Code.INCOMPLETE, "gate and value are projections of different inputs")
    if activation.gate_bias:
        ups[0] = affine.with_bias(facts, ups[0], activation.gate_bias)
    return [affine.scaled(ups[0], activation.gate_scale), *ups[1:]]


def _down_projection(
    facts: Facts, hidden: ir.Value, claimed: Container[ir.Node], is_reshaped: bool
) -> AffineMap:
    if is_reshaped:
        readers = facts.data_readers(hidden)
        if len(readers) != 1 or op_name(readers[0]) != "Reshape":
            raise Refused(Code.INCOMPLETE, "its hidden layer is reshaped")
        hidden = readers[0].outputs[0]
    if facts.sole_reader(hidden) is None and facts.readers(hidden):
        raise Refused(Code.READ_ELSEWHERE, "its hidden layer is read elsewhere")
    reader = next_reader(facts, hidden)
    down = affine.read_product(facts, reader)
    if down is None or down.input is not hidden:
        raise Refused(Code.INCOMPLETE, "no down projection reads its result")
    if reader in claimed:
        raise Refused(Code.INCOMPLETE, "what reads its result is part of another site")
    return affine.extend(facts, down, claimed)


def products_in_mlps(facts: Facts) -> set[ir.Node]:
    """Returns the products on either side of each hidden layer, even of an unfused activation."""
    found: set[ir.Node] = set()
    for node in facts.nodes:
        if op_name(node) in affine.PRODUCTS and (ups := _products_before(facts, node)):
            found.update([node, *ups])
    return found


def _products_before(facts: Facts, down: ir.Node) -> list[ir.Node]:
    """Returns the products that feed `down` through an activation.

    The list is empty if there is no activation between them, or if any other run-time float tensor
    goes into the input of `down`.
    """
    ups, seen, pending = [], set[ir.Node](), list(filter(None, down.inputs[:1]))
    while pending:
        value = pending.pop()
        node, dtype = value.producer(), facts.dtype(value)
        if node in seen or facts.is_constant(value) or (dtype and dtype.is_integer()):
            continue
        name = op_name(node)
        if node is None or len(seen) > _MAX_HIDDEN_NODES:
            return []
        seen.add(node)
        if name in affine.PRODUCTS:
            ups.append(node)
        elif name in _LINEAR_OPS or name in _OPS_IN_ACTIVATIONS:
            pending += facts.data_inputs(node)
        else:
            return []
    return ups if any(op_name(node) in _OPS_IN_ACTIVATIONS for node in seen) else []

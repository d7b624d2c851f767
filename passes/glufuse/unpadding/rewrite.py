"""Gives the fused nodes their mask of kept tokens, and the outputs their zeros."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from glufuse.fusion import records
from glufuse.fusion.family import Families
from glufuse.fusion.op_info import TAKES_KEPT
from glufuse.graph import ops
from glufuse.graph.body import Body, number
from glufuse.graph.editing import Names, detach, remove_unused
from glufuse.graph.refusals import Refused
from glufuse.unpadding import masks
from glufuse.unpadding.flow import Flow
from glufuse.unpadding.kept import Kept, laid_out

# ONNX Runtime has no Where for most other types.
_WHERE_TYPES = (ops.FLOAT32, ops.FLOAT16, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)


def skips_padding(model: ir.Model) -> bool:
    return any(node.domain == ops.DOMAIN and TAKES_KEPT in node.attributes for node in model.graph)


def could_unpad(model: ir.Model, families: Families) -> bool:
    if skips_padding(model) or not any(masks.attentions(model, families)):
        return False
    op = Body(model.opset_imports[""])
    try:
        Kept(Flow(families.facts(model), families), op)
    except Refused:
        return False
    finally:
        _discard(op)
    return True


def unpad(model: ir.Model, families: Families) -> None:
    """Raises Refused, and leaves the model as it is, if a real token's result could change."""
    flow, op = Flow(families.facts(model), families), Body(model.opset_imports[""])
    try:
        kept = Kept(flow, op)
    except Refused:
        _discard(op)
        raise
    names = Names(model)
    names.assign(op.nodes, f"{flow.mask.name}.kept")
    model.graph.insert_before(flow.skipping[0], op.nodes)
    kept.as_floats.dtype = ops.FLOAT32
    for node, index in flow.unsafe_reads:
        nodes = _cleared(flow, node.inputs[index], kept.is_kept, names)
        model.graph.insert_before(node, nodes)
        node.replace_input_with(index, nodes[-1].outputs[0])
    _pass_mask(model, flow, kept.as_floats, names)
    _clear_outputs(model, flow, kept.is_real, names)
    remove_unused(model, _share_masks(flow, kept))


def _discard(op: Body) -> None:
    for node in op.nodes:
        detach(node)


def _share_masks(flow: Flow, kept: Kept) -> list[ir.Value]:
    """Lets each attention read the early copy of its masks. Returns those that it read before."""
    replaced = []
    for node, layout in flow.attentions.items():
        for index in (each.input for each in layout.masks):
            if value := node.inputs[index]:
                replaced.append(value)
                node.replace_input_with(index, kept.hoister.hoist(value))
    return replaced


def _cleared(flow: Flow, value: ir.Value | None, flags: ir.Value, names: Names) -> list[ir.Node]:
    """Returns nodes that give a value with zeros for the tokens whose flag is false."""
    assert value is not None
    op, dtype = Body(flow.facts.opsets[""]), flow.facts.dtype(value) or ops.FLOAT32
    flags = laid_out(op, flags, flow.rows[value].axes, len(flow.symbols.shape(value) or ()))
    if dtype == ir.DataType.BOOL:
        op.And(flags, value)
    elif dtype in _WHERE_TYPES:
        op.Where(flags, value, op.Constant(value=ir.tensor(number(0).astype(dtype.numpy()))))
    else:
        wide = ir.DataType.INT64 if dtype.is_integer() else ir.DataType.DOUBLE
        zero = op.Constant(value=ir.tensor(np.zeros((), wide.numpy())))
        op.Cast(op.Where(flags, op.Cast(value, to=int(wide)), zero), to=int(dtype))
    names.assign(op.nodes, f"{value.name}.unpadded")
    return list(op.nodes)


def _pass_mask(model: ir.Model, flow: Flow, kept: ir.Value, names: Names) -> None:
    """A function's body ignores the mask, since nothing reads the rows that a kernel skips.

    Every node that calls such a function needs the input, so the others get a scalar.
    """
    identifiers, skipping = {node.op_identifier() for node in flow.skipping}, set(flow.skipping)
    for function in filter(None, map(model.functions.get, identifiers)):
        function.inputs.append(ir.Value(name="kept"))
        function.attributes[TAKES_KEPT] = ir.Attr(TAKES_KEPT, ir.AttributeType.UNDEFINED, None)
    every_row = None
    for node in model.graph.all_nodes():
        if node.op_identifier() not in identifiers:
            continue
        if node not in skipping and every_row is None:
            name = names.fresh(f"{flow.mask.name}.all")
            every_row = ir.val(name, ops.FLOAT32, (), const_value=ir.tensor(number(1), name=name))
            model.graph.register_initializer(every_row)
        node.resize_inputs(len(node.inputs) + 1)
        node.replace_input_with(len(node.inputs) - 1, kept if node in skipping else every_row)
        node.attributes[TAKES_KEPT] = ir.AttrInt64(TAKES_KEPT, 1)


def _clear_outputs(model: ir.Model, flow: Flow, is_real: ir.Value, names: Names) -> None:
    zeroed, outputs = records.unpadding(model).outputs, model.graph.outputs
    for old in dict.fromkeys(outputs):
        rows = flow.rows.get(old)
        if rows is None or not rows.is_data or old.is_graph_input():
            continue
        assert rows.axes is not None
        nodes = _cleared(flow, old, is_real, names)
        model.graph.extend(nodes)
        new = nodes[-1].outputs[0]
        new.name, old.name = old.name, new.name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        for index in [index for index, value in enumerate(outputs) if value is old]:
            outputs[index] = new
        zeroed[new.name or ""] = rows.axes
    records.set_unpadding(model, records.Unpadding(flow.mask.name or "", zeroed))

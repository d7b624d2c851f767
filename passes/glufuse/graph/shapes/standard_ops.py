"""The outputs of a standard op, by ONNX's own rule for it.

The rule sees only proved sizes and constants, and does no algebra on names, so the sizes that it
gives are proved too, and its time does not depend on the nodes before.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from glufuse.graph.shapes.known import MAX_CONSTANT_ELEMENTS, MAX_RANK, Dims, Known

# A larger size is taken for unknown, so that no chain of nodes can make it overflow.
_MAX_SIZE = 1 << 48
_POOLS = {"AveragePool", "LpPool", "MaxPool"}
_BROADCASTS = {"Add", "Div", "Mul", "Sub"}


@functools.cache
def find_schema(op_type: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    version = min(version, onnx.defs.onnx_opset_version())
    is_defined = version > 0 and onnx.defs.has(op_type, version, domain)
    return onnx.defs.get_schema(op_type, version, domain) if is_defined else None


def _type_names(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[str]:
    """The type variable of each of `count` values, or "" where they need not share a type."""
    names = [formal.type_str if formal.is_homogeneous else "" for formal in formals] or [""]
    return (names + names[-1:] * count)[:count]


def _shared_types(schema: onnx.defs.OpSchema, inputs: Sequence[Known]) -> dict[str, Known]:
    pairs = zip(_type_names(schema.inputs, len(inputs)), inputs, strict=True)
    return {name: known.with_dims(None) for name, known in pairs if name and known.dtype}


def complete_types(schema: onnx.defs.OpSchema, inputs: Sequence[Known]) -> list[Known]:
    """Returns the inputs, with each unknown type taken from another input that must share it."""
    return _with_types(schema, inputs, _shared_types(schema, inputs))


def _with_types(
    schema: onnx.defs.OpSchema, inputs: Sequence[Known], types: Mapping[str, Known]
) -> list[Known]:
    completed = []
    for name, known in zip(_type_names(schema.inputs, len(inputs)), inputs, strict=True):
        is_given = known.dtype is None and name and name in types
        completed.append(types[name].with_dims(known.dims) if is_given else known)
    return completed


def types_from_outputs(
    schema: onnx.defs.OpSchema, inputs: Sequence[Known], outputs: Sequence[Known]
) -> list[Known]:
    """Returns the inputs, with each unknown type taken from an output that must share it."""
    pairs = zip(_type_names(schema.outputs, len(outputs)), outputs, strict=True)
    return _with_types(schema, inputs, {name: known for name, known in pairs if known.dtype})


def is_disputed(node: ir.Node, inputs: Sequence[Known]) -> bool:
    """Whether ONNX's rule and ONNX Runtime's kernel can disagree on the result's shape."""
    name = node.op_type
    if name == "Slice" and len(inputs) > 4:
        steps, ends = inputs[4].constant, inputs[2].constant
        is_backward = steps is not None and bool((steps < 0).any())
        return is_backward and ends is not None and bool((ends >= np.iinfo(np.int32).max).any())
    if name == "Squeeze":
        return len(inputs) > 1 and inputs[1].dims == (0,)
    return name == "Range" and inputs[0].dtype not in (ir.DataType.INT32, ir.DataType.INT64)


def infer(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Known], *, proves: bool
) -> list[Known]:
    inputs = _with_implied_rank(node.op_type, inputs)
    types, data = {}, {}
    for index, (name, known) in enumerate(zip(node.input, inputs, strict=True)):
        may_be_shape = (index > 0 or len(inputs) == 1) and node.op_type != "Gather"
        types[name] = _to_proto(known, may_be_shape=may_be_shape)
        if (array := known.constant) is not None and not known.is_rough:
            data[name] = onnx.numpy_helper.from_array(array, name)
    types.pop("", None)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except Exception:  # an input of unknown type, or a malformed node
        found = {}
    shared, outputs = _shared_types(schema, inputs), []
    names = _type_names(schema.outputs, len(node.output))
    for output, name in zip(node.output, names, strict=True):
        known = _from_proto(found.get(output, onnx.TypeProto()))
        outputs.append(known if known.dtype else shared.get(name, known))
    if node.op_type == "Attention":  # whose rule guesses the shapes of its other outputs
        outputs[1:] = [known.with_dims(None) for known in outputs[1:]]
    squeezes_all = node.op_type == "Squeeze" and len(inputs) == 1 and not node.attribute
    if not proves and squeezes_all and inputs[0].dims:
        # ONNX Runtime takes an unknown size for more than 1.
        outputs[0] = inputs[0].with_dims(tuple(dim for dim in inputs[0].dims if dim != 1))
    if proves and inputs:
        outputs = [_without_rounded_sizes(node, inputs[0], known) for known in outputs]
    return [_refine(node, inputs, outputs[0]), *outputs[1:]]


def _without_rounded_sizes(node: onnx.NodeProto, x: Known, output: Known) -> Known:
    """Forgets the scaled and pooled sizes that ONNX Runtime may round differently than ONNX."""
    if output.dims is None or x.dims is None or len(x.dims) != len(output.dims):
        return output
    if node.op_type in ("Resize", "Upsample"):
        return output.join(x)
    rounds_up = any(attribute.name == "ceil_mode" and attribute.i for attribute in node.attribute)
    if rounds_up or (node.op_type in _POOLS and _window_may_overhang(node, x.dims)):
        return output.with_dims((*output.dims[:2], *[None] * len(output.dims[2:])))
    return output


def _window_may_overhang(node: onnx.NodeProto, image: Dims) -> bool:
    """Whether a pool's window is longer than the padded image.

    Versions of ONNX Runtime differ on the result of such a pool.
    """
    lists = {attribute.name: list(attribute.ints) for attribute in node.attribute}
    kernel = lists.get("kernel_shape", [])
    pads = lists.get("pads") or [0] * 2 * len(kernel)
    dilations = lists.get("dilations") or [1] * len(kernel)
    for axis, (side, taps) in enumerate(zip(image[2:], kernel, strict=False)):
        padding = pads[axis] + pads[axis + len(kernel)]
        if isinstance(side, int) and side + padding <= (taps - 1) * dilations[axis]:
            return True
    return False


def _with_implied_rank(op_type: str, inputs: Sequence[Known]) -> Sequence[Known]:
    """Gives the input of a Conv or a Gemm the rank of its weight, if its own is unknown."""
    weight = inputs[1].dims if op_type in ("Conv", "Gemm") else None
    if weight and inputs[0].dims is None:
        return [inputs[0].with_dims((None,) * len(weight)), *inputs[1:]]
    return inputs


def _refine(node: onnx.NodeProto, inputs: Sequence[Known], output: Known) -> Known:
    """Add what ONNX's rule leaves out."""
    if node.op_type == "Cast" and output.dtype is None:
        target = next((attribute.i for attribute in node.attribute if attribute.name == "to"), 0)
        return Known(ir.DataType(target) or None)
    if node.op_type == "Reshape" and (output.dims is None or inputs[1].is_partial):
        return output.with_dims(_reshaped(node, *inputs[:2]))
    if node.op_type in _BROADCASTS and output.dims:
        # A symbolic size that is broadcast with an unknown one probably keeps its name.
        for known in inputs:
            if known.dims and len(known.dims) == len(output.dims or ()):
                output = with_names(output, known.dims)
    return output


def _reshaped(node: onnx.NodeProto, x: Known, target: Known) -> Dims | None:
    rank = target.sizes[0] if target.sizes and len(target.sizes) == 1 else None
    if rank is None or rank > MAX_RANK:
        return None
    if (sizes := target.elements) is None:
        return (None,) * rank
    zero_copies = not any(a.name == "allowzero" and a.i for a in node.attribute)
    dims: list[int | str | None] = []
    for axis, size in enumerate(sizes):
        if size == 0 and zero_copies and axis < len(x.dims or ()):
            dims.append((x.dims or ())[axis])
        else:
            dims.append(int(size) if 0 < size <= _MAX_SIZE else None)
    return tuple(dims)


def with_names(known: Known, named: Dims) -> Known:
    """Give unproved, unnamed sizes the names that another shape of the same rank has."""
    dims = []
    for dim, other in zip(known.dims or (), named, strict=True):
        dims.append(other if dim is None and isinstance(other, str) else dim)
    return dataclasses.replace(known, dims=tuple(dims))


def _to_proto(known: Known, *, may_be_shape: bool) -> onnx.TypeProto:
    if known.dtype is None:
        return onnx.TypeProto()
    dims = known.dims
    # A rule that reads a vector as a shape makes a dimension for each element.
    is_vector = known.dtype == ir.DataType.INT64 and dims is not None and len(dims) == 1
    if may_be_shape and is_vector and ((known.sizes or (0,))[0] or 0) > MAX_CONSTANT_ELEMENTS:
        dims = (None,)
    tensor = onnx.helper.make_tensor_type_proto(known.dtype, dims)
    return onnx.helper.make_sequence_type_proto(tensor) if known.is_sequence else tensor


def _from_proto(proto: onnx.TypeProto) -> Known:
    is_sequence = proto.HasField("sequence_type")
    tensor = (proto.sequence_type.elem_type if is_sequence else proto).tensor_type
    if not tensor.elem_type:
        return Known()
    known = Known(ir.DataType(tensor.elem_type), None, is_sequence)
    if not tensor.HasField("shape") or len(tensor.shape.dim) > MAX_RANK:
        return known
    dims: list[int | str | None] = []
    for dim in tensor.shape.dim:
        is_size = dim.HasField("dim_value") and 0 <= dim.dim_value <= _MAX_SIZE
        dims.append(dim.dim_value if is_size else dim.dim_param or None)
    return known.with_dims(tuple(dims))

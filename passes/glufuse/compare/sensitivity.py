"""Runs a model with its inputs moved in the last place, to see how far its results move."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from glufuse import library
from glufuse.compare.inputs import Feeds
from glufuse.compare.language import Run
from glufuse.compare.model_inputs import lookups
from glufuse.compare.pairs import LoadedModel, Opened
from glufuse.errors import GlufuseError
from glufuse.graph import ops
from glufuse.graph.editing import Names, substitute
from glufuse.session_options import DATA_FOLDER


def nudged(opened: Opened) -> Run:
    """Returns a run that first moves each float input one unit up or down in the last place.

    Inputs of whole numbers stay as they are, since they are masks, counts or settings. Token ids
    cannot move, so their embeddings do. Each call moves other values.
    """
    random = np.random.default_rng(opened.model.inputs.seed)
    run = _with_nudged_embeddings(opened.model, random) or opened

    def nudge(feeds: Feeds) -> Feeds:
        moved = dict(feeds)
        for name, array in feeds.items():
            if array.dtype.kind == "f" and (array != np.round(array)).any():
                ways = random.choice(np.array([-np.inf, np.inf], array.dtype), array.shape)
                is_free = np.abs(array) < np.finfo(array.dtype).max
                moved[name] = np.where(is_free & (array != 0), np.nextafter(array, ways), array)
        return moved

    return lambda feeds: run(nudge(feeds))


def _with_nudged_embeddings(source: LoadedModel, random: np.random.Generator) -> Run | None:
    """Returns None if the model has no embeddings, or if ONNX Runtime cannot load it with these."""
    if source.path.suffix.lower() == ".onnxtxt":
        return None
    model = ir.from_proto(onnx.load_from_string(source.path.read_bytes()))
    nodes = [node for value in model.graph.inputs for node, _ in lookups(value)]
    nodes = [node for node in dict.fromkeys(nodes) if _result_type(node) in ops.FLOAT_TYPES]
    names = Names(model)
    name = names.fresh("frequency")
    model.graph.inputs.append(ir.val(name, ops.FLOAT32, ()))
    for node in nodes:
        _nudge_result(node, model.graph.inputs[-1], names)
    options = library.session_options(plugin=True)
    options.add_session_config_entry(DATA_FOLDER, str(source.path.parent))
    with contextlib.suppress(GlufuseError), source.running():
        if nodes:
            data = ir.to_proto(model).SerializeToString()
            run = Opened(source, library.open_session(data, options))
            return lambda feeds: run(feeds | {name: np.array(random.uniform(1e4, 1e5), np.float32)})
    return None


def _result_type(lookup: ir.Node) -> ir.DataType | None:
    """A lookup gives the type of its table, or of its scales if the table is quantized."""
    types = [value.dtype for value in (*lookup.outputs, *lookup.inputs) if value and value.dtype]
    return lookup.outputs[0].dtype or next((x for x in types if x in ops.FLOAT_TYPES), None)


def _nudge_result(lookup: ir.Node, frequency: ir.Value, names: Names) -> None:
    """Moves each value up or down, by the sign of the sine of a large multiple of it.

    ONNX Runtime lacks the random ops in some opsets.
    """
    result, dtype = lookup.outputs[0], _result_type(lookup) or ops.FLOAT32
    nodes: list[ir.Node] = []

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        nodes.append(ir.node(op_type, inputs, attributes))
        return nodes[-1].outputs[0]

    placeholder = ir.Value()
    wide = add("Cast", placeholder, to=int(ops.FLOAT32))
    ways = add("Sign", add("Sin", add("Mul", wide, frequency)))
    step = add("Constant", value=ir.tensor(np.float32(dtype.eps)))
    moved = add("Cast", add("Add", wide, add("Mul", wide, add("Mul", ways, step))), to=int(dtype))
    names.assign(nodes, "nudged")
    substitute(result, moved)
    result.name = names.fresh("embedded")
    nodes[0].replace_input_with(0, result)
    lookup.append(nodes)

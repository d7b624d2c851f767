"""Cuts a decoder's logits down to those of each sequence's last real token.

The cut is a selection at the output, which row_selection.py then moves up through the head.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from glufuse.errors import OptionError
from glufuse.fusion import coverage, records
from glufuse.fusion.family import Families
from glufuse.fusion.row_regions import region_above
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.editing import Names, op_name, subgraphs
from glufuse.graph.facts import Facts, optional
from glufuse.graph.shapes.known import Dims, declared_dims

LOGITS = "logits"

# The names of a decoder's tokens, each with the name of the mask that goes with them. A model that
# has the first also has an encoder, to which the others belong.
_MASKS = {
    "decoder_input_ids": "decoder_attention_mask",
    "input_ids": "attention_mask",
    "inputs_embeds": "attention_mask",
}
# The first opset whose GatherND has `batch_dims`, and whose ArgMax has `select_last_index`.
_MIN_OPSET = 12
_GROUP_QUERY_ATTENTION = f"{ops.MICROSOFT}.GroupQueryAttention"


class Decoder(NamedTuple):
    logits: ir.Value
    dims: Dims  # the likely shape of the logits
    tokens: ir.Value
    mask: ir.Value | None
    counts_tokens: bool

    @property
    def gives_one_token(self) -> bool:
        return self.dims[1] == 1


def token_inputs(names: list[str]) -> tuple[str | None, str | None]:
    """Returns the names of a decoder's tokens and of their mask, among those of its inputs."""
    for tokens, mask in _MASKS.items():
        if tokens in names:
            return tokens, mask if mask in names else None
    return None, None


def find_decoder(model: ir.Model, families: Families) -> Decoder | None:
    """Describes a model that predicts the next token at each position. Returns None for others."""
    inputs = {value.name: value for value in model.graph.inputs}
    tokens, mask = token_inputs([name or "" for name in inputs])
    logits = next((value for value in model.graph.outputs if value.name == LOGITS), None)
    if tokens is None or logits is None or logits.producer() is None:
        return None
    dims = declared_dims(logits)
    if dims is None or None in dims:
        hint = families.facts(model).hint(logits)
        dims = hint.dims if hint else None
    if dims is None or len(dims) != 3:
        return None
    # A classifier of tokens has logits too.
    gives_cache = any("present" in (value.name or "") for value in model.graph.outputs)
    if not gives_cache and not _is_vocabulary(dims[2], model, families):
        return None
    return Decoder(
        logits,
        dims,
        inputs[tokens],
        inputs[mask] if mask else None,
        _counts_tokens(model, families),
    )


def _is_vocabulary(size: int | str | None, model: ir.Model, families: Families) -> bool:
    """Whether an embedding table has this many rows. That of the token types has only two."""
    sizes: list[int | str | None] = []
    for node in model.graph.all_nodes():
        if info := families.info(node):
            sizes.append(info.table_size(node))
        elif node.op_type in ("Gather", "GatherBlockQuantized") and (table := optional(node, 0)):
            sizes += (declared_dims(table) or ())[:1]
    return isinstance(size, int) and size > 2 and size in sizes


def why_uncuttable(model: ir.Model, decoder: Decoder) -> str | None:
    """Returns why the last real token could not be found for every input, or None."""
    mask = declared_dims(decoder.mask) if decoder.mask else None
    length = (declared_dims(decoder.tokens) or ())[1:2]
    if (opset := model.opset_imports.get("", 0)) < _MIN_OPSET:
        return f"its opset is {opset}; convert it to {_MIN_OPSET} or newer"
    if any("logits_to_keep" in (value.name or "") for value in model.graph.inputs):
        return "it has an input that chooses them; set that to 1"
    if decoder.mask and (mask is None or len(mask) != 2):
        return "its attention mask is not [batch, tokens]"
    if not mask or decoder.counts_tokens:
        return None
    if (isinstance(mask[1], int) and mask[1:] != length) or _has_static_cache(model):
        return "its cache has a fixed length, so its mask does not show which tokens are new"
    return None


def require_cuttable(model: ir.Model, decoder: Decoder) -> None:
    if not decoder.gives_one_token and (why := why_uncuttable(model, decoder)):
        raise OptionError(f"cannot keep only the last logits: {why}")


def cut(model: ir.Model, decoder: Decoder) -> None:
    """Makes the logits [batch, 1, vocabulary]. Call `require_cuttable` first."""
    names, graph = Names(model), model.graph
    op = Body(model.opset_imports[""])
    positions = _last_positions(op, decoder) if decoder.mask else None
    names.assign(op.nodes, f"{LOGITS}.position")
    if op.nodes:
        graph.insert_before(graph[0], op.nodes)

    def select(owner: ir.Graph, index: int) -> None:
        old = owner.outputs[index]
        new, producer = old, old.producer()
        is_only_output = not old.uses() and sum(value is old for value in owner.outputs) == 1
        # A merged decoder has a head in each branch of an If.
        if producer and op_name(producer) == "If" and producer.graph is owner and is_only_output:
            for branch in subgraphs(producer):
                select(branch, producer.outputs.index(old))
        else:
            body = Body(op.opset)
            if positions is None:
                new = body.Gather(old, body.integers([-1]), axis=1)
            else:
                new = body.GatherND(old, positions, batch_dims=1)
            names.assign(body.nodes, f"{LOGITS}.last")
            owner.extend(body.nodes)
            owner.outputs[index], new.doc_string = new, old.doc_string
            if owner is graph:
                old.name, new.name = names.fresh(f"{LOGITS}.all"), LOGITS
        # genai reads this size to learn that only one token's logits come back.
        new.type = decoder.logits.type
        new.shape = ir.Shape([decoder.dims[0], 1, decoder.dims[2]])

    select(graph, graph.outputs.index(decoder.logits))
    records.note_change(model, records.LAST_LOGITS)


def _counts_tokens(model: ir.Model, families: Families) -> bool:
    """Whether the model reads its mask as a count of real tokens, as GroupQueryAttention does.

    Only the first run of such a model has padded tokens. Later, zeros at the mask's end stand for
    unused room in the cache.
    """
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            info = families.info(node)
            if info.counts_tokens if info else op_name(node) == _GROUP_QUERY_ATTENTION:
                return True
    return False


def _has_static_cache(model: ir.Model) -> bool:
    for value in model.graph.inputs:
        name, dims = value.name or "", declared_dims(value) or ()
        is_cache = "past" in name and "encoder" not in name and len(dims) == 4
        if name == "cache_position" or (is_cache and isinstance(dims[2], int) and dims[2] > 0):
            return True
    return False


def _last_positions(op: Body, decoder: Decoder) -> ir.Value:
    """Records each sequence's last real position, counted from the end, as [batch, 1, 1]."""
    is_real = op.Cast(op.Cast(decoder.mask, to=int(ir.DataType.BOOL)), to=int(ir.DataType.INT32))
    last = op.ArgMax(is_real, axis=1, select_last_index=1)
    length = op.entry(op.Shape(decoder.tokens), 1)
    # Otherwise the new tokens are the mask's last ones.
    end = length if decoder.counts_tokens else op.entry(op.Shape(decoder.mask), 1)
    among_new = op.Min(op.Max(op.Sub(last, end), op.Neg(length)), op.integers([-1]))
    return op.along("Unsqueeze", among_new, [2])


def share_saved(facts: Facts, families: Families, decoder: Decoder) -> float:
    """Returns the share of a long prompt's multiply-adds with weights that the cut would save."""
    work = coverage.measure(facts, families)
    region = region_above(facts, families, decoder.logits, None)
    saved = sum(work.for_one_row.get(node, 0) for node in region.nodes)
    return min(saved / work.total, 1.0) if work.total else 0.0

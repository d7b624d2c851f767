"""A model's inputs, and what their names and readers say that each is for."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.families import FAMILIES
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import optional
from glufuse.graph.shapes.other_ops import declared_head_dim, sliding_cache_window

_CACHE = re.compile(r"past|cache|mems", re.IGNORECASE)
_TOKENS = re.compile(r"input_ids|inputs_embeds")
_PASSES_ON = ("Cast", "Identity", "Not", "Reshape", "Squeeze", "Unsqueeze")
_GATHERS = ("Gather", "GatherBlockQuantized", "GatherElements", "GatherND")
_MAX_STEPS = 16
_GROUP_QUERY = f"{ops.MICROSOFT}.GroupQueryAttention"
# onnxruntime-genai gives these one buffer for their past and their present.
_IN_PLACE_OPS = {
    _GROUP_QUERY,
    f"{ops.MICROSOFT}.CausalConvWithState",
    f"{ops.MICROSOFT}.LinearAttention",
}


class Role(enum.Enum):
    TOKENS = enum.auto()
    MASK = enum.auto()  # the attention mask, over the cached tokens and the new ones
    CACHE = enum.auto()  # keys or values, with one position for each earlier token
    SLIDING_CACHE = enum.auto()  # a buffer of a fixed size, for the latest keys or values
    STATE = enum.auto()  # a recurrent layer's state, which has a fixed size and starts as zeros
    ENCODER_CACHE = enum.auto()
    SWITCH = enum.auto()  # picks the branch of an If
    CACHE_SWITCH = enum.auto()  # a switch that is true if the cache is in use
    OTHER = enum.auto()


# The inputs through which a decoder knows the earlier tokens.
PAST_ROLES = (Role.CACHE, Role.SLIDING_CACHE, Role.STATE)


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: ir.DataType | None
    dims: tuple[int | str | None, ...] | None  # None unless it is a tensor of known rank
    role: Role
    is_optional: bool
    table_size: int | None  # the rows of the smallest embedding table that it indexes
    head_dim: int | None  # only for a cache whose last size is symbolic
    present: str | None  # the output that a cache becomes
    is_in_place: bool  # whether a cache and its `present` output may share one buffer
    window: int | None  # how many positions a sliding cache must have room for

    def symbol(self, axis: int) -> str:
        """Returns the name of an axis's size, or makes one up if the model gives none."""
        dims = self.dims or (None,)
        dim = dims[axis]
        return dim if isinstance(dim, str) else f"{self.name}[{axis % len(dims) - len(dims)}]"

    @property
    def symbols(self) -> set[str]:
        named = [dim for dim in self.dims or () if isinstance(dim, str)]
        return {symbol for name in named for symbol in (name, *re.findall(r"\w+", name))}

    @property
    def _length_axis(self) -> int:
        return 1 if self.role is Role.TOKENS else -2

    @property
    def length_symbol(self) -> str:
        """The name of the sequence axis, for an input of tokens or a cache."""
        return self.symbol(self._length_axis)

    @property
    def static_length(self) -> int | None:
        dim = self.dims[self._length_axis] if self.dims else None
        return dim if isinstance(dim, int) else None


def model_inputs_of(model: ir.Model) -> Iterator[ModelInput]:
    outputs = {value.name: value for value in model.graph.outputs}
    for value in model.graph.inputs:
        name, dims, role = value.name or "", _dims(value), _role(value)
        is_cache = role in (*PAST_ROLES, Role.ENCODER_CACHE)
        present = outputs.get(re.sub("past(_key_values)?", "present", name)) if is_cache else None
        writer = present.producer() if present else None
        yield ModelInput(
            name,
            value.dtype,
            dims,
            role,
            value.is_initializer(),
            min((size for _, size in lookups(value)), default=None),
            _head_dim(value) if is_cache and dims and not isinstance(dims[-1], int) else None,
            present.name if present else None,
            writer is not None and _updates_in_place(writer, value),
            _window(value) if role is Role.SLIDING_CACHE else None,
        )


def _dims(value: ir.Value) -> tuple[int | str | None, ...] | None:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return None
    dims = [dim if isinstance(dim, int) else dim.value or None for dim in value.shape]
    return tuple(None if isinstance(dim, int) and dim < 0 else dim for dim in dims)


def _role(value: ir.Value) -> Role:
    name, rank = value.name or "", len(_dims(value) or ())
    if _CACHE.search(name) and rank >= 3:
        return _cache_role(value)
    if _TOKENS.search(name) and rank >= 2:
        return Role.TOKENS
    if name in ("attention_mask", "decoder_attention_mask") and rank:
        return Role.MASK
    if value.dtype == ir.DataType.BOOL and any(n.op_type == "If" for n, _ in _readers(value)):
        return Role.CACHE_SWITCH if "use_cache" in name else Role.SWITCH
    return Role.OTHER


def _cache_role(value: ir.Value) -> Role:
    name = (value.name or "").replace("past_key_values", "")
    if "encoder" in name:
        return Role.ENCODER_CACHE
    if _window(value):
        return Role.SLIDING_CACHE
    has_fixed_size = all(isinstance(dim, int) for dim in (_dims(value) or ())[1:])
    return Role.STATE if has_fixed_size and not re.search("key|value", name) else Role.CACHE


def _window(cache: ir.Value) -> int | None:
    for reader, _ in _readers(cache):
        if info := FAMILIES.info(reader):
            return info.cache_window(reader)
        if op_name(reader) == _GROUP_QUERY:
            return sliding_cache_window(reader)
    return None


def _readers(value: ir.Value, steps: int = _MAX_STEPS) -> Iterator[tuple[ir.Node, int]]:
    """Yields each node that reads a value, with the index of that input.

    It looks through nodes that only pass the value on, such as Cast and Reshape.
    """
    for reader, index in value.uses():
        if reader.op_type in _PASSES_ON and index == 0 and reader.outputs and steps:
            yield from _readers(reader.outputs[0], steps - 1)
        else:
            yield reader, index


def lookups(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yields each node that looks a value up in a table, with the number of the table's rows."""
    for reader, index in _readers(value):
        table, size = reader.inputs[0].shape if reader.inputs[0] else None, None
        if reader.op_type in _GATHERS and index == 1 and table:
            size = table[0] if isinstance(table[0], int) else None
        elif info := FAMILIES.info(reader):
            size = info.table_size(reader)
        if size:
            yield reader, size


def _head_dim(cache: ir.Value) -> int | None:
    """Returns a cache's head_dim from the node that reads it, since genai leaves it symbolic."""
    for reader in cache.consumers():
        if info := FAMILIES.info(reader):
            size = info.head_dim(reader)
        else:
            size = declared_head_dim(reader, is_packed=optional(reader, 1) is None)
        if size:
            return size
    return None


def _updates_in_place(writer: ir.Node, cache: ir.Value) -> bool:
    if info := FAMILIES.info(writer):
        return any(optional(writer, index) is cache for index in info.cache_inputs)
    return op_name(writer) in _IN_PLACE_OPS and cache in writer.inputs

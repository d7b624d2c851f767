"""Inputs for a whole model: the user's own, or seeded ones that a language model accepts."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.errors import GlufuseError, first_line
from glufuse.shapes.known import Array

_DEFAULT_SIZE = 16
_DEFAULT_IMAGE_SIDE = 224
_SPECIAL_TOKENS = (0, 2, 1)
_CACHE = re.compile(r"past|cache|mems", re.IGNORECASE)
_PASSES_INDICES = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def make_inputs(
    model: ir.Model, given: Path | None, dims: Mapping[str, int], seed: int
) -> dict[str, Array]:
    """Arrays from the .npz file `given`, or else seeded ones."""
    needed = [value for value in model.graph.inputs if not value.is_initializer()]
    if given is not None:
        return _read(given, model, needed)
    for value in needed:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            raise GlufuseError(f"input '{value.name}' is no tensor of known rank; pass --inputs")
    sizes = _Sizes(needed, dims)
    random = np.random.default_rng(seed)
    return {
        value.name or "": _draw(value, sizes.shape(value), sizes.past, random) for value in needed
    }


def with_real_cache(
    model: ir.Model, feeds: dict[str, Array], run: Callable[[dict[str, Array]], dict[str, Any]]
) -> dict[str, Array]:
    """Fill a decoder's cache by running it on earlier tokens, if its names show how.

    On a random cache a language model is chaotic, and turns any rounding into a large difference.
    """
    outputs = {value.name for value in model.graph.outputs}
    caches = [value for value in model.graph.inputs if _is_cache(value) and value.name in feeds]
    presents = {v.name or "": re.sub("past(_key_values)?", "present", v.name or "") for v in caches}
    lengths = {value.shape[-2] for value in caches if value.shape}
    if "input_ids" not in feeds or len(lengths) != 1 or not outputs >= set(presents.values()):
        return feeds
    past, tokens = feeds[next(iter(presents))].shape[-2], feeds["input_ids"]
    if isinstance(lengths.pop(), int) or not past or not tokens.size:
        return feeds
    earlier = feeds | {name: feeds[name][..., :0, :] for name in presents}
    shape = (*tokens.shape[:-1], past)
    made = {"input_ids": np.resize(tokens[..., ::-1], shape), "position_ids": np.arange(past)}
    for name, array in {**made, "attention_mask": np.ones(shape)}.items():
        if name in feeds:
            earlier[name] = np.array(np.broadcast_to(array, shape), feeds[name].dtype)
    try:
        results = run(earlier)
    except GlufuseError:  # it takes one token at a time, or no empty cache
        return feeds
    return feeds | {name: results[present] for name, present in presents.items()}


def _read(path: Path, model: ir.Model, needed: list[ir.Value]) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise GlufuseError("it is not an .npz file; numpy.savez writes one")
            file.seek(0)
            arrays = dict(np.load(file))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        raise GlufuseError(f"cannot read '{path}': {cause}") from error
    inputs = {value.name: value for value in model.graph.inputs}
    if missing := [value.name for value in needed if value.name not in arrays]:
        raise GlufuseError(f"'{path}' lacks the input '{missing[0]}'; it has {sorted(arrays)}")
    if unknown := sorted(arrays.keys() - inputs.keys()):
        raise GlufuseError(f"'{path}' holds '{unknown[0]}', which is no input of the model")
    for name, array in arrays.items():
        dtype = inputs[name].dtype
        if dtype == ops.BFLOAT16 and array.dtype.kind == "V":  # as numpy saves it
            arrays[name] = array.view(dtype.numpy())
        elif dtype is not None and dtype != ir.DataType.STRING and array.dtype != dtype.numpy():
            raise GlufuseError(
                f"'{name}' in '{path}' is {array.dtype}, but the model takes {ops.type_name(dtype)}"
            )
    return arrays


class _Sizes:
    """Sizes for symbolic dimensions. A mask spans the cached tokens and the new ones."""

    def __init__(self, inputs: list[ir.Value], dims: Mapping[str, int]) -> None:
        self._sizes = dict(dims)
        symbols = {
            symbol
            for value in inputs
            for dim in value.shape or ()
            if isinstance(dim, ir.SymbolicDim) and dim.value
            for symbol in (dim.value, *re.findall(r"\w+", dim.value))
        }
        if unknown := sorted(dims.keys() - symbols):
            raise GlufuseError(
                f"no input has a dimension '{unknown[0]}'; there are {sorted(symbols)}"
            )
        caches = [v for v in inputs if _is_cache(v) and "encoder" not in (v.name or "")]
        for cache in caches:
            last = cache.shape[-1] if cache.shape else None
            if isinstance(last, ir.SymbolicDim) and last.value and (size := _head_size(cache)):
                self._sizes.setdefault(last.value, size)
        masks = [v for v in inputs if v.name in ("attention_mask", "decoder_attention_mask")]
        tokens = [v for v in inputs if re.search(r"input_ids|inputs_embeds", v.name or "")]
        lengths = [self.shape(value)[1] for value in tokens if len(value.shape or ()) >= 2]
        self.past = self.shape(caches[0])[-2] if caches else 0
        for mask in masks if caches and lengths else ():
            last = mask.shape[-1] if mask.shape else None
            if isinstance(last, ir.SymbolicDim):
                self._sizes.setdefault(last.value or f"{mask.name}[-1]", self.past + lengths[0])

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return tuple(self._size(value, axis) for axis in range(len(value.shape or ())))

    def _size(self, value: ir.Value, axis: int) -> int:
        assert value.shape is not None
        dim, rank = value.shape[axis], len(value.shape)
        if isinstance(dim, int) and dim >= 0:
            return dim
        name = (None if isinstance(dim, int) else dim.value) or f"{value.name}[{axis - rank}]"
        is_image = (
            rank == 4 and axis > 1 and not _is_cache(value) and "mask" not in (value.name or "")
        )
        default = _DEFAULT_IMAGE_SIDE if is_image else _DEFAULT_SIZE
        if (axis == 0 and rank > 1) or "batch" in name:
            default = 1
        if name not in self._sizes and re.fullmatch(r"\w+( *\+ *\w+)+", name):
            terms = re.findall(r"\w+", name)
            return sum(int(t) if t.isdigit() else self._sizes.setdefault(t, default) for t in terms)
        return self._sizes.setdefault(name, default)


def _is_cache(value: ir.Value) -> bool:
    return bool(_CACHE.search(value.name or "")) and len(value.shape or ()) >= 3


def _head_size(cache: ir.Value) -> int | None:
    """onnxruntime-genai leaves it symbolic, but the attention node that reads the cache knows."""
    for reader in cache.consumers():
        query, key = (*reader.inputs, None)[:2]
        heads = reader.attributes.get_int("num_heads", 0)
        if heads and query and query.shape and isinstance(width := query.shape[-1], int):
            # Our packed ops have the cache where ONNX Runtime's has no key.
            if key is None or reader.op_type.startswith("Packed"):
                heads += 2 * reader.attributes.get_int("kv_num_heads", heads)
            return width // heads
    return None


def _draw(value: ir.Value, shape: tuple[int, ...], past: int, random: np.random.Generator) -> Array:
    name, dtype = (value.name or "").lower(), value.dtype
    if dtype is None or dtype == ir.DataType.STRING:
        raise GlufuseError(f"cannot make up a value for input '{value.name}'; pass --inputs")
    array: Array
    if dtype == ir.DataType.BOOL or ("mask" in name and (dtype.is_integer() or len(shape) == 2)):
        array = np.ones(shape)
    elif not dtype.is_integer():
        array = random.standard_normal(shape)
    elif "position" in name and shape:
        array = np.broadcast_to(past + np.arange(shape[-1]), shape)
    elif "type" in name or "segment" in name:
        array = np.zeros(shape)
    else:
        count = min(_table_size(value) or 16, dtype.max + 1)
        array = random.integers(0, count, shape)
        # Language models reach their largest values at special tokens, which mostly come first.
        if shape and shape[-1] > len(_SPECIAL_TOKENS):
            array[..., -len(_SPECIAL_TOKENS) :] = np.array(_SPECIAL_TOKENS) % count
    return np.array(array, dtype.numpy())


def _table_size(value: ir.Value) -> int | None:
    """The rows of the smallest embedding table that these integers index."""
    sizes: list[int | None] = []
    for reader, index in value.uses():
        table = reader.inputs[0].shape if reader.inputs[0] else None
        if reader.op_type.startswith("Gather") and index == 1 and table:
            sizes.append(table[0] if isinstance(table[0], int) else None)
        elif reader.op_type in _PASSES_INDICES and index == 0:
            sizes.append(_table_size(reader.outputs[0]))
    return min(filter(None, sizes), default=None)

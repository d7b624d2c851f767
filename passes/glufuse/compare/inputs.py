"""Inputs for a whole model: the user's own, and for the rest seeded ones that fit them."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from glufuse.compare.model_inputs import ModelInput, Role, model_inputs_of
from glufuse.errors import GlufuseError, first_line
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array

Feeds = dict[str, Array]

DEFAULT_SIZE = 16
_DEFAULT_IMAGE_SIDE = 224
_SPECIAL_TOKENS = (0, 2, 1)


def make_inputs(model: ir.Model, given: Path | None, dims: Mapping[str, int], seed: int) -> Feeds:
    inputs = Inputs(model, dims, seed)
    arrays = read_arrays(given)
    require_taken([inputs], arrays, given)
    return inputs.make(inputs.among(arrays, given))


def read_arrays(path: Path | None) -> Feeds:
    if path is None:
        return {}
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise GlufuseError("it is not an .npz file; numpy.savez writes one")
            file.seek(0)
            return dict(np.load(file))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        raise GlufuseError(f"cannot read '{path}': {cause}") from error


def require_taken(models: list[Inputs], arrays: Feeds, path: Path | None) -> None:
    """Each array and each size has to be for one of these models."""
    names = {name for inputs in models for name in inputs.slots}
    if unknown := sorted(arrays.keys() - names):
        needed = [s.name for inputs in models for s in inputs.needed if s.name not in arrays]
        lacking = f", and lacks the input '{needed[0]}'" if needed else ""
        raise GlufuseError(
            f"'{path}' holds '{unknown[0]}', which is no input of the model{lacking}"
        )
    symbols = {symbol for inputs in models for slot in inputs.needed for symbol in slot.symbols}
    if unknown := sorted(models[0].dims.keys() - symbols):
        raise GlufuseError(f"no input has a dimension '{unknown[0]}'; there are {sorted(symbols)}")


class Inputs:
    """What a model takes. It does not keep the model."""

    def __init__(self, model: ir.Model, dims: Mapping[str, int], seed: int) -> None:
        self.slots = {slot.name: slot for slot in model_inputs_of(model)}
        self.needed = [slot for slot in self.slots.values() if not slot.is_optional]
        self.dims, self.seed = dims, seed

    def with_role(self, role: Role) -> list[ModelInput]:
        return [slot for slot in self.needed if slot.role is role]

    def among(self, arrays: Feeds, path: Path | None) -> Feeds:
        """Those of the arrays from `path` that this model takes."""
        taken = {name: array for name, array in arrays.items() if name in self.slots}
        for name, array in taken.items():
            dtype, dims = self.slots[name].dtype, self.slots[name].dims
            if dtype == ops.BFLOAT16 and array.dtype.kind == "V":  # as numpy saves it
                taken[name] = array.view(dtype.numpy())
            elif dtype and dtype != ir.DataType.STRING and array.dtype != dtype.numpy():
                wanted = ops.type_name(dtype)
                raise GlufuseError(
                    f"'{name}' in '{path}' is {array.dtype}, but the model takes {wanted}"
                )
            if dims and array.ndim != len(dims):
                raise GlufuseError(
                    f"'{name}' in '{path}' has {array.ndim} axes, but the model takes {len(dims)}"
                )
        return taken

    def stated(self, role: Role) -> int | None:
        """How many tokens the caller's sizes give an input of this role."""
        slots = self.with_role(role)
        return self.dims.get(slots[0].length_symbol) if slots else None

    def make(self, given: Feeds, *, length: int | None = None, past: int | None = None) -> Feeds:
        """With this many new and cached tokens, unless the arrays that are given say otherwise."""
        missing = [slot for slot in self.needed if slot.name not in given]
        for slot in missing:
            if slot.dims is None:
                raise GlufuseError(f"input '{slot.name}' is no tensor of known rank; pass --inputs")
        sizes, random = _Sizes(self, given, length, past), np.random.default_rng(self.seed)
        return given | {s.name: _draw(s, sizes.shape(s), sizes.past, random) for s in missing}


class _Sizes:
    """Sizes for symbolic dimensions. A mask spans the cached tokens and the new ones."""

    def __init__(self, inputs: Inputs, given: Feeds, length: int | None, past: int | None) -> None:
        self._sizes, self._given = dict(inputs.dims), given
        tokens, caches, masks = map(inputs.with_role, (Role.TOKENS, Role.CACHE, Role.MASK))
        for mask in masks if caches and past is not None else ():
            self._sizes.pop(mask.symbol(-1), None)
        for slots, size in ((tokens, length), (caches, past)):
            self._sizes |= {slot.length_symbol: size for slot in slots if size is not None}
        for slot in inputs.needed:
            if slot.dims and slot.name in given:
                shape = given[slot.name].shape
                self._sizes |= {slot.symbol(axis): size for axis, size in enumerate(shape)}
        for cache in caches:
            if cache.head_size:
                self._sizes.setdefault(cache.symbol(-1), cache.head_size)
        self.past = 0
        spans = [given[mask.name].shape[-1] for mask in masks if mask.name in given]
        if caches and tokens and spans:
            cached = caches[0].static_length or self._sizes.get(caches[0].length_symbol, 0)
            self._sizes.setdefault(tokens[0].length_symbol, max(spans[0] - cached, 1))
        new = self.shape(tokens[0])[1] if tokens else None
        if caches and new is not None and (spans or tokens[0].name in given):
            # The caller's tokens start a text, unless their mask is longer than they are.
            for cache in caches:
                self._sizes.setdefault(cache.length_symbol, max(max(spans, default=0) - new, 0))
        if caches:
            self.past = self.shape(caches[0])[-2]
        for mask in masks if caches and new is not None else ():
            self._sizes.setdefault(mask.symbol(-1), self.past + (new or 0))

    def shape(self, slot: ModelInput) -> tuple[int, ...]:
        if slot.name in self._given:
            return self._given[slot.name].shape
        return tuple(self._size(slot, axis) for axis in range(len(slot.dims or ())))

    def _size(self, slot: ModelInput, axis: int) -> int:
        assert slot.dims is not None
        dim, rank, name = slot.dims[axis], len(slot.dims), slot.symbol(axis)
        if isinstance(dim, int):
            return dim
        is_image = rank == 4 and axis > 1 and slot.role is Role.OTHER and "mask" not in slot.name
        default = _DEFAULT_IMAGE_SIDE if is_image else DEFAULT_SIZE
        if (axis == 0 and rank > 1) or "batch" in name:
            default = 1
        # A size without a name is most likely that of a given array like it.
        for array in self._given.values() if dim is None else ():
            if array.ndim == rank or (axis == 0 and array.ndim > 1):
                default = array.shape[axis]
                break
        if name not in self._sizes and re.fullmatch(r"\w+( *\+ *\w+)+", name):
            terms = re.findall(r"\w+", name)
            return sum(int(t) if t.isdigit() else self._sizes.setdefault(t, default) for t in terms)
        return self._sizes.setdefault(name, default)


def _draw(
    slot: ModelInput, shape: tuple[int, ...], past: int, random: np.random.Generator
) -> Array:
    name, dtype = slot.name.lower(), slot.dtype
    if dtype is None or dtype == ir.DataType.STRING:
        raise GlufuseError(f"cannot make up a value for input '{slot.name}'; pass --inputs")
    array: Array
    if slot.role is Role.CACHE_SWITCH:
        array = np.full(shape, past > 0)
    elif dtype == ir.DataType.BOOL or ("mask" in name and (dtype.is_integer() or len(shape) == 2)):
        array = np.ones(shape)
    elif not dtype.is_integer():
        array = random.standard_normal(shape)
    elif "position" in name and shape:
        array = np.broadcast_to(past + np.arange(shape[-1]), shape)
    elif "type" in name or "segment" in name:
        array = np.zeros(shape)
    else:
        count = min(slot.table_size or 16, dtype.max + 1)
        array = random.integers(0, count, shape)
        # Language models reach their largest values at special tokens, which mostly come first.
        if shape and shape[-1] > len(_SPECIAL_TOKENS):
            array[..., -len(_SPECIAL_TOKENS) :] = np.array(_SPECIAL_TOKENS) % count
    return np.array(array, dtype.numpy())

"""Inputs for a whole model: the user's own, and for the rest seeded ones that fit them."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse.compare.model_inputs import PAST_ROLES, ModelInput, Role, model_inputs_of
from glufuse.errors import GlufuseError, first_line
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array

Feeds = dict[str, Array]
# The caller's own inputs: arrays by name, or the path of an .npz file.
Given = Mapping[str, Any] | str | os.PathLike[str] | None

DEFAULT_SIZE = 16
_DEFAULT_IMAGE_SIDE = 224
# With these rows beyond its window, a sliding cache evicts several tokens at a time.
_SPARE_ROWS = 3
_SPECIAL_TOKENS = (0, 2, 1)


def make_inputs(model: ir.Model, given: Path | None, dims: Mapping[str, int], seed: int) -> Feeds:
    inputs = Inputs(model, dims, seed)
    arrays = read_arrays(given)
    require_taken([inputs], arrays, given)
    return inputs.make(inputs.among(arrays, given))


def read_arrays(given: Given) -> Feeds:
    if given is None or isinstance(given, Mapping):
        return {name: np.asarray(array) for name, array in (given or {}).items()}
    path = Path(given)
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise GlufuseError("it is not an .npz file; numpy.savez writes one")
            file.seek(0)
            return dict(np.load(file))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        raise GlufuseError(f"cannot read '{path}': {cause}") from error


def require_taken(models: list[Inputs], arrays: Feeds, source: Given) -> None:
    """Raises unless each array and each named dimension belongs to an input of these models."""
    names = {name for inputs in models for name in inputs.by_name}
    if unknown := sorted(arrays.keys() - names):
        needed = [x.name for inputs in models for x in inputs.needed if x.name not in arrays]
        lacking = f", and lacks the input '{needed[0]}'" if needed else ""
        raise GlufuseError(
            f"{_named(source)} holds '{unknown[0]}', which is no input of the model{lacking}"
        )
    symbols: set[str] = set()
    for inputs in models:
        for model_input in inputs.needed:
            symbols |= model_input.symbols
    if unknown := sorted(models[0].dims.keys() - symbols):
        raise GlufuseError(f"no input has a dimension '{unknown[0]}'; there are {sorted(symbols)}")


def _named(source: Given) -> str:
    return "the argument inputs" if isinstance(source, Mapping) else f"'{source}'"


class Inputs:
    """Describes a model's inputs and makes arrays for them. It does not keep the model."""

    def __init__(self, model: ir.Model, dims: Mapping[str, int], seed: int) -> None:
        self.by_name = {model_input.name: model_input for model_input in model_inputs_of(model)}
        self.needed = [x for x in self.by_name.values() if not x.is_optional]
        self.dims, self.seed = dims, seed

    def with_role(self, *roles: Role) -> list[ModelInput]:
        return [x for x in self.needed if x.role in roles]

    def cached_tokens(self, feeds: Feeds) -> int:
        """Returns how many tokens came before those of these inputs."""
        return _Sizes(self, feeds, None, None).past

    def total_tokens(self, feeds: Feeds) -> int:
        """Returns how many tokens the caches hold after a run, in the shortest text of a batch."""
        if masks := self.with_role(Role.MASK):
            return int((feeds[masks[0].name] != 0).sum(-1).min())
        tokens = self.with_role(Role.TOKENS)
        return self.cached_tokens(feeds) + (feeds[tokens[0].name].shape[1] if tokens else 0)

    def among(self, arrays: Feeds, source: Given) -> Feeds:
        """Returns the arrays that this model takes, after checking their types and ranks.

        `source` is where they came from, for error messages.
        """
        taken = {name: array for name, array in arrays.items() if name in self.by_name}
        for name, array in taken.items():
            dtype, dims = self.by_name[name].dtype, self.by_name[name].dims
            if dtype == ops.BFLOAT16 and array.dtype.kind == "V":  # as numpy saves it
                taken[name] = array.view(dtype.numpy())
            elif dtype and dtype != ir.DataType.STRING and array.dtype != dtype.numpy():
                wanted = ops.type_name(dtype)
                raise GlufuseError(
                    f"'{name}' in {_named(source)} is {array.dtype}, but the model takes {wanted}"
                )
            if dims and array.ndim != len(dims):
                raise GlufuseError(
                    f"'{name}' in {_named(source)} has {array.ndim} axes, "
                    f"but the model takes {len(dims)}"
                )
        return taken

    def stated(self, role: Role) -> int | None:
        """Returns how many tokens the caller's `dims` give an input of this role, or None."""
        found = self.with_role(role)
        return self.dims.get(found[0].length_symbol) if found else None

    def make(
        self, given: Feeds, *, length: int | None = None, past: int | None = None, batch: int = 1
    ) -> Feeds:
        """Returns the `given` arrays, and seeded ones for all other inputs that the model needs.

        There are `length` new tokens and `past` cached ones, unless the given arrays say otherwise.
        `batch` is the size of a batch that nothing else fixes.
        """
        missing = [model_input for model_input in self.needed if model_input.name not in given]
        for model_input in missing:
            if model_input.dims is None:
                raise GlufuseError(
                    f"input '{model_input.name}' is no tensor of known rank; pass --inputs"
                )
        sizes, random = _Sizes(self, given, length, past, batch), np.random.default_rng(self.seed)
        return given | {x.name: _draw(x, sizes.shape(x), sizes.past, random) for x in missing}


class _Sizes:
    """Sizes for symbolic dimensions. A mask spans the cached tokens and the new ones."""

    def __init__(
        self, inputs: Inputs, given: Feeds, length: int | None, past: int | None, batch: int = 1
    ) -> None:
        self._sizes, self._given, self._batch = dict(inputs.dims), given, batch
        tokens, caches, masks = map(inputs.with_role, (Role.TOKENS, Role.CACHE, Role.MASK))
        has_past = bool(inputs.with_role(*PAST_ROLES))
        if has_past and past is not None:
            for mask in masks:
                self._sizes.pop(mask.symbol(-1), None)
        for group, size in ((tokens, length), (caches, past)):
            if size is not None:
                self._sizes |= {model_input.length_symbol: size for model_input in group}
        for model_input in inputs.needed:
            if model_input.dims and model_input.name in given:
                shape = given[model_input.name].shape
                sizes = {model_input.symbol(axis): size for axis, size in enumerate(shape)}
                if model_input.window:  # its length says nothing of the text's
                    del sizes[model_input.length_symbol]
                self._sizes |= sizes
        for cache in inputs.with_role(Role.CACHE, Role.SLIDING_CACHE):
            if cache.head_dim:
                self._sizes.setdefault(cache.symbol(-1), cache.head_dim)
        self.past = self._fit_lengths(tokens, caches, masks, past) if has_past else 0

    def _fit_lengths(
        self,
        tokens: list[ModelInput],
        caches: list[ModelInput],
        masks: list[ModelInput],
        past: int | None,
    ) -> int:
        """Sets the lengths that are still open, and returns the number of cached tokens."""
        spans = [self._given[mask.name].shape[-1] for mask in masks if mask.name in self._given]
        if caches:
            past = caches[0].static_length or self._sizes.get(caches[0].length_symbol)
        if tokens and spans:
            self._sizes.setdefault(tokens[0].length_symbol, max(spans[0] - (past or 0), 1))
        new = self.shape(tokens[0])[1] if tokens else None
        if new is not None and (spans or tokens[0].name in self._given):
            # The caller's tokens start a text, unless their mask is longer than they are.
            past = max(max(spans, default=0) - new, 0) if past is None else past
            for cache in caches:
                self._sizes.setdefault(cache.length_symbol, past)
        if caches:
            past = self.shape(caches[0])[-2]
        past = DEFAULT_SIZE if past is None else past
        if new is not None:
            for mask in masks:
                self._sizes.setdefault(mask.symbol(-1), past + new)
        return past

    def shape(self, model_input: ModelInput) -> tuple[int, ...]:
        if model_input.name in self._given:
            return self._given[model_input.name].shape
        return tuple(self._size(model_input, axis) for axis in range(len(model_input.dims or ())))

    def _size(self, model_input: ModelInput, axis: int) -> int:
        assert model_input.dims is not None
        dim, rank, name = model_input.dims[axis], len(model_input.dims), model_input.symbol(axis)
        if isinstance(dim, int):
            return dim
        if model_input.window and axis == rank - 2:
            return model_input.window + _SPARE_ROWS
        may_be_image = model_input.role is Role.OTHER and "mask" not in model_input.name
        is_image = may_be_image and rank == 4 and axis > 1
        default = _DEFAULT_IMAGE_SIDE if is_image else DEFAULT_SIZE
        if (axis == 0 and rank > 1) or "batch" in name:
            default = self._batch
        if dim is None:
            # A size without a name is most likely that of a similar array that the user gave.
            for array in self._given.values():
                if array.ndim == rank or (axis == 0 and array.ndim > 1):
                    default = array.shape[axis]
                    break
        if name not in self._sizes and re.fullmatch(r"\w+( *\+ *\w+)+", name):
            terms = re.findall(r"\w+", name)
            return sum(int(t) if t.isdigit() else self._sizes.setdefault(t, default) for t in terms)
        return self._sizes.setdefault(name, default)


def _draw(
    model_input: ModelInput, shape: tuple[int, ...], past: int, random: np.random.Generator
) -> Array:
    """Makes an array for one input, by its role, name and type.

    Attention masks are all ones. Position ids count up from `past`, the number of cached tokens.
    """
    name, dtype = model_input.name.lower(), model_input.dtype
    if dtype is None or dtype == ir.DataType.STRING:
        raise GlufuseError(f"cannot make up a value for input '{model_input.name}'; pass --inputs")
    array: Array
    if model_input.role is Role.CACHE_SWITCH:
        array = np.full(shape, past > 0)
    elif model_input.role in PAST_ROLES and not past:
        array = np.zeros(shape)
    elif dtype == ir.DataType.BOOL or ("mask" in name and (dtype.is_integer() or len(shape) == 2)):
        array = np.ones(shape)
    elif not dtype.is_integer():
        array = random.standard_normal(shape)
    elif "position" in name and shape:
        array = np.broadcast_to(past + np.arange(shape[-1]), shape)
    elif "type" in name or "segment" in name:
        array = np.zeros(shape)
    else:
        count = min(model_input.table_size or 16, dtype.max + 1)
        array = random.integers(0, count, shape)
        # Language models reach their largest values at special tokens, which mostly come first.
        if shape and shape[-1] > len(_SPECIAL_TOKENS):
            array[..., -len(_SPECIAL_TOKENS) :] = np.array(_SPECIAL_TOKENS) % count
    return np.array(array, dtype.numpy())

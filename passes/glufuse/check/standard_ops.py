"""Float64 reference rules for the arithmetic and data movement ops that any site may contain."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glufuse.check import estimates
from glufuse.check.estimates import EPSILON, Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.fusion.family import ReferenceRule
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array


def _reciprocal(x: Estimate) -> Estimate:
    """Computes 1 / x. Unless x is a constant this ends a sigmoid, and gets a sigmoid's error.

    The fallback computes it with the Sigmoid op, which has an absolute error.
    """
    return estimates.apply(np.reciprocal, x).add_error(EPSILON * (x.noise > 0))


def limited(choose: Callable[[Array, Array], Array], x: Estimate, y: Estimate) -> Estimate:
    """Computes Min or Max of two estimates. `choose` is np.minimum or np.maximum."""
    value = choose(x.value, y.value)
    # Move the inputs by the full margin, since an error of that size can carry a value past its
    # limit even where the noise alone cannot.
    steps = (estimates.MARGIN, -estimates.MARGIN)
    above, below = (choose(x.value + step * x.noise, y.value + step * y.noise) for step in steps)
    return Estimate(np.asarray(value), np.maximum(above - value, value - below) / estimates.MARGIN)


def clip(x: Estimate, low: Estimate | None = None, high: Estimate | None = None) -> Estimate:
    x = limited(np.maximum, x, low or Estimate.exact(-ops.FLOAT32_MAX))
    return limited(np.minimum, x, high or Estimate.exact(ops.FLOAT32_MAX))


def _cast(a: Attributes, x: Estimate) -> Estimate:
    """Returns x unchanged, since the check runs every site in float32."""
    if a.get("to", ops.FLOAT32) not in ops.FLOAT_TYPES:
        raise ValueError("it holds a Cast to a type without a kernel")
    return x


def split_pieces(
    x: Estimate, axis: int, sizes: Sequence[int] | None, count: int = 2
) -> list[Estimate]:
    cuts = count if sizes is None else np.cumsum(sizes)[:-1]
    return list(map(Estimate, np.split(x.value, cuts, axis), np.split(x.noise, cuts, axis)))


def _split(a: Attributes, x: Any, sizes: Array | None = None) -> tuple[Estimate, ...]:
    given = a.get("split") if sizes is None else sizes.tolist()
    return tuple(split_pieces(wide(x), a.get("axis", 0), given, a["outputs"]))


def _split_to_sequence(a: Attributes, x: Any, sizes: Array) -> list[Estimate]:
    x, axis = wide(x), a.get("axis", 0)
    count = 0 if sizes.ndim else -(-x.value.shape[axis] // int(sizes))
    return split_pieces(x, axis, sizes.tolist() if sizes.ndim else [int(sizes)] * count)


def _slice(a: Attributes, x: Any, *bounds: Array | None) -> Estimate:
    starts, ends, axes, steps = (
        None if b is None else b.tolist() for b in (*bounds, None, None)[:4]
    )
    assert starts is not None and ends is not None
    cuts = [slice(None)] * wide(x).value.ndim
    for index, axis in enumerate(axes or range(len(starts))):
        cuts[axis] = slice(starts[index], ends[index], steps[index] if steps else 1)
    return wide(x).moved(lambda array: array[tuple(cuts)])


def _mean(a: Attributes, x: Any, axes: Array | None = None) -> Estimate:
    chosen = a["axes"] if axes is None else axes.tolist()
    return estimates.mean(wide(x), *chosen, keepdims=bool(a.get("keepdims", 1)))


def on_estimates(rule: ReferenceRule) -> ReferenceRule:
    """Wraps a rule so that it receives constant inputs as exact Estimates."""
    return lambda a, *operands: rule(a, *(None if x is None else wide(x) for x in operands))


def concat(a: Attributes, *parts: Any) -> Estimate:
    pairs = [(x.value, x.noise) for x in map(wide, parts)]
    return Estimate(*(np.concatenate(arrays, a["axis"]) for arrays in zip(*pairs, strict=True)))


def where(a: Attributes, condition: Any, x: Any, y: Any) -> Estimate:
    x, y = wide(x), wide(y)
    return Estimate(np.where(condition, x.value, y.value), np.where(condition, x.noise, y.noise))


def _moved(x: Any, move: Any) -> Any:
    return x.moved(move) if isinstance(x, Estimate) else move(x)


def _expand(a: Attributes, x: Any, shape: Array) -> Any:
    return _moved(x, lambda v: np.broadcast_to(v, np.broadcast_shapes(v.shape, shape.tolist())))


def _reshape(a: Attributes, x: Any, shape: Array) -> Any:
    def reshape(array: Array) -> Array:
        return array.reshape([size or array.shape[axis] for axis, size in enumerate(shape)])

    return _moved(x, reshape)


def _unsqueeze(a: Attributes, x: Any, axes: Array | None = None) -> Any:
    return _moved(
        x, lambda v: np.expand_dims(v, tuple(a["axes"] if axes is None else axes.tolist()))
    )


def _gather(a: Attributes, x: Any, indices: Array) -> Estimate:
    take = functools.partial(np.take, indices=indices, axis=a.get("axis", 0))
    return x.moved(take) if isinstance(x, Estimate) else Estimate.exact(take(x))


ARITHMETIC: dict[str, ReferenceRule] = {
    "Add": lambda a, x, y: x + y,
    "Cast": _cast,
    "Clip": lambda a, *operands: clip(*operands),
    "Div": lambda a, x, y: x * _reciprocal(y),
    "Erf": lambda a, x: estimates.erf(x),
    "Exp": lambda a, x: estimates.apply(np.exp, x),
    "Max": lambda a, *operands: functools.reduce(functools.partial(limited, np.maximum), operands),
    "Min": lambda a, *operands: functools.reduce(functools.partial(limited, np.minimum), operands),
    "Mul": lambda a, x, y: x * y,
    "Neg": lambda a, x: x * -1,
    "Pow": lambda a, x, y: estimates.apply(lambda u: u**y.value, x),
    "Reciprocal": lambda a, x: _reciprocal(x),
    "Sub": lambda a, x, y: x + y * -1,
    "Tanh": lambda a, x: estimates.curve(np.tanh, x),
}
RULES: dict[str, ReferenceRule] = {
    **{name: on_estimates(rule) for name, rule in ARITHMETIC.items()},
    "Concat": concat,
    "Expand": _expand,
    "Gather": _gather,
    "IsNaN": lambda a, x: np.isnan(x.value),
    "ReduceMean": _mean,
    "Reshape": _reshape,
    "SequenceAt": lambda a, sequence, position: sequence[position.item()],
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Sqrt": lambda a, x: estimates.apply(np.sqrt, x),
    "Transpose": lambda a, x: _moved(x, lambda v: v.transpose(a.get("perm"))),
    "Unsqueeze": _unsqueeze,
    "Where": where,
}

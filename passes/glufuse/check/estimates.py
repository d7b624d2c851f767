"""Float64 results, each with an estimate of how far float32 arithmetic may stray from it.

One tolerance for a whole tensor would be too harsh where large terms cancel, and blind where
results are small. So each step passes its inputs' noise on, and adds its own rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from glufuse.graph import ops
from glufuse.graph.shapes.known import Array

EPSILON = 2.0**-23
# A result passes within this many times its noise.
MARGIN = 8
_MIN_NOISE = 1e-37
_INT8_STEPS = 127
# In 16 bits, each run of this many values has a norm and a largest value of at most so many steps.
_INT16_RUN, _INT16_NORM, _INT16_STEPS = 128, 46300, 32767
_MIN_INT16_STEP = 2.0**-100


@dataclass(frozen=True)
class Estimate:
    value: Array
    noise: Array

    @classmethod
    def exact(cls, value: Array | float) -> Estimate:
        array = np.asarray(value, np.float64)
        return cls(array, np.zeros_like(array))

    @classmethod
    def rounded(cls, value: Array, noise: Array) -> Estimate:
        """Nothing is claimed of a result near the end of float32's range, or past it."""
        noise = noise + EPSILON * np.abs(value) + _MIN_NOISE
        return cls(np.asarray(value), np.where(np.abs(value) < ops.FLOAT32_MAX / 4, noise, np.inf))

    def moved(self, select: Callable[[Array], Array]) -> Estimate:
        return Estimate(select(self.value), select(self.noise))

    def add_error(self, noise: Array | float) -> Estimate:
        return Estimate(self.value, self.noise + noise)

    def __add__(self, other: Estimate | float) -> Estimate:
        other = wide(other)
        return Estimate.rounded(self.value + other.value, self.noise + other.noise)

    def __mul__(self, other: Estimate | float) -> Estimate:
        other = wide(other)
        noise = self.noise * (np.abs(other.value) + other.noise) + other.noise * np.abs(self.value)
        return Estimate.rounded(self.value * other.value, noise)


def wide(x: Estimate | Array | float) -> Estimate:
    return x if isinstance(x, Estimate) else Estimate.exact(x)


def apply(function: Callable[[Array], Array], x: Estimate) -> Estimate:
    value = function(x.value)
    above, below = (np.abs(function(x.value + step) - value) for step in (x.noise, -x.noise))
    return Estimate.rounded(value, np.maximum(above, below))


def curve(function: Callable[[Array], Array], x: Estimate) -> Estimate:
    """Sigmoid, tanh or erf. Their approximations have an absolute error, also in the tails."""
    return apply(function, x).add_error(EPSILON)


def erf(x: Estimate) -> Estimate:
    """numpy has none, so its slope stands in for two more slow evaluations."""
    slope = 2 / math.sqrt(math.pi) * np.exp(-(np.maximum(np.abs(x.value) - x.noise, 0) ** 2))
    value = np.asarray(np.frompyfunc(math.erf, 1, 1)(x.value), np.float64)
    return Estimate.rounded(value, slope * x.noise + EPSILON)


def _runs(reduce: np.ufunc, array: Array) -> Array:
    return reduce.reduceat(array, range(0, array.shape[-1], _INT16_RUN), axis=-1)


def _variance_in_16_bits(squares: Array) -> Array:
    """Of the rounding error, for each run along the last axis."""
    by_norm = _runs(np.add, squares) / _INT16_NORM**2
    variance: Array = np.maximum(by_norm, _runs(np.maximum, squares) / _INT16_STEPS**2)
    return (variance + _MIN_INT16_STEP**2) / 12


def in_16_bits(x: Estimate) -> Estimate:
    noise = np.sqrt(_variance_in_16_bits(x.value**2))
    return x.add_error(np.repeat(noise, _INT16_RUN, axis=-1)[..., : x.value.shape[-1]])


def product(
    x: Estimate, columns: Callable[[slice], Array], width: int, *, is_16_bit: bool = False
) -> Estimate:
    """x times a matrix, of which only a strip is in float64 at a time."""
    depth, x = x.value.shape[-1], in_16_bits(x) if is_16_bit else x
    rounding = EPSILON * math.sqrt(depth) / 4
    # Independent errors add as squares.
    squares = x.noise**2 + (rounding * x.value) ** 2
    run_squares = _runs(np.add, x.value**2)
    value, noise = (np.empty((*x.value.shape[:-1], width)) for _ in range(2))
    step = max(64, (1 << 16) // depth)  # which stays in the cache
    for start in range(0, width, step):
        strip = slice(start, start + step)
        matrix = columns(strip).astype(np.float64)
        sums = x.value @ matrix
        variance = squares @ np.square(matrix, out=matrix)
        if is_16_bit:
            variance += run_squares @ _variance_in_16_bits(matrix.T).T
        error = np.sqrt(variance) + rounding * np.abs(sums)
        value[..., strip], noise[..., strip] = sums, Estimate.rounded(sums, error).noise
    return Estimate(value, noise)


def matmul(x: Estimate, y: Estimate) -> Estimate:
    """Of two tensors. A factor that is exactly zero passes on no noise."""
    rounding = EPSILON * math.sqrt(x.value.shape[-1]) / 4
    sums = x.value @ y.value
    variance = (x.noise**2 + (rounding * x.value) ** 2) @ y.value**2 + x.value**2 @ y.noise**2
    return Estimate.rounded(sums, np.sqrt(variance) + rounding * np.abs(sums))


def softmax(x: Estimate) -> Estimate:
    """Along the last axis. A row that is all minus infinity gives NaN."""
    below = x.value - x.value.max(-1, keepdims=True)
    weights = np.exp(below)
    weights /= weights.sum(-1, keepdims=True)
    # A hidden score is not finite, or has no bound on its noise. It has no weight either.
    own = np.where(weights > 0, weights * (x.noise + EPSILON * (2 - below)), 0)
    return Estimate.rounded(weights, own + weights * own.sum(-1, keepdims=True))


def mean(x: Estimate, *axes: int, keepdims: bool) -> Estimate:
    rounding = EPSILON * math.sqrt(math.prod(x.value.shape[axis] for axis in axes)) / 4
    noise = (x.noise + rounding * np.abs(x.value)).mean(axes, keepdims=keepdims)
    return Estimate.rounded(x.value.mean(axes, keepdims=keepdims), noise)


def running_sum(x: Estimate, axis: int) -> Estimate:
    value = np.cumsum(x.value, axis)
    return Estimate.rounded(value, np.sqrt(np.cumsum(x.noise**2 + (EPSILON * value) ** 2, axis)))


def quantized(x: Estimate, group: int) -> Estimate:
    """Rounded to 8 bits, with a scale for each group of a row."""
    *rows, depth = x.value.shape

    def grouped(array: Array) -> Array:
        padding = [(0, 0)] * len(rows) + [(0, -depth % group)]
        return np.pad(array, padding).reshape(*rows, -1, group)

    value, noise = grouped(x.value), grouped(x.noise)
    step = np.maximum(np.abs(value).max(-1, keepdims=True) / _INT8_STEPS, _MIN_NOISE)
    steps = value / step
    # The scale moves with the group's largest value.
    noise_of_step = noise.max(-1, keepdims=True) / _INT8_STEPS + EPSILON * step
    noise = noise + noise_of_step * np.abs(steps)
    may_tip = np.abs(np.abs(steps - np.round(steps)) - 0.5) * step < MARGIN * noise
    result = Estimate(np.round(steps) * step, noise + may_tip * 2 * step / MARGIN)
    return result.moved(lambda array: array.reshape(*rows, -1)[..., :depth])

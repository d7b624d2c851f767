"""Float64 results, each with an estimate of the error that float32 arithmetic would make.

That estimate is called the noise. One tolerance for a whole tensor would be too strict where large
terms cancel, and too loose where results are small. So each step propagates the noise of its
inputs, and adds its own rounding error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from glufuse.graph import ops
from glufuse.graph.shapes.known import Array

EPSILON = 2.0**-23
# A result passes if its error is within this many times its noise.
MARGIN = 8
_MIN_NOISE = 1e-37
_INT8_MAX_CODE = 127
_DIGIT_GROUP = 32
# In int16 quantization each block of 128 values shares a scale, which keeps the Euclidean norm of
# their codes and the largest code within these limits.
_INT16_BLOCK, _INT16_MAX_NORM, _INT16_MAX_CODE = 128, 46300, 32767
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
        """Adds the error of one float32 rounding to the noise.

        A value near or past the end of float32's range gets infinite noise, so any result passes.
        """
        noise = noise + EPSILON * np.abs(value) + _MIN_NOISE
        return cls(np.asarray(value), np.where(np.abs(value) < ops.FLOAT32_MAX / 4, noise, np.inf))

    def moved(self, select: Callable[[Array], Array]) -> Estimate:
        """Selects or rearranges the elements of the value and of its noise in the same way."""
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
    """Returns x as an Estimate. A plain array or number is taken to be exact."""
    return x if isinstance(x, Estimate) else Estimate.exact(x)


def apply(function: Callable[[Array], Array], x: Estimate) -> Estimate:
    value = function(x.value)
    above, below = (np.abs(function(x.value + step) - value) for step in (x.noise, -x.noise))
    return Estimate.rounded(value, np.maximum(above, below))


def curve(function: Callable[[Array], Array], x: Estimate) -> Estimate:
    """Applies sigmoid, tanh or erf.

    Their float32 approximations have an absolute error, even in the tails.
    """
    return apply(function, x).add_error(EPSILON)


def erf(x: Estimate) -> Estimate:
    """Propagates the noise by erf's slope, since numpy has no erf and evaluating it is slow."""
    slope = 2 / math.sqrt(math.pi) * np.exp(-(np.maximum(np.abs(x.value) - x.noise, 0) ** 2))
    value = np.asarray(np.frompyfunc(math.erf, 1, 1)(x.value), np.float64)
    return Estimate.rounded(value, slope * x.noise + EPSILON)


def _reduce_blocks(reduce: np.ufunc, array: Array) -> Array:
    return reduce.reduceat(array, range(0, array.shape[-1], _INT16_BLOCK), axis=-1)


def _variance_in_16_bits(squares: Array) -> Array:
    """Returns the variance of the int16 quantization error, for each block along the last axis."""
    by_norm = _reduce_blocks(np.add, squares) / _INT16_MAX_NORM**2
    variance: Array = np.maximum(by_norm, _reduce_blocks(np.maximum, squares) / _INT16_MAX_CODE**2)
    return (variance + _MIN_INT16_STEP**2) / 12


def in_16_bits(x: Estimate) -> Estimate:
    """Adds the error of int16 quantization to the noise."""
    noise = np.sqrt(_variance_in_16_bits(x.value**2))
    return x.add_error(np.repeat(noise, _INT16_BLOCK, axis=-1)[..., : x.value.shape[-1]])


def in_digits(x: Estimate) -> Estimate:
    """Adds the error of writing each group of a row as 24-bit integers with one scale."""
    starts = np.arange(0, x.value.shape[-1], _DIGIT_GROUP)
    magnitudes = np.where(np.isfinite(x.value), np.abs(x.value), 0)
    steps = np.maximum.reduceat(magnitudes, starts, axis=-1) * 2.0**-23
    noise = np.repeat(steps / math.sqrt(12), _DIGIT_GROUP, axis=-1)
    return x.add_error(noise[..., : x.value.shape[-1]])


def product(
    x: Estimate, columns: Callable[[slice], Array], n: int, *, is_16_bit: bool = False
) -> Estimate:
    """Multiplies x by a [K, N] matrix, converting one strip of its columns to float64 at a time."""
    k, x = x.value.shape[-1], in_16_bits(x) if is_16_bit else x
    rounding = EPSILON * math.sqrt(k) / 4
    # Independent errors add as squares.
    squares = x.noise**2 + (rounding * x.value) ** 2
    block_squares = _reduce_blocks(np.add, x.value**2)
    value, noise = (np.empty((*x.value.shape[:-1], n)) for _ in range(2))
    step = max(64, (1 << 16) // k)  # so that a strip stays in the cache
    for start in range(0, n, step):
        strip = slice(start, start + step)
        matrix = columns(strip).astype(np.float64)
        sums = x.value @ matrix
        variance = squares @ np.square(matrix, out=matrix)
        if is_16_bit:
            variance += block_squares @ _variance_in_16_bits(matrix.T).T
        error = np.sqrt(variance) + rounding * np.abs(sums)
        value[..., strip], noise[..., strip] = sums, Estimate.rounded(sums, error).noise
    return Estimate(value, noise)


def matmul(x: Estimate, y: Estimate) -> Estimate:
    """Multiplies two computed tensors. A factor of exactly zero cancels the other's noise."""
    rounding = EPSILON * math.sqrt(x.value.shape[-1]) / 4
    sums = x.value @ y.value
    variance = (x.noise**2 + (rounding * x.value) ** 2) @ y.value**2 + x.value**2 @ y.noise**2
    return Estimate.rounded(sums, np.sqrt(variance) + rounding * np.abs(sums))


def softmax(x: Estimate) -> Estimate:
    """Computes softmax along the last axis. A row that is all minus infinity gives NaN."""
    below = x.value - x.value.max(-1, keepdims=True)
    weights = np.exp(below)
    weights /= weights.sum(-1, keepdims=True)
    # A masked score may be infinite or have unbounded noise. Its weight is zero, so it adds none.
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
    """Quantizes x to int8 and back, with one scale for each `group` values of a row."""
    *rows, k = x.value.shape

    def grouped(array: Array) -> Array:
        padding = [(0, 0)] * len(rows) + [(0, -k % group)]
        return np.pad(array, padding).reshape(*rows, -1, group)

    value, noise = grouped(x.value), grouped(x.noise)
    step = np.maximum(np.abs(value).max(-1, keepdims=True) / _INT8_MAX_CODE, _MIN_NOISE)
    steps = value / step
    # The scale is derived from the group's largest value, so it inherits that value's noise.
    noise_of_step = noise.max(-1, keepdims=True) / _INT8_MAX_CODE + EPSILON * step
    noise = noise + noise_of_step * np.abs(steps)
    may_flip = np.abs(np.abs(steps - np.round(steps)) - 0.5) * step < MARGIN * noise
    result = Estimate(np.round(steps) * step, noise + may_flip * 2 * step / MARGIN)
    return result.moved(lambda array: array.reshape(*rows, -1)[..., :k])

"""Float64 reference rules for convolutions, pools and the nodes around them, channels-first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from glufuse.check import estimates
from glufuse.check.estimates import EPSILON, Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.families.activation import reference as activations
from glufuse.graph.shapes.known import Array

# Winograd's method magnifies rounding errors by about this factor, and spreads them over a tile.
_WINOGRAD_GROWTH = 8


def _taps(a: Attributes, x: Array, kernel: Sequence[int], fill: float) -> Iterator[Array]:
    """Yields, for each kernel position, the input value at that position of every window."""
    count = len(kernel)
    strides, dilations = (a.get(name, (1,) * count) for name in ("strides", "dilations"))
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilations, strict=True)]
    pads = list(a.get("pads", (0, 0) * count))
    if a.get("auto_pad", "").startswith("SAME"):
        for axis in range(count):
            side, stride = x.shape[2 + axis], strides[axis]
            total = max((math.ceil(side / stride) - 1) * stride + spans[axis] - side, 0)
            pads[axis] = total // 2 if a["auto_pad"] == "SAME_UPPER" else total - total // 2
            pads[axis + count] = total - pads[axis]
    ends = [(0, 0), (0, 0), *zip(pads[:count], pads[count:], strict=True)]
    padded = np.pad(x, ends, constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, _pixel_axes(x))
    steps: list[Any] = [..., *(slice(None, None, stride) for stride in strides)]
    for tap in itertools.product(*map(range, kernel)):
        yield windows[tuple(steps + np.multiply(tap, dilations).tolist())]


def _pixel_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _per_channel(vector: Array, image: Array) -> Array:
    return vector.astype(np.float64).reshape(-1, *[1] * (image.ndim - 2))


def _correlate(a: Attributes, x: Array, weights: Array) -> Array:
    total: Any = 0.0
    filters = weights.reshape(*weights.shape[:2], -1)
    for index, tap in enumerate(_taps(a, x, weights.shape[2:], 0)):
        if a.get("group", 1) > 1:
            total += tap * _per_channel(filters[:, 0, index], x)
        else:
            total += np.moveaxis(np.tensordot(filters[:, :, index], tap, (1, 1)), 0, 1)
    return np.asarray(total)


def _convolution(a: Attributes, x: Any, given: Array, bias: Array | None = None) -> Estimate:
    x, weights = wide(x), given.astype(np.float64)
    if a.get("group", 1) > 1 and weights.shape[:2] != (a["group"], 1):
        raise ValueError("it holds a Conv with groups of several channels")
    rounding = EPSILON * math.sqrt(weights[0].size) / 4
    sums = _correlate(a, x.value, weights)
    # Independent errors add as squares. Folding a scale into the weights rounds them once more.
    variance = _correlate(a, x.noise**2 + ((rounding + EPSILON) * x.value) ** 2, weights**2)
    noise = np.sqrt(variance) + rounding * np.abs(sums)
    if a.get("winograd"):
        noise += _WINOGRAD_GROWTH * np.sqrt(variance.max(_pixel_axes(sums), keepdims=True))
    result = Estimate.rounded(sums, noise)
    return result if bias is None else result + wide(_per_channel(bias, sums))


def _max_pool(a: Attributes, x: Any) -> Estimate:
    return wide(x).moved(lambda v: np.max(list(_taps(a, v, a["kernel_shape"], -np.inf)), axis=0))


def _average_pool(a: Attributes, x: Any) -> Estimate:
    def total(array: Array, fill: float = 0) -> Array:
        return np.asarray(sum(_taps(a, array, a["kernel_shape"], fill)))

    x = wide(x)
    counts = total(np.ones_like(x.value), a.get("count_include_pad", 0))
    noise = total(x.noise + EPSILON * np.sqrt(counts.max()) * np.abs(x.value))
    return Estimate.rounded(total(x.value) / counts, noise / counts)


def _batch_normalization(a: Attributes, x: Any, *parameters: Array) -> Estimate:
    scale, shift, mean, variance = (_per_channel(p, wide(x).value) for p in parameters)
    factor = wide(scale / np.sqrt(variance + a.get("epsilon", 1e-5)))
    return wide(x) * factor + wide(-mean) * factor + wide(shift)


def _instance_normalization(a: Attributes, given: Any, scale: Array, shift: Array) -> Estimate:
    x = wide(given)
    axes = _pixel_axes(x.value)
    centered = x + estimates.mean(x, *axes, keepdims=True) * -1
    variance = estimates.mean(centered * centered, *axes, keepdims=True)
    factor = estimates.apply(lambda u: 1 / np.sqrt(u), variance + a.get("epsilon", 1e-5))
    scales, shifts = (wide(_per_channel(vector, x.value)) for vector in (scale, shift))
    return centered * factor * scales + shifts


def _resize(a: Attributes, x: Any, region: Array | None, scales: Array, *_: Any) -> Estimate:
    """Computes a nearest-neighbour Resize, for the coordinate modes that need only the scales."""
    is_centred = a.get("coordinate_transformation_mode", "half_pixel") != "asymmetric"
    roundings: dict[str, Callable[[Array], Array]] = {
        "floor": np.floor,
        "round_prefer_floor": lambda u: np.ceil(u - 0.5),
        "round_prefer_ceil": lambda u: np.floor(u + 0.5),
    }
    image, picks = wide(x), []
    for side, scale in zip(image.value.shape, scales.tolist(), strict=True):
        places = (np.arange(int(side * scale)) + 0.5 * is_centred) / scale - 0.5 * is_centred
        nearest = roundings[a.get("nearest_mode", "round_prefer_floor")](places)
        picks.append(np.clip(nearest, 0, side - 1).astype(int))
    return image.moved(lambda array: array[np.ix_(*picks)])


def _pad(a: Attributes, x: Any, counts: Array, fill: Any = None, axes: Any = None) -> Estimate:
    image = wide(x)
    ends = [(0, 0)] * image.value.ndim
    for index, axis in enumerate(range(len(ends)) if axes is None else axes):
        ends[axis] = counts[index], counts[index + len(counts) // 2]
    if a.get("mode", "constant") != "constant":
        raise ValueError("it holds a Pad that repeats pixels")
    value = np.pad(image.value, ends, constant_values=0 if fill is None else fill.item())
    return Estimate(value, np.pad(image.noise, ends))


def _causal(
    a: Attributes, x: Any, weights: Array, bias: Array | None = None, past: Array | None = None
) -> tuple[Estimate, ...]:
    def swapped(array: Array) -> Array:
        return array.swapaxes(1, 2) if a.get("channels_last") else array

    x, dilation, taps = swapped(wide(x).value), a.get("dilation", 1), weights.shape[2]
    state_length, tokens = (taps - 1) * dilation, x.shape[2]
    state = np.zeros((*x.shape[:2], state_length)) if past is None else swapped(past)
    whole, total = np.concatenate([state, x], axis=2), wide(0.0 if bias is None else bias[:, None])
    for tap in range(taps):
        total += wide(whole[..., tap * dilation :][..., :tokens]) * wide(weights[..., tap])
    if a.get("activation", "none") != "none":
        total = activations.RULES["Swish"]({}, total)
    return total.moved(swapped), wide(swapped(whole[..., tokens:]))


RULES: dict[str, Any] = {
    "com.microsoft.CausalConvWithState": _causal,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_normalization,
    "Conv": _convolution,
    "GlobalAveragePool": lambda a, x: estimates.mean(wide(x), 2, 3, keepdims=True),
    "InstanceNormalization": _instance_normalization,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "Resize": _resize,
}

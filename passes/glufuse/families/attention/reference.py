"""Float64 reference rules for attention, both for its separate steps and for the whole ops."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from glufuse.check import estimates
from glufuse.check.estimates import Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.check.standard_ops import concat, where
from glufuse.families.projection import reference as projections
from glufuse.fusion.family import ReferenceRule
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array
from glufuse.library import windows_exclude_the_query

_NORM = projections.RULES["RMSNormalization"]


def _softmax(a: Attributes, x: Estimate) -> Estimate:
    """Computes Softmax along the last axis.

    Before opset 13 the default axis is 1, which is the last axis only at rank 2.
    """
    if a.get("axis", -1) not in (-1, x.value.ndim - 1):
        raise ValueError("its Softmax is along another axis")
    return estimates.softmax(x)


def _heads(x: Any, count: int) -> Estimate:
    if wide(x).value.ndim == 4:
        return wide(x)
    return wide(x).moved(lambda v: v.reshape(*v.shape[:2], count, -1).transpose(0, 2, 1, 3))


def _merged(x: Estimate) -> Estimate:
    return x.moved(lambda v: v.transpose(0, 2, 1, 3).reshape(len(v), v.shape[2], -1))


def _appended(past: Array | None, new: Estimate) -> Estimate:
    return new if past is None else concat({"axis": 2}, past, new)


def _repeated(x: Estimate, like: Estimate) -> Estimate:
    return x.moved(lambda v: np.repeat(v, like.value.shape[1] // v.shape[1], axis=1))


def _scores(a: Attributes, query: Estimate, key: Estimate) -> Estimate:
    key_t = _repeated(key, query).moved(lambda v: v.swapaxes(2, 3))
    scores = estimates.matmul(query, key_t) * float(a.get("scale") or query.value.shape[3] ** -0.5)
    if (cap := a.get("softcap", 0)) > 0:
        return estimates.curve(np.tanh, scores * (1 / cap)) * float(cap)
    return scores


def _weighted_sum(weights: Estimate, value: Estimate) -> Estimate:
    return estimates.matmul(weights, _repeated(value, weights))


def _is_later(scores: Estimate, first: int) -> Array:
    queries, keys = scores.value.shape[2:]
    return np.arange(keys) > first + np.arange(queries)[:, None]


def _standard(a: Attributes, q: Any, k: Any, v: Any, *optional: Any) -> tuple[Estimate, ...]:
    mask, past_key, past_value = (*optional, None, None, None)[:3]
    key = _appended(past_key, _heads(k, a.get("kv_num_heads", 0)))
    value = _appended(past_value, _heads(v, a.get("kv_num_heads", 0)))
    scores = _scores(a, _heads(q, a.get("q_num_heads", 0)), key)
    added = np.zeros(()) if mask is None else mask
    if added.dtype == bool:
        added = np.where(added, 0, -np.inf)
    past = 0 if past_key is None else past_key.shape[2]
    if a.get("is_causal") and not (past and scores.value.shape[2] == 1):
        added = np.where(_is_later(scores, past), -np.inf, added)
    is_hidden = (added <= -ops.FLOAT32_MAX).all(-1 if added.ndim else None, keepdims=True)
    result = _weighted_sum(where(a, is_hidden, 0, estimates.softmax(scores + wide(added))), value)
    return (_merged(result) if wide(q).value.ndim == 3 else result, key, value)[: a["outputs"]]


def _multi_head(a: Attributes, q: Any, k: Any, v: Any, *optional: Any) -> tuple[Estimate, ...]:
    input_bias, padding, bias, past_key, past_value = (*optional, *[None] * 5)[:5]
    q, k, v = map(wide, (q, k, v))
    if input_bias is not None:
        query_bias, key_bias, value_bias = np.split(input_bias, np.array([1, 2]) * q.value.shape[2])
        q += wide(query_bias)
        if k.value.ndim == 3:
            k, v = k + wide(key_bias), v + wide(value_bias)
    q, k, v = (_heads(x, a["num_heads"]) for x in (q, k, v))
    key, value = _appended(past_key, k), _appended(past_value, v)
    scores = _scores(a, q, key)
    if bias is not None:
        scores += wide(bias)
    if padding is not None:
        added = np.where(padding > 0, 0, a.get("mask_filter_value", -10000))
        scores += wide(added.reshape(len(added), 1, -1, added.shape[-1]))
    if a.get("unidirectional"):
        first = scores.value.shape[3] - scores.value.shape[2]
        scores += wide(np.where(_is_later(scores, first), -ops.FLOAT32_MAX, 0))
    return (_merged(_weighted_sum(estimates.softmax(scores), value)), key, value)[: a["outputs"]]


def _rotated(a: Attributes, x: Estimate, cosines: Array, sines: Array) -> Estimate:
    pairs = cosines.shape[-1]
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if a.get("rotary_interleaved"):
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    real, imaginary = x.moved(lambda v: v[..., first]), x.moved(lambda v: v[..., second])
    result = x.moved(np.copy)
    for place, rotated in (
        (first, real * wide(cosines) + imaginary * wide(-sines)),
        (second, real * wide(sines) + imaginary * wide(cosines)),
    ):
        result.value[..., place], result.noise[..., place] = rotated.value, rotated.noise
    return _stored(a, result)


def _stored(a: Attributes, x: Estimate) -> Estimate:
    """Adds the error of rounding to float16, if the node stores its results in that type."""
    if not a.get("is_float16"):
        return x
    limits = np.finfo(np.float16)
    error = float(limits.eps) * np.abs(x.value) + float(limits.smallest_subnormal)
    return x.add_error(error / 4)


def _group_query(a: Attributes, q: Any, k: Any, v: Any, *later: Any) -> tuple[Estimate, ...]:
    given: list[Any] = [*later, *[None] * 9]
    past_key, past_value, last_keys, total = given[:4]
    cosines, sines, position_ids, bias, sinks, _, _, query_norm, key_norm = given[4:13]
    heads, kv_heads, count = a["num_heads"], a["kv_num_heads"], wide(q).value.shape[1]
    if k is None:
        head_dim = q.shape[2] // (heads + 2 * kv_heads)
        q, k, v = np.split(q, [heads * head_dim, (heads + kv_heads) * head_dim], axis=2)
    query, key, value = _heads(q, heads), _heads(k, kv_heads), _heads(v, kv_heads)
    if query_norm is not None:
        query, key = _normalized(a, "q", query, query_norm), _normalized(a, "k", key, key_norm)
    starts = np.zeros_like(last_keys) if count == total else last_keys + 1 - count
    rotated = positions = starts[:, None] + np.arange(count)
    if position_ids is not None:
        rotated = position_ids[0, 0] + positions if count == total else position_ids
    if a.get("do_rotary"):
        tables = [part[rotated][:, None] for part in (cosines, sines)]
        query, key = _rotated(a, query, *tables), _rotated(a, key, *tables)
    window, is_sliding = a.get("local_window_size", -1), a.get("sliding_window_cache")
    layout = _Layout(past_key.shape[2], window) if is_sliding else None
    length = int(total) if layout else max(int(total), past_key.shape[2])
    key, value = (
        _write_cache(*pair, starts, length, layout)
        for pair in ((past_key, key), (past_value, value))
    )
    distances = positions[:, None, :, None] - np.arange(length)
    window_keys = window + windows_exclude_the_query() if window > 0 else math.inf
    scores = _scores(a, query, key)
    if bias is not None:
        scores += wide(np.pad(bias, [(0, 0)] * 3 + [(0, length - bias.shape[3])]))
    scores = where(a, (distances >= 0) & (distances < window_keys), scores, -np.inf)
    if sinks is not None or a.get("smooth_softmax") == 1:
        sink = np.zeros((*scores.value.shape[:3], 1)) + (
            0 if sinks is None else sinks[:, None, None]
        )
        scores = concat({"axis": 3}, scores, sink)
    weights = estimates.softmax(scores).moved(lambda x: x[..., :length])
    result = _stored(a, _merged(_weighted_sum(weights, value)))
    if layout:
        key, value = (layout.resident(cache, last_keys + 1) for cache in (key, value))
    # Versions of ONNX Runtime differ on the rows that are padding.
    is_padding = positions > last_keys[:, None]
    return result.add_error(np.where(is_padding[..., None], np.inf, 0)), key, value


def _normalized(a: Attributes, prefix: str, x: Estimate, weights: Array) -> Estimate:
    epsilon = a.get(f"{prefix}_norm_epsilon", a.get("qk_norm_epsilon", 1e-6))
    result: Estimate = _NORM({"epsilon": epsilon, "outputs": 1}, x, weights)[0]
    return result


class _Layout(NamedTuple):
    """A sliding cache, as the description of GroupQueryAttention defines it."""

    capacity: int
    window: int

    def count(self, length: int) -> int:
        """Returns how many of the latest positions it holds."""
        step = self.capacity - self.window + 1
        return length - step * max(math.ceil((length - self.capacity) / step), 0)

    def resident(self, whole: Estimate, lengths: Array) -> Estimate:
        """Returns the cache that holds the end of each whole sequence. Its other rows are free."""
        batch, heads, _, head_dim = whole.value.shape
        cache = Estimate.exact(np.zeros((batch, heads, self.capacity, head_dim))).add_error(np.inf)
        for entry, length in enumerate(lengths):
            count = self.count(length)
            cache.value[entry, :, :count] = whole.value[entry, :, length - count : length]
            cache.noise[entry, :, :count] = whole.noise[entry, :, length - count : length]
        return cache


def _write_cache(
    past: Array, new: Estimate, starts: Array, length: int, layout: _Layout | None
) -> Estimate:
    """Returns all the positions of each sequence, with zeros for those that were evicted."""
    batch, heads, count, head_dim = new.value.shape
    present = Estimate.exact(np.zeros((batch, heads, length, head_dim)))
    for entry, start in enumerate(starts):
        held = layout.count(start) if layout else start
        present.value[entry, :, start - held : start] = past[entry, :, :held]
        present.value[entry, :, start : start + count] = new.value[entry]
        present.noise[entry, :, start : start + count] = new.noise[entry]
    return present


RULES: dict[str, ReferenceRule] = {
    "Attention": _standard,
    "MatMul": lambda a, x, y: estimates.matmul(wide(x), wide(y)),
    "RMSNormalization": _NORM,
    "SimplifiedLayerNormalization": _NORM,
    "Softmax": _softmax,
    "com.microsoft.GroupQueryAttention": _group_query,
    "com.microsoft.MultiHeadAttention": _multi_head,
}

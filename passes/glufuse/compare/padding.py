"""Padded batches for `verify` and `bench`, and the results of their real tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from glufuse.compare.inputs import Feeds, Inputs
from glufuse.compare.language import Run
from glufuse.graph.shapes.known import Array

_BATCH = 8


def share_of(feeds: Feeds, mask: str | None) -> float:
    return float(np.mean(feeds[mask] == 0)) if mask and feeds[mask].size else 0.0


def padded_batch(inputs: Inputs, given: Feeds, mask: str, share: float) -> Feeds:
    """Returns texts of evenly spread lengths, with about this share of padding in all."""
    feeds = inputs.make(given, past=0, batch=_BATCH)
    batch, length = feeds[mask].shape
    spread = min(share, 1 - share) * np.linspace(1, -1, batch) if batch > 1 else np.zeros(batch)
    lengths = np.maximum(np.round(length * (1 - share + spread)), 1)
    return feeds | {mask: feeds[mask] * (np.arange(length) < lengths[:, None])}


def kinds_of_padding(inputs: Inputs, mask: str) -> Iterator[tuple[str, Feeds]]:
    """Yields a batch with padding on the right, on the left and in holes, each with its name."""
    feeds = padded_batch(inputs, {}, mask, 0.5)
    right = feeds[mask]
    yield "with padding", feeds
    yield "with padding on the left", feeds | {mask: right[:, ::-1].copy()}
    holes = right.copy()
    holes[:, 1::3] = 0
    yield "with holes in the mask", feeds | {mask: holes}


def with_zeros(run: Run, mask: str, axes: dict[str, tuple[int, int]]) -> Run:
    """Gives a model's padded positions zeros, as `--unpad` does.

    `axes` has the axes of the batch and of the tokens, for each output that has tokens.
    """

    def run_and_clear(feeds: Feeds) -> dict[str, Any]:
        results = dict(run(feeds))
        for name, token_axes in axes.items():
            if name in results and mask in feeds:
                results[name] = _cleared(results[name], token_axes, feeds[mask] == 0)
        return results

    return run_and_clear


def _cleared(result: Array, axes: tuple[int, int], is_padding: Array) -> Array:
    result = result.copy()
    if axes[0] == axes[1]:
        np.moveaxis(result, axes[0], 0)[is_padding.ravel()] = 0
    else:
        tokens = np.moveaxis(result, axes, (0, 1))
        tokens[np.broadcast_to(is_padding, tokens.shape[:2])] = 0
    return result

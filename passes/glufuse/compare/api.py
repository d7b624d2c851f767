"""`glufuse.verify` and `glufuse.bench`, which the commands of those names share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glufuse.compare import bench as benching
from glufuse.compare import results, texts
from glufuse.compare import verify as verifying
from glufuse.compare.inputs import Given
from glufuse.compare.pairs import Pair, find_pairs
from glufuse.errors import GlufuseError
from glufuse.progress import Progress, silent

StrPath = str | os.PathLike[str]


def verify(
    a: StrPath,
    b: StrPath,
    *,
    inputs: Given = None,
    dims: Mapping[str, int] | None = None,
    text: StrPath | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Compares two models or folders. Returns what `glufuse verify --json` prints.

    Models that differ raise no error: the result's key "passed" is then False.

    Args:
        inputs: Some or all of the inputs by name, as arrays or as the path of an .npz file.
        dims: Sizes for the symbolic dimensions of the other inputs, which are made from `seed`.
        text: The path of a text on which to compare language models.
        tolerance: A share of an output's largest value. By default it follows the arithmetic.

    Raises:
        GlufuseError: For a bad file or option.
    """
    verdicts = verify_pairs(a, b, inputs, dims or {}, text, seed, tolerance, progress)
    return dict(results.as_json_values(results.verify_facts(verdicts)))


def bench(
    a: StrPath,
    b: StrPath,
    *,
    inputs: Given = None,
    dims: Mapping[str, int] | None = None,
    threads: int = 0,
    seconds: float = 5,
    padding: float | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Times two models or folders in turn. Returns what `glufuse bench --json` prints.

    Args:
        inputs: Some or all of the inputs by name, as arrays or as the path of an .npz file.
        dims: Sizes for the symbolic dimensions of the other inputs.
        threads: 0 is ONNX Runtime's default.
        seconds: How long to time each pair for.
        padding: The share of a batch's tokens that the attention mask hides.

    Raises:
        GlufuseError: For a bad file or option.
    """
    _, measured = bench_pairs(a, b, inputs, dims or {}, threads, seconds, padding, progress)
    return dict(results.as_json_values(results.bench_facts(measured)))


def verify_pairs(
    a: StrPath,
    b: StrPath,
    inputs: Given,
    dims: Mapping[str, int],
    text: StrPath | None,
    seed: int,
    tolerance: float | None,
    progress: Progress,
) -> dict[str, verifying.Verdict]:
    _require_not_negative({"seed": seed, "tolerance": tolerance or 0, **dims})
    words = None if text is None else texts.read_text(Path(text))
    progress("Loading", 0, 0)
    pairs = find_pairs(Path(a), Path(b), inputs, dims, seed)
    if text and not any(pair.a.language for pair in pairs):
        raise GlufuseError("--text needs a language model, with input_ids and logits")
    return {pair.name: verifying.verify(pair, words, tolerance, progress) for pair in pairs}


def bench_pairs(
    a: StrPath,
    b: StrPath,
    inputs: Given,
    dims: Mapping[str, int],
    threads: int,
    seconds: float,
    padding: float | None,
    progress: Progress,
) -> tuple[list[Pair], dict[str, benching.Measurement]]:
    _require_not_negative({"threads": threads, "seconds": seconds, **dims})
    if padding is not None and not 0 <= padding < 1:
        raise GlufuseError(f"the padding is a share from 0 to below 1, not {padding}")
    progress("Loading", 0, 0)
    pairs = find_pairs(Path(a), Path(b), inputs, dims, 0)
    return pairs, {
        pair.name: benching.bench(pair, threads, seconds, padding, progress) for pair in pairs
    }


def _require_not_negative(numbers: Mapping[str, float]) -> None:
    for name, number in numbers.items():
        if not number >= 0:
            raise GlufuseError(f"'{name}' is {number}; it must be 0 or more")

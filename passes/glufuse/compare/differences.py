"""How far one model's output lies from another's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from glufuse.graph.shapes.known import Array


@dataclass(frozen=True)
class OutputDifference:
    name: str
    error: float  # relative to the largest value of the first model's output
    tolerance: float
    passed: bool
    note: str | None = None
    is_widened: bool = False  # whether it passes only since the first model moves too
    # False if the first model moves so far with its own inputs that this error proves nothing.
    is_judged: bool = True


def difference(name: str, actual: Any, expected: Any, tolerance: float) -> OutputDifference:
    error = _error(actual, expected)
    if _proves_nothing(expected):
        return OutputDifference(name, error, tolerance, False, "since A gives no finite value")
    return OutputDifference(name, error, tolerance, error <= tolerance)


def _proves_nothing(expected: Any) -> bool:
    if isinstance(expected, dict):
        expected = np.array(list(expected.values()))
    if isinstance(expected, list):
        return bool(expected) and all(map(_proves_nothing, expected))
    is_float = isinstance(expected, np.ndarray) and expected.dtype.kind == "f"
    return is_float and expected.size > 0 and not np.isfinite(expected).any()


def _error(actual: Any, expected: Any) -> float:
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(_error, actual, expected), default=0.0)
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        return _error(*(np.array([d[key] for key in expected]) for d in (actual, expected)))
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return 0.0 if actual is expected else math.inf
    if actual.dtype != expected.dtype or expected.dtype.kind in "OSU":
        is_equal = actual.dtype == expected.dtype and np.array_equal(actual, expected)
        return 0.0 if is_equal else math.inf
    return relative_error(actual, expected)


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest finite expected value."""
    if actual.shape != expected.shape:
        return math.inf
    differs = (actual != expected) & ((actual == actual) | (expected == expected))
    if not differs.any():
        return 0.0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(all="ignore"):
        error = float(np.abs(actual - expected)[differs].max() / largest)
    # Integers beyond 2^53 can differ and still be one float.
    return math.inf if np.isnan(error) else max(error, float(np.finfo(np.float64).eps))

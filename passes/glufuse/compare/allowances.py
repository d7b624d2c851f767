"""How far B may lie from A, given how far A moves when its inputs move in the last place.

A model that magnifies such a change magnifies every other rounding too. Two equivalent models may
then differ by more than their arithmetic suggests.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glufuse.compare.differences import OutputDifference, difference
from glufuse.fusion.op_info import INT8_TOLERANCE
from glufuse.graph.shapes.known import Array

TRIALS = 3
# Another order of operations rounds in many places, and a moved input in just one. So a movement
# counts several times. It counts only twice where a unit of a 16-bit input, or a step of 8-bit
# activations, has made it large already.
_FACTOR, _COARSE_FACTOR = 8, 2
# The tolerances of those types cover any smaller movement.
_MIN_COARSE_MOVEMENT = 0.05
# From this share of an output's largest value on, an allowance would let any fault pass.
_MAX_ALLOWANCE = 0.5
# This share of the values that differ may have stayed in place in every trial, by chance.
_CHANCE_SHARE = 0.02


def allow_movement(
    found: OutputDifference, movement: float, *, is_16_bit: bool
) -> OutputDifference:
    """Passes a difference that is in proportion to the first model's own movement."""
    allowed = _FACTOR * movement
    if is_16_bit or found.tolerance >= INT8_TOLERANCE:
        allowed = _COARSE_FACTOR * movement if movement >= _MIN_COARSE_MOVEMENT else 0
    if not found.tolerance < found.error <= allowed:
        return found
    is_judged = allowed < _MAX_ALLOWANCE
    return replace(found, tolerance=allowed, passed=True, is_widened=True, is_judged=is_judged)


def allow_trials(
    found: OutputDifference, actual: Any, expected: Any, trials: Sequence[Any], *, is_16_bit: bool
) -> OutputDifference:
    """Like `allow_movement`, but B must also differ where A moves, or about as rarely.

    `trials` are A's results on moved inputs. So one sensitive value does not excuse the others.
    """
    arrays = [x for x in (actual, expected, *trials) if isinstance(x, np.ndarray)]
    if (
        found.passed
        or len(arrays) < 2 + len(trials)
        or actual.dtype != expected.dtype
        or expected.dtype.kind in "OSU"
    ):
        return found
    if any(trial.shape != expected.shape for trial in trials):  # as a spoken text's length may
        return allow_movement(found, math.inf, is_16_bit=is_16_bit)
    movement = max(difference(found.name, trial, expected, 0).error for trial in trials)
    allowed = allow_movement(found, movement, is_16_bit=is_16_bit)
    if not allowed.passed or actual.shape != expected.shape:
        return found
    limit = found.tolerance * np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    moved = [_differs(trial, expected, limit / _FACTOR) for trial in trials]
    # A rare event, such as a tie that tips, strikes other values in each trial.
    in_one_trial = np.sum(moved, axis=0) == 1
    rare = max(np.sum(_differs(trial, expected, limit) & in_one_trial) for trial in trials)
    wrong, has_moved = _differs(actual, expected, limit), np.any(moved, axis=0)
    if np.sum(wrong & ~has_moved) > _FACTOR * rare + _CHANCE_SHARE * wrong.sum():
        return found
    return replace(allowed, is_judged=allowed.is_judged or bool(has_moved.mean() < _MAX_ALLOWANCE))


def _differs(actual: Array, expected: Array, limit: float) -> Array:
    with np.errstate(all="ignore"):
        is_close = np.isclose(
            actual.astype(float), expected.astype(float), 0, limit, equal_nan=True
        )
    return np.asarray(~is_close)

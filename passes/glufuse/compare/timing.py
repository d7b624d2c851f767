"""Timing two functions alternately, so that whatever disturbs the machine disturbs both."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from glufuse.progress import Progress, silent

_MIN_ROUNDS = 9
# In each round a function repeats for this long, which hides the clock's resolution and the cost of
# waking the threads.
_SAMPLE_SECONDS = 0.02
# Two sessions of one model differ by this much, from where their memory happens to lie.
NOISE = 0.03


@dataclass(frozen=True)
class Comparison:
    a_seconds: float
    b_seconds: float
    speedup: float  # of b over a: the median of the rounds' ratios
    low: float  # the first quartile of those ratios
    high: float  # the third quartile
    rounds: int

    @property
    def within_noise(self) -> bool:
        return self.low <= 1 <= self.high or abs(self.speedup - 1) <= NOISE


def _time(function: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats


def compare(
    a: Callable[[], object], b: Callable[[], object], seconds: float, progress: Progress = silent
) -> Comparison:
    # The first runs allocate memory, so the fastest of three sets the number of repeats.
    slowest = max(min(_time(function, 1) for _ in range(3)) for function in (a, b))
    repeats = math.ceil(_SAMPLE_SECONDS / slowest)
    rounds = max(_MIN_ROUNDS, int(seconds / (2 * repeats * slowest)))
    times: tuple[list[float], list[float]] = ([], [])
    for done in range(rounds):
        progress("Timing", done, rounds)
        order = (0, 1) if done % 2 else (1, 0)
        for index in order:
            times[index].append(_time((a, b)[index], repeats))
    low, middle, high = statistics.quantiles([x / y for x, y in zip(*times, strict=True)])
    a_seconds, b_seconds = map(statistics.median, times)
    return Comparison(a_seconds, b_seconds, middle, low, high, rounds)

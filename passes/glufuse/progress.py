"""How a long operation tells its caller where it is."""

from __future__ import annotations

from collections.abc import Callable

# Called with the name of the current step, how much of it is done, and its total (0 if unknown).
Progress = Callable[[str, int, int], None]


def silent(step: str, done: int, total: int) -> None:
    """Ignores the progress. This is the default callback."""

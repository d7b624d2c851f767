"""The one exception that glufuse raises for bad input, and text that is safe to print."""

from __future__ import annotations


class GlufuseError(ValueError):
    """A problem with a model, a file or an option. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(plain(message))


def plain(text: str) -> str:
    """Spell out control characters, so that a name from a model cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

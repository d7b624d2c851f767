"""The exception that glufuse raises for bad input, and text that is safe to print."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path


class GlufuseError(ValueError):
    """A problem with a model, a file or an option. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(plain(message))


class OptionError(GlufuseError):
    """A model cannot follow an option, and must not silently run without it."""


def plain(text: str) -> str:
    """Spell out control characters, so that a name from a model cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextlib.contextmanager
def reading_a_model() -> Iterator[None]:
    """Turns the errors that a malformed model causes into a GlufuseError.

    onnx_ir and numpy find a malformed attribute or tensor only when it is used.
    """
    try:
        yield
    except GlufuseError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:  # onnx_ir wraps each level's error in another
            cause = cause.__cause__
        raise GlufuseError(f"the model seems malformed: {first_line(cause)}") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GlufuseError(f"cannot write '{path}': {error.strerror or error}") from error


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

"""A user's text, as the tokens of a model's own tokenizer."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from glufuse.errors import GlufuseError, first_line

MAX_TOKENS = 4096
_MAX_CHARACTERS = 64 * MAX_TOKENS
_TOKENIZER = "tokenizer.json"


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MAX_CHARACTERS)
    except OSError as error:
        raise GlufuseError(f"cannot read '{path}': {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise GlufuseError(f"cannot read '{path}': it is not UTF-8 text") from error


def encode(text: str, models: Iterable[Path], vocabulary: int | None) -> list[int]:
    """Tokenizes a text with the tokenizer.json that is beside one of the models.

    It may also be one folder up, as on the Hugging Face hub.
    """
    import tokenizers  # imported only here, since that takes a while

    places = [folder for model in models for folder in model.absolute().parents[:2]]
    path = next((place / _TOKENIZER for place in places if (place / _TOKENIZER).is_file()), None)
    if path is None:
        raise GlufuseError(f"--text needs a {_TOKENIZER}, and '{places[0]}' has none")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokens: list[int] = tokenizer.encode(text).ids
    except Exception as error:  # it raises nothing narrower
        raise GlufuseError(f"cannot use '{path}': {first_line(error)}") from error
    if len(tokens) < 2 or not text.strip():
        raise GlufuseError("the text is too short: it needs two tokens or more")
    if vocabulary and max(tokens) >= vocabulary:
        raise GlufuseError(f"'{path}' gives token {max(tokens)}, but the model has {vocabulary}")
    return tokens

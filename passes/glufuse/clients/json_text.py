"""Adding and removing a member in valid JSON text, with every other character left in its place."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

Keys = Sequence[str | int]  # from the outermost value to an inner one

_SPACE = re.compile(r"\s*")
_BETWEEN = re.compile(r"[\s:,]*")


class _Member(NamedTuple):
    key: str | int
    start: int
    value_start: int
    end: int


def add(text: str, keys: Keys, key: str, value: str) -> str:
    """As the object's first member, indented like the next. `remove` gives the same text back."""
    inside = _opening(text, keys) + 1
    member = f"{json.dumps(key)}: {value}"
    if _members(text, inside - 1):
        member = text[inside : _skip(_SPACE, text, inside)] + member + ","
    return text[:inside] + member + text[inside:]


def remove(text: str, keys: Keys, key: str) -> str:
    members = _members(text, _opening(text, keys))
    index = [member.key for member in members].index(key)
    start, end = members[index].start, members[index].end
    if index + 1 < len(members):
        end = members[index + 1].start
    elif index > 0:
        start = members[index - 1].end
    return text[:start] + text[end:]


def spelling(text: str, keys: Keys) -> str:
    """Of the value at these keys."""
    start = _opening(text, keys)
    return text[start : json.JSONDecoder().raw_decode(text, start)[1]]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _opening(text: str, keys: Keys) -> int:
    position = text.index("{")
    for key in keys:
        position = {member.key: member for member in _members(text, position)}[key].value_start
    return position


def _members(text: str, opening: int) -> list[_Member]:
    """Of an object or an array."""
    decode, members = json.JSONDecoder().raw_decode, list[_Member]()
    start = _skip(_SPACE, text, opening + 1)
    while text[start] not in "}]":
        key, value_start = len(members), start
        if text[opening] == "{":
            key, after_key = decode(text, start)
            value_start = _skip(_BETWEEN, text, after_key)
        end = decode(text, value_start)[1]
        members.append(_Member(key, start, value_start, end))
        start = _skip(_BETWEEN, text, end)
    return members

"""What an optimized model records about its original.

The records are in the main graph's metadata, so that the model's own metadata stays as it was.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from glufuse.errors import reading_a_model

_ABSORBED = "glufuse.absorbed_constants"
_SOURCE_PLACE, _SOURCE_CONTENT = "glufuse.source_place", "glufuse.source_content"
_SOURCE_SIBLINGS = "glufuse.source_siblings"
_CHANGES, _UNPADDING = "glufuse.changes", "glufuse.unpadding"

# The changes that an option makes to a model's results, and that `restore` cannot undo.
LAST_LOGITS, ROUNDED_ACTIVATIONS = "last_logits", "rounded_activations"
UNPADDED = "unpadded"


class Unpadding(NamedTuple):
    mask: str  # the input that is zero for padding
    # The axes of the batch and of the tokens, for each output whose padded positions are zeros.
    outputs: dict[str, tuple[int, int]]


class Origin(NamedTuple):
    """The SHA-256 digests of the model that another was written from."""

    # The digest of its path, which retraining does not change. Empty if it was optimized in place.
    place: str
    content: str  # the digest of its file and its data files
    # The digests of the other models in its folder. Those in which nothing is fused are copied byte
    # for byte, so they have no record of their own.
    siblings: tuple[str, ...] = ()


@reading_a_model()
def absorbed_constants(model: ir.Model) -> list[str]:
    """Names the original's constants that fused nodes hold in another form, or no longer read."""
    return [str(name) for name in json.loads(model.graph.metadata_props.get(_ABSORBED, "[]"))]


def add_absorbed_constants(model: ir.Model, names: Iterable[str]) -> None:
    if absorbed := sorted({*absorbed_constants(model), *names}):
        model.graph.metadata_props[_ABSORBED] = json.dumps(absorbed)


def origin(model: ir.Model) -> Origin:
    """Returns the model's record of its source, with empty digests if it has none."""
    metadata = model.graph.metadata_props
    siblings = tuple(metadata.get(_SOURCE_SIBLINGS, "").split())
    return Origin(metadata.get(_SOURCE_PLACE, ""), metadata.get(_SOURCE_CONTENT, ""), siblings)


def set_origin(model: ir.Model, source: Origin) -> None:
    metadata = model.graph.metadata_props
    metadata.update({_SOURCE_PLACE: source.place, _SOURCE_CONTENT: source.content})
    metadata.pop(_SOURCE_SIBLINGS, None)
    if source.siblings:
        metadata[_SOURCE_SIBLINGS] = " ".join(source.siblings)


def changes(model: ir.Model) -> set[str]:
    return set(model.graph.metadata_props.get(_CHANGES, "").split())


def set_changes(model: ir.Model, names: Iterable[str]) -> None:
    model.graph.metadata_props.pop(_CHANGES, None)
    if text := " ".join(sorted(names)):
        model.graph.metadata_props[_CHANGES] = text


def note_change(model: ir.Model, name: str) -> None:
    set_changes(model, {*changes(model), name})


@reading_a_model()
def unpadding(model: ir.Model) -> Unpadding:
    """Returns the record of `--unpad`, whose mask has no name if the option was not applied."""
    mask, outputs = json.loads(model.graph.metadata_props.get(_UNPADDING, '["", {}]'))
    axes = {name: (int(batch), int(token)) for name, (batch, token) in dict(outputs).items()}
    return Unpadding(str(mask), axes)


def set_unpadding(model: ir.Model, record: Unpadding) -> None:
    model.graph.metadata_props[_UNPADDING] = json.dumps(record)
    note_change(model, UNPADDED)


def clear(model: ir.Model) -> None:
    """Removes all the records but those of the lasting changes."""
    for key in (_ABSORBED, _SOURCE_PLACE, _SOURCE_CONTENT, _SOURCE_SIBLINGS):
        model.graph.metadata_props.pop(key, None)

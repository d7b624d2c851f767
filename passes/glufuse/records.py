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


class Origin(NamedTuple):
    """The SHA-256 digests of the model that another was written from."""

    place: str  # of its path, which retraining does not change; empty if it was replaced
    content: str  # of its file and its data files


@reading_a_model()
def absorbed_constants(model: ir.Model) -> list[str]:
    """The original's constants that fused nodes hold in another form, or no longer read by name."""
    return [str(name) for name in json.loads(model.graph.metadata_props.get(_ABSORBED, "[]"))]


def add_absorbed_constants(model: ir.Model, names: Iterable[str]) -> None:
    if absorbed := sorted({*absorbed_constants(model), *names}):
        model.graph.metadata_props[_ABSORBED] = json.dumps(absorbed)


def origin(model: ir.Model) -> Origin:
    """Its digests are empty if it has no such record."""
    metadata = model.graph.metadata_props
    return Origin(metadata.get(_SOURCE_PLACE, ""), metadata.get(_SOURCE_CONTENT, ""))


def set_origin(model: ir.Model, source: Origin) -> None:
    model.graph.metadata_props.update(
        {_SOURCE_PLACE: source.place, _SOURCE_CONTENT: source.content}
    )


def clear(model: ir.Model) -> None:
    for key in (_ABSORBED, _SOURCE_PLACE, _SOURCE_CONTENT):
        model.graph.metadata_props.pop(key, None)

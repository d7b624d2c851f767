"""Real inputs for a decoder that reads an encoder, from the other models of its folder.

Random values in their place are unlike any that it was trained on, and it magnifies rounding there.
"""

from __future__ import annotations

import difflib
from pathlib import Path

from glufuse.compare.inputs import Feeds
from glufuse.compare.model_inputs import ModelInput, Role
from glufuse.compare.pairs import LoadedModel
from glufuse.errors import GlufuseError
from glufuse.graph.shapes.known import Array

_STATES = "encoder_hidden_states"


def encoder_inputs(decoder: LoadedModel, given: Feeds) -> Feeds:
    """Returns the decoder's inputs that come from an encoder, unless the user gave some of them.

    Optimum's decoder_with_past takes its encoder cache from the decoder that ran the first token.
    """
    inputs = decoder.inputs
    caches = [x.name for x in inputs.with_role(Role.ENCODER_CACHE) if not x.present]
    if not (caches or _STATES in inputs.by_name) or any("encoder" in name for name in given):
        return {}
    found = {_STATES: next(iter(_run_sibling(decoder, "encoder_model", {}).values()))}
    if caches:
        for name, array in _run_sibling(decoder, "decoder_model", found).items():
            found[name.replace("present", "past_key_values")] = array
    drawn = inputs.make(given)
    names = found.keys() & drawn.keys() & {_STATES, *caches}
    return {name: _fitted(found[name], inputs.by_name[name], drawn[name]) for name in names}


def _fitted(array: Array, model_input: ModelInput, drawn: Array) -> Array:
    """Repeats or cuts an array to the batch of the other inputs, and to each static size."""
    if array.ndim != drawn.ndim or not array.size:
        raise GlufuseError(f"the folder's other models give nothing that fits '{model_input.name}'")
    for axis, dim in enumerate(model_input.dims or ()):
        if axis == 0 or isinstance(dim, int):
            array = array.take(range(drawn.shape[axis]), axis, mode="wrap")
    return array.astype(drawn.dtype)


def _run_sibling(decoder: LoadedModel, prefix: str, known: Feeds) -> Feeds:
    """Runs the neighbouring model that has this prefix, and the name most like the decoder's."""
    paths = [path.name for path in decoder.path.parent.glob(f"{prefix}*.onnx")]
    names = difflib.get_close_matches(decoder.path.name, paths, n=1, cutoff=0)
    if not names:
        raise GlufuseError(f"there is no {prefix}.onnx beside '{decoder.path.name}'")
    model = LoadedModel(
        Path(decoder.path.parent, names[0]), decoder.inputs.dims, decoder.inputs.seed
    )
    feeds = model.inputs.make(
        {name: x for name, x in known.items() if name in model.inputs.by_name}, past=0
    )
    return model.open(0)(feeds)

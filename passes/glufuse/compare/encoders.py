"""Real inputs for a decoder that reads an encoder, from the other models of its folder.

Random values in their place are unlike any that it was trained on, and it magnifies rounding there.
"""

from __future__ import annotations

import difflib
from pathlib import Path

import numpy as np

from glufuse.compare.inputs import Feeds
from glufuse.compare.model_inputs import Role
from glufuse.compare.pairs import LoadedModel
from glufuse.errors import GlufuseError

_STATES, _MASK = "encoder_hidden_states", "encoder_attention_mask"


def encoder_inputs(decoder: LoadedModel, given: Feeds) -> Feeds:
    """Returns the decoder's inputs that come from an encoder, unless the user gave some of them.

    Optimum's decoder_with_past takes its encoder cache from the decoder that ran the first token.
    """
    inputs = decoder.inputs
    caches = [x.name for x in inputs.with_role(Role.ENCODER_CACHE) if not x.present]
    if not (caches or _STATES in inputs.by_name) or any("encoder" in name for name in given):
        return {}
    feeds, results = _run_sibling(decoder, "encoder_model", {})
    found = {_STATES: next(iter(results.values()))}
    if "attention_mask" in feeds:
        found[_MASK] = feeds["attention_mask"]
    if caches:
        _, results = _run_sibling(decoder, "decoder_model", found)
        found |= {
            name.replace("present", "past_key_values"): x
            for name, x in results.items()
            if name.replace("present", "past_key_values") in caches
        }
    fitted, drawn = {}, inputs.make(given)
    for name in found.keys() & drawn.keys():
        shape = len(drawn[name]), *found[name].shape[1:]
        fitted[name] = np.resize(found[name], shape).astype(drawn[name].dtype)
    return fitted


def _run_sibling(decoder: LoadedModel, prefix: str, known: Feeds) -> tuple[Feeds, Feeds]:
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
    return feeds, model.open(0)(feeds)

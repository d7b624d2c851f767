"""Running a language model through a text, as a program that generates would."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse.compare.inputs import Feeds, Inputs
from glufuse.compare.model_inputs import PAST_ROLES, ModelInput, Role
from glufuse.errors import GlufuseError
from glufuse.fusion.last_logits import LOGITS, token_inputs
from glufuse.graph.shapes.known import Array

Run = Callable[[Feeds], dict[str, Any]]


@dataclass(frozen=True)
class Language:
    """How to drive a language model: which inputs take its tokens and its caches."""

    inputs: Inputs
    tokens: ModelInput
    # The caches and states that its outputs renew, or none if it reads the whole text each time.
    caches: list[ModelInput]
    predicts_each_token: bool  # False if a run gives the logits of its last token only

    @property
    def takes_one_token(self) -> bool:
        return self.tokens.static_length == 1

    def context(self, feeds: Feeds) -> Feeds:
        """Returns the inputs that stay the same throughout a text, such as an encoder's results."""
        kept = {}
        for name, array in feeds.items():
            model_input = self.inputs.by_name[name]
            role = model_input.role
            follows_tokens = self.tokens.length_symbol in model_input.symbols or "position" in name
            if role is Role.ENCODER_CACHE or (role is Role.OTHER and not follows_tokens):
                kept[name] = array
        return kept

    def first_rows(self, feeds: Feeds) -> Feeds:
        """Returns the inputs with a dynamic batch cut down to its first sequence."""
        batch, rows = self.tokens.symbol(0), {}
        for name, array in feeds.items():
            is_batched = self.inputs.by_name[name].symbol(0) == batch
            rows[name] = array[:1] if is_batched else array
        return rows


class UnusualDecoder(GlufuseError):
    """A model has a decoder's inputs or outputs, but cannot be run through a text."""


def language_of(model: ir.Model, inputs: Inputs) -> Language | None:
    """Describes a model that predicts tokens for texts of any length. Returns None for others."""
    tokens, caches = inputs.with_role(Role.TOKENS), inputs.with_role(*PAST_ROLES)
    logits = next((value for value in model.graph.outputs if value.name == LOGITS), None)
    gives_cache = any("present" in (value.name or "") for value in model.graph.outputs)
    shape = logits.shape if logits else None
    # A classifier of tokens has logits too.
    if not tokens or not (caches or gives_cache or (shape and shape[-1] == tokens[0].table_size)):
        return None
    if len(tokens) != 1 or len(tokens[0].dims or ()) != 2:
        raise UnusualDecoder("the model does not take just one input of token ids")
    if logits is None or (shape and len(shape) != 3):
        raise UnusualDecoder(f"the model has no output '{LOGITS}' for its tokens")
    if tokens[0].static_length not in (None, 1 if caches else None):
        raise UnusualDecoder("the model takes a fixed number of tokens")
    for cache in caches:
        if not cache.present:
            raise UnusualDecoder(f"no output is named as the present of '{cache.name}'")
        if cache.role is Role.CACHE and cache.static_length is not None:
            raise UnusualDecoder(f"the cache '{cache.name}' has a fixed length")
    if caches:
        caches += [cache for cache in inputs.with_role(Role.ENCODER_CACHE) if cache.present]
    return Language(inputs, tokens[0], caches, not shape or str(shape[1]) != "1")


def with_last_logits(run: Run) -> Run:
    """Makes a run keep only the logits of each sequence's last unmasked token."""

    def cut(feeds: Feeds) -> dict[str, Any]:
        results, (_, mask) = run(feeds), token_inputs(list(feeds))
        logits = results[LOGITS]
        batch, length = logits.shape[:2]
        is_real = feeds[mask][:, -length:] != 0 if mask else np.ones((batch, length), bool)
        last = length - 1 - is_real[:, ::-1].argmax(1)
        return results | {LOGITS: logits[np.arange(batch), last, None]}

    return cut


class DecodeState:
    """Feeds one batch of texts to one model piece by piece, and keeps the cache between runs."""

    def __init__(self, language: Language, run: Run, context: Feeds) -> None:
        self._language, self._run = language, run
        self.state = dict(context)  # the caches are added after the first run
        self._earlier: list[Array] = []
        self._cached_tokens = 0

    def read(self, tokens: Array) -> Array:
        """Runs the model on the next tokens, and returns the first text's logits for them.

        A model that predicts only after its last token gives fewer rows.
        """
        language, count = self._language, tokens.shape[1]
        if language.takes_one_token and count > 1:
            return np.concatenate([self.read(tokens[:, [index]]) for index in range(count)])
        if not language.caches:
            self._earlier.append(tokens)
            tokens = np.concatenate(self._earlier, axis=1)
        assert language.tokens.dtype is not None
        fresh = {language.tokens.name: tokens.astype(language.tokens.dtype.numpy())}
        results = self._run(language.inputs.make(self.state | fresh, past=self._cached_tokens))
        self._cached_tokens += count if language.caches else 0
        for cache in language.caches:
            # Once a merged decoder has its encoder's cache, it gives an empty one in its place.
            if results[cache.present or ""].size:
                self.state[cache.name] = results[cache.present or ""]
        return np.asarray(results[LOGITS])[0, -count:]

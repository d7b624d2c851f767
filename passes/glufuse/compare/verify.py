"""Whether two whole models agree."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from glufuse.compare import allowances, padding, sensitivity, texts
from glufuse.compare.differences import OutputDifference, difference
from glufuse.compare.encoders import encoder_inputs
from glufuse.compare.inputs import DEFAULT_SIZE, Feeds
from glufuse.compare.language import DecodeState, Language, Run, with_last_logits
from glufuse.compare.model_inputs import PAST_ROLES, Role
from glufuse.compare.pairs import LoadedModel, Pair
from glufuse.compare.predictions import Phase, PredictionComparer, Predictions
from glufuse.errors import GlufuseError
from glufuse.fusion.last_logits import LOGITS, token_inputs
from glufuse.fusion.op_info import INT8_TOLERANCE
from glufuse.progress import Progress

# The tolerance for the logits and the cache of a quantized language model. It is loose, since such
# a model is judged by its predictions instead.
_GROSS_TOLERANCE = 0.4
_FIRST_TOKEN = 1  # many vocabularies keep this id for the start of a text
# A sliding cache is filled past its window by this many tokens, if that window is not too long.
_EVICTED_TOKENS, _MAX_FILLED_WINDOW = 9, 8192
# A cache is filled this many tokens at a time, which bounds the memory for their logits.
_FILLING_STEP = 256


@dataclass
class Verdict:
    outputs: list[OutputDifference] = field(default_factory=list)
    predictions: Predictions | None = None
    # Whether the predictions decide too. They do not if the user gives a tolerance.
    predictions_count: bool = True
    warnings: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        phases = self.predictions.phases if self.predictions and self.predictions_count else {}
        return all(o.passed for o in self.outputs) and all(p.passed for p in phases.values())


def verify(pair: Pair, text: str | None, tolerance: float | None, progress: Progress) -> Verdict:
    if unshared := sorted(set(pair.a.outputs) ^ set(pair.b.outputs)):
        raise GlufuseError(f"only one of the models has the output '{unshared[0]}'")
    return _Verifier(pair, tolerance, progress).run(text)


class _Verifier:
    def __init__(self, pair: Pair, tolerance: float | None, progress: Progress) -> None:
        self._pair, self._inputs, self._progress = pair, pair.a.inputs, progress
        self._verdict = Verdict(predictions_count=tolerance is None)
        own = max(pair.a.arithmetic.own, pair.a.arithmetic.added, pair.b.arithmetic.added)
        self._limit, self._is_default = own if tolerance is None else tolerance, tolerance is None
        self._given, self._is_16_bit = pair.given, pair.a.arithmetic.is_16_bit
        self._worst: dict[str, OutputDifference] = {}
        progress("Loading", 0, 0)
        # A model that returns all its logits is cut like the other.
        self._is_cut = pair.a.gives_last_logits != pair.b.gives_last_logits
        self._opened = pair.a.open(0), pair.b.open(0)
        self._runs = [self._cut(opened.model, opened) for opened in self._opened]

    def _cut(self, model: LoadedModel, run: Run) -> Run:
        """Changes a model's results in the way that an option has changed the other model's."""
        other = self._pair.b if model is self._pair.a else self._pair.a
        if other.unpadding.mask and not model.unpadding.mask:
            run = padding.with_zeros(run, *other.unpadding)
        return with_last_logits(run) if self._is_cut and not model.gives_last_logits else run

    @functools.cached_property
    def _nudged(self) -> Run:
        """The first model, with its inputs moved in the last place."""
        return self._cut(self._pair.a, sensitivity.nudged(self._opened[0]))

    def run(self, text: str | None) -> Verdict:
        warnings, language = self._verdict.warnings, self._pair.a.language
        try:
            self._given = encoder_inputs(self._pair.a, self._given) | self._given
        except GlufuseError as error:
            warnings.append(f"the encoder's results are random: {error}")
        feeds = self._inputs.make(self._given)
        if language:
            if self._is_cut:
                language = replace(language, predicts_each_token=False)
            self._verdict.predictions = self._predict(language, feeds, text)
        elif self._pair.a.why_no_language:
            warnings.append(f"no predictions are compared: {self._pair.a.why_no_language}")
        self._progress("Running both models", 0, 0)
        feeds = self._with_real_cache(feeds)
        self._compare(self._runs[0](feeds), feeds, None)
        for case, other in (
            *self._other_branches(feeds),
            *self._with_padding(),
            *self._past_the_window(),
        ):
            try:
                expected = self._runs[0](other)
            except GlufuseError as error:
                warnings.append(f"nothing is compared {case}: {error}")
            else:
                self._compare(expected, other, case)
        phases = self._verdict.predictions.phases if self._verdict.predictions else {}
        for name, phase in phases.items():
            self._note(self._logits_in(name, phase))
        self._verdict.outputs = list(self._worst.values())
        unjudged = [f"the {name}" for name, phase in phases.items() if not phase.is_judged]
        unjudged += [f"'{x.name}'" for x in self._verdict.outputs if not x.is_judged]
        for subject in unjudged:
            warnings.append(
                f"{subject} cannot be judged, since A's own result changes as much when its inputs "
                "move in the last place"
            )
        return self._verdict

    def _logits_in(self, name: str, phase: Phase) -> OutputDifference:
        limit, worst = self._limit_of(LOGITS, has_predictions=True), phase.logit_error
        found = OutputDifference(LOGITS, worst, limit, worst <= limit, f"in {name}")
        return allowances.allow_movement(found, phase.own_logit_error, is_16_bit=self._is_16_bit)

    def _predict(self, language: Language, feeds: Feeds, text: str | None) -> Predictions | None:
        context = language.first_rows(language.context(feeds))
        comparer = PredictionComparer(language, self._runs, context, self._progress)
        if text is not None:
            paths = self._pair.a.path, self._pair.b.path
            tokens = texts.encode(text, paths, language.tokens.table_size)
            if len(tokens) > texts.MAX_TOKENS:
                self._verdict.warnings.append(f"only the first {texts.MAX_TOKENS} tokens count")
        else:
            given = self._given.get(language.tokens.name)
            prompt = given[0].tolist() if given is not None and given.size else [_FIRST_TOKEN]
            try:
                tokens = comparer.generate(prompt, self._inputs.seed)
            except GlufuseError as error:
                self._verdict.warnings.append(f"no predictions are compared: {error}")
                return None
        tokens, with_perplexity = tokens[: texts.MAX_TOKENS], text is not None
        found = comparer.compare(tokens, with_perplexity=with_perplexity)
        for _ in range(allowances.TRIALS if self._is_default else 0):
            if all(
                x.passed and self._logits_in(name, x).passed for name, x in found.phases.items()
            ):
                break
            own = PredictionComparer(
                language, (self._runs[0], self._nudged), context, self._progress
            )
            found = found.allowing(own.compare(tokens, with_perplexity=with_perplexity))
        return found

    def _with_real_cache(self, feeds: Feeds, given: Feeds | None = None) -> Feeds:
        """Returns the inputs with a cache that is filled by running the first model, if possible.

        On a random cache a language model is chaotic, and magnifies any rounding.
        """
        language, given = self._pair.a.language, self._given if given is None else given
        if not language or not language.caches or language.caches[0].name in given:
            return feeds
        past, tokens = self._inputs.cached_tokens(feeds), feeds[language.tokens.name]
        if not past or not tokens.size:
            return feeds
        decoder = DecodeState(language, self._runs[0], language.context(feeds))
        earlier = np.resize(tokens[:, ::-1], (len(tokens), past))
        with contextlib.suppress(GlufuseError):  # the model may not take an empty cache
            for start in range(0, past, _FILLING_STEP):
                decoder.read(earlier[:, start : start + _FILLING_STEP])
            return feeds | decoder.state | given
        return feeds

    def _past_the_window(self) -> Iterator[tuple[str, Feeds]]:
        """Yields inputs on which every sliding cache has evicted some tokens."""
        window = max((x.window or 0 for x in self._inputs.needed), default=0)
        if window > _MAX_FILLED_WINDOW:
            self._verdict.warnings.append(f"nothing is compared past the window of {window} tokens")
        elif window and self._pair.a.language:
            feeds = self._inputs.make({}, past=window + _EVICTED_TOKENS)
            yield "past the window", self._with_real_cache(feeds, {})

    def _other_branches(self, feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
        """Yields inputs that take the other branch of each switch, each with a description."""
        for switch in self._inputs.with_role(Role.SWITCH):
            if switch.name not in self._given:
                flipped = {switch.name: np.array(~feeds[switch.name])}
                yield f"with {switch.name} false", feeds | flipped
        for switch in self._inputs.with_role(Role.CACHE_SWITCH):
            is_cached = not feeds[switch.name].all()
            kept = {name: x for name, x in self._given.items() if not self._spans_cache(name)}
            kept[switch.name] = np.array(~feeds[switch.name])
            other = self._inputs.make(kept, past=DEFAULT_SIZE if is_cached else 0)
            yield (
                f"with {switch.name} {str(is_cached).lower()}",
                self._with_real_cache(other) | kept,
            )

    def _with_padding(self) -> Iterator[tuple[str, Feeds]]:
        """Yields padded inputs, if an option has changed how one of the models treats them."""
        if self._pair.is_unpadded and self._pair.mask:
            yield from padding.kinds_of_padding(self._inputs, self._pair.mask)
        _, mask = token_inputs([x.name for x in self._inputs.needed])
        # ONNX Runtime takes no such prompt into a sliding cache.
        if self._is_cut and mask and not self._inputs.with_role(Role.SLIDING_CACHE):
            feeds = self._inputs.make({}, past=0)
            feeds[mask][0, 1 + feeds[mask].shape[1] // 2 :] = 0
            yield "with padding", feeds

    def _spans_cache(self, name: str) -> bool:
        return self._inputs.by_name[name].role in (*PAST_ROLES, Role.MASK) or "position" in name

    def _limit_of(self, output: str, *, has_predictions: bool) -> float:
        is_predicted = has_predictions and (output == LOGITS or "present" in output)
        is_quantized = self._is_default and self._limit == INT8_TOLERANCE
        return _GROSS_TOLERANCE if is_predicted and is_quantized else self._limit

    def _compare(self, expected: dict[str, Any], feeds: Feeds, case: str | None) -> None:
        expected, actual = (self._defined(x, feeds) for x in (expected, self._runs[1](feeds)))
        trials: list[dict[str, Any]] = []
        for name, wanted in expected.items():
            found = difference(name, actual[name], wanted, self._tolerance(name, wanted))
            if self._is_default and not found.passed:
                while len(trials) < allowances.TRIALS:
                    trials.append(self._defined(self._nudged(feeds), feeds))
                own = [trial[name] for trial in trials]
                found = allowances.allow_trials(
                    found, actual[name], wanted, own, is_16_bit=self._is_16_bit
                )
            self._note(replace(found, note=" ".join(filter(None, [found.note, case])) or None))

    def _tolerance(self, name: str, expected: Any) -> float:
        limit = self._limit_of(name, has_predictions=self._verdict.predictions is not None)
        if (
            not (self._is_default and isinstance(expected, np.ndarray))
            or expected.dtype.kind == "f"
        ):
            return limit
        # A quantized cache holds rounded floats. Other integers must be equal.
        is_cache = any(x.present == name for x in self._inputs.with_role(*PAST_ROLES))
        return max(limit, INT8_TOLERANCE) if is_cache else 0.0

    def _defined(self, results: dict[str, Any], feeds: Feeds) -> dict[str, Any]:
        """Drops the rows of each sliding cache that ONNX Runtime may leave undefined."""
        kept = dict(results)
        for cache in self._inputs.needed:
            if cache.window and cache.present:
                rows = min(cache.window, self._inputs.total_tokens(feeds))
                kept[cache.present] = results[cache.present][:, :, :rows]
        return kept

    def _note(self, found: OutputDifference) -> None:
        """Keeps the worst difference that has been found for each output."""
        both = self._worst.get(found.name, found), found
        self._worst[found.name] = max(
            both, key=lambda own: (not own.passed, not own.is_judged, own.error)
        )

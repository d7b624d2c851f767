"""Whether two whole models agree."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from glufuse.compare import texts
from glufuse.compare.differences import OutputDifference, difference
from glufuse.compare.inputs import DEFAULT_SIZE, Feeds
from glufuse.compare.language import DecodeState, Language, Run, with_last_logits
from glufuse.compare.model_inputs import Role
from glufuse.compare.pairs import Pair
from glufuse.compare.predictions import PredictionComparer, Predictions
from glufuse.errors import GlufuseError
from glufuse.fusion.last_logits import LOGITS, token_inputs
from glufuse.fusion.op_info import INT8_TOLERANCE
from glufuse.progress import Progress

# The tolerance for the logits and the cache of a quantized language model. It is loose, since such
# a model is judged by its predictions instead.
_GROSS_TOLERANCE = 0.4
_FIRST_TOKEN = 1  # many vocabularies keep this id for the start of a text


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
        self._worst: dict[str, OutputDifference] = {}
        progress("Loading", 0, 0)
        # A model that returns all its logits is cut like the other.
        self._is_cut = pair.a.gives_last_logits != pair.b.gives_last_logits
        self._runs: list[Run] = []
        for model in (pair.a, pair.b):
            needs_cut = self._is_cut and not model.gives_last_logits
            self._runs.append(with_last_logits(model.open(0)) if needs_cut else model.open(0))

    def run(self, text: str | None) -> Verdict:
        language, feeds = self._pair.a.language, self._inputs.make(self._pair.given)
        if language:
            if self._is_cut:
                language = replace(language, predicts_each_token=False)
            self._verdict.predictions = self._predict(language, feeds, text)
        self._progress("Running both models", 0, 0)
        feeds = self._with_real_cache(feeds)
        self._compare(self._runs[0](feeds), feeds, None)
        for case, other in (*self._other_branches(feeds), *self._with_padding()):
            try:
                expected = self._runs[0](other)
            except GlufuseError as error:
                self._verdict.warnings.append(f"nothing is compared {case}: {error}")
            else:
                self._compare(expected, other, case)
        phases = self._verdict.predictions.phases if self._verdict.predictions else {}
        for name, phase in phases.items():
            limit, worst = self._limit_of(LOGITS), phase.logit_error
            self._note(OutputDifference(LOGITS, worst, limit, worst <= limit, f"in {name}"))
        self._verdict.outputs = list(self._worst.values())
        return self._verdict

    def _predict(self, language: Language, feeds: Feeds, text: str | None) -> Predictions | None:
        context = language.first_rows(language.context(feeds))
        comparer = PredictionComparer(language, self._runs, context, self._progress)
        if text is not None:
            paths = self._pair.a.path, self._pair.b.path
            tokens = texts.encode(text, paths, language.tokens.table_size)
            if len(tokens) > texts.MAX_TOKENS:
                self._verdict.warnings.append(f"only the first {texts.MAX_TOKENS} tokens count")
            return comparer.compare(tokens[: texts.MAX_TOKENS], with_perplexity=True)
        given = self._pair.given.get(language.tokens.name)
        prompt = given[0].tolist() if given is not None and given.size else [_FIRST_TOKEN]
        try:
            tokens = comparer.generate(prompt, self._inputs.seed)
        except GlufuseError as error:
            self._verdict.warnings.append(f"no predictions are compared: {error}")
            return None
        return comparer.compare(tokens, with_perplexity=False)

    def _with_real_cache(self, feeds: Feeds) -> Feeds:
        """Returns the inputs with a cache that is filled by running the first model, if possible.

        On a random cache a language model is chaotic, and magnifies any rounding.
        """
        language, given = self._pair.a.language, self._pair.given
        if not language or not language.caches or language.caches[0].name in given:
            return feeds
        past, tokens = feeds[language.caches[0].name].shape[-2], feeds[language.tokens.name]
        if not past or not tokens.size:
            return feeds
        decoder = DecodeState(language, self._runs[0], language.context(feeds))
        with contextlib.suppress(GlufuseError):  # the model may not take an empty cache
            decoder.read(np.resize(tokens[:, ::-1], (len(tokens), past)))
            return feeds | decoder.state | given
        return feeds

    def _other_branches(self, feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
        """Yields inputs that take the other branch of each switch, each with a description."""
        for switch in self._inputs.with_role(Role.SWITCH):
            if switch.name not in self._pair.given:
                flipped = {switch.name: np.array(~feeds[switch.name])}
                yield f"with {switch.name} false", feeds | flipped
        for switch in self._inputs.with_role(Role.CACHE_SWITCH):
            is_cached = not feeds[switch.name].all()
            kept = {name: x for name, x in self._pair.given.items() if not self._spans_cache(name)}
            kept[switch.name] = np.array(~feeds[switch.name])
            other = self._inputs.make(kept, past=DEFAULT_SIZE if is_cached else 0)
            yield (
                f"with {switch.name} {str(is_cached).lower()}",
                self._with_real_cache(other) | kept,
            )

    def _with_padding(self) -> Iterator[tuple[str, Feeds]]:
        """Yields a prompt that ends in padding, if the models may differ on its last token."""
        _, mask = token_inputs([x.name for x in self._inputs.needed])
        if self._is_cut and mask:
            feeds = self._inputs.make({}, past=0)
            feeds[mask][0, 1 + feeds[mask].shape[1] // 2 :] = 0
            yield "with padding", feeds

    def _spans_cache(self, name: str) -> bool:
        return self._inputs.by_name[name].role in (Role.CACHE, Role.MASK) or "position" in name

    def _limit_of(self, output: str) -> float:
        is_judged = self._verdict.predictions and (output == LOGITS or "present" in output)
        is_quantized = self._is_default and self._limit == INT8_TOLERANCE
        return _GROSS_TOLERANCE if is_judged and is_quantized else self._limit

    def _compare(self, expected: dict[str, object], feeds: Feeds, case: str | None) -> None:
        actual = self._runs[1](feeds)
        for name in self._pair.a.outputs:
            wanted = expected[name]
            is_exact = isinstance(wanted, np.ndarray) and wanted.dtype.kind != "f"
            limit = 0.0 if is_exact and self._is_default else self._limit_of(name)
            found = difference(name, actual[name], wanted, limit)
            self._note(replace(found, note=" ".join(filter(None, [found.note, case])) or None))

    def _note(self, found: OutputDifference) -> None:
        """Keeps the worst difference that has been found for each output."""
        both = self._worst.get(found.name, found), found
        self._worst[found.name] = max(both, key=lambda own: (not own.passed, own.error))

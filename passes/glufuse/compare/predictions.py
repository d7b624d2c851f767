"""Whether two language models predict alike, in prefill and in cached decode."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from glufuse.compare.differences import relative_error
from glufuse.compare.inputs import Feeds
from glufuse.compare.language import DecodeState, Language, Run
from glufuse.errors import GlufuseError
from glufuse.graph.shapes.known import Array
from glufuse.progress import Progress

_GENERATED_TOKENS, _DECODED_TOKENS, _WINDOW = 128, 32, 256
# Without a cache, each token takes a run of all those before it.
_UNCACHED_TOKENS = 48
_MAX_SHORT_PROMPT = 24
# In a short text the top choices may all be close, so two disagreements are forgiven.
_MIN_AGREEMENT, _FORGIVEN_TOKENS = 0.75, 2
# KL(A, B) may be at most this share of KL(A, uniform). That suits both a trained model, where the
# latter is about 8, and one whose logits are all small.
_MAX_DIVERGENCE = 0.0025
# It may also be this many times the divergence of A from itself, with its inputs moved. From this
# share of KL(A, uniform) on, such a limit would let faults pass.
_OWN_DIVERGENCE_FACTOR, _MAX_JUDGED_DIVERGENCE = 4, 0.05


@dataclass
class Tally:
    """Sums over the tokens of one phase."""

    tokens: int = 0
    agreements: int = 0
    divergence: float = 0.0
    confidence: float = 0.0  # KL(A, uniform)
    logit_error: float = 0.0  # the largest relative error of the logits
    predicted: int = 0  # the tokens whose successor is known
    losses: list[float] = field(default_factory=lambda: [0.0, 0.0])

    def add(self, expected: Array, actual: Array, following: Sequence[int]) -> None:
        if actual.shape != expected.shape:
            raise GlufuseError(f"the logits have the shapes {expected.shape} and {actual.shape}")
        self.logit_error = max(self.logit_error, relative_error(actual, expected))
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            a, b = map(_log_softmax, pair)
            self.tokens += 1
            self.agreements += int(a.argmax() == b.argmax())
            possible = a != -np.inf
            weights = np.exp(a[possible])
            self.divergence += float(weights @ (a[possible] - b[possible]))
            self.confidence += float(weights @ a[possible]) + math.log(len(a))
            if index < len(following) and following[index] < len(a):
                self.predicted += 1
                self.losses[0] -= float(a[following[index]])
                self.losses[1] -= float(b[following[index]])


@dataclass(frozen=True)
class Phase:
    tokens: int
    top1_agreement: float
    kl_divergence: float  # KL(A, B), in nats for each token
    kl_limit: float
    logit_error: float
    passed: bool
    kl_from_uniform: float
    is_judged: bool = True  # False if it passes only by a limit that means nothing
    # How far A's logits move with the last place of its inputs. It is measured only if B fails.
    own_logit_error: float = 0.0

    @classmethod
    def of(cls, tally: Tally) -> Phase:
        agreement, divergence = tally.agreements / tally.tokens, tally.divergence / tally.tokens
        divergence = math.inf if math.isnan(divergence) else max(divergence, 0)
        limit = _MAX_DIVERGENCE * tally.confidence / tally.tokens + 1e-9
        passed = _agrees(tally.tokens, agreement) and divergence <= limit
        return cls(
            tally.tokens,
            agreement,
            divergence,
            limit,
            tally.logit_error,
            passed,
            tally.confidence / tally.tokens,
        )

    def allowing(self, own: Collection[Phase]) -> Phase:
        """Widens the limits by how far A lies from itself, with its inputs moved.

        All phases count, since a rare event such as another choice of expert may occur in any.
        """
        limit = max(self.kl_limit, *(_OWN_DIVERGENCE_FACTOR * x.kl_divergence for x in own))
        agrees = _agrees(self.tokens, self.top1_agreement, min(x.top1_agreement for x in own))
        widened = replace(
            self, own_logit_error=max(self.own_logit_error, *(x.logit_error for x in own))
        )
        if self.passed:
            return widened
        passed = agrees and self.kl_divergence <= limit
        is_judged = not passed or limit < _MAX_JUDGED_DIVERGENCE * self.kl_from_uniform
        return replace(widened, kl_limit=limit, passed=passed, is_judged=is_judged)


def _agrees(tokens: int, agreement: float, own_agreement: float = 1) -> bool:
    return round(agreement * tokens) + _FORGIVEN_TOKENS >= _MIN_AGREEMENT * own_agreement * tokens


@dataclass(frozen=True)
class Predictions:
    phases: dict[str, Phase]
    perplexities: tuple[float, ...]  # those of A and B if the text is the user's, or else empty

    def allowing(self, own: Predictions) -> Predictions:
        phases = {name: phase.allowing(own.phases.values()) for name, phase in self.phases.items()}
        return replace(self, phases=phases)

    def mean(self, measure: str) -> float:
        phases = self.phases.values()
        total: float = sum(getattr(phase, measure) * phase.tokens for phase in phases)
        return total / sum(phase.tokens for phase in phases)


def _log_softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = logits.astype(np.float64) - float(logits.max())
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))


class PredictionComparer:
    def __init__(
        self, language: Language, runs: Sequence[Run], context: Feeds, progress: Progress
    ) -> None:
        self._language, self._runs = language, runs
        self._context, self._progress = context, progress
        batch = (language.tokens.dims or ())[0]
        self._batch = batch if isinstance(batch, int) else 1

    def generate(self, prompt: list[int], seed: int) -> list[int]:
        """Continues the prompt by sampling from the first model, and returns the whole text.

        A greedy text would soon repeat itself, and then be too easy to predict.
        """
        count = _GENERATED_TOKENS if self._language.caches else _UNCACHED_TOKENS
        text, random = prompt[: count // 2], np.random.default_rng(seed)
        state = DecodeState(self._language, self._runs[0], self._context)
        logits = self._read(state, text)[-1, : self._language.tokens.table_size]
        while len(text) < count:
            self._progress("Generating", len(text), count)
            token = int(np.argmax(logits.astype(np.float64) + random.gumbel(size=len(logits))))
            try:
                logits = self._read(state, [token])[-1, : len(logits)]
            except GlufuseError:
                if len(text) < 2:
                    raise
                break  # the model has no more positions
            text.append(token)
        return text

    def compare(self, text: list[int], *, with_perplexity: bool) -> Predictions:
        tallies = {"prefill": Tally(), "decode": Tally()}
        window = self._longest_window(text)
        for start in range(0, len(text), window):
            part = text[start : start + window]
            states = [DecodeState(self._language, run, self._context) for run in self._runs]
            for begin, end in self._steps(len(part), is_first=start == 0, of_all=with_perplexity):
                self._progress("Comparing predictions", start + begin, len(text))
                expected, actual = (self._read(state, part[begin:end]) for state in states)
                following = text[start + end - len(expected) + 1 : start + end + 1]
                is_cached = begin > 0 and self._language.caches
                tallies["decode" if is_cached else "prefill"].add(expected, actual, following)
        if not self._language.predicts_each_token and not self._language.takes_one_token:
            self._add_short_prompts(text[:window], tallies["prefill"])
        phases = {name: Phase.of(tally) for name, tally in tallies.items() if tally.tokens}
        if not with_perplexity:
            return Predictions(phases, ())
        predicted = sum(tally.predicted for tally in tallies.values())
        losses = np.sum([tally.losses for tally in tallies.values()], axis=0)
        with np.errstate(all="ignore"):
            return Predictions(phases, tuple(np.exp(losses / predicted).tolist()))

    def _add_short_prompts(self, text: list[int], tally: Tally) -> None:
        """Reads several starts of the text, since one prediction would be too few to judge."""
        for length in range(2, min(len(text), _MAX_SHORT_PROMPT) + 1):
            states = (DecodeState(self._language, run, self._context) for run in self._runs)
            expected, actual = (self._read(state, text[:length]) for state in states)
            tally.add(expected, actual, ())

    def _read(self, state: DecodeState, tokens: list[int]) -> Array:
        return state.read(np.tile(tokens, (self._batch, 1)))

    def _longest_window(self, text: list[int]) -> int:
        """Returns how many tokens to read as one text, halving that until the first model runs.

        A model does not say how many positions it has.
        """
        window = min(_WINDOW, len(text))
        while window > 2:
            try:
                self._read(DecodeState(self._language, self._runs[0], self._context), text[:window])
            except GlufuseError:
                window //= 2
            else:
                break
        return window

    def _steps(self, count: int, *, is_first: bool, of_all: bool) -> Iterator[tuple[int, int]]:
        """Yields the range of tokens for each run: a prompt, and then one token at a time."""
        language = self._language
        decoded = min(_DECODED_TOKENS, count // 2) if is_first and language.caches else 0
        if language.takes_one_token or (of_all and not language.predicts_each_token):
            decoded = count - 1
        yield 0, count - decoded
        yield from ((index, index + 1) for index in range(count - decoded, count))

"""Which of two whole models is faster, and what each takes to load."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from glufuse import library
from glufuse.compare import padding, timing
from glufuse.compare.footprints import Footprint, footprint
from glufuse.compare.inputs import Feeds
from glufuse.compare.language import Language
from glufuse.compare.model_inputs import PAST_ROLES, Role
from glufuse.compare.pairs import Opened, Pair
from glufuse.errors import GlufuseError
from glufuse.folders import advice, genai
from glufuse.progress import Progress

_CONTEXT, _PROMPT = 64, 128
_USUAL_PADDING = 0.5

Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Throughput:
    tokens: int  # the new tokens of each sequence in one run
    cached_tokens: int
    a_tokens_per_second: float
    b_tokens_per_second: float
    timing: timing.Comparison
    shapes: Shapes


@dataclass(frozen=True)
class Measurement:
    timing: timing.Comparison
    shapes: Shapes
    padding: float  # the share of the tokens that the attention mask hides
    phases: dict[str, Throughput]  # decode and prefill, if the model is a decoder
    footprints: list[Footprint]
    threads: int
    instruction_set: str
    warnings: list[str]


def bench(
    pair: Pair, threads: int, seconds: float, padded_share: float | None, progress: Progress
) -> Measurement:
    progress("Loading", 0, 0)
    language, feeds = pair.a.language, _feeds(pair, padded_share)
    runs = [model.open(threads) for model in (pair.a, pair.b)]
    lengths = _phase_lengths(language, pair.given) if language and language.caches else {}
    seconds /= 1 + len(lengths)
    a, b = (functools.partial(run, feeds) for run in runs)
    comparison, phases, warnings = timing.compare(a, b, seconds, progress), {}, []
    config = genai.config_of(pair.b.path)
    if pair.b.is_fused and config and not config.has_library:
        warnings.append(f"genai will not get B's speed: {advice.for_file(pair.b.path, None)}")
    if pair.a.why_no_language or (language and not lengths):
        warnings.append(
            f"decode is not timed: {pair.a.why_no_language or 'the model has no cache'}"
        )
    for name, (length, past) in lengths.items():
        assert language is not None
        try:
            own = _feeds_that_fit(language, runs[0], language.context(feeds), length, past)
        except GlufuseError as error:
            warnings.append(f"{name} is not timed: {error}")
        else:
            phases[name] = _throughput(language, runs, own, seconds, progress)
    del a, b, runs
    progress("Measuring memory", 0, 0)
    sizes = [footprint(model.path, feeds, threads) for model in (pair.a, pair.b)]
    setting = library.threads_used(threads), library.instruction_set()
    share = padding.share_of(feeds, pair.mask)
    return Measurement(comparison, _shapes(feeds), share, phases, sizes, *setting, warnings)


def _feeds(pair: Pair, padded_share: float | None) -> Feeds:
    inputs, mask = pair.a.inputs, pair.mask
    if padded_share and mask is None:
        raise GlufuseError(f"--padding needs an attention mask, and '{pair.a.path}' takes none")
    if padded_share and mask in pair.given:
        raise GlufuseError(f"--padding would replace the '{mask}' of the given inputs")
    if padded_share is None and pair.is_unpadded:
        padded_share = _USUAL_PADDING
    if not padded_share or mask is None or mask in pair.given:
        return inputs.make(pair.given)
    return padding.padded_batch(inputs, pair.given, mask, padded_share)


def _phase_lengths(language: Language, given: Feeds) -> dict[str, tuple[int, int]]:
    """Returns the numbers of new and of cached tokens with which to time each phase.

    The user's sizes, if any, choose the cache's length in decode and the prompt's in prefill.
    """
    tokens = given.get(language.tokens.name)
    length = language.inputs.stated(Role.TOKENS) if tokens is None else tokens.shape[1]
    past = language.inputs.stated(Role.CACHE)
    if language.caches[0].name in given:
        past = language.inputs.cached_tokens(given)
    lengths = {"decode": (1, past or _CONTEXT)}
    if not language.takes_one_token and (
        language.predicts_each_token or not _needs_first_decoder(language)
    ):
        lengths["prefill"] = (length if length and length > 1 else _PROMPT), 0
    return lengths


def _needs_first_decoder(language: Language) -> bool:
    """Whether another model has to run the first tokens, and give this one its encoder cache."""
    return any(not cache.present for cache in language.inputs.with_role(Role.ENCODER_CACHE))


def _feeds_that_fit(
    language: Language, run: Opened, context: Feeds, length: int, past: int
) -> Feeds:
    """Returns inputs for `length` new and `past` cached tokens, halving both until they run.

    A model does not say how many positions it has.
    """
    while True:
        feeds = language.inputs.make(context, length=length, past=past)
        try:
            run(feeds)
        except GlufuseError:
            if length + past <= 2:
                raise
            length, past = max(length // 2, 1), past // 2
        else:
            return feeds


def _throughput(
    language: Language, runs: Sequence[Opened], feeds: Feeds, seconds: float, progress: Progress
) -> Throughput:
    batch, length = feeds[language.tokens.name].shape
    past = language.inputs.cached_tokens(feeds)
    bound = []
    for run in runs:
        caches = run.model.inputs.with_role(*PAST_ROLES)
        shared = {cache.name: cache.present or "" for cache in caches if cache.is_in_place}
        lengths = {cache.name: past + length for cache in caches if cache.role is Role.CACHE}
        with run.model.running():
            bound.append(bound_runner(run.session, feeds, shared, lengths))
            bound[-1]()
    found = timing.compare(bound[0], bound[1], seconds, progress)
    rates = (batch * length / run_seconds for run_seconds in (found.a_seconds, found.b_seconds))
    return Throughput(length, past, next(rates), next(rates), found, _shapes(feeds))


def bound_runner(
    session: Any, feeds: Feeds, shared: dict[str, str], lengths: dict[str, int]
) -> Callable[[], object]:
    """Returns a function that runs the session, with its inputs bound as genai binds them.

    `shared` maps each cache input to the output that shares its buffer. `lengths` has the number of
    positions in the buffer of each cache that grows.
    """
    binding, buffers = session.io_binding(), {}
    for name, array in feeds.items():
        if name in shared:
            padded = array
            if name in lengths:
                padded = np.pad(
                    array, [(0, 0), (0, 0), (0, lengths[name] - array.shape[2]), (0, 0)]
                )
            # The buffer comes from ONNX Runtime's allocator, as genai's do. Those of numpy do not
            # start on a cache line.
            buffers[name] = ort.OrtValue.ortvalue_from_shape_and_type(padded.shape, padded.dtype)
            buffers[name].update_inplace(padded)
            binding.bind_ortvalue_output(shared[name], buffers[name])
        else:
            buffers[name] = library.ort_value(array)
        binding.bind_ortvalue_input(name, buffers[name])
    for output in session.get_outputs():
        if output.name not in shared.values():
            binding.bind_output(output.name)

    def run(kept: object = buffers) -> None:  # a binding does not keep its buffers alive
        session.run_with_iobinding(binding)

    return run


def _shapes(feeds: Feeds) -> Shapes:
    return {name: list(array.shape) for name, array in feeds.items()}

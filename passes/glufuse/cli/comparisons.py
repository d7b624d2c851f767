"""What `verify` and `bench` print as text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from glufuse.compare.bench import Measurement, Shapes
from glufuse.compare.pairs import Pair
from glufuse.compare.predictions import Predictions
from glufuse.compare.verify import Verdict
from glufuse.report.text import table

_MAX_PASSING_OUTPUTS = 8

_Result = TypeVar("_Result")


def each_model(
    results: Mapping[str, _Result], lines: Callable[[_Result], Iterator[str]]
) -> Iterator[str]:
    for name, result in results.items():
        if len(results) > 1:
            yield f"{name}:"
        yield from lines(result)
        if len(results) > 1:
            yield ""


def verify_lines(verdicts: Mapping[str, Verdict]) -> Iterator[str]:
    yield from each_model(verdicts, _verdict_lines)
    if len(verdicts) > 1:
        failed = [name for name, verdict in verdicts.items() if not verdict.passed]
        if failed:
            yield f"These differ: {', '.join(failed)}"
        elif all(output.is_judged for own in verdicts.values() for output in own.outputs):
            yield f"All {len(verdicts)} pairs agree."
        else:
            yield "No pair differs in the outputs that can be judged."


def _verdict_lines(verdict: Verdict) -> Iterator[str]:
    if verdict.predictions:
        yield from _prediction_lines(verdict.predictions, verdict.predictions_count)
        yield ""
    failed = [output for output in verdict.outputs if not output.passed]
    passed = [output for output in verdict.outputs if output.passed and output.is_judged]
    unjudged = [output for output in verdict.outputs if not output.is_judged]
    rows = []
    for own in failed + unjudged + passed[:_MAX_PASSING_OUTPUTS]:
        result = "ok" if own.passed else f"DIFFERS {own.note or ''}"
        result += ", as A itself moves" if own.passed and own.is_widened else ""
        result = result if own.is_judged else "not judged"
        rows.append((own.name, f"{own.error:.1e}", f"{own.tolerance:.1e}", result))
    if rest := passed[_MAX_PASSING_OUTPUTS:]:
        rows.append((f"{len(rest)} more", f"{max(output.error for output in rest):.1e}", "", "ok"))
    yield from table([("Output", "Error", "Tolerance", ""), *rows])
    yield from (f"Warning: {warning}" for warning in verdict.warnings)
    if failed:
        yield f"{len(failed)} of {len(verdict.outputs)} outputs differ."
    elif unjudged and verdict.passed:
        yield "The other outputs agree." if passed else "There is nothing to judge the models by."
    else:
        yield "The models agree." if verdict.passed else "The models' predictions differ."


def _prediction_lines(found: Predictions, count: bool) -> Iterator[str]:
    rows = [("Predictions", "Tokens", "Top-1 agreement", "KL divergence", "Limit", "")]
    for name, own in found.phases.items():
        measures = f"{own.top1_agreement:.1%}", f"{own.kl_divergence:.1e}", f"{own.kl_limit:.1e}"
        result = "ok" if own.passed else "DIFFERS"
        result = result if own.is_judged else "not judged"
        rows.append((name, str(own.tokens), *measures, result if count else ""))
    yield from table(rows)
    if found.perplexities:
        yield "Perplexity: {:.3f} for A, {:.3f} for B".format(*found.perplexities)


def bench_lines(pairs: Sequence[Pair], measured: Mapping[str, Measurement]) -> Iterator[str]:
    both = {pair.name: (pair, measured[pair.name]) for pair in pairs}
    return each_model(both, lambda own: _measurement_lines(*own))


def _measurement_lines(pair: Pair, measured: Measurement) -> Iterator[str]:
    if measured.phases:
        yield from _phase_lines(measured)
        yield ""
    timing, rows = measured.timing, [("Model", "Run", "Load", "Memory")]
    sides = (f"A: {pair.a.path}", timing.a_seconds), (f"B: {pair.b.path}", timing.b_seconds)
    for (label, run), size in zip(sides, measured.footprints, strict=True):
        memory = f"{size.resident_bytes / 1e6:,.0f} MB"
        rows.append((label, f"{run * 1e3:.3f} ms", f"{size.load_seconds:.2f} s", memory))
    yield from table(rows)
    yield (
        f"B runs at {timing.speedup:.2f}x the speed of A "
        f"(middle half of {timing.rounds} rounds: {timing.low:.2f}x to {timing.high:.2f}x)."
    )
    if timing.within_noise:
        yield "The difference is within noise."
    yield f"Shapes: {_shapes(measured.shapes)}"
    if measured.padding:
        yield f"Padding: {measured.padding:.0%} of the tokens."
    yield f"Threads: {measured.threads}. Instruction set: {measured.instruction_set}."
    yield from (f"Warning: {warning}" for warning in measured.warnings)


def _phase_lines(measured: Measurement) -> Iterator[str]:
    rows = [("Tokens per second", "A", "B", "Speed-up")]
    for name, own in measured.phases.items():
        work = f"after {own.cached_tokens:,}" if own.cached_tokens else f"of {own.tokens:,}"
        ratio = f"{own.timing.speedup:.2f}x ({own.timing.low:.2f}x to {own.timing.high:.2f}x)"
        if own.timing.within_noise:
            ratio += ", within noise"
        rates = f"{own.a_tokens_per_second:,.1f}", f"{own.b_tokens_per_second:,.1f}"
        rows.append((f"{name} {work} tokens", *rates, ratio))
    yield from table(rows)
    for name, own in measured.phases.items():
        yield f"Shapes in {name}: {_shapes(own.shapes)}"


def _shapes(shapes: Shapes) -> str:
    """Formats the inputs' shapes. Inputs that differ only in a layer's number are listed once."""
    layers = (f"{re.sub(r'[.][0-9]+[.]', '.*.', name)} {shape}" for name, shape in shapes.items())
    return ", ".join(dict.fromkeys(layers)) or "no inputs"

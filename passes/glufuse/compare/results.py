"""The results of `verify` and `bench`, as the values of their JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from glufuse.compare.bench import Measurement
from glufuse.compare.timing import Comparison
from glufuse.compare.verify import Verdict


def verify_facts(verdicts: Mapping[str, Verdict]) -> dict[str, Any]:
    """Returns the JSON of `verify`.

    For several models, its top level has all their outputs and the predictions that diverge most.
    """
    models = {name: _verdict_facts(verdict) for name, verdict in verdicts.items()}
    facts = dict(max(models.values(), key=lambda own: own.get("kl_divergence", -1)))
    facts["passed"] = all(verdict.passed for verdict in verdicts.values())
    for key in ("outputs", "warnings"):
        facts[key] = [item for own in models.values() for item in own[key]]
    return facts | {"models": models}


def _verdict_facts(verdict: Verdict) -> dict[str, Any]:
    outputs = list(map(asdict, verdict.outputs))
    facts = {"passed": verdict.passed, "outputs": outputs, "warnings": verdict.warnings}
    if found := verdict.predictions:
        facts |= {measure: found.mean(measure) for measure in ("top1_agreement", "kl_divergence")}
        facts |= dict(zip(("a_perplexity", "b_perplexity"), found.perplexities, strict=False))
        facts |= {name: asdict(phase) for name, phase in found.phases.items()}
    return facts


def bench_facts(measured: Mapping[str, Measurement]) -> dict[str, Any]:
    """Returns the JSON of `bench`.

    For several models, its top level is that of the slowest decoder, or else of the slowest model.
    """
    models = {name: _measurement_facts(own) for name, own in measured.items()}
    lead = max(
        measured, key=lambda name: (len(measured[name].phases), measured[name].timing.a_seconds)
    )
    return models[lead] | {"model": lead, "models": models}


def _timing_facts(timing: Comparison) -> dict[str, Any]:
    return {**asdict(timing), "within_noise": timing.within_noise}


def _measurement_facts(measured: Measurement) -> dict[str, Any]:
    facts = _timing_facts(measured.timing)
    for prefix, footprint in zip("ab", measured.footprints, strict=True):
        facts |= {f"{prefix}_{key}": value for key, value in asdict(footprint).items()}
    for name, phase in measured.phases.items():
        facts[name] = {key: value for key, value in asdict(phase).items() if key != "timing"}
        facts[name] |= _timing_facts(phase.timing)
    keys = ("shapes", "padding", "threads", "instruction_set", "warnings")
    return facts | {key: getattr(measured, key) for key in keys}


def as_json_values(value: Any) -> Any:
    """Replaces each infinity and NaN with None, since JSON has neither."""
    if isinstance(value, Mapping):
        return {key: as_json_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_values(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Says what publish.py measures, and turns the results into tables and a chart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import chart
import genai_models
import harness
import loading
import optimizer
import perception
import precision
import quantized
import sweep
import sweep_models
import whole_models
import workers
from machine import Machine
from whole_models import MODELS

from glufuse.compare.timing import Comparison

# Both are indexed by the name of a section, and then by the name of one of its steps.
Steps = dict[str, dict[str, Callable[[], harness.Result]]]
Results = Mapping[str, Mapping[str, harness.Result]]

NAMES = ["models", "genai", "perception", "int16", "quantized", "workers", "sweep", "loading"]
NAMES += ["optimizing"]
PAGE_BLOCKS = ["machine", "models", "genai", "int16", "level0", "logits", "workers", "sweep"]
PAGE_BLOCKS += ["perception", "loading", "cache", "optimizing"]
README_BLOCKS = ["headline"]

# The choices below keep a whole run to about 30 minutes on two cores.
PUBLISHED_MODELS = [name for name in MODELS if name != "smollm2-360m-genai-int4"]
NEEDED_MODELS = [*PUBLISHED_MODELS, *genai_models.TITLES, *perception.FOLDERS]
_OPTIMIZED_MODELS = ["smollm2", "smollm2-genai-int4", "modernbert", "minilm", "yolov8n"]
_DRAWN_SHAPES = 2

# Each row of the README's table names a model, its decode workload and its other workload.
_HEADLINE = [
    ("smollm2-genai", "decode after 64", "prefill 128"),
    ("smollm2-genai-int8", "decode after 64", "prefill 128"),
    ("smollm2-genai-int4", "decode after 64", "prefill 128"),
    ("smollm2-genai-int4", "decode after 2,000", "prefill 1,024"),
    ("smollm2", "decode after 64", "prefill 128"),
    ("whisper-decoder", "decode after 64", None),
    ("minilm", None, "128 tokens"),
    ("modernbert", None, "512 tokens"),
    ("yolov8n", None, "640x640"),
    ("efficientnet-b0", None, "224x224"),
    ("resnet-50", None, "224x224"),
]


def _sweep(family: str) -> harness.Result:
    return sweep.measure(family, sweep.shapes(family, _DRAWN_SHAPES, seed=0), [harness.THREADS])


def steps(root: Path) -> Steps:
    """Returns every measurement, as a function whose result can be stored as JSON."""
    cached = {name: partial(loading.measure_cache, name, root) for name in loading.CACHED_MODELS}
    return {
        "models": {name: partial(whole_models.measure, name, root) for name in PUBLISHED_MODELS},
        "genai": {name: partial(genai_models.measure, name, root) for name in genai_models.TITLES},
        "perception": {name: partial(perception.measure, name, root) for name in perception.CASES},
        "int16": {name: partial(precision.measure, name, root) for name in precision.DIMS},
        "quantized": {
            **{name: partial(quantized.measure_level_0, name) for name in quantized.FORMATS},
            "logits": partial(quantized.measure_logits, root),
        },
        "workers": {name: partial(workers.measure, name) for name in workers.LAYERS},
        "sweep": {family: partial(_sweep, family) for family in sweep_models.FAMILIES},
        "loading": {
            loading.RELU: loading.measure_relu,
            loading.CHAIN: loading.measure_chain,
            **cached,
        },
        "optimizing": {name: partial(optimizer.measure, name, root) for name in _OPTIMIZED_MODELS},
    }


def page_blocks(results: Results, machine: Machine) -> dict[str, str]:
    return {
        "machine": f"All tables were measured on one machine: {machine}.",
        "models": whole_models.table(results["models"]),
        "genai": genai_models.table(results["genai"]),
        "perception": perception.table(results["perception"]),
        "int16": precision.table(results["int16"]),
        "level0": quantized.level_0_table(results["quantized"]),
        "logits": quantized.logits_table(results["quantized"]["logits"]),
        "workers": workers.table(results["workers"]),
        "sweep": sweep.group_table(results["sweep"]),
        "loading": loading.library_table(results["loading"]),
        "cache": loading.cache_table(results["loading"]),
        "optimizing": optimizer.table(results["optimizing"]),
    }


def readme_blocks(results: Results, machine: Machine) -> dict[str, str]:
    """Returns the README's table, which is a selection from the whole models."""
    rows = []
    for name, *workloads in _HEADLINE:
        measured, present = results["models"][name], list(filter(None, workloads))
        speedups = [f"{measured[w]['timing']['speedup']:.2f}x" if w else "" for w in workloads]
        first = measured[present[0]]
        memory = f"{first['fused_bytes'] / first['stock_bytes']:.0%}"
        rows.append([MODELS[name].title, "; ".join(present), *speedups, memory])
    table = harness.table(["Model", "Workload", "Decode", "Prefill or encode", "Memory"], rows)
    caption = f"Measured on {machine}.\nMemory is a share of stock's, in each row's first workload."
    return {"headline": f"{table}\n\n{caption}"}


def draw_chart(results: Results, machine: Machine) -> str:
    bars = {}
    for name, workloads in results["models"].items():
        for workload, result in workloads.items():
            bars[f"{MODELS[name].title}: {workload}"] = Comparison(**result["timing"])
    return chart.draw(bars, str(machine).replace("`", ""))

"""Generated graphs keep their results: with the library, without it, and restored.

The reference is ONNX Runtime without optimizations. GLUFUSE_TEST_GRAPHS sets how many graphs run.
"""

import os
import re

import numpy as np
import onnx
import pytest
from support import models
from support.generator import generate

import glufuse
from glufuse import library
from glufuse.families import FAMILIES
from glufuse.families.activation import table

COUNT, BATCH = int(os.environ.get("GLUFUSE_TEST_GRAPHS", "200")), 20
ROWS = (1, 3, 14)
TOLERANCE = {"float64": 2e-5, "float32": 2e-5, "float16": 8e-3, "bfloat16": 4e-2}
# Our kernels and ONNX Runtime's round activations to 8 bits at other places.
QUANTIZED_TOLERANCE = 0.1
INT16_TOLERANCE = 2e-3
OUTLIERS = (np.nan, np.inf, -np.inf, 3e4, -1e20)


def tolerance(plan):
    least = QUANTIZED_TOLERANCE if plan.quantizes else INT16_TOLERANCE if plan.precision else 0
    return max(least, TOLERANCE[plan.dtype])


def results_or_none(model, cases, **settings):
    try:
        run = models.runner(model, plugin=False, threads=1, **settings)
    except Exception:
        return [None] * len(cases)
    results = []
    for feeds in cases:
        try:
            results.append(run(feeds))
        except Exception:
            results.append(None)
    return results


def largest(array):
    return float(np.abs(array.astype(np.float64)).max(initial=0))


def allowances(graph, expected, nudged):
    """A chain magnifies each rounding, as it does a nudge of its input. None takes any result."""
    share = tolerance(graph.plan)
    allowed = []
    for info, wanted, moved in zip(graph.model.graph.output, expected, nudged, strict=True):
        if wanted.dtype.kind == "i":
            allowed.append(0)
        elif not np.isfinite(largest(wanted) + largest(moved)):
            assert info.doc_string == "may overflow" or graph.plan.dtype == "float16"
            allowed.append(None)
        else:
            allowed.append(
                share * max(largest(wanted), 0.1)
                + largest(moved.astype(float) - wanted.astype(float))
            )
    return allowed


def nudge(graph, feeds):
    share = tolerance(graph.plan)
    x = feeds["rows"].astype(float)
    x *= 1 + share * np.random.default_rng(0).choice([-1, 1], x.shape)
    return feeds | {"rows": x.astype(graph.plan.dtype)}


def agrees(actual, expected, allowed):
    for got, wanted, limit in zip(actual, expected, allowed, strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return False
        if limit is not None and not largest(got.astype(float) - wanted.astype(float)) <= limit:
            return False
    return True


def check_outliers(graph, fused, feeds, expected, allowed):
    """An outlier moves no result that it leaves alone in the original. Returns their number."""
    cases = [graph.spoiled(feeds, value) for value in OUTLIERS]
    results = results_or_none(graph.model, cases, optimized=False)
    if any(result is None for result in results):
        return 0
    run, count = models.runner(fused, plugin=True, threads=1, optimized=False), 0
    actual = [run(spoiled) for spoiled in cases]
    for index, (wanted, limit) in enumerate(zip(expected, allowed, strict=True)):
        is_untouched = np.all([result[index] == wanted for result in results], axis=0)
        if wanted.ndim > 1:  # by whole rows or pixels, since one value may only have saturated
            is_untouched &= is_untouched.all(axis=1, keepdims=True)
        for value, spoiled, outputs in zip(OUTLIERS, cases, actual, strict=True):
            # ONNX Runtime rounds a NaN to 8 bits as if it were a number. We pass it on.
            is_swallowed = graph.plan.quantizes and not np.isfinite(largest(spoiled["rows"]))
            if limit is None or is_swallowed:
                continue
            moved = (outputs[index].astype(float) - wanted.astype(float))[is_untouched]
            assert largest(moved) <= limit, f"output {index}, with {value} in the input"
            count += moved.size
    return count


def optimize_and_restore(graph, seed, folder):
    source, fused, again, back = (
        folder / f"{name}.onnx" for name in ("in", "fused", "again", "back")
    )
    onnx.save(graph.model, source)
    options = {"everywhere": seed % 4 > 0, "skip": ["MLP"] if seed % 7 == 0 else []}
    options["precision"] = graph.plan.precision
    assert not glufuse.optimize(source, fused, **options).warnings
    glufuse.optimize(fused, again, **options)
    assert again.read_bytes() == fused.read_bytes()
    glufuse.restore(fused, back)
    return onnx.load(fused), onnx.load(back)


def try_graph(seed, folder):
    """Returns at how many input sizes it was compared, and whether also beside outliers."""
    graph = generate(seed)
    cases = [graph.feeds(rows) for rows in ROWS]
    results = results_or_none(
        graph.model, cases + [nudge(graph, feeds) for feeds in cases], optimized=False
    )
    stock = results_or_none(graph.model, cases)
    fused, restored = optimize_and_restore(graph, seed, folder)
    checks = {False: [], True: []}
    for feeds, expected, nudged, optimized in zip(
        cases, results, results[len(cases) :], stock, strict=False
    ):
        if expected is not None:
            check = feeds, expected, allowances(graph, expected, nudged)
            checks[False].append(check)
            # ONNX Runtime's optimizations trust a stale shape in the original, too.
            if optimized is not None and agrees(optimized, *check[1:]):
                checks[True].append(check)
    forms = {"kernels": (fused, True), "fallback": (fused, False), "restored": (restored, False)}
    for optimized, chosen in checks.items():
        for name, (model, plugin) in forms.items() if chosen else ():
            run = models.runner(model, plugin=plugin, threads=1, optimized=optimized)
            for feeds, *wanted in chosen:
                assert agrees(run(feeds), *wanted), (
                    f"{name}, {optimized=}, {len(feeds['rows'])} rows"
                )
    # We do not repeat a stale size that ONNX Runtime reports.
    if checks[True] and not graph.plan.has_stale_sizes:
        models.assert_shapes_reported(graph.model, fused)
    untouched = check_outliers(graph, fused, *checks[False][-1]) if checks[False] else 0
    return len(checks[False]), untouched > 0


@pytest.mark.skipif(library.library_narrows_float16(), reason="needs ONNX Runtime 1.23")
@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_generated_graphs(first, tmp_path):
    counts = []
    for seed in range(first, first + BATCH):
        try:
            counts.append(try_graph(seed, tmp_path))
        except Exception as error:
            error.add_note(f"in graph {seed}")
            raise
    compared, with_outliers = np.sum(counts, axis=0)
    print(f"compared {compared} of {BATCH * len(ROWS)}, and {with_outliers} graphs with outliers")
    assert with_outliers >= 0.3 * BATCH
    assert compared >= 0.7 * BATCH * len(ROWS)


def test_the_graphs_hold_every_kind_in_every_type():
    missing = {*FAMILIES.kinds, *models.FLOATS, "Packed", "Clamped", "Half"}
    missing |= {"Q", "QZ", "QF", "DQ", "I16", "4-bit", "8-bit"}
    missing |= {"GatedMLP", "Linear2", "Linear3", "Embedding", "TiedEmbedding"}
    missing |= {
        "CachedAttention",
        "GroupQueryAttention",
        "Convolution3",
        "MaxPooling",
        "CausalConv",
    }
    missing |= {row.name.encode() for row in table.ACTIVATIONS}
    for graph in map(generate, range(200)):
        fused, report = models.fuse(graph.model, precision=graph.plan.precision)
        for site in report.sites:
            missing -= {site.kind, site.dtype, (site.weights or "")[:5]}
        for node in models.fused_nodes(fused):
            name = models.label(node, fused)
            missing -= set(re.split("(Packed|Clamped|D?Q(?!uery)[ZF]?|I16|Half)", name))
            missing -= {models.attributes(node).get("activation")}
        if not missing:
            break
    assert not missing

"""What the commands print. It is all plain text, since names from a model appear in it."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.console
import rich.progress

from glufuse import tiling
from glufuse.errors import plain
from glufuse.report import Progress, Report, silent
from glufuse.runtime.compare import Footprint, OutputDifference
from glufuse.runtime.timing import Comparison

_MOST_NAMES = 3
_MOST_PASSING_OUTPUTS = 8


def show(as_json: bool, facts: Mapping[str, Any], lines: Iterable[str]) -> None:
    print(json.dumps(_finite(facts), indent=2) if as_json else "\n".join(map(plain, lines)))


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield silent
        return
    columns = (rich.progress.TextColumn("{task.description}"), rich.progress.BarColumn())
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        tasks: dict[str, rich.progress.TaskID] = {}

        def advance(step: str, done: int, total: int) -> None:
            if step not in tasks:
                while tasks:
                    bar.remove_task(tasks.popitem()[1])
                tasks[step] = bar.add_task(step, total=total or None)
            bar.update(tasks[step], completed=done)

        yield advance


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def report_lines(report: Report) -> Iterator[str]:
    groups = Counter(
        (
            site.kind,
            site.op,
            site.dtype,
            f"{site.tile:,}",
            f"{site.workspace_bytes:,} B"
            + (
                f" + {site.shared_workspace_bytes:,} B shared"
                if site.shared_workspace_bytes
                else ""
            ),
            site.weights or "",
        )
        for site in report.sites
    )
    if groups:
        weights = "Weights" if any(site.weights for site in report.sites) else ""
        header = ("Sites", "Kind", "Op", "Type", "Tile", "Workspace", weights)
        yield from _table([header, *((str(count), *group) for group, count in groups.items())])
        for kind, note in dict.fromkeys((s.kind, s.note) for s in report.sites if s.note):
            yield f"{kind}: {note}"
    else:
        yield "Nothing to fuse."
    yield f"Nodes: {report.nodes_before:,} -> {report.nodes_after:,}, planned for {report.target}"
    if report.checks:
        checks = "1 check" if report.checks == 1 else f"{report.checks} checks"
        yield f"Worst error in {checks}: {report.worst_error:.1e} of the largest result"
    if report.precision:
        moved = f"by up to {report.rounding_error:.1e} of a site's largest"
        yield f"With precision {report.precision}, results change: the check saw them move {moved}"
    elif report.rounding_error is not None:
        yield f"Rounding moved a site's results by {report.rounding_error:.1e} of the largest"
    if report.cpu_class:
        yield f"Runs only on this class of CPU: {report.cpu_class}"
    left: dict[tuple[str, str], list[str]] = defaultdict(list)
    for near in report.left_alone:
        left[near.kind, near.reason].append(near.output)
    for (kind, reason), names in left.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        yield f"Left alone: {kind} at {', '.join(names[:_MOST_NAMES])}{more}: {reason}"
    yield from (f"Warning: {warning}" for warning in report.warnings)


def workspace_lines(title: str, bounds: tiling.Bounds, plan: tiling.Plan) -> Iterator[str]:
    yield title
    yield from _table(
        [
            ("min", f"{bounds.min} bytes"),
            ("max", f"{bounds.max} bytes"),
            ("workspace", f"{plan.workspace_bytes} bytes"),
            ("tile", f"{plan.tile} {plan.unit}"),
            ("full tiles", str(plan.full_tiles)),
            ("tail", f"{plan.tail} {plan.unit}"),
            *((name, str(value)) for name, value in plan.attributes.items()),
            *([("note", plan.note)] if plan.note else []),
        ]
    )


def verify_lines(outputs: Sequence[OutputDifference]) -> Iterator[str]:
    failed = [output for output in outputs if not output.passed]
    passed = [output for output in outputs if output.passed]
    shown = failed + passed[:_MOST_PASSING_OUTPUTS]
    rows = [
        (o.name, f"{o.error:.1e}", f"{o.tolerance:.1e}", "ok" if o.passed else "DIFFERS")
        for o in shown
    ]
    if rest := passed[_MOST_PASSING_OUTPUTS:]:
        rows.append((f"{len(rest)} more", f"{max(output.error for output in rest):.1e}", "", "ok"))
    yield from _table([("Output", "Error", "Tolerance", ""), *rows])
    yield f"{len(failed)} of {len(outputs)} outputs differ." if failed else "The models agree."


def bench_lines(
    paths: Sequence[Path], timing: Comparison, footprints: Sequence[Footprint]
) -> Iterator[str]:
    measured = zip("AB", paths, (timing.a_seconds, timing.b_seconds), footprints, strict=True)
    rows = [
        (
            f"{label}: {path}",
            f"{run * 1e3:.3f} ms",
            f"{size.load_seconds:.2f} s",
            f"{size.resident_bytes / 1e6:,.0f} MB",
        )
        for label, path, run, size in measured
    ]
    yield from _table([("Model", "Run", "Load", "Memory"), *rows])
    yield (
        f"B runs at {timing.speedup:.2f}x the speed of A "
        f"(middle half of {timing.rounds} rounds: {timing.low:.2f}x to {timing.high:.2f}x)."
    )
    if timing.within_noise:
        yield "The difference is within noise."

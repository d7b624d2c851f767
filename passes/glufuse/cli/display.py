"""What the commands print. It is all plain text, since names from a model appear in it."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import rich.console
import rich.progress

from glufuse import tiling
from glufuse.compare.results import as_json_values
from glufuse.errors import plain
from glufuse.progress import Progress, silent
from glufuse.report.text import table


def show(as_json: bool, facts: Mapping[str, Any], lines: Iterable[str]) -> None:
    print(json.dumps(as_json_values(facts), indent=2) if as_json else "\n".join(map(plain, lines)))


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


def workspace_lines(title: str, bounds: tiling.Bounds, plan: tiling.Plan) -> Iterator[str]:
    yield title
    rows = [
        ("min", f"{bounds.min} bytes"),
        ("max", f"{bounds.max} bytes"),
        ("workspace", f"{plan.workspace_bytes} bytes"),
        ("tile", f"{plan.tile} {plan.unit}"),
        ("full tiles", str(plan.full_tiles)),
        ("tail", f"{plan.tail} {plan.unit}"),
    ]
    rows += [(name, str(value)) for name, value in plan.attributes.items()]
    if plan.note:
        rows.append(("note", plan.note))
    yield from table(rows)

"""The commands and their flags."""

from __future__ import annotations

import importlib.metadata
import sys
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer

from glufuse import api, tiling
from glufuse.cli import comparisons, display
from glufuse.cli.processes import become
from glufuse.compare import results
from glufuse.compare.api import bench_pairs, verify_pairs
from glufuse.errors import GlufuseError
from glufuse.families import FAMILIES
from glufuse.library import copy_library, library_path
from glufuse.session import installing

_SHAPE_HELP = " ".join(
    f"For {kind}: {','.join(axes)}."
    for family in FAMILIES
    for kind, axes in family.shape_axes.items()
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[
    Path, typer.Argument(metavar="IN", help="An ONNX model, or a folder.", readable=False)
]
Destination = Annotated[
    Path,
    typer.Argument(metavar="OUT", help="The file or folder to write; may be IN.", readable=False),
]
First = Annotated[
    Path, typer.Argument(metavar="A", help="The original model or folder.", readable=False)
]
Second = Annotated[Path, typer.Argument(metavar="B", help="The one to compare.", readable=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Everywhere = Annotated[bool, typer.Option("--everywhere", help="Also fuse where it may not pay.")]
Skip = Annotated[
    list[str] | None,
    typer.Option(metavar="KIND", help="Leave a kind alone, such as MLP. Repeatable."),
]
Target = Annotated[str, typer.Option(help="cpu, ascend910b, ascend310p or ascend950.")]
Budget = Annotated[
    int | None, typer.Option(metavar="BYTES", help="The most scratch for one worker.")
]
Bounds = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="An upper bound, for planning. Repeatable."),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A size for the seeded inputs. Repeatable."),
]
Force = Annotated[
    bool,
    typer.Option("--force", help="Write into a folder although it holds other models or files."),
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="Round the projections' weights to bfloat16 or float16."),
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="int16", help="Multiply in 16-bit integers: faster, but results change."),
]
AccuracyLevel = Annotated[
    int | None,
    typer.Option(
        metavar="4", help="Round the activations of quantized weights to 8 bits: results change."
    ),
]
Logits = Annotated[
    str | None,
    typer.Option(metavar="last", help="Make a decoder return only its last real token's logits."),
]
Unpad = Annotated[
    bool, typer.Option("--unpad", help="Do no work for padding, whose results become zeros.")
]
Inputs = Annotated[
    Path | None,
    typer.Option(metavar="FILE.npz", help="Some or all of the inputs, by name.", readable=False),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(importlib.metadata.version("glufuse"))
        raise typer.Exit


@app.callback()
def glufuse(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Make ONNX models faster on CPUs, with fused kernels for ONNX Runtime."""


def _parse_dims(entries: list[str] | None) -> dict[str, int]:
    dims = {}
    for entry in entries or ():
        name, _, size = entry.rpartition("=")
        if not name or not size.isdecimal():
            raise GlufuseError(f"--dim takes NAME=SIZE, such as seq=2048, not '{entry}'")
        dims[name] = int(size)
    return dims


@app.command()
def optimize(
    source: Source,
    destination: Destination,
    everywhere: Everywhere = False,
    skip: Skip = None,
    target: Target = "cpu",
    workspace_budget: Budget = None,
    dim: Bounds = None,
    weights: Weights = None,
    precision: Precision = None,
    accuracy_level: AccuracyLevel = None,
    logits: Logits = None,
    unpad: Unpad = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Fuse a model, or all those in a folder, check the result and save it."""
    with display.progress_bar() as progress:
        report = api.optimize(
            source,
            destination,
            everywhere=everywhere,
            skip=skip or (),
            target=target,
            workspace_budget=workspace_budget,
            dims=_parse_dims(dim),
            force=force,
            weights=weights,
            precision=precision,
            accuracy_level=accuracy_level,
            logits=logits,
            unpad=unpad,
            progress=progress,
        )
    display.show(json, report.to_dict(), str(report).splitlines())


def inspect(**arguments: Any) -> None:
    """Print what optimize would do, and write nothing."""
    arguments["destination"] = None
    optimize(**arguments)


_parameters = signature(optimize, eval_str=True).parameters.values()
inspect.__signature__ = signature(optimize).replace(  # type: ignore[attr-defined]
    parameters=[p for p in _parameters if p.name not in ("destination", "force")]
)
app.command()(inspect)


@app.command()
def workspace(
    op: Annotated[
        str,
        typer.Argument(help=f"One of {', '.join(FAMILIES.kinds)}."),
    ],
    shape: Annotated[str, typer.Option(metavar="A,B,...", help=_SHAPE_HELP)],
    dtype: Annotated[str | None, typer.Option(help="The op's usual type, unless given.")] = None,
    target: Target = "cpu",
    workspace_budget: Budget = None,
    last_axis: Annotated[
        bool, typer.Option("--last-axis/--first-axis", help="The axis of a scan.")
    ] = True,
    reuse_source: Annotated[
        bool, typer.Option("--reuse-source", help="The op may overwrite an input.")
    ] = False,
    json: Json = False,
) -> None:
    """Print an op's workspace bounds, and its tiles on a target."""
    if not all(size.strip().isdecimal() for size in shape.split(",")):
        raise GlufuseError(f"--shape takes sizes such as 512,11008, not '{shape}'")
    sizes = [int(size) for size in shape.split(",")]
    family = FAMILIES.of_kind(op)
    dtype = dtype or family.dtypes[0]
    forms = {"last_axis": last_axis, "reuse_source": reuse_source}
    plan = tiling.plan(op, sizes, dtype, target=target, workspace_budget=workspace_budget, **forms)
    bounds = tiling.workspace_bounds(op, family.shape_for_bounds(sizes, dtype), dtype, **forms)
    facts = {"op": op, "shape": sizes, "dtype": dtype, "target": target, **bounds._asdict()}
    facts |= {
        "tile": plan.tile,
        "unit": plan.unit,
        "full_tiles": plan.full_tiles,
        "tail": plan.tail,
    }
    facts |= {"workspace_bytes": plan.workspace_bytes, **plan.attributes, "note": plan.note}
    title = f"{op} {dtype} {sizes} on {target}"
    display.show(json, facts, display.workspace_lines(title, bounds, plan))


@app.command()
def verify(
    a: First,
    b: Second,
    inputs: Inputs = None,
    dim: Sizes = None,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare language models on this text.", readable=False),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the seeded inputs.")] = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="As a share of an output's largest value. By default, by type."),
    ] = None,
    json: Json = False,
) -> None:
    """Compare two models' outputs and predictions. Exits with 1 if they differ."""
    sizes = _parse_dims(dim)
    with display.progress_bar() as progress:
        verdicts = verify_pairs(a, b, inputs, sizes, text, seed, tolerance, progress)
    facts = results.verify_facts(verdicts)
    display.show(json, facts, comparisons.verify_lines(verdicts))
    raise typer.Exit(0 if facts["passed"] else 1)


@app.command()
def bench(
    a: First,
    b: Second,
    inputs: Inputs = None,
    dim: Sizes = None,
    threads: Annotated[int, typer.Option(min=0, help="0 is ONNX Runtime's default.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time for.")] = 5,
    padding: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Time a batch with this share of padding, such as 0.5."),
    ] = None,
    json: Json = False,
) -> None:
    """Time two models in turn, and measure their load time and memory."""
    sizes = _parse_dims(dim)
    with display.progress_bar() as progress:
        pairs, measured = bench_pairs(a, b, inputs, sizes, threads, seconds, padding, progress)
    display.show(json, results.bench_facts(measured), comparisons.bench_lines(pairs, measured))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...")],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module.")] = False,
    precision: Precision = None,
    accuracy_level: AccuracyLevel = None,
    logits: Logits = None,
    unpad: Unpad = False,
    cache_dir: Annotated[
        str, typer.Option(metavar="DIR", help="Where optimized models are kept. '' is nowhere.")
    ] = str(installing.DEFAULT_CACHE),
) -> None:
    """Run a Python program, and optimize each model that it opens in ONNX Runtime."""
    installing.install(
        precision=precision,
        accuracy_level=accuracy_level,
        logits=logits,
        unpad=unpad,
        cache_dir=cache_dir,
    )
    become([sys.executable, "-m" if module else "--", *program])


@app.command()
def restore(
    source: Source, destination: Destination, force: Force = False, json: Json = False
) -> None:
    """Turn an optimized model back into standard ops with plain weights."""
    with display.progress_bar() as progress:
        count, lasting = api.restore_files(source, destination, force, progress)
    lines = [f"Fused nodes turned back into standard ops: {count}"]
    lines += [f"Warning: {change}" for change in lasting]
    display.show(json, {"restored": count, "warnings": lasting}, lines)


@app.command()
def library(
    copy_to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy the library there, and print that path."),
    ] = None,
    json: Json = False,
) -> None:
    """Print the path of the custom-op library."""
    path = library_path() if copy_to is None else str(copy_library(copy_to))
    display.show(json, {"path": path}, [path])

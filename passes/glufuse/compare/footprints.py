"""A model's load time and memory, in a process of its own where nothing else counts."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from glufuse import library
from glufuse.graph.shapes.known import Array

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Footprint:
    load_seconds: float
    resident_bytes: int


def footprint(
    path: Path, feeds: Mapping[str, Array], threads: int, *, plugin: bool = True
) -> Footprint:
    return in_fresh_process(_measure, path, feeds, threads, plugin)


def in_fresh_process(function: Callable[..., _Result], *arguments: object) -> _Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _measure(path: Path, feeds: Mapping[str, Array], threads: int, plugin: bool) -> Footprint:
    start = time.perf_counter()
    session = library.open_session(path, library.session_options(plugin=plugin, threads=threads))
    loaded = time.perf_counter() - start
    library.run(session, feeds)
    return Footprint(loaded, psutil.Process().memory_info().rss)

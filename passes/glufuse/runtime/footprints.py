"""A model's load time and memory, in a process of its own where nothing else counts."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from glufuse.runtime import library
from glufuse.shapes.known import Array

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
    return Footprint(loaded, _resident_bytes())


def _resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    elif sys.platform == "win32":
        # PROCESS_MEMORY_COUNTERS: two 32-bit numbers, the working set's peak, the set, and six more
        counters, this_process = (ctypes.c_size_t * 9)(), ctypes.c_void_p(-1)
        size = ctypes.sizeof(counters)
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, size)
        return int(counters[2])
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, in bytes on macOS

"""A model's load time and memory, in a process of its own where nothing else counts."""

from __future__ import annotations

import pickle
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from glufuse import library
from glufuse.errors import GlufuseError
from glufuse.graph.shapes.known import Array

# multiprocessing would run the caller's script again in the new process.
_PROGRAM = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from glufuse.compare import footprints
print(*footprints.measure(*pickle.load(sys.stdin.buffer)))
"""


@dataclass(frozen=True)
class Footprint:
    load_seconds: float
    resident_bytes: int


def footprint(
    path: Path, feeds: Mapping[str, Array], threads: int, *, plugin: bool = True
) -> Footprint:
    request = pickle.dumps(sys.path) + pickle.dumps((path, dict(feeds), threads, plugin))
    run = subprocess.run([sys.executable, "-P", "-c", _PROGRAM], input=request, capture_output=True)
    if run.returncode:
        lines = run.stderr.decode(errors="replace").splitlines() or [f"status {run.returncode}"]
        raise GlufuseError(f"cannot measure the memory of '{path}': {lines[-1]}")
    seconds, size = run.stdout.split()[-2:]
    return Footprint(float(seconds), int(size))


def measure(
    path: Path, feeds: Mapping[str, Array], threads: int, plugin: bool
) -> tuple[float, int]:
    """Returns the fields of a Footprint, for the process that calls it."""
    start = time.perf_counter()
    session = library.open_session(path, library.session_options(plugin=plugin, threads=threads))
    loaded = time.perf_counter() - start
    library.run(session, feeds)
    return loaded, psutil.Process().memory_info().rss

"""Describes the processor and the software that a set of measurements belongs to."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import harness
import onnxruntime

from glufuse import library

# A virtual machine often reports only "AMD EPYC", so the generation is read from the CPUID
# family and model. The first row that matches applies.
_AMD_GENERATIONS = [
    (0x19, range(0x10, 0x20), "Zen 4"),
    (0x19, range(0x60, 0xB0), "Zen 4"),
    (0x19, range(0x60), "Zen 3"),
    (0x1A, range(0x50), "Zen 5"),
]


@dataclass(frozen=True)
class Machine:
    """Measurements may be published together only if they agree in all of these fields."""

    processor: str
    instruction_set: str
    cores: int
    threads: int
    seconds_per_comparison: float
    onnxruntime: str
    glufuse: str
    library_sha256: str  # A rebuilt library keeps its version, but not always its speed.

    @property
    def key(self) -> str:
        """A file name that differs between any two machines that are not equal."""
        readable = f"{self.processor} {self.instruction_set} ort {self.onnxruntime}"
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return re.sub(r"\W+", "-", f"{readable} {digest}".lower())

    def __str__(self) -> str:
        return (
            f"{self.processor} with {_count(self.cores, 'core')}, the `{self.instruction_set}` "
            f"kernels, {_count(self.threads, 'thread')} and ONNX Runtime {self.onnxruntime}"
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _processor() -> str:
    fields: dict[str, str] = {}
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip(), value.strip())
    name = fields.get("model name", platform.machine())
    if "CPU part" in fields:
        return f"{name} (implementer {fields['CPU implementer']}, part {fields['CPU part']})"
    if "cpu family" not in fields:
        return name
    family, model = int(fields["cpu family"]), int(fields["model"])
    if fields["vendor_id"] == "AuthenticAMD":
        for known_family, models, generation in _AMD_GENERATIONS:
            if family == known_family and model in models:
                return f"{name} ({generation})"
    return f"{name} (family {family}, model {model})"


def describe() -> Machine:
    """Describes the machine that this process runs on, which has to run Linux."""
    return Machine(
        processor=_processor(),
        instruction_set=library.instruction_set(),
        cores=len(os.sched_getaffinity(0)),
        threads=harness.THREADS,
        seconds_per_comparison=harness.SECONDS,
        onnxruntime=onnxruntime.__version__,
        glufuse=importlib.metadata.version("glufuse"),
        library_sha256=hashlib.sha256(Path(library.library_path()).read_bytes()).hexdigest(),
    )

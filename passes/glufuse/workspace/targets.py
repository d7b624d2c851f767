"""The machines that a plan can be made for."""

from __future__ import annotations

from dataclasses import dataclass

from glufuse.errors import GlufuseError

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    usable_bytes: int  # of one core's local memory
    has_bfloat16: bool = True


# A CPU's local memory is its share of the L2 cache.
CPU = Target("cpu", 256 * KIB)
TARGETS = (
    CPU,
    Target("ascend910b", 184 * KIB),
    Target("ascend310p", 248 * KIB, has_bfloat16=False),
    Target("ascend950", 248 * KIB),
)


def find_target(name: str) -> Target:
    for target in TARGETS:
        if target.name == name:
            return target
    names = ", ".join(target.name for target in TARGETS)
    raise GlufuseError(f"unknown target '{name}': the targets are {names}")

"""CumSum and ReduceXorSum."""

from __future__ import annotations

from functools import partial

import numpy as np
from attention_models import Case

from sweep_models.builder import Builder, Groups


def scan(axis: int, is_static: bool, rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    builder.input("x", builder.floats(rows, width), is_static=is_static)
    builder.constants["axis"] = np.array(axis)
    return builder.finish("y = CumSum(x, axis)", "y")


def xor_sum(rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    for name in "ab":
        builder.input(name, builder.random.integers(-999, 999, (rows, width), np.int16))
    return builder.finish("x = BitwiseXor(a, b) w = Cast<to=7>(x) y = ReduceSum(w)", "y")


GROUPS: Groups = {
    "CumSum and ReduceXorSum": {
        "CumSum, last axis": partial(scan, 1, True),
        "CumSum, dynamic last axis": partial(scan, 1, False),
        "CumSum, first axis": partial(scan, 0, True),
        "ReduceXorSum": xor_sum,
    },
}

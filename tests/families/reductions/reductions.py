"""Builds CumSum and ReduceXorSum models, and computes the expected running sum."""

import numpy as np
from support import models


def _dims(shape):
    return ",".join(map(str, shape))


def scan_model(shape, axis, dtype="float32", exclusive=False, reverse=False):
    body = f"y = CumSum<exclusive={exclusive:d}, reverse={reverse:d}>(x, axis)"
    signature = f"(T[{_dims(shape)}] x) => (T[{_dims(shape)}] y)"
    return models.parse(signature, body, {"axis": np.int64(axis)}, dtype=dtype)


def plain_sum(x, axis, exclusive=False, reverse=False):
    """Returns the running sum as a plain float32 loop gives it, rounded to x's type at the end."""
    wide = np.moveaxis(x.astype(np.float32), axis, 0)[:: -1 if reverse else 1]
    with np.errstate(all="ignore"):
        sums = np.cumsum(wide, axis=0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis).astype(x.dtype)


def xor_model(shape, sum_type="int64", saturated=False, keepdims=False):
    code = {"int32": 6, "int64": 7}[sum_type]
    body = f"x = BitwiseXor(a, b) w = Cast<to={code}>(x) y = ReduceSum<keepdims={keepdims:d}>(w)"
    limits = {"low": np.array(-32768, sum_type), "high": np.array(32767, sum_type)}
    dims = f"[{_dims([1] * len(shape))}]" if keepdims else ""
    output = f"int16{dims} z" if saturated else f"{sum_type}{dims} y"
    return models.parse(
        f"(int16[{_dims(shape)}] a, int16[{_dims(shape)}] b) => ({output})",
        body + (" c = Clip(y, low, high) z = Cast<to=5>(c)" if saturated else ""),
        limits if saturated else {},
    )

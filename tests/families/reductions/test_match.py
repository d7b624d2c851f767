import numpy as np
import pytest
from families.reductions.reductions import scan_model
from support import models


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "reason"),
    [
        (["N", 37], 1, "float32", ""),
        (["N", "M"], -1, "float32", ""),
        ([1024, 2048], 0, "float32", ""),
        ([64, 64, 64], 1, "float16", ""),
        (["N", 4], 1, "float32", ""),
        (["N", 20], 0, "float16", "long enough"),
        (["N", "M"], 0, "float32", "long enough"),
        ([3, 37], 1, "float32", "too small"),
        (["N", 37], 1, "int64", "an integer scan"),
        (["N", 37], 2, "float32", "out of range"),
    ],
)
def test_which_scans_fuse_by_default(shape, axis, dtype, reason):
    report = models.fuse(scan_model(shape, axis, dtype), everywhere=False)[1]
    assert reason in models.reasons(report)
    assert bool(report.sites) != bool(reason)


def test_run_time_axis():
    original = models.parse("(T[9,99] x, int64 axis) => (T[9,99] y)", "y = CumSum(x, axis)")
    assert models.reasons(models.fuse(original)[1]) == "CumSum: its axis is only known at run time"


def test_a_split_row_is_reported():
    report = models.fuse(scan_model([32, 4096], 1, "float16"), target="ascend910b")[1]
    assert "the sum is carried" in report.sites[0].note


LIMITS = {"low": np.int32(-32768), "high": np.int32(32767), "byte": np.int32(255)}
LIMITS |= {"both": [1, -2], "first": [0]}
XOR = "x = BitwiseXor(a, b) w = Cast<to=6>(x) "


def xor(body, outputs, second="N,50"):
    used = {name: value for name, value in LIMITS.items() if name in body}
    return models.parse(f"(int16[N,50] a, int16[{second}] b) => ({outputs})", body, used)


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("y = ReduceSum(w, both)", "int32[1,1] y", ["ReduceXorSum32"]),
        (
            "s = ReduceSum(w) m = Max(s, low) c = Min(high, m) y = Cast<to=5>(c)",
            "int16[1,1] y",
            ["SaturatedReduceXorSum"],
        ),
        ("s = ReduceSum(w) y = Cast<to=5>(s)", "int16[1,1] y", ["ReduceXorSum32", "Cast"]),
        (
            "s = ReduceSum(w) c = Clip(s, low, byte) y = Cast<to=5>(c)",
            "int16[1,1] y",
            ["ReduceXorSum32", "Clip", "Cast"],
        ),
        (
            "s = ReduceSum(w) c = Clip(s, low, high) y = Cast<to=5>(c)",
            "int16[1,1] y, int32[1,1] s",
            ["ReduceXorSum32", "Clip", "Cast"],
        ),
    ],
)
def test_xor_sums(body, outputs, expected):
    original = xor(XOR + body, outputs)
    model = models.fuse(original)[0]
    assert models.op_types(model) == expected
    models.assert_same_results(original, model, models.draw(original, scale=9000))


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (xor(XOR + "y = ReduceSum(w, first)", "int32[1,50] y"), "all elements"),
        (xor(XOR + "y = ReduceSum<noop_with_empty_axes=1>(w)", "int32[N,50] y"), "all elements"),
        (xor(XOR + "y = ReduceSum(w)", "int32[1,1] y, int16[N,50] x"), "read elsewhere"),
        (xor(XOR + "y = ReduceSum(w)", "int32[1,1] y", second="50"), "one shape"),
        (xor(XOR.replace("to=6", "to=1") + "y = ReduceSum(w)", "float[1,1] y"), "sums in float32"),
    ],
)
def test_what_cannot_be_kept_exact(original, reason):
    report = models.fuse(original)[1]
    assert not report.sites
    assert reason in models.reasons(report)

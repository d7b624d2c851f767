"""Tests the CumSum and ReduceXorSum kernels."""

import numpy as np
import pytest
from families.reductions.reductions import plain_sum, scan_model, xor_model
from hypothesis import given
from hypothesis import strategies as st
from support import models

SIZES = st.sampled_from([1, 2, 3, 4, 7, 8, 15, 16, 17, 33, 70])


@given(
    shape=st.lists(SIZES, min_size=1, max_size=3),
    dtype=st.sampled_from(models.FLOATS),
    exclusive=st.booleans(),
    reverse=st.booleans(),
    budget=st.sampled_from([1536, 4000, 50_000, None]),
    is_static=st.booleans(),
    data=st.data(),
)
def test_scan_is_the_plain_sum(kernel, shape, dtype, exclusive, reverse, budget, is_static, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    declared = shape if is_static else [f"D{n}" for n in range(len(shape))]
    model = models.fuse(
        scan_model(declared, axis, dtype, exclusive, reverse), workspace_budget=budget
    )[0]
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    result = kernel.run(model, x, threads=3)
    assert result.output.tobytes() == plain_sum(x, axis, exclusive, reverse).tobytes()
    stated = models.attributes(models.fused_nodes(model)[0])
    assert result.largest_block <= stated["workspace_bytes"] <= (budget or np.inf)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_large_scans_use_threads(kernel, axis, dtype):
    x = np.random.default_rng(0).standard_normal((150, 4200)).astype(dtype)
    result = kernel.run(models.fuse(scan_model(x.shape, axis, dtype))[0], x, threads=3)
    assert result.parallel_steps == 1
    np.testing.assert_array_equal(result.output, plain_sum(x, axis))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((1, 70), 1), ((19, 70), 1), ((70, 19), 0)])
def test_nan_and_infinity_reach_the_same_positions(kernel, shape, axis, exclusive, reverse):
    model = models.fuse(scan_model(shape, axis, "float32", exclusive, reverse))[0]
    random = np.random.default_rng(0)
    for special in ([3e38, -3e38], [np.inf, -np.inf], [np.nan]):
        x = random.choice([1.0] * 12 + special, shape).astype(np.float32)
        np.testing.assert_array_equal(kernel(model, x), plain_sum(x, axis, exclusive, reverse))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_scan(any_kernel, shape):
    model = models.fuse(scan_model(["N", "M"], 1))[0]
    assert any_kernel(model, np.zeros(shape, np.float32)).shape == shape


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_scan_is_no_less_accurate_than_stock(axis, dtype):
    x = np.random.default_rng(0).uniform(0, 1, (700, 900)).astype(dtype)
    original, exact = scan_model(x.shape, axis, dtype), np.cumsum(x.astype(float), axis)
    (stock,), (ours,) = (
        models.run(original, {"x": x}),
        models.run(models.fuse(original)[0], {"x": x}, plugin=True),
    )
    assert np.abs(ours - exact).max() <= np.abs(stock - exact).max()


@given(
    shape=st.lists(st.sampled_from([0, 1, 7, 16, 33, 129, 500]), min_size=1, max_size=2),
    sum_type=st.sampled_from(["int32", "int64"]),
    saturated=st.booleans(),
    keepdims=st.booleans(),
    budget=st.sampled_from([768, 1000, 50_000, 1 << 22, None]),
    low=st.sampled_from([-32768, 0, 32000]),
)
def test_xor_sum_is_exact(kernel, shape, sum_type, saturated, keepdims, budget, low):
    declared = ["N", "M"][: len(shape)]
    model = models.fuse(
        xor_model(declared, sum_type, saturated, keepdims), workspace_budget=budget
    )[0]
    random = np.random.default_rng(0)
    a, b = random.integers(low, 32768, shape, np.int16), random.integers(0, 99, shape, np.int16)
    expected = np.sum(a ^ b, dtype=sum_type, keepdims=keepdims)
    expected = np.clip(expected, -32768, 32767).astype(np.int16) if saturated else expected
    result = kernel.run(model, a, b, threads=3)
    np.testing.assert_array_equal(result.output, expected, strict=True)
    assert result.peak_scratch == 0


@pytest.mark.parametrize("value", [32767, -32768])
def test_xor_sum_overflows_as_its_host_does(kernel, value):
    a = np.full(1_300_000, value, np.int16)
    model = models.fuse(xor_model(["N"], "int32"), workspace_budget=1 << 24)[0]
    assert kernel(model, a, a * 0) == a.sum(dtype=np.int32)
    clamped = np.clip(a.sum(dtype=np.int64), -(2**31), 2**31 - 1)
    assert kernel(models.edited(model, host_saturates=1), a, a * 0) == clamped


@pytest.mark.parametrize("saturated", [False, True])
@pytest.mark.parametrize("sum_type", ["int32", "int64"])
def test_overflow_equals_the_original_graph_in_this_runtime(sum_type, saturated):
    original = xor_model(["N"], sum_type, saturated)
    for value in (32767, -32768):
        a = np.full(100_000, value, np.int16)
        models.assert_same_results(original, models.fuse(original)[0], {"a": a, "b": a * 0})


@pytest.mark.parametrize("shape", [(3, 1), (1, 2500), ()])
def test_a_xor_sum_broadcasts(kernel, shape):
    random = np.random.default_rng(0)
    a, b = (random.integers(-(2**15), 2**15, size, np.int16) for size in ((3, 2500), shape))
    model = models.fuse(xor_model("NM"))[0]
    assert kernel(model, a, np.asarray(b)) == (a ^ b).sum(dtype=np.int64)

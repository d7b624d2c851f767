import functools

import numpy as np
import pytest
from families.activation import gates
from hypothesis import given
from hypothesis import strategies as st
from support import models

GATES = list(gates.SPELLINGS)
HALVES = ["float16", "bfloat16"]


@functools.cache
def glu(name, dtype="float32", budget=None):
    return models.fuse(gates.glu_model(name, dtype), workspace_budget=budget)[0]


@functools.cache
def swish(dtype="float32", alpha=1.0):
    return models.fuse(gates.swish_model(dtype, alpha))[0]


def every_value(dtype):
    return np.arange(65536, dtype=np.uint16).view(dtype)


def rounded(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def assert_same_bits(actual, expected):
    """Asserts that two arrays have the same bits, except for the payloads of NaNs."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    nan = np.isnan(rounded(expected, np.float32))
    np.testing.assert_array_equal(np.isnan(rounded(actual, np.float32)), nan)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~nan], expected.view(bits)[~nan])


def test_published_example(kernel):
    result = kernel(glu("SwiGLU"), np.float32([0.5]), np.float32([-4]))
    assert result[0] == pytest.approx(-1.2449187, rel=1e-6)


@pytest.mark.parametrize("alpha", [1.0, 1.702, -0.37, 1e-3, 23.456])
def test_swish_accuracy(kernel, alpha):
    alpha = float(np.float32(alpha))
    tiny = np.geomspace(1e-38, 1, 999)
    x = (np.concatenate([np.linspace(-80, 80, 200_001), tiny, -tiny]) / alpha).astype(np.float32)
    expected = gates.swish(x.astype(float), alpha)
    np.testing.assert_allclose(kernel(swish(alpha=alpha), x), expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("name", GATES)
def test_glu_accuracy(kernel, name):
    span = 45 if name == "ClampedSwiGLU" else 80
    gate = np.concatenate([np.linspace(-span, span, 40_001), np.linspace(-6, 6, 60_001)])
    gate = gate.astype(np.float32)
    value = (5 * np.random.default_rng(0).standard_normal(gate.size)).astype(np.float32)
    expected = gates.exact(name, gate, value)
    limit = 1e-5 * np.abs(expected) + 1e-30
    if "GeGLU" in name:
        limit = 1e-6 * np.maximum(1, np.abs(gate)) * np.abs(value)
    assert np.all(np.abs(kernel(glu(name), gate, value) - expected) <= limit)


@pytest.mark.parametrize("name", GATES)
def test_huge_gates_give_the_limit_and_nan_propagates(kernel, name):
    huge = np.float32([100, 1e4, 1e10, 1e20, 3.4e38])
    gate = np.concatenate([huge, -huge, np.float32([np.inf, np.nan, 1, -1])])
    value = np.float32([0.5] * 12 + [np.nan] * 2)
    expected = gates.exact(name, gate, value)
    np.testing.assert_allclose(kernel(glu(name), gate, value), expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("alpha", [0.0, 1.0, -2.0, 1e30])
def test_swish_limits(kernel, alpha):
    x = np.float32([0, 1e3, -1e3, 3.4e38, -3.4e38, np.nan])
    expected = gates.swish(x.astype(float), alpha)
    np.testing.assert_allclose(kernel(swish(alpha=alpha), x), expected, rtol=1e-6)


@pytest.mark.parametrize("tile", [None, 3], ids=["lanes", "tails"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["Swish", *GATES])
def test_every_16_bit_value_is_the_float32_result_rounded_once(kernel, name, dtype, tile):
    narrow, wide = (swish(t) if name == "Swish" else glu(name, t) for t in (dtype, "float32"))
    alpha = models.attributes(models.fused_nodes(narrow)[0]).get("alpha")
    inputs = [every_value(dtype), np.random.default_rng(0).permutation(every_value(dtype))]
    inputs = inputs[: 1 if name == "Swish" else 2]
    expected = kernel(models.edited(wide, alpha=alpha), *(rounded(x, np.float32) for x in inputs))
    actual = kernel(models.edited(narrow, tile=tile) if tile else narrow, *inputs)
    assert_same_bits(actual, rounded(expected, dtype))


@pytest.mark.parametrize("dtype", models.FLOATS)
def test_sizes_around_each_width_and_tile(kernel, dtype):
    random = np.random.default_rng(0)
    for size in [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 255, 256, 257, 4095, 4096, 4097]:
        gate, value = random.standard_normal((2, size)).astype(dtype)
        expected = gates.exact("SwiGLU", gate, value).astype(dtype)
        actual = kernel(glu("SwiGLU", dtype), gate, value)
        models.assert_close([actual], [expected], models.TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["SwiGLU", "ReGLU", "GeGLU"])
def test_any_workspace_and_thread_count_give_the_same_bits_within_the_scratch(kernel, name, dtype):
    gate, value = np.random.default_rng(0).standard_normal((2, 70_001)).astype(dtype)
    results, tiles = [], set()
    for budget, threads in [(1536, 1), (1536, 5), (2000, 2), (3072, 3), (99_999, 2), (1 << 22, 4)]:
        model = glu(name, dtype, budget)
        stated = models.attributes(models.fused_nodes(model)[0])
        result = kernel.run(model, gate, value, threads=threads)
        # The scratch holds one tile of gate and value as float32, which shows that the kernel steps
        # by the node's own tile.
        assert result.largest_block == 8 * min(stated["tile"], gate.size)
        assert result.largest_block <= stated["workspace_bytes"] <= budget
        assert result.peak_scratch <= threads * stated["workspace_bytes"]
        results.append(result.output.tobytes())
        tiles.add(stated["tile"])
    assert len(set(results)) == 1
    assert len(tiles) == 5


def test_float32_and_swish_take_no_scratch(kernel):
    x = np.ones(100_000, np.float32)
    assert kernel.run(glu("SwiGLU"), x, x, threads=2).peak_scratch == 0
    assert kernel.run(swish("float16"), x.astype(np.float16), threads=2).peak_scratch == 0


def test_only_large_tensors_use_threads(any_kernel):
    small, large = np.ones(11008, np.float32), np.ones(128 * 1536, np.float32)
    assert any_kernel.run(glu("SwiGLU"), small, small).parallel_steps == 0
    assert any_kernel.run(glu("SwiGLU"), large, large).parallel_steps == 1


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 17, 35]), min_size=1, max_size=3),
    name=st.sampled_from(GATES),
    dtype=st.sampled_from(models.FLOATS),
    layout=st.integers(0, 3),
    data=st.data(),
)
def test_packed_equals_separate(kernel, shape, name, dtype, layout, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    half, shape = shape[axis], [2 * size if n == axis else size for n, size in enumerate(shape)]
    first, step, second = layout = gates.layouts(half)[layout]
    model = models.fuse(gates.packed_model(name, shape, axis, layout, dtype))[0]
    assert models.op_types(model) == [f"Packed{name}"]
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    gate, value = (x.take(range(n, n + half * step, step), axis) for n in (first, second))
    assert_same_bits(kernel.run(model, x, threads=3).output, kernel(glu(name, dtype), gate, value))


@given(st.lists(st.tuples(st.sampled_from([0, 2, 3, 21]), st.integers(0, 2)), max_size=4))
def test_sizes_that_differ_at_run_time_broadcast(any_kernel, axes):
    random = np.random.default_rng(0)
    shapes = ([1 if side == which else size for size, side in axes] for which in (1, 2))
    gate, value = (np.asarray(random.standard_normal(shape), np.float32) for shape in shapes)
    value = value[0] if value.shape[:1] == (1,) else value
    expected = np.asarray(gates.exact("SwiGLU", gate, value), np.float32)
    models.assert_close([any_kernel(glu("SwiGLU"), gate, np.asarray(value))], [expected], 1e-5)


@pytest.mark.parametrize("dtype", models.FLOATS)
@pytest.mark.parametrize("length", [2, 1023, 1024, 1025, 40_000])
def test_one_element_stands_for_a_whole_row(kernel, length, dtype):
    random = np.random.default_rng(0)
    row, column = (random.standard_normal(shape).astype(dtype) for shape in ((3, length), (3, 1)))
    for pair in ((row, column), (column, row)):
        actual = kernel.run(glu("SwiGLU", dtype), *pair, threads=2).output
        assert_same_bits(actual, kernel(glu("SwiGLU", dtype), *np.broadcast_arrays(*pair)))


def test_a_clamped_gate_of_minus_infinity_gives_zero(kernel):
    assert kernel(glu("ClampedSwiGLU"), np.float32([-np.inf]), np.float32([1])) == 0

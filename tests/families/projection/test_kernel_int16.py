"""Products in 16-bit integers, against float64 with the original weights."""

import numpy as np
import pytest
from families.activation import gates
from families.projection.blocks import Block
from families.projection.projections import Layer, embedding_model, layers
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from support import models
from support.edges import BUDGETS, ROWS, SIZES


def fused(weights, **options):
    model = models.fuse(weights.model(), precision="int16", **options)[0]
    (node,) = model.graph.node
    assert models.attributes(node)["format"] == b"I16"
    return model


def row_errors(actual, exact):
    """Returns the relative RMS error of each row."""
    return np.linalg.norm(actual - exact, axis=-1) / np.linalg.norm(exact, axis=-1)


@settings(max_examples=30)
@given(layer=layers(), rows=st.sampled_from(ROWS), budget=BUDGETS)
def test_layers_of_odd_sizes(integer_kernel, layer, rows, budget):
    operands = layer.operands(rows)
    outputs = integer_kernel.run(
        fused(layer, workspace_budget=budget), *operands, threads=3
    ).outputs
    for actual, exact in zip(outputs, layer.exact(*operands), strict=True):
        assert models.error(actual, exact) < 1e-3


@pytest.mark.parametrize("gate", gates.SPELLINGS)
def test_every_row_count(integer_kernel, gate):
    block = Block((145, 273, 45), gate, biased=True, packed=gate == "GeGLU")
    model = fused(block)
    for rows in (*range(14), 25, 133, 265):
        x = block.rows(rows)
        assert models.error(integer_kernel.run(model, x, threads=2).output, block.exact(x)) < 1e-3


def test_any_workspace_and_thread_count_give_the_same_bits_within_the_scratch(integer_kernel):
    block = Block((150, 1200, 70))
    plans = [(256, 1), (3000, 4), (60_000, 3), (None, 1), (None, 7)]
    fusions = [(fused(block, workspace_budget=budget), threads) for budget, threads in plans]
    for x in (block.rows(1), block.rows(29)):
        outputs = set()
        for model, threads in fusions:
            stated = models.attributes(model.graph.node[0])
            result = integer_kernel.run(model, x, threads=threads)
            allowed = threads * stated["workspace_bytes"] + stated["shared_workspace_bytes"]
            assert 0 < result.peak_scratch <= allowed
            outputs.add(result.output.tobytes())
        assert len(outputs) == 1


@pytest.mark.parametrize("filled", [1, 2, 3, 64, 127, 128, 300])
def test_parallel_rows_and_columns_do_not_overflow(integer_kernel, filled):
    """For parallel vectors the sum of products reaches the Cauchy-Schwarz bound."""
    layer = Layer(300, (32,))
    columns = np.random.default_rng(0).uniform(0.5, 2, (32, 300)).astype(np.float32)
    columns[:16] = columns[:16, :1]
    columns[:, filled:] = 0
    columns[::2] *= -1
    layer.constants["a_weight"][...] = columns.T
    actual = integer_kernel(fused(layer), columns)
    np.testing.assert_allclose(actual, columns.astype(float) @ columns.T, rtol=3e-4)


@pytest.mark.parametrize("size", [1e-38, 1e-30, 1e-20, 1, 1e20, 1e30, 3e37])
def test_huge_and_tiny_rows_keep_their_accuracy(integer_kernel, size):
    layer = Layer(300, (70,))
    x = (layer.operands(13)[0] * np.float32(size)).astype(np.float32)
    assert row_errors(integer_kernel(fused(layer), x), *layer.exact(x)).max() < 2e-4


@pytest.mark.parametrize("size", [1e-24, 1e24])
def test_huge_and_tiny_weights_keep_their_accuracy(integer_kernel, size):
    layer = Layer(300, (70,))
    layer.constants["a_weight"] *= np.float32(size)
    x = layer.operands(5)[0] / np.float32(size)
    exact = x.astype(float) @ layer.constants["a_weight"]
    assert row_errors(integer_kernel(fused(layer), x), exact).max() < 2e-4


def test_zero_and_one_outlier_rows_keep_their_accuracy(integer_kernel):
    layer = Layer(300, (70,))
    (x,) = layer.operands(13)
    x[0], x[1, :128] = 0, 0
    for row, outlier in enumerate([1e2, -1e3, 1e4, 1e6, 1e30, -3e38], 2):
        x[row, 37 * row] = outlier
    actual = integer_kernel(fused(layer), x)
    assert not actual[0].any()
    assert row_errors(actual[1:], *layer.exact(x[1:])).max() < 3e-4


@pytest.mark.parametrize("weights", [Layer(140, (70,), "ReLU"), Layer(140, (70,), "ReLU", 9)])
def test_infinity_and_nan_never_become_finite(integer_kernel, weights):
    (x,) = weights.operands(14)
    x[3, 5], x[9, 0], x[10, 139], x[13] = np.nan, np.inf, -np.inf, np.inf
    actual = integer_kernel(fused(weights), x)
    assert np.isnan(actual[[3, 9, 10, 13]]).all()
    assert np.isfinite(np.delete(actual, [3, 9, 10, 13], axis=0)).all()


def test_a_hidden_layer_that_overflows_is_not_finite(integer_kernel):
    block = Block((24, 70, 9), "ReGLU")
    assert np.isnan(integer_kernel(fused(block), block.rows(3) * np.float32(1e25))).all()


def test_codes_that_break_the_bound_do_no_harm(integer_kernel):
    layer = Layer(128, (32,))
    model = fused(layer)
    (tensor,) = (t for t in model.graph.initializer if t.name.endswith("weights_0"))
    tensor.CopyFrom(numpy_helper.from_array(np.full(tensor.dims, -32768, np.int16), tensor.name))
    assert np.isfinite(integer_kernel(model, -np.ones((13, 128), np.float32))).all()


@settings(max_examples=6)
@given(count=SIZES, depth=SIZES)
def test_a_tied_embedding_gives_the_rounded_weights(integer_kernel, count, depth):
    original = embedding_model("gemm", count, depth, exact_in="float32")
    model, indices = models.fuse(original, precision="int16")[0], np.arange(-count, count)
    fallback = models.run(model, {"i": indices})[0]
    del model.graph.node[1:]
    assert models.op_types(model) == ["TiedEmbeddingI16"]
    np.testing.assert_array_equal(integer_kernel(model, indices), fallback)
    table = numpy_helper.to_array(original.graph.initializer[0])
    assert models.error(fallback, table[indices]) < 2e-4

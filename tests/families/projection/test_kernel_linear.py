"""Linear and the MLP without a gate, against float64."""

import numpy as np
import pytest
from families.projection.blocks import Block
from families.projection.projections import Layer, layers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.edges import BUDGETS, ROWS

# These row counts lie around the sizes of a group of rows and of a row block, and around the count
# at which a task takes its rows through all the steps.
MANY_ROWS = [63, 64, 95, 96, 131, 132, 133, 191, 192, 193, 263, 264, 265, 529]


def fused(layer, **options):
    model = models.fuse(layer.model(), **options)[0]
    (node,) = model.graph.node
    assert node.domain == "glufuse"
    return model


def worst_error(kernel, layer, model, rows):
    operands = layer.operands(rows)
    outputs = kernel.run(model, *operands, threads=3).outputs
    return max(models.error(*pair) for pair in zip(outputs, layer.exact(*operands), strict=True))


@settings(max_examples=50)
@given(layer=layers(), rows=st.sampled_from(ROWS), budget=BUDGETS)
def test_odd_sizes(kernel, layer, rows, budget):
    assert worst_error(kernel, layer, fused(layer, workspace_budget=budget), rows) < 1e-5


LAYERS = {
    "small": Layer(9, (33,), "GELU", norm="op", residual=True, biased=True),
    "three": Layer(136, (330, 31, 170), norm="op", biased=True),
    "small MLP": Layer(9, (33,), "ReLU", 7, residual=True, biased=True),
    "MLP": Layer(40, (1100,), "Swish", 33, residual=True, exact_in=("float32", "bfloat16")),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_row_count(kernel, name):
    model = fused(LAYERS[name])
    for rows in ROWS + MANY_ROWS:
        assert worst_error(kernel, LAYERS[name], model, rows) < 2e-6, rows


@pytest.mark.parametrize("exact_in", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [524, 537])
def test_a_row_has_the_same_bits_among_any_others(kernel, exact_in, width):
    """Each number of rows has its own register tiles, which go through K in their own order."""
    layer = Layer(552, (width,), residual=True, biased=True, exact_in=(exact_in,))
    model, operands = fused(layer), layer.operands(70)
    whole = kernel.run(model, *operands).output
    assert models.error(whole, *layer.exact(*operands)) < 2e-6
    for rows in [*range(2, 27), 47, 48, 64, 65]:
        part = kernel.run(model, *(operand[:rows] for operand in operands)).output
        assert part.tobytes() == whole[:rows].tobytes(), rows


@pytest.mark.parametrize("name", LAYERS)
def test_any_workspace_and_thread_count_give_the_same_bits_within_the_scratch(kernel, name):
    plans = [(256, 1), (3000, 4), (20_000, 2), (60_000, 3), (None, 1), (None, 7)]
    for rows in (1, 29, 140):
        outputs = set()
        for budget, threads in plans:
            model = fused(LAYERS[name], workspace_budget=budget)
            stated = models.attributes(model.graph.node[0])
            result = kernel.run(model, *LAYERS[name].operands(rows), threads=threads)
            allowed = threads * stated["workspace_bytes"] + stated["shared_workspace_bytes"]
            assert result.peak_scratch <= allowed
            outputs.add(b"".join(output.tobytes() for output in result.outputs))
        assert len(outputs) == 1


@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [
        (2048, 4096, 8),
        (256, 4096, 32),
        (128, 1536, 64),
        (64, 1536, 192),
        (1, 1536, 576),
        (96, 256, 256),
        (200, 256, 64),
    ],
)
def test_a_narrow_output_has_tasks_for_sixteen_threads(kernel, rows, depth, width):
    """A task takes at least a panel of 32 columns and a register tile of rows."""
    layer = Layer(depth, (width,))
    assert kernel.run(fused(layer), *layer.operands(rows)).tasks[-1] >= 16


def test_every_step_of_an_mlp_has_tasks_for_sixteen_threads(kernel):
    block = Block((1024, 1024, 64))
    steps = kernel.run(models.fuse(block.model())[0], block.rows(264)).tasks
    assert len(steps) == 3  # the first lays out the rows
    assert min(steps[1:]) >= 16


def test_three_projections_share_one_parallel_step(any_kernel):
    layer = Layer(576, (576, 192, 192), norm="op")
    assert any_kernel.run(fused(layer), *layer.operands(1)).parallel_steps == 1


@pytest.mark.parametrize(
    ("rows", "residual"),
    [(5, ()), (5, (40,)), (5, (5, 1)), (1, (7, 40)), (5, (2, 1, 40)), (1, (0, 40)), (900, (1, 40))],
)
@pytest.mark.parametrize("down", [0, 40])
def test_a_residual_broadcasts_at_run_time(any_kernel, down, rows, residual):
    layer = Layer(activation="ReLU", down=down, residual=True)
    x, r = layer.operands(rows)[0], np.random.default_rng(0).random(residual, np.float32)
    assert models.error(any_kernel(fused(layer), x, r), *layer.exact(x, r)) < 2e-6


@pytest.mark.parametrize("options", [{}, {"block_size": 32, "level": 4}])
def test_nan_stays_in_its_row_and_a_zero_row_stays_zero(integer_kernel, options):
    layer = Layer(40, (70,), norm="op", **options)
    (x,) = layer.operands(14)
    x[3, 5], x[9, 0], x[11] = np.nan, np.inf, 0
    actual = integer_kernel(fused(layer), x)
    assert np.isnan(actual[[3, 9]]).all()
    assert np.isfinite(np.delete(actual, [3, 9], axis=0)).all()
    assert not actual[11].any()

"""Layer normalizations before and after a projection, against float64."""

import numpy as np
import pytest
from families.projection.projections import Layer
from support import models

SIZES = (1, 2, 7, 16, 17, 63, 64, 65, 129, 260)


def fused(layer, **options):
    model = models.fuse(layer.model(), **options)[0]
    assert len(model.graph.node) == 1
    return model


@pytest.mark.parametrize("size", SIZES)
def test_sizes_at_the_edges(kernel, size):
    layer = Layer(size, (size,), norm="layer", residual=True, biased=True, output_norm=True)
    for rows in (0, 1, 5, 140):
        operands = layer.operands(rows)
        actual = kernel.run(fused(layer), *operands, threads=3).output
        assert models.error(actual, *layer.exact(*operands)) < 2e-5


def test_a_large_mean_costs_only_the_bits_that_it_takes(kernel):
    layer = Layer(384, (40,), "ReLU", 384, norm="layer formula", residual=True, output_norm=True)
    operands = [x + np.float32(1000) for x in layer.operands(9)]
    assert models.error(kernel(fused(layer), *operands), *layer.exact(*operands)) < 2e-4


def test_any_plan_gives_the_same_bits(kernel):
    layer = Layer(40, (300,), "GELU", 70, norm="layer", residual=True, output_norm=True)
    results = [
        kernel.run(fused(layer, workspace_budget=budget), *layer.operands(300), threads=threads)
        for budget, threads in ((256, 1), (20_000, 2), (None, 5))
    ]
    assert len({result.output.tobytes() for result in results}) == 1


@pytest.mark.parametrize(("rows", "residual"), [(5, (40,)), (1, (7, 40)), (5, (2, 1, 40))])
def test_it_follows_a_residual_that_broadcasts(any_kernel, rows, residual):
    layer = Layer(residual=True, output_norm=True)
    x, r = layer.operands(rows)[0], np.random.default_rng(0).random(residual, np.float32)
    assert models.error(any_kernel(fused(layer), x, r), *layer.exact(x, r)) < 2e-6


def test_nan_stays_in_its_row(kernel):
    layer = Layer(40, (70,), norm="layer", output_norm=True)
    (x,) = layer.operands(14)
    x[3, 5], x[9, 0] = np.nan, np.inf
    is_finite = np.isfinite(kernel(fused(layer), x))
    assert not is_finite[[3, 9]].any() and np.delete(is_finite, [3, 9], axis=0).all()

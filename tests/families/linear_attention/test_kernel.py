"""Tests linear attention against float64, on each instruction set."""

import numpy as np
import pytest
from families.linear_attention.recurrences import VARIANTS, Recurrence
from support import contrib, models
from support.driver import KernelError

pytestmark = contrib.needs_todays_ops


def assert_exact(variant, kernel, feeds):
    for actual, expected in zip(
        variant.run(kernel, feeds).outputs, variant.exact(feeds), strict=True
    ):
        assert models.error(actual, expected) < 2e-6


@pytest.mark.parametrize("variant", VARIANTS, ids=repr)
def test_at_the_edges_of_a_chunk(kernel, variant):
    for tokens in (0, 1, 2, 3, 15, 16, 17, 37):
        assert_exact(variant, kernel, variant.feeds(tokens))


@pytest.mark.parametrize("decay", [0, -1e-3, -30, -1e4, -np.inf])
def test_a_long_prompt_of_equal_keys_with_any_decay(kernel, decay):
    """A chunk never divides by a decay, and equal keys are the worst case of its corrections."""
    variant = Recurrence()
    feeds = variant.feeds(200, batch=1)
    feeds["decay"][:, ::3], feeds["k"][:, 50:150], feeds["beta"][:, ::2] = (
        decay,
        feeds["k"][:, :1],
        1,
    )
    assert_exact(variant, kernel, feeds)


@pytest.mark.parametrize("name", ["q", "k", "v", "decay", "beta"])
def test_a_nan_reaches_no_earlier_token(kernel, name):
    variant = Recurrence()
    feeds = variant.feeds(20)
    expected = variant.run(kernel, feeds).outputs[0]
    feeds[name][0, 9] = np.nan
    actual = variant.run(kernel, feeds).outputs[0]
    np.testing.assert_array_equal(actual[0, :9], expected[0, :9])
    np.testing.assert_array_equal(actual[1], expected[1])
    assert np.isnan(actual[0, 9]).all()


def test_it_obeys_its_plan_on_any_number_of_threads(any_kernel):
    variant = VARIANTS[1]
    stated = models.attributes(models.fused_nodes(models.fuse(variant.model())[0])[0])
    one, many = (variant.run(any_kernel, variant.feeds(40), threads) for threads in (1, 4))
    models.assert_close(many.outputs, one.outputs, 0)
    assert 0 < one.peak_scratch <= stated["workspace_bytes"]


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("q", (2, 32), "not of rank 3"),
        ("q", (2, 3, 1), "do not fit the numbers of heads"),
        ("k", (2, 3, 8), "do not fit the numbers of heads"),
        ("k", (2, 3, 64), "do not fit the numbers of heads"),
        ("k", (2, 2, 32), "the keys"),
        ("v", (2, 3, 0), "the values"),
        ("past", (2, 2, 16, 23), "the state"),
        ("decay", (2, 3, 3), "the decays"),
        ("beta", (2, 3, 3), "the betas"),
    ],
)
def test_shapes_that_do_not_fit(any_kernel, name, shape, cause):
    with pytest.raises(KernelError, match=cause):
        Recurrence().run(any_kernel, Recurrence().feeds(3) | {name: np.zeros(shape, np.float32)})

"""Tests the experts' kernel against float64, on each instruction set."""

import numpy as np
import pytest
from families.experts.experts import FLOAT, QUANTIZED, Mixture
from support import contrib, models
from support.driver import KernelError

pytestmark = contrib.needs_todays_ops
TOKENS = (0, 1, 2, 7, 33, 150)


def assert_exact(kernel, mixture):
    for tokens in TOKENS:
        feeds = mixture.feeds(tokens, seed=tokens)
        error = models.error(mixture.run(kernel, feeds).output, mixture.exact(feeds))
        assert error < (3e-2 if mixture.rounds else 3e-6), tokens


@pytest.mark.parametrize("mixture", FLOAT, ids=repr)
def test_float_experts(kernel, mixture):
    assert_exact(kernel, mixture)


@pytest.mark.parametrize("mixture", QUANTIZED, ids=repr)
def test_quantized_experts(integer_kernel, mixture):
    assert_exact(integer_kernel, mixture)


@pytest.mark.parametrize("mixture", [FLOAT[1], *QUANTIZED[:3]], ids=repr)
def test_every_plan_and_number_of_threads_gives_the_same_bits(kernel, mixture):
    feeds = mixture.feeds(40)
    expected = mixture.run(kernel, feeds, threads=1).output
    for budget, threads in ((None, 5), (256, 1), (2000, 2)):
        fused = models.fuse(mixture.model(), workspace_budget=budget)[0]
        stated = models.attributes(models.fused_nodes(fused)[0])
        result = contrib.run_kernel(kernel, fused, feeds, threads)
        np.testing.assert_array_equal(result.output, expected)
        assert (
            result.peak_scratch
            <= threads * stated["workspace_bytes"] + stated["shared_workspace_bytes"]
        )


def test_more_tokens_than_are_routed_at_a_time(any_kernel):
    mixture = Mixture(8, 8)
    feeds = mixture.feeds(4096 + 3)
    assert models.error(mixture.run(any_kernel, feeds).output, mixture.exact(feeds)) < 3e-6


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6])
def test_an_outlier_stays_in_its_token(integer_kernel, value):
    mixture = QUANTIZED[0]
    feeds = mixture.feeds(4)
    expected = mixture.exact(feeds)
    feeds["x"][1, 5] = value
    actual = mixture.run(integer_kernel, feeds).output
    assert models.error(np.delete(actual, 1, 0), np.delete(expected, 1, 0)) < 3e-6
    assert not np.allclose(actual[1], expected[1], atol=1e-2)


def test_an_expert_that_is_not_chosen_is_not_read(any_kernel):
    mixture = Mixture()
    fused, feeds = models.fuse(mixture.model())[0], mixture.feeds(9)
    feeds["logits"][:, 0] = -50
    for tensor in fused.graph.initializer:
        if tensor.dims:
            array = np.frombuffer(tensor.raw_data, np.float32).reshape(tensor.dims).copy()
            array[0] = np.nan
            tensor.raw_data = array.tobytes()
    assert (
        models.error(contrib.run_kernel(any_kernel, fused, feeds).output, mixture.exact(feeds))
        < 3e-6
    )


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("x", (3, 63), "does not end in 64"),
        ("x", (), "does not end in 64"),
        ("logits", (2, 5), "the router's logits"),
        ("logits", (3, 6), "the router's logits"),
        ("weights", (3,), "the router's weights"),
    ],
)
def test_shapes_that_do_not_fit(any_kernel, name, shape, cause):
    mixture = Mixture(bits=4, has_router_weights=True)
    with pytest.raises(KernelError, match=cause):
        mixture.run(any_kernel, mixture.feeds(3) | {name: np.zeros(shape, np.float32)})

"""Tests that a float16 region stays in float32 between its borders."""

import numpy as np
import pytest
from families.convolution.test_match import REGIONS, SWISH, graph, others
from support import models


@pytest.mark.parametrize("name", [name for name in REGIONS if name != "a Shape"])
def test_a_float16_region_has_casts_only_at_its_borders(name):
    original = graph(SWISH + REGIONS[name][0], dtype="float16")
    fused = models.fuse(original)[0]
    assert "Conv" not in models.op_types(fused)
    made = {name: node for node in fused.graph.node for name in node.output}
    images = [node.input[0] for node in fused.graph.node if node.op_type == "Cast"]
    assert sum(x == "x" or (x in made and made[x].op_type != "Constant") for x in images) == 2
    feeds = {"x": np.random.default_rng(1).standard_normal((2, 16, 4, 6)).astype("f2")}
    models.assert_same_results(original, fused, feeds, 2e-3)


def test_values_between_float16_convolutions_may_pass_the_largest_float16():
    body = "a = Conv(x, large) b = Relu(a) c = Mul(b, b) d = Add(c, a) y = Conv(d, small)"
    ones = np.ones((8, 8, 1, 1), "f2")
    constants = {"large": 100 * ones, "small": (ones / 1024).astype("f2")}
    original = models.parse("(T[N,8,H,W] x) => (T[N,8,H,W] y)", body, constants, dtype="float16")
    fused, feeds = models.fuse(original)[0], {"x": np.ones((1, 8, 2, 2), "f2")}
    for plugin in (True, False):
        (result,) = models.run(fused, feeds, plugin=plugin)
        np.testing.assert_allclose(result, (800**2 + 800) / 128, 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_clip_keeps_its_limit_a_scalar(dtype, tmp_path):
    body = "m = ReduceMin<keepdims=0>(x) c = Clip(t, , m) y = Conv(c, w)"
    original = graph(SWISH + body, dtype=dtype)
    fused = models.fuse(original)[0]
    feeds = {"x": np.random.default_rng(1).random((2, 16, 4, 6)).astype(dtype)}
    models.assert_same_results(original, fused, feeds, 2e-3)
    restored = models.restored(fused, tmp_path)
    models.assert_close(models.run(restored, feeds), models.run(original, feeds), 2e-3)


def test_the_models_own_casts_still_round():
    original = graph("a = Conv(x, w) h = Cast<to=10>(a) b = Cast<to=1>(h) y = Conv(b, w)")
    fused = models.fuse(original)[0]
    assert others(fused)["Cast"] == 2

"""Tests group normalization: its kernel against float64, and every spelling of it."""

import functools

import numpy as np
import pytest
from families.convolution import group_norms
from families.convolution.convolutions import ACTIVATIONS, channels_last
from families.convolution.group_norms import SPELLINGS, Norm
from support import models
from support.breaks import after, fields
from support.driver import KernelError

from glufuse.families.convolution import group_norm

RANDOM = np.random.default_rng(0)


@functools.cache
def fused(norm):
    model, report = models.fuse(norm.model())
    assert report.counts == {"Conv": 1}, (models.reasons(report), report.warnings)
    return model


def error(kernel, norm, x, threads=1):
    result = kernel.run(fused(norm), channels_last(x), threads=threads)
    return models.error(result.output, channels_last(norm.exact(x)))


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (15, 3), (16, 16), (34, 2), (320, 32)])
def test_against_float64(kernel, channels, groups):
    norm = Norm(channels, groups)
    for shape in ((3, 1, 2), (1, 3, 5), (2, 4, 4), (2, 1, 17), (40, 5, 7), (2, 33, 31)):
        x = RANDOM.standard_normal((shape[0], channels, *shape[1:]), "f4")
        assert error(kernel, norm, x + RANDOM.standard_normal((channels, 1, 1), "f4"), 2) < 1e-6


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_on_a_sequence(kernel, activation):
    x = RANDOM.standard_normal((2, 24, 37), "f4")
    assert error(kernel, Norm(activation=activation, rank=3), x) < 1e-6


@pytest.mark.parametrize("mean", [1e3, -1e5, 3e6])
@pytest.mark.parametrize("side", [5, 90])
def test_a_mean_that_is_large_beside_the_spread(kernel, mean, side):
    x = (RANDOM.standard_normal((1, 24, side, side)) + mean).astype("f4")
    assert error(kernel, Norm(activation="none"), x) < 1e-6
    x[0, :, 0, 0] = 0  # the kernel measures the other pixels from this one
    assert error(kernel, Norm(activation="none"), x) < 1e-6


def test_a_nan_stays_in_its_group(kernel):
    norm, x = Norm(), RANDOM.standard_normal((2, 24, 5, 5), "f4")
    x[0, 7, 2, 3], x[1, 23, 0, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = channels_last(norm.exact(x))
    np.testing.assert_allclose(kernel(fused(norm), channels_last(x)), expected, 1e-5, 1e-6)


def test_threads_and_scratch(kernel):
    model, x = fused(Norm(64, 8)), RANDOM.standard_normal((2, 80, 80, 64), "f4")
    one, three = (kernel.run(model, x, threads=threads) for threads in (1, 3))
    assert one.output.tobytes() == three.output.tobytes() and min(one.tasks) >= 16
    stated = models.attributes(models.fused_nodes(model)[0])
    assert 0 < three.peak_scratch <= stated["shared_workspace_bytes"]
    assert 0 < kernel.run(model, x[:, :2, :2].copy()).peak_scratch <= stated["workspace_bytes"]


def test_empty_and_wrong_inputs(any_kernel):
    for shape in ((0, 3, 3, 24), (2, 0, 3, 24)):
        assert any_kernel(fused(Norm()), np.zeros(shape, "f4")).shape == shape
    for shape, message in (((1, 3, 3, 25), "equal groups"), ((1, 3, 3, 28), "scale")):
        with pytest.raises(KernelError, match=message):
            any_kernel(fused(Norm()), np.zeros(shape, "f4"))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_node_before_its_convolution(spelling, tmp_path):
    norm, x = Norm(spelling=spelling), RANDOM.standard_normal((2, 24, 4, 5), "f4")
    original = norm.model("y = Conv(t, w)", w=np.eye(24, dtype="f4").reshape(24, 24, 1, 1))
    model, report = models.fuse(original)
    assert models.op_types(model) == ["Reorder", "GroupNorm", "Convolution", "Reorder"]
    restored = models.restored(model, tmp_path)
    assert "Transpose" not in models.op_types(restored) and not report.warnings
    for each, plugin in ((model, True), (model, False), (restored, False)):
        assert models.error(models.run(each, {"x": x}, plugin=plugin)[0], norm.exact(x)) < 2e-6


@pytest.mark.parametrize("skip_shape", [(2, 4, 5, 24), (2, 1, 1, 24), (2, 24)])
def test_skip_group_norm(skip_shape):
    gamma, beta, bias = RANDOM.standard_normal((3, 24), "f4")
    stated = f"groups=4, activation=1, epsilon={group_norms.EPSILON}"
    original = models.parse(
        f"(T[2,4,5,24] x, T{list(skip_shape)} skip) => (T[2,4,5,24] y, T[2,4,5,24] sum)",
        f"y, sum = com.microsoft.SkipGroupNorm<{stated}>(x, gamma, beta, skip, bias)",
        {"gamma": gamma, "beta": beta, "bias": bias},
    )
    model, _ = models.fuse(original, everywhere=False)
    assert models.fused_types(model) == ["GroupNorm"] and "Transpose" not in models.op_types(model)
    assert not models.reorders(model)
    x, skip = (RANDOM.standard_normal(shape, "f4") for shape in ((2, 4, 5, 24), skip_shape))
    total = x + skip.reshape(2, *(skip_shape[1:-1] or (1, 1)), 24) + bias
    normal = group_norms.exact(np.moveaxis(total, 3, 1), 4, gamma, beta)
    expected = [channels_last(ACTIVATIONS["Swish"][1](normal)).astype("f4"), total]
    for plugin in (True, False):
        models.assert_close(
            models.run(model, {"x": x, "skip": skip}, plugin=plugin), expected, 2e-6
        )


@pytest.mark.parametrize(
    ("grouped", "back"),
    [([1, 4, -1], "Shape(x)"), ([0, 5, -1], "Shape(x)"), ([0, 4, -1], "Identity(other)")],
)
def test_reshapes_that_are_not_proved_to_group_and_ungroup(grouped, back):
    text = (
        f"g = Reshape(x, grouped) n = InstanceNormalization(g, u, u) z = {back} y = Reshape(n, z)"
    )
    constants = {"grouped": grouped, "u": np.ones(grouped[1], "f4"), "other": [0, 24, 10, -1]}
    model = models.parse("(T[N,24,5,W] x) => (T[?,?,?,?] y)", text, constants)
    assert not models.fuse(model)[1].counts


@pytest.mark.parametrize("wrong", [{"epsilon": 1e-5}, {"shifts": np.zeros(24)}])
def test_the_check_sees_a_break(wrong, monkeypatch):
    after(group_norm, "read_group_norm", fields(**wrong))(monkeypatch)
    report = models.fuse(Norm().model())[1]
    assert "Conv" not in report.counts and "the Conv at" in report.warnings[0]


def test_an_op_that_is_not_fused_is_put_back():
    original = Norm(activation="none", spelling="opset 21").model()
    model, report = models.fuse(original, everywhere=False)
    assert not report.counts and models.op_types(model) == models.op_types(original)

"""Tests the convolution and pooling kernels against float64, around the edges of their tiles."""

import dataclasses

import numpy as np
import pytest
from families.convolution import convolutions
from families.convolution.convolutions import ACTIVATIONS, ConvLayer, alone, channels_last, windows
from support import models

SAME = (1, 1, 1, 1)
LAYERS = {
    "in place": ConvLayer((40,), 33, residual=True),
    "a slice in place": ConvLayer((8,), 16, sliced=True, residual=True),
    "a padded depth": ConvLayer((13,), 1),
    "colliding pixels": ConvLayer((512,), 17),
    "large weights": ConvLayer((300, 20), 260, gated=True),
    "a padded 1x1": ConvLayer((8,), 8, pads=(1, 0, 2, 3)),
    "a stem": ConvLayer((3,), 16, (3, 3), (2, 2), pads=SAME),
    "a ReLU of a sum": ConvLayer((8,), 70, activation="ReLU", residual=True, activates_sum=True),
    "a sum with a ReLU": ConvLayer((8,), 70, activation="ReLU", residual=True),
    "a plain sum": ConvLayer((136,), 64, activation="none", residual=True),
    "slopes": ConvLayer((8,), 61, activation="PRelu", residual=True, activates_sum=True),
    "a GLU": ConvLayer((8,), 37, activation="Sigmoid", gate_half=1, residual=True),
    "two chunks": ConvLayer((9, 7), 65, (3, 3), (2, 2), pads=SAME, upsampled=True, sliced=True),
    "dilated": ConvLayer((5,), 31, (2, 3), (1, 3), (3, 2), (4, 0, 1, 5)),
    "same, upper": ConvLayer((4,), 9, (4, 3), (3, 2), pads="SAME_UPPER"),
    "same, lower": ConvLayer((4,), 9, (2, 4), (3, 1), pads="SAME_LOWER"),
    "eight pieces": ConvLayer(tuple(range(1, 9)), 32, (1, 2), gated=True, upsampled=True),
    "Winograd": ConvLayer((16,), 16, (3, 3), pads=SAME, residual=True, sliced=True),
    "Winograd, odd": ConvLayer((9, 4), 47, (3, 3), pads=(0, 2, 1, 0), upsampled=True),
    "Winograd, deep": ConvLayer((130,), 70, (3, 3), pads="SAME_UPPER"),
    "Winograd, a GLU": ConvLayer((8,), 17, (3, 3), pads=SAME, activation="GELU", gate_half=0),
    "Winograd, 5x5": ConvLayer((20, 9), 40, (5, 5), pads=(2,) * 4, upsampled=True, residual=True),
    "Winograd, upright": ConvLayer((48,), 64, (9, 1), (1, 2), pads=(4, 0, 4, 0)),
    "Winograd, dilated": ConvLayer((32,), 64, (3, 3), (1, 1), (2, 3), (2, 3, 2, 3), residual=True),
    "depthwise, with slopes": ConvLayer((70,), 70, (3, 3), depthwise=True, activation="PRelu"),
    "depthwise": ConvLayer((125,), 125, (3, 3), pads=SAME, depthwise=True, residual=True),
    "depthwise, wide": ConvLayer((200,), 200, (5, 5), (2, 2), pads=(2,) * 4, depthwise=True),
    "depthwise, in the padding": ConvLayer(
        (3,), 3, (2, 2), (1, 1), (2, 3), (4, 5, 0, 1), depthwise=True, sliced=True
    ),
}
SIDES = [(4, 4), (3, 5), (5, 7), (8, 9), (13, 22)]


def error(layer, result, feeds):
    return models.error(result.output, channels_last(layer.exact(feeds)))


@pytest.mark.parametrize("name", LAYERS)
def test_against_float64(kernel, name):
    layer = LAYERS[name]
    node = models.fused_nodes(convolutions.fused(layer))[0]
    assert models.attributes(node)["winograd"] == ("Winograd" in name)
    for sides in SIDES[: 4 if "large" in name or "deep" in name else None]:
        feeds = layer.feeds(*sides)
        assert error(layer, layer.run(kernel, feeds), feeds) < (
            1e-5 if "Winograd" in name else 1e-6
        )
    if "Winograd" in name:
        assert_runs_winograd(layer, kernel, feeds)
    if not layer.depthwise:
        # With a tile of 15 pixels, only the direct method is left.
        assert error(layer, layer.run(kernel, feeds, workspace_budget=4000), feeds) < 1e-6


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (5, 3), (7, 1)])
def test_depthwise_lines_around_a_tile_of_pixels(kernel, side, stride):
    """The last set of pads puts whole windows outside the image."""
    for pads in [(0,) * 4, (side // 2,) * 4, (7, 9, 6, 11)]:
        window = {"kernel": (3, side), "strides": (2, stride), "dilations": (2, 1), "pads": pads}
        layer = ConvLayer((35,), 35, depthwise=True, sliced=True, residual=True, **window)
        for pixels in (3, 4, 7, 8, 9, 16, 17):
            feeds = layer.feeds(6, (pixels - 1) * stride + side)
            assert error(layer, layer.run(kernel, feeds), feeds) < 1e-6


@pytest.mark.parametrize(
    ("channels", "side", "stride", "activation"),
    [(170, 3, 1, "none"), (70, 5, 2, "none"), (520, 3, 2, "Swish"), (33, 7, 1, "ReLU")],
)
def test_depthwise_images_of_several_strips_and_bands(kernel, channels, side, stride, activation):
    window = {"kernel": (side, side), "strides": (stride, stride), "pads": (side // 2,) * 4}
    layer = ConvLayer((channels,), channels, depthwise=True, activation=activation, **window)
    for height, width, batch in ((17, 49, 2), (9, 131, 1), (1, 700, 1), (1, 17, 40)):
        feeds = layer.feeds(height, width, batch)
        assert error(layer, layer.run(kernel, feeds, threads=3), feeds) < 1e-6


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_propagates_nan(kernel, activation):
    layer = ConvLayer((8,), 61, activation=activation, residual=True)
    feeds = layer.feeds(3, 5)
    feeds["x0"] *= 4
    feeds["x0"][0, 0, 0, 0] = np.nan
    actual, expected = layer.run(kernel, feeds).output, channels_last(layer.exact(feeds))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def assert_runs_winograd(layer, kernel, feeds):
    """It needs scratch, as only the direct method does too, which the small budget forces."""
    result = layer.run(kernel, feeds)
    direct = layer.run(kernel, feeds, workspace_budget=300)
    assert result.peak_scratch and result.output.tobytes() != direct.output.tobytes()


def assert_outliers_stay_in_their_windows(layer, kernel, feeds, places, value, **options):
    usual = np.abs(layer.exact(feeds)).mean()
    feeds = {name: array.copy() for name, array in feeds.items()}
    feeds["x0"][places] = value
    actual, expected = layer.run(kernel, feeds, **options).output, channels_last(layer.exact(feeds))
    marked = feeds | {
        "x0": np.where(feeds["x0"] == feeds["x0"][places].flat[0], np.nan, feeds["x0"])
    }
    is_reached = np.isnan(channels_last(layer.exact(marked)))
    assert is_reached.any() and not is_reached.all()
    assert np.abs(actual[~is_reached] - expected[~is_reached]).max() < 1e-4 * usual
    models.assert_close([actual[is_reached].astype(float)], [expected[is_reached]], 1e-5)
    return actual


@pytest.mark.parametrize("value", [np.nan, -np.inf, 20, 45, 70, 300, -1e4, 1e20, 1e37])
@pytest.mark.parametrize("pads", [SAME, (0, 2, 1, 0), (4, 3, 0, 5)])
def test_winograd_keeps_an_outlier_in_its_windows(kernel, pads, value):
    layer = ConvLayer((29, 8), 64, (3, 3), pads=pads, activation="none")
    feeds = layer.feeds(11, 13, batch=1)
    assert_runs_winograd(layer, kernel, feeds)
    pixels = [np.s_[:, 8, y, x] for y, x in ((0, 0), (3, 4), (5, 7), (6, 6), (10, 12))]
    for places in (*pixels, np.s_[:, :, 4, 5], np.s_[:, :, 2:, 3:], np.s_[:, :, :, 4]):
        assert_outliers_stay_in_their_windows(layer, kernel, feeds, places, value)


def test_only_the_squares_around_an_outlier_are_computed_directly(kernel):
    """The methods round differently, so equal bits show which squares were computed directly.

    The small budget forces the direct method, since it leaves no room for Winograd's.
    """
    layer = ConvLayer((16,), 16, (3, 3), pads=SAME)
    feeds = layer.feeds(12, 12, batch=1)
    feeds["x0"][0, 0, 4, 6] = 1e4
    guarded, direct = (layer.run(kernel, feeds, workspace_budget=b).output for b in (None, 2000))
    is_direct = (guarded == direct).reshape(3, 4, 3, 4, -1).all((1, 3, 4))
    assert np.argwhere(is_direct).tolist() == [[0, 1], [1, 1]]


def test_a_channel_on_another_scale_hides_no_outlier(kernel):
    layer = ConvLayer((24,), 25, (3, 3), pads=SAME, activation="none")
    layer.constants["w"][:, 0] *= 1e-5
    feeds = layer.feeds(12, 12, batch=1)
    feeds["x0"][:, 0] *= 1e5
    assert_runs_winograd(layer, kernel, feeds)
    assert_outliers_stay_in_their_windows(layer, kernel, feeds, np.s_[:, 1, 5, 5], 1e5)


@pytest.mark.parametrize(("cause", "width"), [("weights", 17), ("channel", 18)])
def test_one_large_filter_hides_no_outlier_from_the_others(kernel, cause, width):
    """Each case has its own number of output channels, since equal layers share a cached model."""
    layer = ConvLayer((24,), width, (3, 3), pads=SAME, activation="none")
    feeds = layer.feeds(12, 12, batch=1)
    if cause == "weights":
        layer.constants["w"][0, 0] *= 1e4
    else:
        layer.constants["w"][1:, 0] = 0
        feeds["x0"][:, 0] *= 1e4
    assert_runs_winograd(layer, kernel, layer.feeds(12, 12, batch=1))
    feeds["x0"][:, 1, 5, 5] = 1e5
    moved = layer.run(kernel, feeds).output - channels_last(layer.exact(feeds))
    moved[:, 4:7, 4:7] = 0
    assert np.abs(moved[..., 1:]).max() < 1e-4


def test_outliers_give_the_same_bits_within_any_workspace(kernel):
    layer = ConvLayer((16,), 70, (3, 3), pads=SAME, residual=True)
    feeds = layer.feeds(18, 21)
    feeds["x0"][:, 3, ::7, ::5] = 1e9
    plans = ({"threads": 3}, {"workspace_budget": 110_000})
    first, second = (layer.run(kernel, feeds, **plan) for plan in plans)
    assert first.output.tobytes() == second.output.tobytes()
    assert second.peak_scratch <= 110_000


@pytest.mark.parametrize("name", ["two chunks", "large weights", "Winograd", "depthwise"])
def test_the_same_bits_within_any_workspace(kernel, name):
    layer, results = LAYERS[name], set()
    feeds = layer.feeds(10, 13) if "large" in name else layer.feeds(18, 21)
    for threads, budget in ((1, None), (3, 110_000), (2, 150_000 if name == "Winograd" else 256)):
        result = layer.run(kernel, feeds, threads, workspace_budget=budget)
        stated = models.attributes(
            models.fused_nodes(convolutions.fused(layer, workspace_budget=budget))[0]
        )
        assert stated["workspace_bytes"] <= (budget or 1 << 21)
        limit = threads * stated["workspace_bytes"] + stated["shared_workspace_bytes"]
        assert result.peak_scratch <= limit
        results.add(result.output.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", ["in place", "a stem", "Winograd", "depthwise"])
def test_sixteen_threads_have_work(any_kernel, name):
    assert min(LAYERS[name].run(any_kernel, LAYERS[name].feeds(80, 80, batch=1)).tasks) >= 16


def test_sixteen_threads_have_work_on_one_long_line(any_kernel):
    layer = LAYERS["depthwise"]
    assert layer.run(any_kernel, layer.feeds(1, 2000, batch=1)).tasks[0] >= 16


@pytest.mark.parametrize("name", ["in place", "slopes", "a GLU", "Winograd", "depthwise"])
def test_a_residual_broadcasts_either_way(any_kernel, name):
    layer = LAYERS[name]
    small, large = layer.feeds(1, 5, batch=1), layer.feeds(4, 5)
    for feeds in (large | {"r": small["r"]}, small | {"r": large["r"]}):
        assert error(layer, layer.run(any_kernel, feeds), feeds) < 1e-5


def test_a_gate_broadcasts_along_the_batch_either_way(any_kernel):
    layer = ConvLayer((8,), 8, gated=True)
    one, three = layer.feeds(2, 3, batch=1), layer.feeds(2, 3, batch=3)
    for feeds in (one | {"gate": three["gate"]}, three | {"gate": one["gate"]}):
        assert error(layer, layer.run(any_kernel, feeds), feeds) < 1e-6


@pytest.mark.parametrize("name", ["in place", "Winograd", "depthwise"])
def test_a_residual_of_one_pixel_for_each_image(kernel, name):
    layer = LAYERS[name]
    for images in (1, 3):
        feeds = layer.feeds(15, 19, batch=3) | {"r": layer.feeds(1, 1, batch=images)["r"]}
        for budget in (None, 4000):  # The small one leaves only the direct method.
            result = layer.run(kernel, feeds, threads=2, workspace_budget=budget)
            assert error(layer, result, feeds) < 1e-5
    if name == "Winograd":
        assert_runs_winograd(layer, kernel, feeds)


@pytest.mark.parametrize("name", ["in place", "Winograd", "depthwise"])
def test_an_empty_batch(any_kernel, name):
    layer = dataclasses.replace(LAYERS[name], residual=False)
    assert layer.run(any_kernel, layer.feeds(4, 5, batch=0)).output.shape == (
        0,
        4,
        5,
        layer.out_channels,
    )


POOLS = {
    "MaxPool<kernel_shape=[5,3], pads=[2,1,2,0], strides=[1,2]>": lambda x: windows(
        x, (5, 3), (1, 2), pads=(2, 1, 2, 0), fill=-np.inf
    ).max((4, 5)),
    "AveragePool<kernel_shape=[3,3], pads=[1,2,0,1]>": lambda x: np.nanmean(
        windows(x, (3, 3), pads=(1, 2, 0, 1), fill=np.nan), (4, 5)
    ),
    "AveragePool<kernel_shape=[2,3], pads=[1,1,1,1], count_include_pad=1>": lambda x: windows(
        x, (2, 3), pads=SAME
    ).mean((4, 5)),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdims=True),
}


@pytest.mark.parametrize("pool", POOLS)
def test_pools(kernel, pool):
    body = f"a = Conv(x, w) s = Sigmoid(a) t = Mul(a, s) y = {pool}(t)"
    original = models.parse(
        "(T[?,2,?,?] x) => (T[?,2,?,?] y)", body, {"w": np.ones((2, 2, 1, 1), "f4")}
    )
    model, random = alone(models.fuse(original)[0], 1), np.random.default_rng(0)
    sizes = list(zip((1, 16, 125, 130, 64), SIDES, strict=True))
    if "Global" in pool:  # these sizes are summed in bands of lines
        sizes += [(3, (101, 173)), (35, (95, 93)), (300, (19, 15)), (4097, (4, 4)), (8, (2, 9000))]
        assert len(kernel.run(model, np.zeros((64, 14, 14, 192), "f4")).tasks) == 1
    for channels, sides in sizes:
        x = random.standard_normal((2, channels, *sides), "f4") - 3
        expected = channels_last(POOLS[pool](x.astype(np.float64)))
        # The rounding error of a float32 sum grows with the square root of its length.
        limit = max(1e-6, 5e-8 * np.prod(sides) ** 0.5) if "Global" in pool else 1e-6
        assert models.error(kernel(model, channels_last(x)), expected) < limit


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "Conv"])
def test_a_window_that_passes_the_image_does_what_stock_does(op, stride):
    last = f"y = {op}<kernel_shape=[6,2], strides=[{stride},1], pads=[0,0,1,0]>"
    last += "(t, tall)" if op == "Conv" else "(t)"
    weights = {"w": np.ones((3, 3, 1, 1), "f4"), "tall": np.ones((3, 3, 6, 2), "f4")}
    body = f"a = Conv(x, w) s = Sigmoid(a) t = Mul(a, s) {last}"
    original = models.parse("(T[1,3,?,4] x) => (T[1,3,?,?] y)", body, weights)
    fused, report = models.fuse(original)
    assert report.counts == {"Conv": 2}
    for height in range(1, 6):
        feeds = {"x": np.random.default_rng(0).standard_normal((1, 3, height, 4), "f4")}
        try:
            expected = models.run(original, feeds, optimized=False)
        except Exception:
            with pytest.raises(Exception, match="shorter than the window"):
                models.run(fused, feeds, plugin=True)
        else:
            models.assert_close(models.run(fused, feeds, plugin=True), expected, 1e-5)

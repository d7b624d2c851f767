"""Tests the methods that a convolution chooses from the sizes of each run.

They round differently and need different scratch, which shows which one has run.
test_kernel_lines.py tests the method that goes line by line.
"""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from families.convolution import convolutions
from families.convolution.convolutions import ConvLayer, channels_last
from families.convolution.test_kernel import (
    SAME,
    assert_outliers_stay_in_their_windows,
    assert_runs_winograd,
    error,
)
from support import models
from support.driver import SANITIZE


def line(channels, filters, taps, dilation=1, pads=None, **others):
    pads = [(taps - 1) * dilation // 2] * 2 if pads is None else pads
    window = {"kernel": (1, taps), "dilations": (1, dilation), "pads": (0, pads[0], 0, pads[1])}
    return ConvLayer(channels, filters, sequence=True, **window, **others)


@pytest.mark.parametrize("dilation", [1, 2, 5])
@pytest.mark.parametrize("taps", [3, 5, 6, 7, 11, 33])
def test_winograd_along_a_sequence(kernel, taps, dilation):
    layer = line((37, 20), 70, taps, dilation, residual=True, activation="LeakyReLU")
    shortest = 2 - taps % 2
    for length in (shortest, 4 * dilation + 3, 8 * dilation + shortest, 8 * dilation + 2, 301):
        feeds = layer.feeds(1, length + (dilation - 1) * (1 - taps % 2))
        result = layer.run(kernel, feeds, threads=2)
        assert error(layer, result, feeds) < 1e-5
    assert_runs_winograd(layer, kernel, feeds)


SEQUENCES = {
    "pointwise, a GLU": line((40,), 24, 1, activation="Sigmoid", gate_half=1),
    "strided": line((1,), 33, 10, pads=(0, 0), strides=(1, 5), activation="GELU"),
    "long": line((2,), 5, 400, pads=(200, 200), strides=(1, 160)),
    "gated and sliced": line((9,), 8, 2, 3, (3, 0), gated=True, sliced=True, residual=True),
    "depthwise": line((45,), 45, 31, depthwise=True),
    "depthwise, dilated": line((20,), 20, 3, 4, depthwise=True, activation="PRelu"),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_the_other_methods_on_sequences(kernel, name):
    layer = SEQUENCES[name]
    for length, batch in ((10, 1), (47, 3), (1000, 1), (12, 0)):
        feeds = layer.feeds(1, length, batch)
        result, exact = layer.run(kernel, feeds), channels_last(layer.exact(feeds))
        assert result.output.shape == exact.shape
        assert batch == 0 or models.error(result.output, exact) < 2e-6


@pytest.mark.parametrize("value", [np.nan, np.inf, 45, 300, 1e20, 1e37])
@pytest.mark.parametrize(("taps", "dilation", "pads"), [(3, 1, None), (7, 3, None), (5, 1, (9, 0))])
def test_winograd_keeps_an_outlier_of_a_sequence_in_its_windows(
    kernel, taps, dilation, pads, value
):
    layer = line((120,), 96, taps, dilation, pads, activation="none")
    feeds = layer.feeds(1, 203, batch=1)
    assert_runs_winograd(layer, kernel, feeds)
    singles = [np.s_[:, 8, place] for place in (0, 1, 50, 51, 52, 53, 201, 202)]
    for places in (*singles, np.s_[:, :, 40], np.s_[:, :, 41:], np.s_[:, :, :90]):
        assert_outliers_stay_in_their_windows(layer, kernel, feeds, places, value)


@pytest.mark.parametrize("channels", [8, 13, 64])
def test_thin_and_tiny_images(kernel, channels):
    layer = ConvLayer((channels,), 40, (3, 3), pads=SAME, residual=True)
    for sides in ((1, 1), (1, 2), (2, 1), (2, 2), (3, 3), (1, 90), (90, 1), (2, 33), (5, 5)):
        for batch in (1, 30):
            feeds = layer.feeds(*sides, batch)
            assert error(layer, layer.run(kernel, feeds, threads=2), feeds) < 1e-5


def test_an_image_without_pixels_gives_the_bias_where_the_padding_has_a_window(any_kernel):
    layer = ConvLayer((16,), 32, (3, 3), pads=(2, 1, 2, 1))
    feeds = layer.feeds(0, 40)
    assert error(layer, layer.run(any_kernel, feeds), feeds) < 1e-6


def assert_runs_tap_by_tap(layer, kernel, feeds):
    """The other methods multiply padding at the sides, which gives NaN with infinite weights."""
    model = convolutions.alone(convolutions.fused(layer))
    name = models.fused_nodes(model)[0].input[0]
    (weights,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    weights.raw_data = np.full(weights.dims, np.inf, "f4").tobytes()
    ones = [np.ones_like(x) for x in convolutions.inputs_of(feeds)]
    probed = kernel.run(model, *ones).output
    assert np.isinf(probed).any() and not np.isnan(probed).any()
    result = layer.run(kernel, feeds, threads=3)
    assert result.peak_scratch == 0 and error(layer, result, feeds) < 1e-6
    return result


TINY = {
    "a residual": ConvLayer((120,), 70, (3, 3), pads=SAME, residual=True),
    "pieces": ConvLayer((24, 141), 33, (5, 4), (2, 1), (1, 1), (3, 2, 2, 3), sliced=True),
    "dilated": ConvLayer((40,), 24, (3, 2), (1, 2), (2, 3), (2, 3, 3, 4)),
    "a GLU": ConvLayer((90,), 21, (3, 3), pads=SAME, activation="Sigmoid", gate_half=1),
    "windows in the padding": ConvLayer((30,), 16, (2, 2), pads=(3, 0, 0, 4)),
}


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_image_is_multiplied_tap_by_tap(kernel, name):
    layer = TINY[name]
    for sides, batch in (((2, 2), 1), ((2, 2), 16), ((2, 1), 33), ((2, 2), 50)):
        feeds = layer.feeds(*sides, batch)
        result = assert_runs_tap_by_tap(layer, kernel, feeds)
        assert result.output.tobytes() == layer.run(kernel, feeds).output.tobytes()


@pytest.mark.parametrize(
    ("channels", "filters"), [(1, 1), (3, 8), (4, 9), (5, 16), (127, 17), (128, 32), (261, 49)]
)
def test_tap_by_tap_around_the_edges_of_its_tiles(kernel, channels, filters):
    """Each image adds one row to the product of a corner's tap.

    Each piece of the input has its own products. The second keeps the method of lines away.
    """
    layer = ConvLayer((channels, 120), filters, (3, 3), pads=SAME)
    for batch in (*range(1, 10), 15, 16, 17):
        assert_runs_tap_by_tap(layer, kernel, layer.feeds(2, 2, batch))


def test_a_tiny_pointwise_layer_goes_tap_by_tap(kernel):
    """Its pixels lie 2 KiB apart, so lines are not used, and the direct method would copy them."""
    layer = ConvLayer((512,), 16, activation="none")
    assert_runs_tap_by_tap(layer, kernel, layer.feeds(1, 2, batch=1))


@pytest.mark.parametrize("channels", [112, 128, 144])
def test_two_pixels_of_a_medium_layer_are_not_worth_copying(any_kernel, channels):
    layer = ConvLayer((channels,), channels, (3, 3), pads=SAME)
    feeds = layer.feeds(1, 2, batch=1)
    result = layer.run(any_kernel, feeds)
    assert result.peak_scratch == 0 and error(layer, result, feeds) < 1e-6


@pytest.mark.parametrize("filters", [33, 40, 48, 65, 80])
def test_half_a_panel_joins_the_one_before_in_tiles_of_every_height(kernel, filters):
    """The windows lie 2 KiB apart, which keeps the method of lines away."""
    layer = ConvLayer((16,), filters, (3, 3), (1, 32), pads=SAME, residual=True)
    for height in range(1, 11):
        assert not assert_runs_tap_by_tap(layer, kernel, layer.feeds(height, 33, batch=1)).tasks


def test_half_a_panel_is_a_task_of_its_own_in_a_larger_layer(kernel):
    layer = ConvLayer((512,), 48, (3, 3), pads=SAME)
    assert assert_runs_tap_by_tap(layer, kernel, layer.feeds(2, 2, batch=1)).tasks == [2]


def test_a_block_of_taps_may_start_and_end_within_a_line(kernel):
    """The windows lie 2 KiB apart, which keeps the method of lines away."""
    layer = ConvLayer((256,), 16, (3, 3), (2, 2), pads=SAME)
    for width in (63, 65, 127, 129, 131):
        assert_runs_tap_by_tap(layer, kernel, layer.feeds(1, width, batch=3))


def test_tap_by_tap_keeps_a_nan_in_its_windows(kernel):
    layer = ConvLayer((120,), 8, (3, 3), pads=SAME, activation="none")
    feeds = layer.feeds(3, 3, batch=2)
    assert_runs_tap_by_tap(layer, kernel, feeds)
    for places in (np.s_[0, 1, 0, 2], np.s_[0, 1, 2, 2], np.s_[1, 1, 0, 0]):
        assert_outliers_stay_in_their_windows(layer, kernel, feeds, places, np.nan)


LOW = {
    "3x3": (ConvLayer((37, 20), 70, (3, 3), pads=SAME, residual=True, sliced=True), 2),
    "5x5": (ConvLayer((40,), 64, (5, 5), pads=(2,) * 4), 3),
    "strided": (ConvLayer((64,), 64, (5, 3), (2, 1), (1, 2), (3, 2, 3, 2)), 3),
    "a row in the padding": (ConvLayer((96,), 96, (5, 3), pads=(5, 1, 0, 1)), 3),
    "upsampled": (ConvLayer((48,), 64, (3, 3), pads=SAME, upsampled=True), 2),
}


@pytest.mark.parametrize("name", LOW)
def test_winograd_on_a_low_image(kernel, name):
    layer, height = LOW[name]
    for width in (97, 250):
        feeds = layer.feeds(height, width, batch=3)
        result = layer.run(kernel, feeds, threads=2)
        assert error(layer, result, feeds) < 1e-5
    assert_runs_winograd(layer, kernel, feeds)


def test_a_row_of_a_low_image_leaves_out_its_taps_in_the_padding(kernel):
    """It then has the bits of a convolution that lacks those taps."""
    layer = ConvLayer((57,), 64, (3, 3), pads=SAME)
    shorter = ConvLayer((57,), 64, (2, 3), pads=(0, 1, 0, 1))
    shorter.constants.update(w=layer.constants["w"][:, :, 1:], b=layer.constants["b"])
    feeds = layer.feeds(2, 240)
    result = layer.run(kernel, feeds)
    assert result.output[:, :1].tobytes() == shorter.run(kernel, feeds).output.tobytes()
    assert_runs_winograd(layer, kernel, feeds)


@pytest.mark.parametrize("value", [np.nan, 300])
def test_winograd_keeps_an_outlier_of_a_low_image_in_its_windows(kernel, value):
    layer = ConvLayer((40,), 64, (3, 3), pads=SAME, activation="none")
    feeds = layer.feeds(2, 203)
    assert_runs_winograd(layer, kernel, feeds)
    for places in (np.s_[0, 8, 0, 0], np.s_[1, 8, 1, 51], np.s_[:, :, 1, 40:90:9]):
        assert_outliers_stay_in_their_windows(layer, kernel, feeds, places, value)


def test_threads_take_one_short_row_each(any_kernel):
    layer = ConvLayer((32,), 64, (5, 3), pads=(2, 1, 2, 1))
    feeds = layer.feeds(3, 100, batch=1)
    result = layer.run(any_kernel, feeds, threads=3)
    assert result.tasks == [3] and result.peak_scratch and error(layer, result, feeds) < 1e-5
    assert result.output.tobytes() == layer.run(any_kernel, feeds).output.tobytes()


def test_short_rows_that_run_at_once_stay_within_the_workspace(any_kernel):
    """The shared workspace could not hold the filters of both."""
    layer = ConvLayer((136,), 64, (3, 3), pads=SAME)
    feeds = layer.feeds(2, 76, batch=1)
    result = layer.run(any_kernel, feeds, threads=2, workspace_budget=300_000)
    assert result.tasks == [2] and 0 < result.largest_block <= 300_000
    assert error(layer, result, feeds) < 1e-5


@pytest.mark.parametrize("outlier", [0, 1e4])
@pytest.mark.parametrize("sides", [(10, 10), (1, 100), (28, 28), (1, 300)])
def test_the_result_is_the_same_whichever_task_claims_a_range_of_filters(
    any_kernel, sides, outlier
):
    """ONNX Runtime starts the first task first, so that finds the other filters unclaimed."""
    layer = ConvLayer((96,), 200, (3, 3), pads=SAME, activation="none")
    feeds = layer.feeds(*sides, batch=1)
    assert_runs_winograd(layer, any_kernel, feeds)
    feeds["x0"][0, 8, 0, 1] += outlier
    model = convolutions.fused(layer)
    alone = models.run(model, feeds, plugin=True, threads=1)[0]
    np.testing.assert_allclose(alone, layer.exact(feeds), rtol=1e-4, atol=1e-3)
    session = models.session(model, plugin=True, threads=4)
    assert {session.run(None, feeds)[0].tobytes() for _ in range(20)} == {alone.tobytes()}


def test_a_result_does_not_depend_on_the_sizes_of_earlier_runs():
    layer = ConvLayer((32,), 32, (3, 3), pads=SAME)
    model = convolutions.fused(layer)
    session = models.session(model, plugin=True)
    for sizes in ((1, 40, 1), (1, 40, 30), (40, 40, 1), (40, 2, 1), (2, 2, 1), (2, 200, 1)) * 2:
        feeds = layer.feeds(*sizes)
        fresh = models.session(model, plugin=True).run(None, feeds)[0]
        assert session.run(None, feeds)[0].tobytes() == fresh.tobytes()


def test_one_session_keeps_the_filters_of_each_tiling_apart():
    """These sizes have more tilings than a node keeps."""
    layer = ConvLayer((24,), 32, (5, 5), pads=(2,) * 4)
    session = models.session(convolutions.fused(layer), plugin=True)
    sizes = [(height, 200) for height in (1, 2, 3, 4)] + [(200, width) for width in (1, 2)]
    for sides in sizes * 2:
        feeds = layer.feeds(*sides)
        assert models.error(session.run(None, feeds)[0], layer.exact(feeds)) < 1e-5


@pytest.mark.parametrize("sides", [(4, 8), (7, 8), (8, 12)])
def test_every_way_to_transform_the_filters_gives_the_same_bits(kernel, sides):
    """Alone an image has few tiles. In a batch they take the filters by pieces, or share them."""
    layer = ConvLayer((172,), 50, (3, 3), pads=SAME)
    feeds = layer.feeds(*sides, batch=70)
    results = []
    for count in (2, 5, 70):
        some = {"x0": feeds["x0"][:count]}
        results.append(layer.run(kernel, some, threads=2))
        assert error(layer, results[-1], some) < 1e-5
    assert_runs_winograd(layer, kernel, feeds)
    assert len({result.output[:2].tobytes() for result in results}) == 1


def test_a_sequence_gives_the_same_bits_within_any_workspace(kernel):
    layer = line((150,), 40, 7, 2)
    feeds, results = layer.feeds(1, 900), set()
    for threads, budget in ((1, None), (3, 250_000)):
        result = layer.run(kernel, feeds, threads, workspace_budget=budget)
        (node,) = models.fused_nodes(convolutions.fused(layer, workspace_budget=budget))
        stated = models.attributes(node)
        limit = threads * stated["workspace_bytes"] + stated["shared_workspace_bytes"]
        assert stated["winograd"] and result.peak_scratch <= limit
        results.add(result.output.tobytes())
    assert len(results) == 1


def test_wide_filters_are_never_transformed_whole(any_kernel):
    layer = ConvLayer((400,), 400, (3, 3), pads=SAME)
    feeds = layer.feeds(12, 12, batch=1)
    result = layer.run(any_kernel, feeds)
    assert 1e-6 < error(layer, result, feeds) < 1e-5  # so it is Winograd's method
    assert result.peak_scratch < layer.constants["w"].nbytes / 4


def test_float16_weights_stay_in_16_bits(kernel):
    layer = ConvLayer((9,), 41, (3, 3), pads=SAME)
    layer.constants.update({name: x.astype("f2") for name, x in layer.constants.items()})
    model, report = models.fuse(layer.model(dtype="float16"))
    assert report.sites[0].weights.startswith("float16")
    feeds = layer.feeds(9, 11)
    assert error(layer, kernel.run(model, channels_last(feeds["x0"])), feeds) < 1e-5


@pytest.mark.parametrize(
    ("channels", "sides", "tasks"),
    [
        (48, (1, 100), 2),
        (256, (1, 1), 8),
        (192, (1, 2), 6),
        (32, (16, 16), 2),
        (48, (2, 2), 0),
        (16, (8, 8), 0),
    ],
)
def test_a_small_layer_has_an_even_number_of_tasks(any_kernel, channels, sides, tasks):
    """The last two layers take less time than a call of the thread pool."""
    layer = ConvLayer((channels,), channels, (3, 3), pads=SAME)
    feeds = layer.feeds(*sides, batch=1)
    result = layer.run(any_kernel, feeds, threads=2)
    assert result.tasks == [tasks] * bool(tasks) and error(layer, result, feeds) < 1e-5
    assert result.output.tobytes() == layer.run(any_kernel, feeds).output.tobytes()


def test_a_strip_that_barely_needs_threads_takes_winograds_method_instead(any_kernel):
    layer = ConvLayer((64,), 64, (3, 3), pads=SAME)
    feeds = layer.feeds(1, 32, batch=1)
    assert_runs_winograd(layer, any_kernel, feeds)
    result = layer.run(any_kernel, feeds, threads=2)
    assert not result.tasks and error(layer, result, feeds) < 1e-5


def test_other_threads_take_small_scratch_from_their_stacks(kernel):
    layer = ConvLayer((16,), 32, (3, 3), pads=SAME)
    feeds = layer.feeds(96, 96)
    model, inputs = convolutions.fused(layer), convolutions.inputs_of(feeds)
    alone = kernel.run(model, *inputs)
    shared = kernel.run(models.edited(model, host_stack=alone.largest_block), *inputs, threads=4)
    assert alone.peak_scratch and shared.peak_scratch <= alone.peak_scratch
    assert shared.output.tobytes() == alone.output.tobytes() and error(layer, shared, feeds) < 1e-5


def test_a_few_blocks_transform_their_own_filters(kernel):
    """The filters are too large to keep. Only a long batch transforms them all into one place."""
    layer = ConvLayer((272,), 128, (3, 3), pads=SAME)
    feeds = layer.feeds(1, 32, batch=70)
    some = {"x0": feeds["x0"][:8]}
    few, many = layer.run(kernel, some, threads=2), layer.run(kernel, feeds, threads=2)
    assert_runs_winograd(layer, kernel, some)
    assert few.largest_block != many.largest_block == 6 * 272 * 128 * 4
    assert few.output.tobytes() == many.output[:8].tobytes() and error(layer, few, some) < 1e-5


@pytest.mark.skipif(SANITIZE or sys.platform != "linux", reason="limits a Linux thread's stack")
def test_threads_with_small_stacks_allocate_their_scratch(tmp_path):
    onnx.save(convolutions.fused(ConvLayer((32,), 32, (3, 3), pads=SAME)), tmp_path / "model.onnx")
    # The limit also holds for the main thread, which needs more, so that one raises its own again.
    program = """import resource, sys
_, largest = resource.getrlimit(resource.RLIMIT_STACK)
resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, largest))
import numpy as np
from glufuse import library
session = library.open_session(sys.argv[1], library.session_options(plugin=True, threads=2))
for side in [*range(12, 42)] * 30:
    session.run(None, {"x0": np.ones((1, 32, side, side), "f4")})
"""
    limited = ["bash", "-c", 'ulimit -S -s 100 && exec "$@"', "bash", sys.executable]
    subprocess.run([*limited, "-c", program, tmp_path / "model.onnx"], check=True)

"""Tests the method that takes a convolution line by line."""

import dataclasses

import numpy as np
import pytest
from families.convolution.convolutions import ConvLayer
from families.convolution.test_kernel import SAME, assert_outliers_stay_in_their_windows, error


def assert_runs_line_by_line(layer, kernel, sides, batch=2):
    """Only this method sums a window in chunks of 256 values, as the bits of some results show.

    The input is made of powers of two, so that the products are exact with or without an FMA.
    """
    plain = dataclasses.replace(layer, activation="none", residual=False, activates_sum=False)
    feeds = {name: np.copysign(2 ** x.round(), x) for name, x in plain.feeds(*sides, batch).items()}
    result = plain.run(kernel, feeds)
    assert result.peak_scratch == 0
    pieces = [feeds[f"x{n}"] for n in range(len(layer.channels))]
    if layer.sliced:
        pieces[0] = pieces[0][:, 3:-2]
    line = plain.windows_of(np.concatenate(pieces, 1))[0, :, -1].transpose(1, 2, 3, 0)
    is_live = line.any((0, 2, 3))
    products = line[:, is_live, ..., None] * plain.constants["w"].transpose(2, 3, 1, 0)[is_live]
    products = products.reshape(len(line), -1, plain.filters)
    expected = np.zeros_like(products[:, 0])
    for start in range(0, products.shape[1], 256):
        expected += products[:, start : start + 256].cumsum(1)[:, -1]
    np.testing.assert_array_equal(result.output[0, -1], expected + plain.constants["b"])


STRIDED = {"kernel": (3, 3), "strides": (2, 2), "pads": SAME}
LAYERS = {
    "a stem": ConvLayer((3,), 32, **STRIDED),
    "half a panel": ConvLayer((41,), 13, **STRIDED, residual=True),
    "a panel and a half": ConvLayer((20,), 48, **STRIDED, activation="ReLU"),
    "a ReLU of a sum": ConvLayer(
        (9,), 80, **STRIDED, activation="ReLU", residual=True, activates_sum=True
    ),
    "a long window": ConvLayer((450,), 20, (2, 2), (1, 3)),
    "wide padding": ConvLayer((10,), 40, (2, 5), (1, 2), pads=(3, 21, 1, 19)),
    "pieces": ConvLayer((20, 21), 65, (2, 2), pads=(0, 0, 1, 1), sliced=True, residual=True),
    "a slice": ConvLayer((16,), 24, **STRIDED, sliced=True),
    "dilated": ConvLayer((17,), 32, (2, 2), (1, 1), (2, 3), (2, 3, 0, 1)),
    "pointwise": ConvLayer((150,), 112, activation="none", residual=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_windows_against_float64(kernel, name):
    layer = LAYERS[name]
    for sides in ((2, 49), (3, 127), (5, 129), (4, 300)):
        assert_runs_line_by_line(layer, kernel, sides)
        feeds = layer.feeds(*sides)
        result = layer.run(kernel, feeds, threads=3)
        assert result.peak_scratch == 0 and error(layer, result, feeds) < 1e-6
        assert result.output.tobytes() == layer.run(kernel, feeds).output.tobytes()


@pytest.mark.parametrize("channels", [32, 48])
def test_a_short_strip(kernel, channels):
    layer = ConvLayer((channels,), channels, (3, 3), pads=SAME, activation="ReLU")
    for sides in ((1, 16), (1, 40), (2, 24)):
        assert_runs_line_by_line(layer, kernel, sides, batch=1)
    for width in range(1, 18):
        feeds = layer.feeds(1, width, batch=1)
        assert error(layer, layer.run(kernel, feeds), feeds) < 1e-6


@pytest.mark.parametrize("filters", [16, 32, 48])
def test_tiles_that_overhang_the_image_with_and_without_prefetching(kernel, filters):
    """Only the tiles of an input above 64 KiB prefetch."""
    layer = ConvLayer((12,), filters, (2, 9), (1, 2), pads=(0, 7, 1, 8))
    for width in (23, 24, 27, 30, 41):
        for batch in (1, 1 + 64 * 1024 // (4 * 12 * 3 * width)):
            assert_runs_line_by_line(layer, kernel, (3, width), batch)
            feeds = layer.feeds(3, width, batch)
            assert error(layer, layer.run(kernel, feeds), feeds) < 1e-6


def test_larger_weights_need_more_pixels(kernel):
    layer = ConvLayer((400,), 208, activation="none", residual=True)
    assert layer.run(kernel, layer.feeds(5, 307, batch=1)).peak_scratch
    assert_runs_line_by_line(layer, kernel, (1, 1536), batch=1)


@pytest.mark.parametrize("activation", ["none", "Swish"])
def test_a_result_that_is_large_enough_to_prefetch_its_residual(kernel, activation):
    layer = ConvLayer((8,), 80, gated=True, activation=activation, residual=True, sliced=True)
    assert_runs_gated_lines(layer, kernel, layer.feeds(61, 55))


def assert_runs_gated_lines(layer, kernel, feeds):
    """With a gate, every other method needs scratch."""
    result = layer.run(kernel, feeds, threads=3)
    assert result.peak_scratch == 0 and error(layer, result, feeds) < 1e-6


@pytest.mark.parametrize("activation", ["ReLU", "Swish"])
@pytest.mark.parametrize("filters", [1, 16, 17, 32, 33, 48, 49, 64, 80, 81])
def test_around_the_edges_of_its_tiles(kernel, filters, activation):
    layer = ConvLayer((7,), filters, gated=True, activation=activation)
    for pixels in (*range(1, 18), 63, 64, 65, 129):
        assert_runs_gated_lines(layer, kernel, layer.feeds(1, pixels, batch=1))


@pytest.mark.parametrize("channels", [(1,), (64,), (65,), (100, 71), (511,), (500, 12)])
def test_a_gated_block_fills_its_buffer(kernel, channels):
    layer = ConvLayer(channels, 70, gated=True, sliced=True, residual=True)
    assert_runs_gated_lines(layer, kernel, layer.feeds(9, 15, batch=3))


def test_a_gate_that_is_too_wide_for_the_buffer_takes_scratch(any_kernel):
    layer = ConvLayer((513,), 16, gated=True)
    feeds = layer.feeds(4, 4)
    result = layer.run(any_kernel, feeds)
    assert result.peak_scratch and error(layer, result, feeds) < 1e-6


def test_a_glu(kernel):
    layer = ConvLayer((12,), 40, gated=True, activation="Sigmoid", gate_half=1, residual=True)
    assert_runs_gated_lines(layer, kernel, layer.feeds(9, 15))


def test_a_joined_line_keeps_the_residual_of_each_image(kernel):
    layer = LAYERS["pointwise"]
    feeds = layer.feeds(3, 7, batch=5) | {"r": layer.feeds(1, 1, batch=5)["r"]}
    assert_runs_line_by_line(layer, kernel, (3, 7), batch=5)
    assert error(layer, layer.run(kernel, feeds), feeds) < 1e-6


def test_equal_images_of_a_batch_give_equal_bits(kernel):
    layer = ConvLayer((96,), 16)
    for sides, batch in (((7, 7), 3), ((1, 1), 3), ((1, 5), 13)):
        image = layer.feeds(*sides, batch=1)["x0"]
        output = layer.run(kernel, {"x0": image.repeat(batch, 0)}).output
        assert (output == output[0]).all()


def test_a_nan_stays_in_its_windows(kernel):
    layer = dataclasses.replace(LAYERS["a stem"], activation="none")
    assert_runs_line_by_line(layer, kernel, (5, 41))
    feeds = layer.feeds(5, 41)
    for places in (np.s_[0, 0, 1, 0], np.s_[0, 2, 2, 40], np.s_[0, 1, 4, 40], np.s_[1, 0, 0, 20]):
        assert_outliers_stay_in_their_windows(layer, kernel, feeds, places, np.nan)

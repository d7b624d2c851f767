"""Tests the kernel that moves the channels at a region's borders."""

import functools
import itertools

import numpy as np
import onnx
import pytest
from families.convolution import convolutions
from families.convolution.convolutions import ConvLayer
from support import models
from support.driver import KernelError

PERMS = [(0, 2, 1), (0, 2, 3, 1), (0, 3, 1, 2)]


@functools.cache
def reorder(perm):
    """Returns a model that holds one Reorder, as the pass wrote it, with this `perm`."""
    node = models.reorders(convolutions.fused(ConvLayer()))[0]
    node = onnx.NodeProto.FromString(node.SerializeToString())
    (stated,) = (attribute for attribute in node.attribute if attribute.name == "perm")
    stated.ints[:] = perm
    return onnx.helper.make_model(onnx.helper.make_graph([node], "alone", [], []))


def numbered(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


def test_every_pair_of_sides_around_the_edges_of_its_squares(kernel):
    sides = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 70)
    for rows, columns in itertools.product(sides, sides):
        x = numbered(2, rows, columns)
        np.testing.assert_array_equal(kernel(reorder(PERMS[0]), x), x.transpose(0, 2, 1))


@pytest.mark.parametrize("rows", [512, 1024, 1536])
def test_a_target_whose_rows_collide_in_the_cache(kernel, rows):
    """The tasks cut these rows into runs of many lengths."""
    for columns in (7, 8, 15, 16, 17, 33, 100, 1601):
        x = numbered(1, rows, columns)
        np.testing.assert_array_equal(kernel(reorder(PERMS[0]), x), x.transpose(0, 2, 1))


@pytest.mark.parametrize("perm", PERMS[1:])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 3, 101, 103),
        (1, 101, 103, 3),
        (1, 1, 200, 200),
        (3, 37, 19, 23),
        (1, 1100, 5, 7),
        (1, 7, 4001, 1),
        (1, 150, 1, 151),
        (301, 13, 3, 3),
    ],
)
def test_threads_divide_images_and_batches(kernel, perm, shape):
    x = numbered(*shape)
    result = kernel.run(reorder(perm), x, threads=3)
    assert len(result.tasks) == 1 and result.peak_scratch == 0
    np.testing.assert_array_equal(result.output, x.transpose(perm))


def test_every_bit_is_kept(kernel):
    """Random bits include NaNs with payloads, and subnormal numbers."""
    for shape in ((1, 3, 2000), (1, 2000, 3), (1, 7, 900), (1, 70, 90)):
        bits = np.random.default_rng(0).integers(0, 1 << 32, shape, np.uint32)
        moved = kernel(reorder(PERMS[0]), bits.view("f4"))
        np.testing.assert_array_equal(moved.view(np.uint32), bits.transpose(0, 2, 1))


@pytest.mark.parametrize("shape", [(1, 32, 8, 8), (0, 8, 3, 3), (2, 0, 3, 3), (2, 8, 0, 3)])
def test_a_tiny_or_empty_image_stays_on_the_calling_thread(any_kernel, shape):
    x = numbered(*shape)
    result = any_kernel.run(reorder(PERMS[1]), x, threads=2)
    assert not result.tasks
    np.testing.assert_array_equal(result.output, x.transpose(PERMS[1]), strict=True)


@pytest.mark.parametrize("perm", [(0,), (1, 0), (0, 1, 2, 3), (0, 2, 1, 3), (0, 9, 3, 1)])
def test_another_perm_is_refused(any_kernel, perm):
    with pytest.raises(KernelError, match="'perm' must move the channels"):
        any_kernel(reorder(perm), numbered(1, 2, 3, 4))


@pytest.mark.parametrize("shape", [(), (2, 3, 4), (1, 2, 3, 4, 5)])
def test_another_rank_is_refused(any_kernel, shape):
    with pytest.raises(KernelError, match="needs rank 4"):
        any_kernel(reorder(PERMS[1]), np.zeros(shape, "f4"))

"""Tests GroupQueryAttention against float64 on each instruction set, and against ONNX Runtime."""

import numpy as np
import onnxruntime as ort
import pytest
from families.attention import attention
from families.attention.attention import GroupQuery
from support import contrib, models
from support.driver import KernelError

VARIANTS = [
    GroupQuery(),
    GroupQuery(packed=True, pairs=8),
    GroupQuery(9, 3, 64, pairs=32),
    GroupQuery(2, 2, 48, pairs=16, interleaved=True, scale=0.3),
    GroupQuery(16, 1, 8, packed=True, window=70),
    GroupQuery(4, 2, 32, pairs=16, window=5, softcap=2.0),
    GroupQuery(dtype="float16"),
    GroupQuery(packed=True, pairs=8, interleaved=True, window=100, dtype="float16"),
]
if contrib.HAS_TODAYS_OPS:
    VARIANTS += [
        GroupQuery(8, 1, 64, packed=True, pairs=32, window=70, extras=("sinks",)),
        GroupQuery(is_smooth=True, window=5, softcap=2.0),
        GroupQuery(pairs=8, extras=("positions", "mask", "sinks")),
        GroupQuery(2, 2, pairs=8, window=9, extras=("mask",)),
        GroupQuery(4, 2, 48, pairs=16, norms="nodes"),
    ]
# Each step is (queries, the total length of each batch entry, the length of the past buffers).
STEPS = [
    (1, [1], 0),
    (1, [2], 1),
    (1, [64, 65], 64),
    (1, [600, 3, 257], 610),
    (2, [2, 1], 0),
    (17, [17], 30),
    (100, [100, 7, 64], 0),
    (3, [300], 297),
    (40, [140], 150),
]
VERSION = tuple(map(int, ort.__version__.split(".")[:2]))


def assert_exact(variant, outputs, feeds):
    tolerance = 3e-3 if variant.dtype == "float16" else 3e-6
    for actual, expected in zip(outputs, variant.exact(feeds), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, variant.dtype)
        assert np.isfinite(actual).all()
        is_real = ~np.isnan(expected)
        np.testing.assert_allclose(actual[is_real], expected[is_real], tolerance, tolerance)


@pytest.mark.parametrize("variant", VARIANTS, ids=repr)
def test_against_float64(kernel, variant):
    for step in STEPS:
        feeds = variant.feeds(*step)
        assert_exact(variant, variant.run(kernel, feeds, threads=3).outputs, feeds)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [1, 3, 4, 9, 17])
def test_any_number_of_rotary_pairs(kernel, pairs, interleaved):
    """ONNX Runtime's own op takes only multiples of 8, so the table is given at run time."""
    variant = GroupQuery(2, 1, 48, pairs=pairs, interleaved=interleaved)
    model = attention.fused(GroupQuery(2, 1, 48, pairs=8, interleaved=interleaved))
    feeds = variant.feeds(9, [12])
    assert_exact(variant, contrib.run_kernel(kernel, model, feeds).outputs, feeds)


def test_what_lies_past_an_entrys_length_is_never_read(kernel):
    variant = GroupQuery()
    feeds = variant.feeds(1, [70, 5], 80)
    expected = variant.run(kernel, feeds).outputs
    for name in ("past_k", "past_v"):
        feeds[name][0, :, 69:] = feeds[name][1, :, 4:] = np.nan
    models.assert_close(variant.run(kernel, feeds).outputs, expected, 0)


@pytest.mark.parametrize("is_one_buffer", [False, True])
@pytest.mark.parametrize("variant", VARIANTS, ids=repr)
def test_against_onnx_runtimes_own(variant, is_one_buffer):
    """The kernel follows its host, even on the window size, whose meaning changed in 1.24."""
    stock = models.session(variant.model(), plugin=False)
    ours = [models.session(attention.fused(variant), plugin=plugin) for plugin in (True, False)]
    run = contrib.run_in_place if is_one_buffer else lambda session, feeds: session.run(None, feeds)
    for queries, lengths, held in STEPS:
        feeds = variant.feeds(queries, lengths, max(lengths) + 2 if is_one_buffer else held)
        # Older versions give other numbers in the rows that are padding.
        is_padding = np.isnan(variant.exact(feeds)[0]) & (VERSION < (1, 29))
        results = [run(session, feeds) for session in (stock, *ours)]
        for outputs in results:
            outputs[0][is_padding] = 0
            models.assert_close(outputs, results[0], 2e-3 if variant.dtype == "float16" else 3e-6)


@pytest.mark.skipif(VERSION < (1, 29), reason="older versions lack this")
@pytest.mark.parametrize(("queries", "length"), [(1, 70), (5, 70), (20, 20)])
def test_a_layer_that_shares_anothers_cache(queries, length):
    variant = GroupQuery(pairs=8)
    feeds = variant.feeds(queries, [length], length)
    feeds |= {name: feeds[name][:, :0] for name in "kv"}
    models.assert_same_results(variant.model(), attention.fused(variant), feeds)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"last": [-1, 3]}, "length of 0"),
        ({"last": [2**31 - 1, 3]}, "length of 2147483648"),
        ({"last": [-(2**31), 3]}, "length of -2147483647"),
        ({"last": [9, 3]}, "length of 10, but the cache allows 1 to 9"),
        ({"last": [9, 3], "total": 20}, "length of 10, but the cache allows 1 to 9"),
        ({"last": [3]}, "for a batch of 2"),
        ({"total": 0}, "one positive number"),
        ({"total": [9, 9]}, "one positive number"),
        ({"total": 2**31 - 1}, "rotary table"),
        ({"total": 4, "last": [7, 3], "cos": (7, 8)}, "rotary table"),
        ({"cos": (8, 8)}, "rotary table"),
        ({"sin": (9, 7)}, "rotary table"),
        ({"cos": (9, 9), "sin": (9, 9)}, "rotary table"),
        ({"sin": (9,)}, "rotary table"),
        ({"q": (2, 1, 95)}, "does not hold 6 heads"),
        ({"q": (2, 96)}, "does not hold 6 heads"),
        ({"v": (2, 2, 32)}, "the keys or values"),
        ({"k": (1, 1, 32)}, "the keys or values"),
        ({"past_v": (2, 2, 7, 16)}, "shape of the cache"),
        ({"past_k": (2, 1, 8, 16)}, "shape of the cache"),
        (
            {"q": (2, 5, 96), "k": (2, 5, 32), "v": (2, 5, 32)},
            "length of 4, but the cache allows 5",
        ),
    ],
)
def test_lengths_and_shapes_that_do_not_fit(any_kernel, changes, cause):
    variant = GroupQuery(pairs=8)
    feeds = variant.feeds(1, [9, 4])
    for name, change in changes.items():
        is_shape = isinstance(change, tuple)
        feeds[name] = np.zeros(change, np.float32) if is_shape else np.array(change, np.int32)
    with pytest.raises(KernelError, match=cause):
        variant.run(any_kernel, feeds)


@pytest.mark.parametrize(("queries", "length"), [(1, 70), (20, 20), (70, 70)])
def test_a_query_whose_scores_are_all_minus_infinity_gives_zeros(kernel, queries, length):
    variant = GroupQuery(2, 2, 32)
    feeds = variant.feeds(queries, [length], length - queries)
    for name in ("k", "past_k"):
        feeds[name] = np.abs(feeds[name]) + 1
    expected = variant.exact(feeds)[0]
    feeds["q"][0, -1], expected[0, -1] = -np.inf, 0
    np.testing.assert_allclose(variant.run(kernel, feeds).outputs[0], expected, 1e-5, 1e-5)


@contrib.needs_todays_ops
@pytest.mark.parametrize("packed", [False, True])
def test_norms_that_are_inputs_of_the_op(kernel, packed):
    """ONNX Runtime's CPU kernel refuses them, so the fallback normalizes with other nodes."""
    variant = GroupQuery(packed=packed, pairs=8, norms="inputs")
    for step in STEPS[3:6]:
        feeds = variant.feeds(*step)
        assert_exact(variant, variant.run(kernel, feeds).outputs, feeds)
        assert_exact(variant, models.run(attention.fused(variant), feeds), feeds)


@contrib.needs_todays_ops
def test_a_float16_cache_with_sinks_and_a_bias(tmp_path):
    variant = GroupQuery(pairs=8, extras=("positions", "mask", "sinks"), dtype="float16")
    contrib.assert_every_form_agrees(variant.model(), variant.feeds(3, [70], 70), tmp_path, 3e-3)


@contrib.needs_todays_ops
@pytest.mark.parametrize("softcap", [0.0, 5.0])
@pytest.mark.parametrize(("queries", "length"), [(1, 1), (1, 600), (6, 6), (70, 70)])
def test_rows_that_a_bias_hides_wholly(softcap, queries, length):
    """Hugging Face's masks give the padding of a prompt such rows."""
    variant = GroupQuery(extras=("mask",), softcap=softcap)
    feeds = variant.feeds(queries, [length, length])
    feeds["mask"][0, ..., :2] = feeds["mask"][1] = np.finfo(np.float32).min
    models.assert_same_results(variant.model(), attention.fused(variant), feeds)

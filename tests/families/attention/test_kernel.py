"""Tests the Attention kernel, with and without a cache, against float64 on each instruction set."""

import numpy as np
import onnx
import pytest
from families.attention import attention
from families.attention.attention import LOWEST, Spelled
from support import models
from support.driver import KernelError

from glufuse import library, tiling

ALL_MASKS = ("bias", "keep", "mask")
# These lengths lie around the kernel's limits: for queries, the decode path, a SIMD vector and a
# tile; for keys, a tile and one thread's part.
QUERIES = (1, 2, 3, 4, 6, 7, 8, 9, 15, 16, 17, 33, 47, 48, 49, 97)
KEYS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 63, 64, 65, 129, 256, 257, 530)


def assert_exact(description, kernel, feeds, tolerance=2e-6, **settings):
    result = description.run(kernel, feeds, **settings)
    for actual, expected in zip(result.outputs, description.exact(feeds), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    return result


@pytest.mark.parametrize("masks", [(), ALL_MASKS], ids=["plain", "masked"])
def test_lengths_at_the_edges(kernel, masks):
    description = Spelled(masks=masks)
    pairs = [(queries, keys) for queries in QUERIES for keys in (13, 70)]
    for queries, keys in [*pairs, *((queries, keys) for queries in (2, 19) for keys in KEYS)]:
        assert_exact(description, kernel, description.feeds(queries, keys, batch=1))


@pytest.mark.parametrize(
    "head_dims", [(1, 1), (3, 5), (15, 17), (16, 32), (17, 48), (40, 80), (64, 64), (128, 97)]
)
def test_any_head_dims(kernel, head_dims):
    description = Spelled(*head_dims, by_position=True)
    for queries in (1, 5, 50):
        assert_exact(description, kernel, description.feeds(queries, 70, batch=1))


@pytest.mark.parametrize("head_dims", [(2, 2), (4, 7), (8, 8), (9, 12), (13, 16), (16, 24)])
def test_small_head_dims(kernel, head_dims):
    description = Spelled(*head_dims)
    for queries, keys in ((1, 5), (1, 600), (3, 17), (6, 70), (10, 30), (50, 70)):
        assert_exact(description, kernel, description.feeds(queries, keys, batch=1))


@pytest.mark.parametrize("masks", [(), ALL_MASKS], ids=["plain", "masked"])
@pytest.mark.parametrize("head_dims", [(64, 64), (72, 80), (64, 65), (104, 111), (136, 272)])
def test_many_queries_on_few_keys(kernel, head_dims, masks):
    description = Spelled(*head_dims, masks=masks, guard=True, by_position=bool(masks))
    for keys in (1, 6, 8, 13, 16, 32, 39, 64):
        feeds = description.feeds(2 * keys + 53, keys, batch=1)
        if masks:
            feeds["mask"][:, :, 50] = -np.inf
        first = assert_exact(description, kernel, feeds, 4e-6, threads=3)
        minimum = tiling.plan("Attention", [16, *head_dims], "float32").workspace_bytes
        second = description.run(kernel, feeds, workspace_budget=minimum)
        assert first.output.tobytes() == second.output.tobytes()


@pytest.mark.parametrize("head_dims", [(2, 1), (5, 17), (32, 64), (49, 100)])
@pytest.mark.parametrize("masks", [(), ALL_MASKS], ids=["plain", "masked"])
def test_channels_first(kernel, head_dims, masks):
    description = Spelled(*head_dims, masks=masks, guard=bool(masks), channels_first=True)
    assert len(attention.fused(description).graph.node) == 1
    for queries, keys in ((1, 1), (3, 600), (8, 9), (17, 1), (49, 64), (97, 65), (140, 30)):
        feeds = description.feeds(queries, keys, batch=1)
        if masks:
            feeds["mask"][:, :, 2:3] = -np.inf
        assert_exact(description, kernel, feeds, 4e-6, threads=3)


@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (40, 1)])
def test_channels_before_the_heads_with_one_position_that_broadcasts(queries, keys):
    inputs = "T[B,8,2,Q] q, T[B,8,2,K] k, T[B,2,8,V] v, T[1,1,M,N] mask"
    text = """a = Transpose<perm=[0,2,3,1]>(q) b = Transpose<perm=[0,2,1,3]>(k) s = MatMul(a, b)
        t = Add(s, mask) p = Softmax(t) u = Transpose<perm=[0,1,3,2]>(p) y = MatMul(v, u)"""
    original = models.parse(f"({inputs}) => (T[?,?,?,?] y)", text)
    model, report = models.fuse(original)
    assert report.counts == {"Attention": 1}
    shapes = {"q": (1, 8, 2, queries), "k": (1, 8, 2, keys), "v": (1, 2, 8, 40)}
    random = np.random.default_rng(0)
    feeds = {name: random.standard_normal(shape, "f") for name, shape in shapes.items()}
    feeds["mask"] = random.standard_normal((1, 1, 40, 40), "f")
    models.assert_same_results(original, model, feeds)


@pytest.mark.parametrize("fill", [-np.inf, -10000.0, -1.0])
def test_a_scaled_bias_and_a_second_mask(kernel, fill):
    description = Spelled(masks=("bias", "keep"), fill=fill, bias_scale=0.125, masks_again=True)
    for queries, keys in ((1, 600), (5, 17), (50, 200)):
        feeds = description.feeds(queries, keys)
        feeds["keep"][0, :, :1], feeds["keep"][1, :, :, 64:128] = False, False
        assert not assert_exact(description, kernel, feeds).output[0, :, 0].any()


@pytest.mark.skipif(not library.loads(23), reason="this ONNX Runtime lacks the op")
@pytest.mark.parametrize("kind", [np.float32, bool])
@pytest.mark.parametrize("queries", [2, 20])
def test_the_standard_op_judges_a_hidden_row_by_its_mask_alone(kind, queries):
    feeds = attention.floats(0, q=(1, 2, queries, 8), k=(1, 2, 3, 8), v=(1, 2, 3, 8))
    feeds["k"][:, 0, 2] = np.nan
    is_seen = np.ones((queries, 3), bool)
    is_seen[0], is_seen[1, 2] = False, False
    feeds["mask"] = is_seen if kind is bool else np.where(is_seen, 0, -np.inf).astype(kind)
    node = onnx.helper.make_node("Attention", list(feeds), ["y"])
    fused, report = models.fuse(attention.one_node(node, feeds, [4], opset=23))
    if not report.sites:
        pytest.skip("this ONNX Runtime departs from the op's definition")
    for plugin in (True, False):
        (y,) = models.run(fused, feeds, plugin=plugin)
        assert not y[:, :, 0].any()
        assert np.isnan(y[:, 0, 1:]).all() and np.isfinite(y[:, 1]).all()


def test_values_whose_stride_is_a_multiple_of_1024_bytes(kernel):
    description = Spelled(8, 256, by_position=True)
    for queries in (15, 16, 50):
        assert_exact(description, kernel, description.feeds(queries, 70, batch=1))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("repeats", [1, 3])
def test_a_cache_and_repeated_kv_heads(kernel, repeats, by_position, dtype):
    description = Spelled(
        20, 12, ("mask",), repeats=repeats, cached=True, by_position=by_position, dtype=dtype
    )
    for queries, keys in ((1, 1), (1, 64), (1, 600), (3, 3), (5, 300), (17, 20), (60, 290)):
        feeds = description.feeds(queries, keys)
        result = assert_exact(description, kernel, feeds, threads=3)
        for present, expected in zip(result.outputs[1:], description.exact(feeds)[1:], strict=True):
            assert present.dtype == dtype
            np.testing.assert_array_equal(present, expected)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v", *ALL_MASKS])
def test_each_input_broadcasts(kernel, name, axis, queries):
    if name in "qkv" and axis >= (3 if name == "q" else 2):
        pytest.skip("MatMul does not broadcast this axis")
    description = Spelled(masks=ALL_MASKS)
    feeds = description.feeds(queries, 70)
    feeds[name] = feeds[name].take([0], axis)
    assert_exact(description, kernel, feeds)


@pytest.mark.parametrize("limit", [0.5, 50])
def test_softcap(kernel, limit):
    description = Spelled(softcap=limit, masks=("mask",))
    for queries in (1, 20):
        feeds = description.feeds(queries, 70)
        assert_exact(description, kernel, feeds)
        assert_exact(description, kernel, feeds | {"q": feeds["q"] * 30}, 5e-5)


def patterns(queries, keys):
    """Yields masks of visible keys that hide whole tiles at the start, the middle or the end."""
    rows, columns = np.ogrid[:queries, :keys]
    diagonal = rows + keys - queries
    yield columns <= diagonal
    yield columns >= rows
    yield abs(columns - diagonal) < 20
    yield (columns < 10) | (columns > 200) | (rows < 0)
    yield (columns <= diagonal) & (columns >= keys - queries + 55)  # padded on the left


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e12])
@pytest.mark.parametrize("role", ["keep", "mask"])
def test_hidden_tiles_and_rows(kernel, role, hidden, guard):
    description = Spelled(8, 8, (role,), fill=hidden if role == "keep" else 0.0, guard=guard)
    for queries in (2, 110):
        feeds = description.feeds(queries, 270, batch=1, kv_heads=1)
        for is_seen in patterns(queries, 270):
            mask = is_seen if role == "keep" else np.where(is_seen, 0, hidden).astype(np.float32)
            assert_exact(description, kernel, feeds | {role: mask[None, None]})


@pytest.mark.parametrize("place", [3, 140])
@pytest.mark.parametrize("change", ["large", "k", "v", "mask"])
def test_a_hidden_tile_counts_wherever_it_did(kernel, change, place):
    """A masked tile can matter: a score can outweigh a finite mask, and no mask stops a NaN."""
    description = Spelled(8, 8, ("mask",))
    feeds = description.feeds(20, 192, batch=1, kv_heads=1)
    feeds["mask"][..., :64] = feeds["mask"][..., 128:] = -10000
    plain = description.exact(feeds)[0]
    if change == "large":
        feeds["q"], feeds["k"][0, 0, place] = abs(feeds["q"]), 1e5
    elif change == "mask":
        feeds["mask"][0, 0, 7, place] = np.nan
    else:
        feeds[change][0, 0, place, 2] = np.nan
    assert not np.allclose(description.exact(feeds)[0], plain, atol=0.1)
    assert_exact(description, kernel, feeds)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_spoils_its_own_row(kernel, bad, guard):
    description = Spelled(masks=("mask",), guard=guard)
    for queries, keys in ((3, 70), (3, 600), (30, 70)):
        feeds = description.feeds(queries, keys, batch=1)
        feeds["mask"][0, 1, 2, 66] = bad
        result = assert_exact(description, kernel, feeds).output
        assert np.isnan(result).sum() == (0 if guard else description.value_head_dim)


def test_a_guarded_row_still_passes_on_an_infinite_value(kernel):
    description = Spelled(masks=("mask",), guard=True)
    for queries in (3, 30):
        feeds = description.feeds(queries, 70, batch=1, kv_heads=1)
        feeds["mask"][0, 0, 2], feeds["v"][0, 0, 66, 5] = -np.inf, np.inf
        row = description.run(kernel, feeds).output[0, 0, 2]
        np.testing.assert_array_equal(row, description.exact(feeds)[0][0, 0, 2])
        assert np.isnan(row).sum() == 1


def test_large_scores_and_a_long_context(kernel):
    description = Spelled(16, 16)
    feeds = description.feeds(9, 8000, batch=1, kv_heads=1)
    assert_exact(description, kernel, feeds)
    assert_exact(description, kernel, feeds | {"q": feeds["q"] * 1e30})


@pytest.mark.parametrize("sizes", [(0, 5, 2), (3, 0, 2), (3, 5, 0)])
@pytest.mark.parametrize("cached", [False, True])
def test_empty_tensors(kernel, cached, sizes):
    description = Spelled(cached=cached, masks=("mask",))
    feeds = description.feeds(*sizes)
    expected = models.run(description.model(), feeds, optimized=False)
    models.assert_close(description.run(kernel, feeds).outputs, expected, 0)


@pytest.mark.parametrize("empty", [("past_k", "past_v"), ("k", "v")], ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 0, 24), (0, 2, 0, 24), (3, 1, 0, 24)], ids=str)
def test_the_empty_side_of_a_cache_may_have_other_sizes(any_kernel, shape, empty):
    description = Spelled(cached=True)
    feeds = description.feeds(4, 9, batch=3) | dict.fromkeys(empty, np.zeros(shape, np.float32))
    expected = models.run(description.model(), feeds, optimized=False)
    models.assert_close(description.run(any_kernel, feeds).outputs, expected, 1e-5)


def test_the_same_bits_under_any_plan_and_threads(kernel):
    description = Spelled(masks=("mask",), repeats=3, cached=True)
    for queries in (1, 2, 110):
        feeds, results = description.feeds(queries, 300, batch=1), set()
        is_seen = list(patterns(queries, 300))[-1]
        feeds["mask"] = np.where(is_seen, 0, LOWEST).astype(np.float32)[None, None]
        for threads, budget, tile in ((1, None, 48), (3, 25000, 32), (2, 17000, 16)):
            (node,) = models.fused_nodes(attention.fused(description, workspace_budget=budget))
            assert models.attributes(node)["tile"] == tile
            result = description.run(kernel, feeds, threads, workspace_budget=budget)
            results.add(result.outputs[0].tobytes())
        assert len(results) == 1


def test_a_sum_that_underflows_has_one_sign_under_any_plan(kernel):
    description = Spelled(masks=("mask",))
    feeds = {name: 0 * x for name, x in description.feeds(96, 96, batch=1, kv_heads=1).items()}
    feeds["q"][..., 0], feeds["k"][..., 1:, 0] = 1 / description.scale, -50
    feeds["v"][..., 1:64, :], feeds["v"][..., 64:, :] = -1e-30, 1
    feeds["mask"][...] = np.where(np.tri(96, dtype=bool), 0, LOWEST)
    wide, narrow = (description.run(kernel, feeds, workspace_budget=b) for b in (None, 17000))
    assert not wide.output[..., :64, :].any()
    assert wide.output.tobytes() == narrow.output.tobytes()


@pytest.mark.parametrize("budget", [None, 17000])
@pytest.mark.parametrize("lengths", [(1, 5000), (100, 3000), (1500, 1500)])
def test_scratch_does_not_grow_with_the_lengths(any_kernel, lengths, budget):
    description = Spelled(repeats=2, cached=True)
    (node,) = models.fused_nodes(attention.fused(description, workspace_budget=budget))
    plan = models.attributes(node)
    feeds = description.feeds(*lengths, batch=1, kv_heads=1)
    result = description.run(any_kernel, feeds, 2, workspace_budget=budget)
    assert 0 < result.peak_scratch <= 2 * plan["workspace_bytes"] + plan["shared_workspace_bytes"]
    assert plan["workspace_bytes"] <= (budget or plan["workspace_max"])


@pytest.mark.parametrize("lengths", [(1, 2001), (256, 256)])
def test_sixteen_threads_have_work(any_kernel, lengths):
    description = Spelled(64, 64, repeats=3, cached=True)
    result = description.run(any_kernel, description.feeds(*lengths, batch=1, kv_heads=3))
    assert result.tasks[-1] >= 16


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("q", (2, 2, 5, 23), "differ in head_dim"),
        ("q", (2, 5, 24), "needs rank 4"),
        ("q", (3, 2, 5, 24), "batches are 3 and 2"),
        ("q", (2, 3, 5, 24), "heads are 3 and 2"),
        ("mask", (2, 2, 4, 9), "queries are 5 and 4"),
        ("mask", (2, 2, 5, 8), "keys are 9 and 8"),
        ("mask", (1, 2, 2, 5, 9), "more axes"),
        ("past_k", (2, 2, 3, 24), "keys are 8 and 9"),
        ("past_v", (1, 2, 4, 24), "does not match"),
        ("past_v", (2, 2, 4, 25), "does not match"),
    ],
)
def test_shapes_that_do_not_fit(any_kernel, name, shape, cause):
    description = Spelled(masks=("mask",), cached=True)
    with pytest.raises(KernelError, match=cause):
        description.run(any_kernel, description.feeds(5, 9) | {name: np.zeros(shape, np.float32)})


def test_a_head_dim_of_zero_is_refused_before_the_keys_are_read(any_kernel):
    feeds = {"q": (1, 1, 1, 0), "k": (1, 1, 1 << 40, 0), "v": (1, 1, 1, 24)}
    with pytest.raises(KernelError, match="head_dim is 0"):
        Spelled().run(any_kernel, {name: np.ones(x, np.float32) for name, x in feeds.items()})

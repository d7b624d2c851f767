"""Reads texts piece by piece through a sliding cache, far past its window."""

from dataclasses import replace

import numpy as np
import pytest
from families.attention import attention
from families.attention.attention import GroupQuery
from support import contrib, models
from support.driver import KernelError

pytestmark = contrib.needs_todays_ops
VARIANTS = [
    GroupQuery(4, 2, pairs=8, window=6, is_sliding=True, extras=("sinks",)),
    GroupQuery(2, 1, 32, packed=True, window=70, is_sliding=True, extras=("mask",)),
    GroupQuery(2, 2, pairs=8, window=1, is_sliding=True, extras=("positions",), norms="nodes"),
    GroupQuery(2, 1, pairs=8, window=9, is_sliding=True, dtype="float16"),
]
PIECES = [[3, *[1] * 12, 2, 80, 1, 1, 5], [90, 1, 1, 30, 1]]


def read(variant, run, whole, pieces, capacity):
    """Yields each step's result, and the rows of the key cache that are defined after it."""
    shape = (len(whole["q"]), variant.kv_heads, capacity, variant.head_dim)
    caches, start = [np.zeros(shape, variant.dtype)] * 2, 0
    for end in np.cumsum(pieces):
        feeds = whole | dict(zip(("past_k", "past_v"), caches, strict=True))
        feeds |= {
            name: whole[name][:, start:end].copy()
            for name in ("q", "k", "v", "positions")
            if name in whole
        }
        feeds |= {"last": np.full(shape[0], end - 1, np.int32), "total": np.array(end, np.int32)}
        if "mask" in whole:
            feeds["mask"] = whole["mask"][:, :, start:end, :end].copy()
        y, *caches = run(feeds)
        yield y, caches[0][:, :, : min(end, variant.window)]
        start = end


def assert_exact(variant, kernel, pieces, slack, batch):
    whole = variant.feeds(sum(pieces), [sum(pieces)] * batch)
    steps = read(
        variant,
        lambda feeds: variant.run(kernel, feeds, 3).outputs,
        whole,
        pieces,
        variant.window + slack,
    )
    actual = np.concatenate([y for y, _ in steps], axis=1)
    error = models.error(actual, replace(variant, is_sliding=False).exact(whole)[0])
    assert error < (3e-3 if variant.dtype == "float16" else 3e-6)


@pytest.mark.parametrize("variant", VARIANTS, ids=repr)
@pytest.mark.parametrize("slack", [0, 5])
def test_against_float64_on_the_whole_text(kernel, variant, slack):
    for pieces in PIECES:
        assert_exact(variant, kernel, pieces, slack, batch=2)


def test_a_step_of_more_tokens_than_are_staged_at_a_time(any_kernel):
    assert_exact(VARIANTS[0], any_kernel, [5, 1024 + 7, 1], slack=2, batch=1)


@pytest.mark.parametrize("variant", VARIANTS, ids=repr)
@pytest.mark.parametrize("slack", [0, 5])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_the_cache_lies_as_onnx_runtimes_does(variant, slack, is_in_place):
    """A program such as genai moves the rows itself when it rewinds."""
    sessions = [models.session(variant.model(), plugin=False)]
    sessions += [
        models.session(attention.fused(variant), plugin=plugin) for plugin in (True, False)
    ]
    whole, texts = variant.feeds(sum(PIECES[0]), [sum(PIECES[0])]), []
    for session in sessions:

        def run(feeds, session=session):
            return contrib.run_in_place(session, feeds) if is_in_place else session.run(None, feeds)

        texts.append(read(variant, run, whole, PIECES[0], variant.window + slack))
    for stock, *ours in zip(*texts, strict=True):
        for outputs in ours:
            models.assert_close(outputs, stock, models.TOLERANCE[variant.dtype])


def test_a_batch_whose_texts_differ_in_length():
    variant = VARIANTS[0]
    feeds = variant.feeds(1, [5, 9, 40], held=9)
    expected, actual = (
        models.run(variant.model(), feeds),
        models.run(attention.fused(variant), feeds, plugin=True),
    )
    models.assert_close(actual[:1], expected[:1], 1e-5)
    models.assert_close(
        [x[:, :, :5] for x in actual[1:]], [x[:, :, :5] for x in expected[1:]], 1e-5
    )


@pytest.mark.parametrize(
    ("step", "cause"), [((1, [9], 5), "room for the window of 6"), ((4, [4, 2], 6), "length of 2")]
)
def test_what_onnx_runtime_refuses_too(any_kernel, step, cause):
    with pytest.raises(KernelError, match=cause):
        VARIANTS[0].run(any_kernel, VARIANTS[0].feeds(*step))

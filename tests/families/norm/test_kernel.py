"""Tests GatedRMSNorm against float64 on each instruction set, and against ONNX Runtime."""

import numpy as np
import pytest
from families.norm.norms import GatedNorm
from support import contrib, models
from support.driver import KernelError

pytestmark = contrib.needs_todays_ops


@pytest.mark.parametrize("size", [1, 7, 8, 15, 16, 17, 128])
def test_against_float64(kernel, size):
    norm = GatedNorm(size, activation="silu" if size % 2 else "sigmoid")
    for rows in (0, 1, 300):
        feeds = norm.feeds(rows)
        actual = contrib.run_kernel(kernel, models.fuse(norm.model())[0], feeds).output
        np.testing.assert_allclose(actual, norm.exact(feeds), rtol=2e-6, atol=1e-9)


@pytest.mark.parametrize(
    "norm", [GatedNorm(), GatedNorm(activation="sigmoid"), GatedNorm(dtype="float16")], ids=repr
)
def test_against_onnx_runtimes_own(norm, tmp_path):
    contrib.assert_every_form_agrees(
        norm.model(), norm.feeds(9), tmp_path, models.TOLERANCE[norm.dtype]
    )


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [([(2, 25)] * 2, "whole groups"), ([()] * 2, "whole groups"), ([(2, 24), (1, 24)], "the gate")],
)
def test_shapes_that_do_not_fit(any_kernel, shapes, cause):
    with pytest.raises(KernelError, match=cause):
        any_kernel(
            models.fuse(GatedNorm().model())[0], *(np.zeros(shape, np.float32) for shape in shapes)
        )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"novel": 1}, "novel"),
        ({"activation": "tanh"}, "activation"),
        ({"epsilon": -1.0}, "negative"),
    ],
)
def test_what_is_left_alone(changes, reason):
    contrib.assert_left_alone(contrib.with_attributes(GatedNorm().model(), **changes), reason)

"""Tests causal convolutions against float64 on each instruction set, and against ONNX Runtime."""

import numpy as np
import pytest
from families.convolution.causal import Causal
from support import contrib, models
from support.driver import KernelError

pytestmark = contrib.needs_todays_ops
VARIANTS = [
    Causal(3),
    Causal(261),
    Causal(33, is_transposed=True),
    Causal(65, 3, activation="none", biased=False, is_transposed=True),
    Causal(17, 2, 3, "swish", channels_last=1),
    Causal(2, 16, has_past=False, channels_last=1, is_transposed=True),
    Causal(1, 6, 3, has_past=False),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=repr)
def test_against_float64(kernel, variant):
    fused = models.fuse(variant.model())[0]
    for tokens in (0, 1, 2, 3, 4, 16, 17, 256, 257):
        feeds = variant.feeds(tokens)
        for actual, expected in zip(
            contrib.run_kernel(kernel, fused, feeds).outputs, variant.exact(feeds), strict=True
        ):
            assert models.error(actual, expected) < 1e-6


@pytest.mark.parametrize(
    "variant", [*VARIANTS, Causal(4200, is_transposed=True), Causal(dtype="float16")], ids=repr
)
@pytest.mark.parametrize("tokens", [1, 19])
def test_against_onnx_runtimes_own(variant, tokens, tmp_path):
    tolerance = models.TOLERANCE[variant.dtype]
    fused = contrib.assert_every_form_agrees(
        variant.model(), variant.feeds(tokens), tmp_path, tolerance
    )
    assert "Transpose" not in models.op_types(fused)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("x", (2, 40), "rank 3"),
        ("x", (2, 41, 5), "the input"),
        ("past", (1, 40, 3), "the state"),
        ("past", (2, 40, 2), "the state"),
    ],
)
def test_shapes_that_do_not_fit(any_kernel, name, shape, cause):
    feeds = Causal().feeds(5) | {name: np.zeros(shape, np.float32)}
    with pytest.raises(KernelError, match=cause):
        contrib.run_kernel(any_kernel, models.fuse(Causal().model())[0], feeds)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"novel": 1}, "novel"),
        ({"ndim": 2}, "ndim"),
        ({"state_window": 2}, "state_window"),
        ({"dilation": 6}, "1 to 15 tokens"),
    ],
)
def test_what_is_left_alone(changes, reason):
    contrib.assert_left_alone(contrib.with_attributes(Causal().model(), **changes), reason)

"""Tests which regions of convolutions are fused by default, because they pay."""

import numpy as np
import pytest
from families.convolution.convolutions import ConvLayer
from support import models

RANDOM = np.random.default_rng(0)


def stack(layer, count=3, channels=64, tail="y = Identity(x3)", sides="H,W", **constants):
    """Repeats a text that turns `in` into `out`, with the weights `w3`, `w1` or `quarter`."""
    body = " ".join(
        layer.replace("in", f"x{n}").replace("out", f"x{n + 1}").replace("#", str(n))
        for n in range(count)
    )
    shapes = {"w3": (channels, channels, 3, 3), "w1": (channels, channels, 1, 1)}
    shapes["quarter"] = (channels, channels // 4, 3, 3)
    constants |= {name: RANDOM.standard_normal(shape, "f4") for name, shape in shapes.items()}
    used = {name: x for name, x in constants.items() if f" {name}" in f"{body} {tail}"}
    return models.parse(f"(T[N,{channels},{sides}] x0) => (T[?,?,?,?] y)", f"{body} {tail}", used)


RELU_3X3 = "c# = Conv(in, w3) out = Relu(c#)"
ENLARGED = 'y = Resize<mode="linear">(x3, none, scales)'
NO_ROI = np.float32([])


@pytest.mark.parametrize(
    ("model", "pays"),
    [
        (lambda: stack(RELU_3X3), True),
        (lambda: stack("c# = Conv(in, w1) out = Relu(c#)"), False),
        (lambda: stack("c# = Conv(in, w1) out = Gelu(c#)", 9, tail="y = Identity(x9)"), True),
        (lambda: stack("c# = Conv<strides=[2,2]>(in, w3) out = Relu(c#)"), False),
        (lambda: stack("c# = Conv(in, w1) d# = Gelu(c#) out = Conv<group=4>(d#, quarter)"), False),
        (
            lambda: stack(RELU_3X3, tail=ENLARGED, none=NO_ROI, scales=np.float32([1, 1, 8, 8])),
            False,
        ),
    ],
)
def test_cost_alone_decides(model, pays):
    report = models.fuse(model(), everywhere=False)[1]
    assert ("Conv" in report.counts) == pays
    assert pays or "at its borders" in models.reasons(report)


@pytest.mark.parametrize(
    ("channels", "sides", "pays"),
    [
        (32, "1,W", False),
        (32, "2,80", False),
        (32, "3,W", True),
        (32, "1,1", True),
        (128, "1,W", True),
    ],
)
def test_narrow_layers_do_not_pay_on_an_image_that_is_declared_low(channels, sides, pays):
    layer = "c# = Conv<pads=[1,1,1,1]>(in, w3) out = Relu(c#)"
    model = stack(layer, channels=channels, sides=sides)
    assert ("Conv" in models.fuse(model, everywhere=False)[1].counts) == pays


def test_a_region_that_pays_is_fused_by_default():
    layer = ConvLayer((64,), 64, (3, 3))
    assert models.fuse(layer.model(), everywhere=False)[1].counts == {"Conv": 1}


@pytest.mark.parametrize(("channels", "pays"), [(5, False), (64, True)])
def test_a_depthwise_sequence_pays_only_if_it_fills_the_vectors(channels, pays):
    weights = {"w": RANDOM.standard_normal((channels, 1, 15), "f4")}
    shape = f"T[N,{channels},?]"
    model = models.parse(
        f"({shape} x) => ({shape} y)", f"y = Conv<group={channels}>(x, w)", weights
    )
    assert ("Conv" in models.fuse(model, everywhere=False)[1].counts) == pays

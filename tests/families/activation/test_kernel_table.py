"""Each row of the activation table works in a projection, an MLP and each kind of convolution."""

import pytest
from families.convolution import convolutions
from families.convolution.convolutions import ConvLayer, channels_last
from families.projection.projections import Layer
from support import models

from glufuse.families.activation import table

ALONE = [row.name for row in table.ACTIVATIONS if row.value_formula is None]
METHODS = {
    "direct": {},
    "winograd": {"kernel": (3, 3), "pads": (1, 1, 1, 1)},
    "depthwise": {"kernel": (3, 3), "channels": (20,), "depthwise": True},
}


def assert_applies(model, name):
    node = models.fused_nodes(model)[0]
    assert models.attributes(node)["activation"].decode() == name


@pytest.mark.parametrize("down", [0, 9])
@pytest.mark.parametrize("name", ALONE)
def test_in_a_projection(kernel, name, down):
    layer = Layer(widths=(45,), activation=name, down=down, biased=True)
    fused = models.fuse(layer.model())[0]
    assert_applies(fused, name)
    for rows in (1, 19):
        (x,) = layer.operands(rows)
        assert models.error(kernel.run(fused, 3 * x).output, *layer.exact(3 * x)) < 1e-5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ALONE)
def test_in_a_convolution(kernel, name, method):
    layer = ConvLayer(activation=name, **METHODS[method])
    assert_applies(convolutions.fused(layer), name)
    feeds = layer.feeds(9, 11)
    assert models.error(layer.run(kernel, feeds).output, channels_last(layer.exact(feeds))) < 1e-5

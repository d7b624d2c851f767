"""An output that the caller binds to an input's memory gets the same result as any other."""

import numpy as np
import pytest
from families.activation import gates
from families.attention.attention import GroupQuery, Spelled
from families.convolution.causal import Causal
from families.experts.experts import Mixture
from families.linear_attention.recurrences import Recurrence
from families.norm.norms import GatedNorm
from families.projection.blocks import Block
from families.projection.projections import Layer
from support import contrib, models

SCAN = models.parse("(T[N,40] x) => (T[N,40] y)", "y = CumSum<exclusive=1>(x, axis)", {"axis": 0})
ORIGINALS = {
    "Linear": Layer(256, (256,), residual=True).model(),
    "Linear3": Layer(64, (64, 64, 64)).model(),
    "GatedMLP": Block((64, 2100, 64)).model(),
    "SwiGLU": gates.glu_model("SwiGLU"),
    "CumSum": SCAN,
}


def run_bound(model, feeds, expected, name, index, shift):
    """Output `index` starts `shift` elements after input `name` does."""
    session, size = models.session(model, plugin=True), max(feeds[name].size, expected[index].size)
    memory, binding = np.zeros(size + shift, np.float32), session.io_binding()
    memory[: feeds[name].size] = feeds[name].ravel()
    for other, array in feeds.items():
        binding.bind_cpu_input(other, array)
    binding.bind_input(name, "cpu", 0, np.float32, feeds[name].shape, memory.ctypes.data)
    for place, output in enumerate(session.get_outputs()):
        if place == index:
            address = memory[shift:].ctypes.data
            binding.bind_output(output.name, "cpu", 0, np.float32, expected[index].shape, address)
        else:
            binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def assert_any_binding_works(original, feeds):
    fused, expected = models.fuse(original)[0], models.run(original, feeds)
    assert len(models.fused_nodes(fused)) == 1
    for name in (name for name, array in feeds.items() if array.dtype == np.float32):
        for index in range(len(expected)):
            for shift in (0, 16):
                actual = run_bound(fused, feeds, expected, name, index, shift)
                models.assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("original", ORIGINALS.values(), ids=ORIGINALS)
@pytest.mark.parametrize("rows", [2, 70])
def test_rows(original, rows):
    assert_any_binding_works(original, models.draw(original, rows))


def test_attention_with_a_cache():
    description = Spelled(cached=True, masks=("mask",))
    assert_any_binding_works(description.model(), description.feeds(60, 100))


def test_a_cache_of_grouped_queries():
    assert_any_binding_works(GroupQuery().model(), GroupQuery().feeds(1, [20], 19))


@contrib.needs_todays_ops
@pytest.mark.parametrize("layer", [Mixture(), Recurrence(), GatedNorm(), Causal()], ids=repr)
def test_experts_and_recurrent_layers(layer):
    assert_any_binding_works(layer.model(), layer.feeds(3))

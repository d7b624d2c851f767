"""The work grows no faster than the graph. It is counted in calls, which no load disturbs."""

import cProfile
import pstats

import chains
import onnx
import pytest

import glufuse


@pytest.mark.parametrize("name", chains.STEPS)
def test_each_node_costs_the_same(name, tmp_path):
    path, calls = tmp_path / "model.onnx", {}
    for nodes in (12, 120, 360, 600):  # the first fills the caches
        onnx.save(chains.chain(name, nodes), path)
        with cProfile.Profile() as profile:
            assert not glufuse.optimize(path, path).warnings
            if "MLP" not in name and name != "attention":  # whose bodies have a hundred nodes
                glufuse.restore(path, path)
        calls[nodes] = pstats.Stats(profile).total_calls
    assert calls[600] - calls[360] < 1.02 * (calls[360] - calls[120])

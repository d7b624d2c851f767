"""The work grows no faster than the graph. It is counted in calls, which no load disturbs."""

import cProfile
import pstats

import chains
import onnx
import pytest

import glufuse


@pytest.mark.parametrize("name", chains.STEPS)
def test_ten_times_the_nodes(name, tmp_path):
    path, calls = tmp_path / "model.onnx", {}
    for nodes in (12, 240, 2400):  # the first fills the caches
        onnx.save(chains.chain(name, nodes), path)
        with cProfile.Profile() as profile:
            assert not glufuse.optimize(path, path).warnings
            if "MLP" not in name and name != "attention":  # whose bodies have a hundred nodes
                glufuse.restore(path, path)
        calls[nodes] = pstats.Stats(profile).total_calls
    assert calls[2400] < 11 * calls[240]

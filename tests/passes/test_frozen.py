"""Models that a release optimized must run in every later one. Never regenerate these files."""

import numpy as np
import onnx
import pytest
from support import ROOT, models

import glufuse
from glufuse import ops

FROZEN = sorted(ROOT.glob("tests/frozen/*.onnx"))


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.stem)
def test_frozen_model(path, tmp_path):
    """The expected result is that of the graph that the model was made from."""
    model, feeds = onnx.load(path), dict(np.load(path.with_suffix(".npz")))
    expected = [feeds.pop("expected")]
    assert models.op_types(model) == [path.stem]
    glufuse.restore(path, tmp_path / "back.onnx")
    for graph, plugin in (
        (model, True),
        (model, False),
        (onnx.load(tmp_path / "back.onnx"), False),
    ):
        models.assert_close(models.run(graph, feeds, plugin=plugin), expected, 1e-5)


def test_every_op_has_one():
    names = {"Swish", "CumSum", "ReduceXorSum32", "ReduceXorSum64", "SaturatedReduceXorSum"}
    for gate in ops.GATES:
        names |= {gate.name, f"Packed{gate.name}"}
        names |= {f"{gate.name}MLP{f}{h}" for f in ("", "Q4", "Q4Z") for h in ("", "Half")}
    assert {path.stem for path in FROZEN} == names

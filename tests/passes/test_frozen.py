"""Models that a release optimized must run in every later one. Never regenerate these files.

A name is the op's, then what is special about the model. The expected result is that of the graph
that the model was made from, or of float64 arithmetic.
"""

import numpy as np
import onnx
import pytest
from support import ROOT, models
from support.driver import IS_X86
from support.op_names import op_names

import glufuse
from glufuse.runtime import layout

FROZEN = sorted(ROOT.glob("tests/frozen/*.onnx"))


def load(path):
    """numpy saves bfloat16 as two raw bytes."""
    arrays = np.load(path.with_suffix(".npz")).items()
    feeds = {name: x.view(models.BFLOAT16) if x.dtype.kind == "V" else x for name, x in arrays}
    return onnx.load(path), feeds, feeds.pop("expected")


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.stem)
def test_frozen_model(path, tmp_path):
    model, feeds, expected = load(path)
    assert [node.op_type for node in models.fused_nodes(model)] == path.stem.split(".")[:1]
    tolerance = 3e-2 if "level4" in path.stem else models.TOLERANCE.get(expected.dtype.name)
    glufuse.restore(path, tmp_path / "back.onnx")
    restored = onnx.load(tmp_path / "back.onnx")
    for graph, plugin in ((model, True), (model, False), (restored, False)):
        models.assert_close(models.run(graph, feeds, plugin=plugin), [expected], tolerance)


@pytest.mark.skipif(not IS_X86, reason="ONNX Runtime blocks channels on x86-64")
@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("block", [8, 16])
def test_a_model_for_one_class_of_cpu_runs_there_and_nowhere_else(block, plugin):
    model, feeds, expected = load(ROOT / f"tests/frozen/this_cpu/blocks_of_{block}.onnx")
    if block == layout.block_size():
        models.assert_close(models.run(model, feeds, plugin=plugin), [expected], 1e-5)
    else:
        with pytest.raises(Exception, match=f"needs a CPU with channel blocks of {block}"):
            models.run(model, feeds, plugin=plugin)


def test_every_op_of_the_library_has_one():
    assert {path.stem.split(".")[0] for path in FROZEN} == op_names()

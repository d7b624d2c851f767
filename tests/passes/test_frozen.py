"""Models that a release optimized must run in every later one."""

import onnx
import pytest
from support import ROOT, frozen, models
from support.driver import IS_X86
from support.op_names import op_names
from support.projections import GATHERS_BYTES, HAS_EIGHT_BITS

import glufuse
from glufuse.runtime import layout


@pytest.mark.parametrize("path", frozen.PATHS, ids=lambda path: path.stem)
def test_frozen_model(path, tmp_path):
    model, feeds, expected = frozen.load(path)
    assert models.fused_nodes(model)[0].op_type == path.stem.split(".")[0]
    tolerance = frozen.tolerance(path, expected)
    glufuse.restore(path, tmp_path / "back.onnx")
    restored = onnx.load(tmp_path / "back.onnx")
    forms = [(model, True)]
    # Elsewhere its original did not run either.
    has_eight_bits = HAS_EIGHT_BITS or "eight" not in path.stem
    if has_eight_bits and (GATHERS_BYTES or "EmbeddingQ" not in path.stem):
        forms += [(model, False), (restored, False)]
    for graph, plugin in forms:
        actual = models.run(graph, feeds, plugin=plugin)
        models.assert_close(actual, [expected, *frozen.later_results(path)], tolerance)


@pytest.mark.skipif(not IS_X86, reason="ONNX Runtime blocks channels on x86-64")
@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("block", [8, 16])
def test_a_model_for_one_class_of_cpu_runs_there_and_nowhere_else(block, plugin):
    model, feeds, expected = frozen.load(ROOT / f"tests/frozen/this_cpu/blocks_of_{block}.onnx")
    if block == layout.block_size():
        models.assert_close(models.run(model, feeds, plugin=plugin), [expected], 1e-5)
    else:
        with pytest.raises(Exception, match=f"needs a CPU with channel blocks of {block}"):
            models.run(model, feeds, plugin=plugin)


def test_every_op_of_the_library_has_one():
    assert {path.stem.split(".")[0] for path in frozen.PATHS} == op_names()

"""Models that a release optimized must run in every later one."""

import re

import onnx
import pytest
from families.projection.projections import GATHERS_BYTES, HAS_EIGHT_BITS
from support import ROOT, contrib, frozen, models
from support.driver import IS_X86, SANITIZE, describe
from support.op_names import op_names

import glufuse

pytestmark = pytest.mark.native
NEED_TODAYS_OPS = (
    "MoE",
    "LinearAttention",
    "GatedRMSNorm",
    "CausalConv",
    "GroupQueryAttention_1.sliding",
)


@pytest.mark.parametrize("path", frozen.PATHS, ids=lambda path: path.stem)
def test_frozen_model(path, tmp_path):
    model, feeds, expected = frozen.load(path)
    assert path.stem.split(".")[0] in [node.op_type for node in models.all_nodes(model.graph)]
    tolerance = frozen.tolerance(path, expected)
    forms = [(model, True)]
    # Elsewhere its original did not run either. Under the sanitizers, only our kernels matter.
    has_eight_bits = HAS_EIGHT_BITS or "eight" not in path.stem
    has_ops = (GATHERS_BYTES or "EmbeddingQ" not in path.stem) and (
        contrib.HAS_TODAYS_OPS or not path.stem.startswith(NEED_TODAYS_OPS)
    )
    if has_eight_bits and has_ops and not SANITIZE:
        glufuse.restore(path, tmp_path / "back.onnx")
        forms += [(model, False), (onnx.load(tmp_path / "back.onnx"), False)]
    for graph, plugin in forms:
        actual = models.run(graph, feeds, plugin=plugin)
        models.assert_close(actual, [expected, *frozen.later_results(path)], tolerance)


def block_size():
    """How many channels make a block of ONNX Runtime's layout on this CPU."""
    blocked = "com.microsoft.nchwc"
    model = models.parse("(T[1,4,1,1] x) => (T[1,?,1,1] y)", f"y = {blocked}.ReorderInput(x)")
    model.opset_import.add(domain=blocked, version=1)
    return models.run(model, models.draw(model))[0].shape[1]


@pytest.mark.skipif(not IS_X86, reason="ONNX Runtime blocks channels on x86-64")
@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("block", [8, 16])
def test_a_model_for_one_class_of_cpu_runs_there_and_nowhere_else(block, plugin):
    model, feeds, expected = frozen.load(ROOT / f"tests/frozen/this_cpu/blocks_of_{block}.onnx")
    if block == block_size():
        models.assert_close(models.run(model, feeds, plugin=plugin), [expected], 1e-5)
    else:
        with pytest.raises(Exception, match=f"needs a CPU with channel blocks of {block}"):
            models.run(model, feeds, plugin=plugin)


def test_every_op_and_format_has_one():
    """All names of a pool are one op."""
    ops = {re.sub(r"_\d+$", "_1", name) for name in op_names()}
    assert {path.stem.split(".")[0] for path in frozen.PATHS} == ops
    nodes = [n for path in frozen.PATHS for n in models.fused_nodes(onnx.load(path))]
    stated = [models.attributes(node) for node in nodes if node.op_type.endswith("_1")]
    library = describe()
    assert {each["format"].decode() for each in stated if "format" in each} >= {*library["formats"]}
    activations = {each["activation"].decode() for each in stated if "activation" in each}
    assert activations == {row["name"] for row in library["activations"]}

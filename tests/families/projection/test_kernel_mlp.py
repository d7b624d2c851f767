import numpy as np
import onnx
import pytest
from families.activation import gates
from families.projection.blocks import Block
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, frozen, models
from support.edges import BUDGETS, ROWS, SIZES, STORAGE
from support.models import error


def fused(block, **options):
    model = models.fuse(block.model(), **options)[0]
    assert [name[:8] for name in models.fused_types(model)] == ["GatedMLP"]
    return model


@pytest.mark.parametrize("exact_in", STORAGE, ids="-".join)
def test_every_row_count(kernel, exact_in):
    block = Block((136, 70, 45), exact_in=exact_in, biased=True)
    model = fused(block)
    for rows in ROWS:
        x = block.rows(rows)
        assert error(kernel(model, x), block.exact(x)) < 2e-6


@settings(max_examples=25)
@given(
    block=st.builds(
        Block,
        sizes=st.tuples(SIZES, SIZES, SIZES),
        gate=st.sampled_from(list(gates.SPELLINGS)),
        dtype=st.sampled_from(models.FLOATS),
        biased=st.booleans(),
        packed=st.booleans(),
    ),
    rows=st.sampled_from(ROWS),
    budget=BUDGETS,
)
def test_odd_sizes(kernel, block, rows, budget):
    x = block.rows(rows).astype(np.float32)
    actual = kernel.run(fused(block, workspace_budget=budget), x, threads=3).output
    assert error(actual, block.exact(x)) < 1e-5


@pytest.mark.parametrize(
    "block",
    [
        Block((150, 1200, 70), exact_in=("bfloat16",) * 3),
        Block((150, 1200, 70), dtype="float16"),
        Block((150, 1200, 70), block_size=64, zero_points=True),
        Block((150, 1200, 70), block_size=32, level=4),
        Block((150, 1200, 70), block_size=(32, 16, 256), level=4),
    ],
    ids=["bfloat16 weights", "float16", "4-bit", "4-bit level 4", "blocks of 16"],
)
def test_any_workspace_and_thread_count_give_the_same_bits_within_the_scratch(kernel, block):
    plans = [(256, 1), (3000, 4), (10_000, 2), (60_000, 3), (None, 1), (None, 7)]
    for x in (block.rows(1), block.rows(29)):
        outputs, blockings = set(), set()
        for budget, threads in plans:
            model = fused(block, workspace_budget=budget)
            stated = models.attributes(models.fused_nodes(model)[0])
            result = kernel.run(model, x.astype(np.float32), threads=threads)
            allowed = threads * stated["workspace_bytes"] + stated["shared_workspace_bytes"]
            assert 0 < result.peak_scratch <= allowed
            outputs.add(result.output.tobytes())
            blockings.add((stated["tile"], stated["row_block"]))
        assert len(outputs) == 1
        assert len({tile for tile, _ in blockings}) == 2
        assert len(blockings) == 5


def test_wide_layers_group_their_panels(kernel):
    block = Block((16, 4200, 8), exact_in=("bfloat16",) * 3), Block((8, 40, 4200))
    for wide in block:
        x = wide.rows(25)
        assert error(kernel.run(fused(wide), x, threads=2).output, wide.exact(x)) < 2e-6


def test_scratch_does_not_grow_with_the_sequence(any_kernel):
    block = Block()
    model = fused(block)
    stated = models.attributes(models.fused_nodes(model)[0])
    for blocks in (1, 9, 90):
        peak = any_kernel.run(model, block.rows(blocks * stated["row_block"])).peak_scratch
        assert 0 < peak <= stated["workspace_bytes"] + stated["shared_workspace_bytes"]


@pytest.mark.parametrize("block", [Block((24, 70, 9)), Block((40, 70, 9), block_size=32, level=4)])
def test_nan_stays_in_its_row(integer_kernel, block):
    x = block.rows(14)
    x[3, 5], x[9, 0] = np.nan, np.inf
    actual = integer_kernel(fused(block), x)
    assert np.isnan(actual[3]).all()
    assert not np.isfinite(actual[9]).any()
    assert np.isfinite(np.delete(actual, [3, 9], axis=0)).all()


def test_padding_does_not_turn_infinity_into_nan(kernel):
    block = Block((3, 5, 2), "ReGLU")
    for weight in block.constants.values():
        weight[...] = 1
    assert np.isposinf(kernel(fused(block), np.float32([[np.inf, 0, 0]]))).all()


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/traps/mlp_*")), ids=lambda path: path.stem)
def test_traps(kernel, path):
    original = onnx.parser.parse_model(path.read_text())
    model = models.fuse(original, skip=["Linear"])[0]
    (node,) = models.fused_nodes(model)
    stored = {tensor.name for tensor in model.graph.initializer}
    operands = [name for name in node.input if name not in stored]
    values = models.ReferenceEvaluator(original).run(None, models.draw(original), intermediate=True)
    actual = kernel(model, *(values[name] for name in operands))
    models.assert_close([actual], [values[node.output[0]]], 1e-5)


def test_the_names_of_format_version_1(integer_kernel):
    """The MLPs of format version 1 have a weight layout of their own, and take 16-bit rows."""
    paths = [path for path in frozen.PATHS if "GLUMLP" in path.stem]
    assert len(paths) >= 30
    for path in paths:
        model, feeds, expected = frozen.load(path)
        (x,) = feeds.values()
        for copies in (1, 9):
            actual = integer_kernel.run(model, np.concatenate([x] * copies), threads=3).outputs
            wanted = np.concatenate([expected] * copies)
            models.assert_close(actual, [wanted], frozen.tolerance(path, expected))

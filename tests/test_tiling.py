import json
from pathlib import Path

import pytest
from families.activation import gates
from families.reductions.reductions import scan_model
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models

from glufuse import GlufuseError, tiling
from glufuse.workspace.targets import TARGETS

ROWS = json.loads(Path(__file__).with_name("tiling-expected.json").read_text())["rows"]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_reference_figures(row):
    if "live_nodes" in row:
        assert tiling.live_buffers(row["op"], row["dtype"]) == (row["live_nodes"], row["extra"])
    else:
        forms = {key: row[key] for key in ("last_axis", "reuse_source") if key in row}
        bounds = tiling.workspace_bounds(row["op"], row["shape"], row["dtype"], **forms)
        assert (bounds.min, bounds.max) == (row["min"], row["max"])


def test_bounds_do_not_wrap():
    assert tiling.workspace_bounds("SwiGLU", [32768, 14336], "float16").max == 5_637_144_576


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "cause"),
    [
        ("Softmax", [4], "float32", "unknown op"),
        ("SwiGLU", [4], "int8", "not int8"),
        ("ReduceXorSum", [4], "float16", "takes int16"),
        ("ReduceXorSum", [], "int16", "rank 1"),
        ("SwiGLU", [4, 0], "float16", "empty"),
        ("SwiGLU", [None, 4], "float16", "dynamic"),
        ("SwiGLU", ["seq", 4], "float16", "dynamic"),
        ("CumSum", [2, 3, 16], "float16", "outer, inner"),
        ("CumSum", [2, 17], "float16", "multiple of 32 bytes"),
        ("MLP", [2, 17], "float16", "rows, input, hidden, output"),
    ],
)
def test_bad_requests(op, shape, dtype, cause):
    with pytest.raises(GlufuseError, match=cause):
        tiling.workspace_bounds(op, shape, dtype)


@pytest.mark.parametrize(("op", "tile"), [("SwiGLU", 400), ("ReGLU", 384), ("GeGLU", 608)])
def test_budget_to_tile(op, tile):
    plan = tiling.plan(op, [1000], "float16", workspace_budget=4900)
    assert (plan.tile, plan.full_tiles, plan.tail) == (tile, 1000 // tile, 1000 % tile)


def test_a_chip_also_holds_its_tiles_double_buffered():
    plan = tiling.plan("SwiGLU", [512, 11008], "float16", target="ascend910b")
    assert plan.tile == 184 * 1024 // (12 + 2 * 3 * 2) // 16 * 16


def test_scan_rows_follow_the_reference_and_split_when_they_must():
    whole = tiling.plan("CumSum", [100, 37], "float32", workspace_budget=3 * 16 * 40 * 8)
    assert (whole.tile, whole.attributes["segment"], whole.note) == (48, 40, None)
    split = tiling.plan("CumSum", [100, 4096], "float16", target="ascend910b")
    assert split.tile == 16
    assert split.attributes["segment"] < 4096
    assert "carried" in split.note


@settings(max_examples=1500)
@given(
    op=st.sampled_from(
        ["Swish", "SwiGLU", "ReGLU", "GeGLU", "MLP", "Linear", "CumSum", "ReduceXorSum"]
    ),
    dtype=st.sampled_from(["float32", "float16"]),
    rows=st.none() | st.integers(1, 10**9),
    sizes=st.tuples(*[st.integers(1, 50_000)] * 3),
    target=st.sampled_from(TARGETS),
    budget=st.none() | st.integers(0, 5000) | st.integers(0, 10**12),
    last_axis=st.booleans(),
)
def test_every_plan_is_within_its_bounds(op, dtype, rows, sizes, target, budget, last_axis):
    shape = [rows, *sizes[: {"MLP": 3, "Linear": 2}.get(op, 1)]]
    request = {"target": target.name, "last_axis": last_axis}
    dtype = "int16" if op == "ReduceXorSum" else dtype
    least = tiling.plan(op, shape, dtype, **request).workspace_min
    if budget is not None and budget < least:
        with pytest.raises(GlufuseError, match=f"minimum of {least} "):
            tiling.plan(op, shape, dtype, workspace_budget=budget, **request)
        return
    plan = tiling.plan(op, shape, dtype, workspace_budget=budget, **request)
    assert (plan.workspace_max is None) == (rows is None)
    limits = [
        plan.workspace_max,
        budget,
        1 << 30,
        None if target.name == "cpu" else target.usable_bytes,
    ]
    assert least <= plan.workspace_bytes <= min(limit for limit in limits if limit is not None)
    assert 0 < plan.tile <= 1 << 24


def stated(model, **options):
    return models.attributes(models.fused_nodes(models.fuse(model, **options)[0])[0])


def test_dims_bound_the_plan_and_leave_the_model_dynamic():
    original = gates.glu_model("SwiGLU", "float16", "seq,512")
    assert "workspace_max" not in stated(original)
    assert stated(original, dims={"seq": 10})["workspace_max"] == 61440
    model = models.fuse(original, dims={"seq": 10})[0]
    models.assert_same_results(original, model, models.draw(original, size=99), 4e-3)
    assert "no dimension named 'sq'" in models.fuse(original, dims={"sq": 1})[1].warnings[0]


def test_node_names_its_target():
    assert stated(gates.swish_model(), target="ascend950")["target"] == b"ascend950"


def test_scan_minimum_is_that_of_the_smallest_tile():
    assert stated(scan_model([64, 2048], 1, "float16"))["workspace_min"] == 16 * 16 * 6


def test_a_target_without_bfloat16_leaves_it_alone():
    report = models.fuse(gates.swish_model("bfloat16"), target="ascend310p")[1]
    assert models.reasons(report) == "Swish: ascend310p has no bfloat16"


@pytest.mark.parametrize(("budget", "tile"), [(None, 48), (53248, 48), (53247, 32), (28672, 16)])
def test_attention(budget, tile):
    plan = tiling.plan("Attention", [100, 64, 50], "float32", workspace_budget=budget)
    assert (plan.tile, plan.tail, plan.workspace_bytes) == (tile, 100 % tile, 768 * tile + 16384)
    assert tiling.workspace_bounds("Attention", [100, 64, 50], "float32") == (28672, 53248)
    with pytest.raises(GlufuseError, match="minimum of 28672 "):
        tiling.plan("Attention", [None, 64, 50], "float32", workspace_budget=28671)
    with pytest.raises(GlufuseError, match="queries, key head_dim, value head_dim"):
        tiling.plan("Attention", [100, 64], "float32")

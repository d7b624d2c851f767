"""Tests the matching of the ops Attention, MultiHeadAttention and GroupQueryAttention."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from families.attention import attention
from families.attention.attention import LOWEST, GroupQuery, floats, one_node
from onnx import helper
from support import models

from glufuse.compare.inputs import make_inputs

VERSION = tuple(map(int, ort.__version__.split(".")[:2]))
needs_standard = pytest.mark.skipif(VERSION < (1, 29), reason="it differs on fully masked rows")
QUERIES, PAST = 20, 70


def assert_fuses(model, feeds, folder, op, tolerance=1e-5):
    fused, report = models.fuse(model, everywhere=False)
    assert (models.fused_types(fused), report.warnings) == ([op], [])
    models.assert_same_results(model, fused, feeds, tolerance)
    restored = models.restored(fused, folder)
    models.assert_close(models.run(restored, feeds), models.run(model, feeds), tolerance)
    return fused


def hiding(shape, dtype="float32"):
    """Returns a mask with one row of -inf, one of the lowest float, and one that shows one key."""
    lowest = np.finfo(dtype).min
    mask = floats(1, dtype, mask=shape)["mask"]
    mask[..., 1, :], mask[..., 2, :], mask[..., 3, :-1] = -np.inf, lowest, lowest
    return mask


def standard(rank, mask=None, cache=None, dtype="float32", opset=23, **attributes):
    def shape(heads, length, head_dim):
        return (2, length, heads * head_dim) if rank == 3 else (2, heads, length, head_dim)

    fresh = QUERIES if cache == "past" else 33
    feeds = floats(0, dtype, q=shape(4, QUERIES, 8), k=shape(2, fresh, 8), v=shape(2, fresh, 12))
    keys = fresh + PAST * (cache == "past")
    if mask:
        added = hiding({2: (QUERIES, keys), 4: (2, 1, QUERIES, keys)}[mask[1]], dtype)
        feeds["mask"] = added > -1 if mask[0] == "bool" else added
    if cache == "past":
        feeds |= floats(2, dtype, past_k=(2, 2, PAST, 8), past_v=(2, 2, PAST, 12))
    names = [name if name in feeds else "" for name in ("q", "k", "v", "mask", "past_k", "past_v")]
    attributes |= {"q_num_heads": 4, "kv_num_heads": 2} if rank == 3 else {}
    outputs = ["y", "present_k", "present_v"][: 3 if cache else 1]
    node = helper.make_node("Attention", names, outputs, **attributes)
    return one_node(node, feeds, [rank, 4, 4], opset), feeds


@needs_standard
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask", [None, ("bool", 2), ("float", 4)], ids=str)
@pytest.mark.parametrize(("rank", "cache"), [(3, None), (4, None), (3, "past"), (4, "present")])
def test_standard(rank, cache, mask, is_causal, tmp_path):
    model, feeds = standard(rank, mask, cache, is_causal=is_causal)
    assert_fuses(model, feeds, tmp_path, "CachedAttention" if cache else "Attention")


@needs_standard
def test_standard_with_other_settings(tmp_path):
    model, feeds = standard(4, ("float", 2), "past", opset=24, softcap=1.5, scale=0.7)
    assert_fuses(model, feeds, tmp_path, "CachedAttention")
    model, feeds = standard(3, ("float", 4), "past", "float16", softmax_precision=1)
    assert_fuses(model, feeds, tmp_path, "CachedAttentionHalf", 4e-3)


@needs_standard
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_standard_finds_its_groups_at_run_time(kv_heads, tmp_path):
    model, feeds = standard(4)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].Clear()
    feeds |= floats(3, k=(2, kv_heads, 9, 8), v=(2, kv_heads, 9, 12))
    assert_fuses(model, feeds, tmp_path, "Attention")


@needs_standard
@pytest.mark.parametrize("past", [0, 5])
@pytest.mark.parametrize(("queries", "fresh"), [(1, 4), (2, 7), (7, 2)])
def test_standard_with_other_numbers_of_queries_and_keys(queries, fresh, past, tmp_path):
    model, feeds = standard(4, cache="past", is_causal=1)
    lengths = {"q": queries, "k": fresh, "v": fresh, "past_k": past, "past_v": past}
    feeds = {name: x[:, :, : lengths[name]].copy() for name, x in feeds.items()}
    assert_fuses(model, feeds, tmp_path, "CachedAttention")


def multi_head(*given, dtype="float32", queries=QUERIES, **attributes):
    fresh = 33 if "cross" in given else queries
    keys = fresh + PAST * ("past_k" in given)
    shapes = {"q": (2, queries, 24), "k": (2, fresh, 24), "v": (2, fresh, 24), "bias": (72,)}
    shapes |= {"k": (2, 3, fresh, 8), "v": (2, 3, fresh, 8)} if "heads" in given else {}
    feeds = floats(0, dtype, **shapes, past_k=(2, 3, PAST, 8), past_v=(2, 3, PAST, 8))
    feeds["mask"] = np.ones((2, queries, keys) if "rows" in given else (2, keys), np.int32)
    feeds["mask"][0, ..., : keys - 3], feeds["mask"][1, ..., -2:] = 0, -1
    feeds["added_mask"] = hiding((1, 3, max(queries, 4), keys), dtype)[:, :, :queries]
    chosen = {"q", "k", "v", *given, *(["past_v"] if "past_k" in given else [])}
    order = ("q", "k", "v", "bias", "mask", "added_mask", "past_k", "past_v")
    outputs = ["y", "present_k", "present_v"][: 3 if {"past_k", "present"} & chosen else 1]
    names = [name if name in chosen else "" for name in order]
    attributes |= {"domain": "com.microsoft", "num_heads": 3}
    node = helper.make_node("MultiHeadAttention", names, outputs, **attributes)
    feeds = {name: feeds[name] for name in names if name}
    model = one_node(node, feeds, [3, 4, 4])
    if "unidirectional" in attributes:
        for value in model.graph.input[:2]:
            value.type.tensor_type.shape.dim[1].dim_value = feeds[value.name].shape[1]
    return model, feeds


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ((), {"scale": 0.2}),
        (("cross", "bias", "mask"), {}),
        (("cross", "heads", "bias"), {}),
        (("mask", "rows", "added_mask"), {"mask_filter_value": -3.0}),
        (("present", "bias"), {"unidirectional": 1}),
        (("past_k", "mask"), {"unidirectional": 1, "mask_filter_value": -1e20}),
        (("past_k", "mask"), {"mask_filter_value": LOWEST}),
        (("past_k", "bias"), {"unidirectional": 1, "queries": 1}),
        (("cross",), {"unidirectional": 1, "queries": 1}),
        (("added_mask",), {"unidirectional": 1, "queries": 150}),
        (("past_k", "mask"), {"dtype": "float16"}),
    ],
    ids=str,
)
def test_multi_head(given, settings, tmp_path):
    op = "CachedAttention" if {"past_k", "present"} & set(given) else "Attention"
    dtype = settings.get("dtype", "float32")
    op += "Half" if dtype == "float16" else ""
    if VERSION < (1, 21) and "mask" in given and "past_k" not in given:
        # These versions misread the mask if the numbers of queries and keys differ.
        _, report = models.fuse(multi_head(*given, **settings)[0], everywhere=False)
        assert not report.sites and "the original itself differs" in report.warnings[0]
        return
    assert_fuses(*multi_head(*given, **settings), tmp_path, op, models.TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("packed", [False, True])
def test_group_query_restores_to_itself(packed, dtype, tmp_path):
    variant = GroupQuery(packed=packed, pairs=8, window=9, softcap=3.0, dtype=dtype)
    (node,) = models.restored(attention.fused(variant), tmp_path).graph.node
    (original,) = variant.model().graph.node
    assert (node.op_type, node.input, node.output) == (
        original.op_type,
        original.input,
        original.output,
    )
    assert models.attributes(node) == models.attributes(original)


def changed(model, inputs=None, outputs=None):
    node = model.graph.node[0]
    for names, changes in ((node.input, inputs), (node.output, outputs)):
        for index, name in (changes or {}).items():
            names.extend([""] * (index + 1 - len(names)))
            names[index] = name
    del model.graph.output[1:]
    return model


def test_inputs_and_attributes_that_are_left_out():
    model = changed(GroupQuery(pairs=8).model(scale=None, softcap=None), {11: ""})
    assert models.fuse(model)[1].counts == {"Attention": 1}


@pytest.mark.parametrize(
    ("model", "code", "reason"),
    [
        (GroupQuery().model(smooth_softmax=2), "variant", "smooth_softmax"),
        (GroupQuery().model(causal=0), "variant", "causal"),
        (GroupQuery().model(sliding_window_cache=1), "malformed", "no window"),
        (GroupQuery().model(k_quant_type="PER_TENSOR"), "variant", "k_quant_type"),
        (GroupQuery().model(not_yet_invented=0), "variant", "not_yet_invented"),
        (GroupQuery().model(local_window_size=0), "variant", "window of 0"),
        (GroupQuery().model(do_rotary=1), "variant", "rotary tables"),
        (GroupQuery().model(kv_num_heads=4), "malformed", "heads"),
        (GroupQuery().model(num_heads=1 << 40, kv_num_heads=1), "shape", "too many"),
        (GroupQuery().model(scale=float("nan")), "malformed", "scale"),
        (changed(GroupQuery().model(), {12: "q"}), "format", "cache is quantized"),
        (changed(GroupQuery().model(), {16: "q"}), "variant", "input 16"),
        (changed(GroupQuery().model(), {3: "", 4: ""}), "variant", "without past_key"),
        (changed(GroupQuery().model(), None, {3: "qk"}), "read_elsewhere", "probabilities"),
        (changed(standard(4)[0], None, {3: "qk"}), "read_elsewhere", "probabilities"),
        (changed(standard(4, opset=24)[0], {6: "q"}), "variant", "input 6"),
        (standard(4, opset=25, left_window_size=3)[0], "variant", "left_window_size"),
        (standard(4, softmax_precision=10)[0], "variant", "softmax_precision"),
        (changed(multi_head("bias")[0], {4: "bias"}), "shape", "its mask"),
        (multi_head("mask", unidirectional=1, mask_filter_value=LOWEST)[0], "variant", "huge"),
        (multi_head("cross", unidirectional=1)[0], "shape", "other numbers of queries"),
        (changed(multi_head()[0], {1: "", 2: ""}), "variant", "without key"),
        (changed(multi_head("past_k")[0], {8: "q"}), "variant", "input 8"),
    ],
)
def test_left_alone(model, code, reason):
    report = models.fuse(model)[1]
    (near,) = report.left_alone
    assert (near.kind, near.code, report.sites, report.warnings) == ("Attention", code, [], [])
    assert reason in near.reason


@pytest.mark.parametrize("packed", [False, True])
def test_seeded_inputs_have_the_head_size_that_genai_leaves_open(packed):
    original = GroupQuery(head_dim=24, packed=packed).model()
    for model in (original, models.fuse(original)[0]):
        loaded = ir.from_proto(model)
        inputs = {value.name: value for value in loaded.graph.inputs}
        inputs["q"].shape = ir.Shape([1, 2, 24 * (10 if packed else 6)])
        inputs["past_k"].shape = ir.Shape([1, 2, "past", "kv_cache_dim"])
        assert make_inputs(loaded, None, {}, 0)["past_k"].shape[-1] == 24
    assert models.fused_nodes(model)

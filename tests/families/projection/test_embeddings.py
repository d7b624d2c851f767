"""An embedding reads its head's packed weights, or a 16-bit table of its own."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from families.projection.projections import (
    embedding_model,
    needs_gather_of_bytes,
    quantized_embedding,
)
from support import models

from glufuse import library

FEEDS = {"i": np.array([0, 69, -1, 33, -70])}


def stored_bytes(model):
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)


def fused_ops(model):
    return models.fused_types(model)


@pytest.mark.parametrize("exact_in", ["bfloat16", "float32"])
@pytest.mark.parametrize("form", ["transposed", "gemm", "genai", "copied"])
def test_a_tied_table_is_stored_once(form, exact_in, tmp_path):
    original = embedding_model(form, 96, 64, exact_in=exact_in)
    model = models.fuse(original)[0]
    assert fused_ops(model) == ["TiedEmbedding", "Linear"]
    assert stored_bytes(model) - 96 * 64 * np.dtype(exact_in).itemsize < 16
    models.assert_same_results(original, model, FEEDS)
    back = models.restored(model, tmp_path)
    assert stored_bytes(back) == 96 * 64 * 4
    models.assert_close(models.run(back, FEEDS), models.run(original, FEEDS), 1e-6)


def test_a_table_that_differs_from_the_head_is_not_tied():
    original = embedding_model("copied", changed=True)
    model = models.fuse(original)[0]
    assert fused_ops(model)[0] == "Embedding"
    models.assert_same_results(original, model, FEEDS)


@pytest.mark.parametrize(
    ("exact_in", "expected"),
    [("bfloat16", ["Embedding"]), ("float16", ["EmbeddingHalf"]), ("float32", [])],
)
def test_an_untied_table_narrows_only_without_loss(exact_in, expected, tmp_path):
    original = embedding_model("alone", exact_in=exact_in)
    model = models.fuse(original, weights="bfloat16")[0]
    assert fused_ops(model) == expected
    assert stored_bytes(model) == 70 * 24 * np.dtype(exact_in).itemsize
    models.assert_same_results(original, model, FEEDS, tolerance=0)
    back = models.restored(model, tmp_path)
    assert models.op_types(back) == ["Gather"]
    assert back.graph.initializer[0].raw_data == original.graph.initializer[0].raw_data


def test_a_float16_model_ties_its_table_too():
    original = embedding_model("transposed", exact_in="float16", dtype="float16")
    model = models.fuse(original)[0]
    assert fused_ops(model) == ["TiedEmbeddingHalf", "LinearHalf"]
    models.assert_same_results(original, model, FEEDS, models.TOLERANCE["float16"])


@needs_gather_of_bytes
@pytest.mark.parametrize(
    ("zero_points", "depth"), [(False, 64), (True, 64), (True, 32), (True, 96)]
)
def test_a_four_bit_table_is_stored_once(zero_points, depth, tmp_path):
    """With an odd number of blocks, each column's zero points end in half a byte."""
    if depth != 64 and ort.__version__ < "1.32" and not library.pads_gathered_zero_points():
        pytest.skip("this GatherBlockQuantized does not pad its zero points")
    original = quantized_embedding(96, depth, zero_points=zero_points).model()
    model = models.fuse(original)[0]
    suffix = "QZ" if zero_points else "Q"
    assert fused_ops(model) == [f"TiedEmbedding{suffix}", f"Linear{suffix}"]
    back = models.restored(model, tmp_path)
    assert max(stored_bytes(model), stored_bytes(back)) < stored_bytes(original) + 64
    feeds = {"i": np.array([0, 95, -1, 33])}
    models.assert_same_results(original, model, feeds)
    models.assert_close(models.run(back, feeds), models.run(original, feeds), 1e-6)


def test_a_head_is_left_alone_if_its_table_would_stay_beside_it():
    original = embedding_model("transposed", 8192, 384)
    original.graph.node[0].op_type = "GatherND"
    original.graph.input[0].type.tensor_type.shape.dim.add().dim_value = 1
    report = models.fuse(original, everywhere=False)[1]
    assert not report.sites
    assert [near.code for near in report.left_alone] == ["held_twice"]


@pytest.mark.parametrize(
    ("form", "count", "depth", "expected"),
    [
        ("gemm", 8192, 384, ["TiedEmbedding", "Linear"]),
        ("gemm", 2048, 384, []),
        ("alone", 8192, 256, ["Embedding"]),
        ("alone", 70, 256, []),
        ("alone", 90000, 24, []),
    ],
)
def test_by_default_only_where_it_pays(form, count, depth, expected):
    assert (
        fused_ops(models.fuse(embedding_model(form, count, depth), everywhere=False)[0]) == expected
    )

"""An embedding lookup returns the table's entries bit for bit."""

import numpy as np
import pytest
from families.projection.projections import (
    embedding_model,
    needs_gather_of_bytes,
    quantized_embedding,
)
from onnx import numpy_helper
from support import models
from support.driver import KernelError

SIZES = [(1, 1), (31, 7), (32, 8), (33, 17), (70, 127), (64, 128), (65, 129), (9, 300)]


def lookup_of(original, op):
    model = models.fuse(original)[0]
    (node,) = (node for node in models.fused_nodes(model) if "Embedding" in node.op_type)
    assert models.label(node, model).removesuffix("Half") == op
    del model.graph.node[:]
    model.graph.node.append(node)
    return model


def table_of(original):
    return numpy_helper.to_array(original.graph.initializer[0])


@pytest.mark.parametrize("index_type", ["int32", "int64"])
@pytest.mark.parametrize(
    ("form", "op", "exact_in"),
    [
        *(("alone", "Embedding", dtype) for dtype in ("bfloat16", "float16")),
        *(("transposed", "TiedEmbedding", dtype) for dtype in models.FLOATS),
    ],
)
def test_every_entry_from_either_end(kernel, form, op, exact_in, index_type):
    for count, depth in SIZES:
        original = embedding_model(form, count, depth, exact_in=exact_in)
        indices = np.arange(-count, count, dtype=index_type).reshape(2, count)
        actual = kernel.run(lookup_of(original, op), indices, threads=3).output
        np.testing.assert_array_equal(actual, table_of(original)[indices])


@needs_gather_of_bytes
@pytest.mark.parametrize("exact_in", models.FLOATS)
@pytest.mark.parametrize(("zero_points", "op"), [(False, "Q"), (True, "QZ")])
@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (4, 16), (8, 32)])
def test_quantized_entries(kernel, bits, block_size, zero_points, op, exact_in):
    storage = {"bits": bits, "block_size": block_size, "zero_points": zero_points}
    for count, depth in [(1, 64), (31, 128), (33, 192), (64, 320)]:
        layer = quantized_embedding(count, depth, exact_in=(exact_in,), **storage)
        actual = kernel(lookup_of(layer.model(), "TiedEmbedding" + op), np.arange(-count, count))
        (head,) = layer.exact(np.eye(depth))
        np.testing.assert_array_equal(actual, np.tile(head.T, (2, 1)).astype(np.float32))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3000,)])
@pytest.mark.parametrize(("form", "op"), [("alone", "Embedding"), ("gemm", "TiedEmbedding")])
def test_indices_of_any_shape(any_kernel, form, op, shape):
    original, indices = embedding_model(form), np.random.default_rng(0).integers(70, size=shape)
    actual = any_kernel.run(lookup_of(original, op), indices, threads=3).output
    np.testing.assert_array_equal(actual, table_of(original)[indices], strict=True)


@needs_gather_of_bytes
@pytest.mark.parametrize("index", [70, -71, 2**63 - 1, -(2**63)])
def test_an_index_outside_the_table_does_as_in_the_replaced_op(any_kernel, index):
    indices = np.array([0] * 3000 + [index])
    for form, op in (("alone", "Embedding"), ("gemm", "TiedEmbedding")):
        with pytest.raises(KernelError, match=f"index {index} is outside a table of 70"):
            any_kernel.run(lookup_of(embedding_model(form), op), indices, threads=3)
    actual = any_kernel(lookup_of(quantized_embedding().model(), "TiedEmbeddingQ"), indices)
    assert actual[0].any()
    assert not actual[-1].any()

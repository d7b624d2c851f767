"""Stating the shapes of a model's outputs, which ONNX Runtime cannot infer past a fused node.

Programs read them from the session. genai, for one, learns there that a model gives the logits of
the last token only.
"""

from __future__ import annotations

import onnx_ir as ir

from glufuse.graph.shapes import inference
from glufuse.graph.shapes.known import Dims, Known, ShapeRules, declared_dims


def state_outputs(model: ir.Model, fused_shapes: ShapeRules) -> None:
    """Declares the outputs' types and shapes as ONNX Runtime would infer them for this model."""
    inferred = inference.infer(model, fused_shapes, proves=False)
    for output in model.graph.outputs:
        known = inferred.get(output, Known())
        if known.dtype is None or known.dims is None or known.is_sequence:
            continue
        if output.producer() is None:  # then it is an input or a weight as well
            continue
        declared = declared_dims(output)
        dims = known.dims if declared is None else _refined(declared, known.dims)
        if output.uses():
            # ONNX Runtime shares buffers among values whose sizes have equal names.
            given = declared or (None,) * len(dims)
            dims = tuple(a if isinstance(a, int) else b for a, b in zip(dims, given, strict=True))
        if dims != declared:
            output.dtype, output.shape = known.dtype, ir.Shape(dims)


def _refined(declared: Dims, inferred: Dims) -> Dims:
    """Merges two shapes as ONNX does: a number replaces a name, and a name only fills a gap."""
    if len(declared) != len(inferred):
        return declared
    dims = []
    for given, found in zip(declared, inferred, strict=True):
        is_better = given is None or (isinstance(found, int) and isinstance(given, str))
        dims.append(found if is_better else given)
    return tuple(dims)

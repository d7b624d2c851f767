"""Runs a site in ONNX Runtime as its original nodes, as the kernel, or as the fallback function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from glufuse import library
from glufuse.check.reference import side_by_side
from glufuse.errors import GlufuseError, first_line
from glufuse.fusion.probe import Probe
from glufuse.fusion.replacement import Replacement, fused_among
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array

_KEPT_SESSIONS = 16


class Runners:
    """Builds and runs a small model for each site.

    Weights are inputs of these models, so sites that differ only in their weights share a session.
    """

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._opset = library.loadable_opset(model.opset_imports[""])
        self._session = functools.lru_cache(_KEPT_SESSIONS)(_open)
        try:
            library.session_options(plugin=True)
        except GlufuseError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise GlufuseError(f"cannot load the library: {first_line(error)}") from error

    def original(self, probe: Probe, inputs: Sequence[Array]) -> Array | None:
        """Runs the original nodes without quantizing activations.

        Returns None if ONNX Runtime cannot load them, as when it lacks one of the ops.
        """
        inputs = [x if x.dtype.kind in "iub" else np.asarray(x, np.float32, "C") for x in inputs]
        nodes, count = [], len(inputs)
        for step in probe.steps:
            domain, _, op_type = step.op.rpartition(".")
            names = ["" if index is None else f"v{index}" for index in step.inputs]
            outputs = [f"v{count + n}" for n in range(step.outputs)]
            attributes = {name: x for name, x in step.attributes if name != "accuracy_level"}
            nodes.append(helper.make_node(op_type, names, outputs, domain=domain, **attributes))
            count += step.outputs
        results = [f"v{index}" for index in probe.results]
        try:
            session = self._session(self._serialize(nodes, inputs, results, [], []), None)
        except Exception:  # ONNX Runtime's errors share no base class
            return None
        return _run(session, inputs)

    def kernel(
        self, replacement: Replacement, operands: Sequence[Array], weights: Sequence[Array]
    ) -> Array:
        """Runs the fused node in a model without its function, so that only the kernel can run."""
        return self._fused(replacement, operands, weights, [])

    def fallback(
        self, replacement: Replacement, operands: Sequence[Array], weights: Sequence[Array]
    ) -> Array:
        """Runs the fused node's function without quantizing activations.

        ONNX Runtime's quantization of activations depends on the processor.
        """
        function = ir.serde.serialize_function(replacement.function(self._model))
        for entry in function.opset_import:
            entry.version = self._opset if entry.domain == "" else entry.version
        if "accuracy_level" in replacement.attributes:
            attributes = {**replacement.spec.attributes, "accuracy_level": 0}
            spec = dataclasses.replace(replacement.spec, attributes=attributes)
            replacement = dataclasses.replace(replacement, spec=spec)
        return self._fused(replacement, operands, weights, [function])

    def _fused(
        self,
        replacement: Replacement,
        operands: Sequence[Array],
        weights: Sequence[Array],
        functions: list[onnx.FunctionProto],
    ) -> Array:
        arrays = [*operands, *weights]
        inputs = [ir.val(f"v{index}") for index in range(len(arrays))]
        by_role = dict(zip(replacement.spec.weights, inputs[len(operands) :], strict=True))
        nodes = replacement.make_nodes(inputs[: len(operands)], by_role)
        site, dtype = replacement.site, ir.DataType(fused_among(nodes).attributes.get_int("T", 0))
        types = [site.dtype if output in site.unwidened else dtype for output in site.outputs]
        for index, value in enumerate(value for node in nodes for value in node.outputs):
            value.name = f"result{index}"
        protos = list(map(ir.serde.serialize_node, nodes))
        model = self._serialize(protos, arrays, protos[-1].output, types, functions)
        kernel = None if functions else fused_among(nodes).op_type
        return _run(self._session(model, kernel), arrays)

    def _serialize(
        self,
        nodes: list[onnx.NodeProto],
        inputs: Sequence[Array],
        results: Sequence[str],
        types: Sequence[ir.DataType],
        functions: list[onnx.FunctionProto],
    ) -> bytes:
        declared = [
            helper.make_tensor_value_info(f"v{n}", ir.DataType.from_numpy(array.dtype), None)
            for n, array in enumerate(inputs)
        ]
        outputs, inner = list(map(helper.make_empty_tensor_value_info, results)), []
        if types:  # ONNX Runtime cannot infer the output types of a fused node
            pairs = zip(results, types, strict=True)
            outputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in pairs]
        if ops.BFLOAT16 in types:  # ONNX Runtime cannot return bfloat16 to numpy
            nodes = [*nodes, helper.make_node("Cast", results, ["y"], to=ops.FLOAT32)]
            inner, outputs = outputs, [helper.make_empty_tensor_value_info("y")]
        graph = helper.make_graph(nodes, "probe", declared, outputs, value_info=inner)
        versions = {"": self._opset, ops.MICROSOFT: 1, ops.DOMAIN: ops.VERSION}
        imports = [helper.make_opsetid(*entry) for entry in versions.items()]
        model = helper.make_model(
            graph, opset_imports=imports, functions=functions, ir_version=library.SAFE_IR_VERSION
        )
        return model.SerializeToString()


def _open(model: bytes, kernel: str | None) -> Any:
    """Opens a model with the library's kernel for one op, or without the library."""
    options = library.session_options(plugin=bool(kernel), threads=1, op_names=[kernel or ""])
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False  # the arena would hold on to a matrix's worth of memory
    # This runs the body's nodes in order, so each matrix is freed before the next is unpacked.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return library.open_session(model, options)


def _run(session: Any, arrays: Sequence[Array]) -> Array:
    feeds = {f"v{index}": array for index, array in enumerate(arrays)}
    return np.asarray(side_by_side(library.run(session, feeds)))

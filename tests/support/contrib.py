"""Models of ONNX Runtime's own ops, and running them with their states bound in place."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from support import models

# Its experts, sliding caches and recurrent layers have all the attributes that the tests use.
HAS_TODAYS_OPS = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32)
needs_todays_ops = pytest.mark.skipif(not HAS_TODAYS_OPS, reason="needs ONNX Runtime 1.32")


def node(op_type, inputs, outputs, **attributes):
    inputs = list(inputs)
    while not inputs[-1]:
        inputs.pop()
    return helper.make_node(op_type, inputs, outputs, domain="com.microsoft", **attributes)


def model(nodes, feeds, ranks, constants=None, static=()):
    """`ranks` names the outputs.

    Only the last axis of an input is static, but in those named in `static` all but the batch are.
    """
    inputs = []
    for name, array in feeds.items():
        dynamic = min(array.ndim - 1, 1) if name in static else array.ndim - 1
        shape = [None] * dynamic + list(array.shape[max(dynamic, 0) :])
        inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
        )
    element = inputs[0].type.tensor_type.elem_type
    outputs = [
        helper.make_tensor_value_info(name, element, [None] * rank) for name, rank in ranks.items()
    ]
    stored = [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()]
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "g", inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def run_kernel(kernel, fused, feeds, threads=3):
    """Runs a model's one fused node on the feeds that it names."""
    (fused_node,) = models.fused_nodes(fused)
    return kernel.run(
        fused, *(feeds[name] for name in fused_node.input if name in feeds), threads=threads
    )


def run_in_place(session, feeds):
    """Binds each input named past* and the output named present* to one buffer."""
    binding, buffers = session.io_binding(), {}
    for name, array in feeds.items():
        buffers[name] = ort.OrtValue.ortvalue_from_numpy(array.copy())
        binding.bind_ortvalue_input(name, buffers[name])
    for output in session.get_outputs():
        if output.name.startswith("present"):
            binding.bind_ortvalue_output(
                output.name, buffers[output.name.replace("present", "past")]
            )
        else:
            binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def assert_every_form_agrees(original, feeds, folder, tolerance=1e-5, **options):
    """The fused model agrees with the original: with the library, without it, and restored."""
    fused, report = models.fuse(original, **options)
    assert len(models.fused_nodes(fused)) == 1, models.reasons(report)
    assert not report.warnings
    models.assert_same_results(original, fused, feeds, tolerance)
    expected = models.run(original, feeds)
    models.assert_close(models.run(models.restored(fused, folder), feeds), expected, tolerance)
    models.assert_close(
        run_in_place(models.session(fused, plugin=True), feeds), expected, tolerance
    )
    return fused


def assert_left_alone(original, reason, **options):
    fused, report = models.fuse(original, **options)
    assert not models.fused_nodes(fused)
    assert reason in models.reasons(report)


def with_attributes(original, **changes):
    """Returns a copy whose last contrib node has these attributes."""
    copy = onnx.ModelProto.FromString(original.SerializeToString())
    last = [each for each in copy.graph.node if each.domain][-1]
    kept = [attribute for attribute in last.attribute if attribute.name not in changes]
    del last.attribute[:]
    last.attribute.extend(kept + [helper.make_attribute(*pair) for pair in changes.items()])
    return copy


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)

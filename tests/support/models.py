"""Making, fusing and running small models."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import glufuse
from glufuse import library

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ["float32", "float16", "bfloat16"]
TOLERANCE = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def parse(signature, body, constants=None, *, opset=20, dtype="float32", functions=""):
    """ONNX text in which `T` is the element type. Python floats in `constants` get that type."""
    name = "float" if dtype == "float32" else dtype
    domains = "".join(f', "{d}": 1' for d in ("com.microsoft", "local") if f"{d}." in body)
    text = f'<ir_version: 10, opset_import: ["": {opset}{domains}]> g {signature} {{ {body} }}'
    model = onnx.parser.parse_model((text + functions).replace("T[", f"{name}["))
    for key, value in (constants or {}).items():
        array = np.asarray(value, dtype if isinstance(value, float) else None)
        model.graph.initializer.append(numpy_helper.from_array(array, key))
    return model


def fuse(model, **options):
    result = glufuse.FusePass(**{"everywhere": True, **options})(ir.from_proto(model))
    return ir.to_proto(result.model), result.report


def restored(model, folder):
    onnx.save(model, folder / "fused.onnx")
    glufuse.restore(folder / "fused.onnx", folder / "back.onnx")
    return onnx.load(folder / "back.onnx")


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def fused_nodes(model):
    """Those that replace the original's nodes, which the Reorders at a region's borders do not."""
    ours = [node for node in all_nodes(model.graph) if node.domain == "glufuse"]
    return [node for node in ours if node.op_type != "Reorder"]


def reorders(model):
    return [node for node in all_nodes(model.graph) if node.op_type == "Reorder"]


def label(node, model):
    """A node's op. For an op of a pool it is a short description, such as GatedMLPQZHalf.

    That has the form of the node, the format of its weights, and Half if they are float16.
    """
    stem, _, number = node.op_type.partition("_")
    if node.domain != "glufuse" or not number:
        return node.op_type
    stated = attributes(node)
    count, storage = (
        stated.get("matrices") or stated.get("images"),
        stated.get("format", b"").decode(),
    )
    if stem == "MLP":
        stem = "GatedMLP" if count == 3 else stem
    elif stem == "Embedding" and storage != "table":
        stem = "TiedEmbedding"
    elif stated.get("has_cache"):
        stem = "CachedAttention"
    elif count and count > 1:
        stem += str(count)
    values = [(t.name, t.data_type) for t in model.graph.initializer]
    values += [(v.name, v.type.tensor_type.elem_type) for v in model.graph.input]
    is_half = any(name in node.input and kind == onnx.TensorProto.FLOAT16 for name, kind in values)
    return stem + ("" if storage in ("float", "table") else storage) + ("Half" if is_half else "")


def op_types(model):
    return [label(node, model) for node in all_nodes(model.graph)]


def fused_types(model):
    return [label(node, model) for node in fused_nodes(model)]


def attributes(node):
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    return {
        name: numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        for name, value in values.items()
    }


def edited(model, **changes):
    """A copy whose fused nodes have these attributes. None removes one."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for node in fused_nodes(model):
        kept = [a for a in node.attribute if a.name not in changes]
        del node.attribute[:]
        node.attribute.extend(kept)
        for name, value in changes.items():
            if isinstance(value, np.ndarray | np.generic):
                value = numpy_helper.from_array(np.asarray(value))
            if value is not None:
                node.attribute.append(onnx.helper.make_attribute(name, value))
    return model


def session(model, *, plugin, threads=2, optimized=True):
    """With the plugin, our functions are removed, so that only a kernel can give a result."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if plugin:
        kept = [function for function in model.functions if function.domain != "glufuse"]
        del model.functions[:]
        model.functions.extend(kept)
    # Registering the other ops would take longer than most tests.
    ours = [*fused_nodes(model), *reorders(model)]
    names = [node.op_type for node in ours] if not model.functions else []
    options = library.session_options(plugin=plugin, threads=threads, op_names=names)
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return library.open_session(model.SerializeToString(), options)


def run(model, feeds, *, plugin=False, **settings):
    return runner(model, plugin=plugin, **settings)(feeds)


def runner(model, **settings):
    """ONNX Runtime cannot hand bfloat16 to numpy, so such outputs pass through float32."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    narrow = []
    for index, output in enumerate(model.graph.output):
        if output.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16:
            wide = f"{output.name}.{index}.wide"
            model.graph.node.append(onnx.helper.make_node("Cast", [output.name], [wide], to=1))
            output.name, output.type.tensor_type.elem_type = wide, onnx.TensorProto.FLOAT
            narrow.append(index)
    opened = session(model, **settings)

    def run(feeds):
        results = library.run(opened, feeds)
        return [x.astype(BFLOAT16) if index in narrow else x for index, x in enumerate(results)]

    return run


def reference(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def draw(model, size=3, seed=0, scale=2):
    random = np.random.default_rng(seed)
    stored = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [d.dim_value if d.HasField("dim_value") else size for d in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if value.name not in stored:
            feeds[value.name] = np.asarray(scale * random.standard_normal(shape)).astype(dtype)
    return feeds


def assert_close(actual, expected, tolerance):
    """Within `tolerance` of the largest expected value; exactly, for integers."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted)
        else:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)


def error(actual, expected):
    """Relative to the largest of the float64 values, or to 1."""
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).max(initial=0) / np.abs(expected).max(initial=1)


def assert_same_results(original, fused, feeds=None, tolerance=1e-5):
    """With the plugin and without it, and the fused model is valid."""
    onnx.checker.check_model(fused, full_check=True)
    feeds = draw(original) if feeds is None else feeds
    expected = run(original, feeds)
    assert_close(run(fused, feeds, plugin=True), expected, tolerance)
    assert_close(run(fused, feeds), expected, tolerance)


def assert_shapes_reported(original, fused):
    """A session knows each size of an output that it knew before."""
    before = session(original, plugin=False, threads=1).get_outputs()
    after = session(fused, plugin=True, threads=1).get_outputs()
    for wanted, found in zip(before, after, strict=True):
        sizes = {(axis, size) for axis, size in enumerate(wanted.shape) if isinstance(size, int)}
        assert sizes <= set(enumerate(found.shape)), (wanted.name, wanted.shape, found.shape)
        assert len(found.shape) >= len(wanted.shape), (wanted.name, wanted.shape, found.shape)


def reasons(report):
    return " | ".join(f"{near.kind}: {near.reason}" for near in report.left_alone)

"""What only shows inside ONNX Runtime: shapes, memory, threads and the library's loading."""

import ctypes
import gc
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest
from families.activation import gates
from families.projection.blocks import Block
from families.projection.projections import Layer, embedding_model
from families.reductions.reductions import scan_model, xor_model
from onnx import numpy_helper
from support import models
from support.driver import ARM, IS_X86, SANITIZE

import glufuse
from glufuse import library


def planned(model, folder):
    """The graph as ONNX Runtime runs it."""
    options = library.session_options(plugin=True)
    options.optimized_model_filepath = str(folder / "planned.onnx")
    library.open_session(model.SerializeToString(), options)
    return onnx.load(folder / "planned.onnx")


@pytest.mark.parametrize(
    ("original", "shape"),
    [
        (gates.swish_model(shape="N,8"), ["N", 8]),
        (gates.glu_model("GeGLU", "float16", "N,8"), ["N", 8]),
        (gates.packed_model("SwiGLU", [6, 5], 0, (0, 1, 3)), [3, 5]),
        (Block().model(), ["N", 40]),
        (Layer(widths=(7, 40)).model(), ["N", 7]),
        (embedding_model("alone"), ["N", 24]),
    ],
)
def test_shape_inference(original, shape):
    model = models.fuse(original)[0]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert models.session(model, plugin=True).get_outputs()[0].shape == shape


@pytest.mark.parametrize("declared", ["?,8", ""], ids=["unnamed dimension", "unknown rank"])
def test_unknown_shapes_stay_unknown(declared):
    body = "s = Sigmoid(a) t = Mul(a, s) y = Shape(t)"
    model = models.fuse(models.parse(f"(T[{declared}] a) => (int64[?] y)", body))[0]
    del model.graph.value_info[:]
    (shape,) = models.run(model, {"a": np.ones((5, 8), np.float32)}, plugin=True)
    assert shape.tolist() == [5, 8]


@pytest.mark.parametrize("rank", [5, 6, 7, 12])
def test_a_shape_may_have_any_number_of_axes(rank):
    """The library holds up to six sizes without an allocation."""
    declared, sizes = "?," * (rank - 1), (2, *[1] * (rank - 3), 3)
    random = np.random.default_rng(0)
    body = "h = MatMul(a, w) s = Sigmoid(b) t = Mul(b, s) g = Mul(t, c) y = Add(h, g)"
    inputs = f"T[{declared}40] a, T[{declared}40] b, T[40] c"
    weights = {"w": random.standard_normal((40, 40), "f4")}
    original = models.parse(f"({inputs}) => (T[{declared}40] y)", body, weights)
    shapes = {"a": (*sizes, 40), "b": (1, *sizes[1:], 40), "c": (40,)}
    fused, report = models.fuse(original)
    assert report.counts == {"Linear": 1, "Swish": 1}
    feeds = {name: random.standard_normal(shape, "f4") for name, shape in shapes.items()}
    models.assert_same_results(original, fused, feeds)


def test_one_name_for_two_sizes_broadcasts_as_the_original_does():
    original = gates.glu_model("SwiGLU", shape="N,37")
    feeds = models.draw(original)
    feeds["b"] = feeds["b"][:1]
    models.assert_same_results(original, models.fuse(original)[0], feeds)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_working_in_place_spares_what_is_read_later(dtype):
    body = "a = Neg(x) b = Abs(x) s = Sigmoid(a) t = Mul(a, s) h = Mul(t, b) k = Add(h, a)"
    body += " r = Relu(k) u = Mul(r, k) v = Sigmoid(u) w = Mul(u, v) y = Sub(w, b)"
    original = models.parse("(T[90,999] x) => (T[90,999] y)", body, dtype=dtype)
    model, report = models.fuse(original)
    assert len(report.sites) == 3
    models.assert_same_results(original, model, tolerance=models.TOLERANCE[dtype])


def test_float16_plan_is_valid_on_the_float32_kernel():
    original = Block(dtype="float16").model()
    model = models.fuse(original, skip=["MLP"], workspace_budget=1536)[0]
    models.assert_same_results(original, model, tolerance=4e-3)


@pytest.mark.parametrize("block_size", [0, 32])
def test_float16_weights_are_not_widened(block_size, tmp_path):
    block = Block((24, 72, 24), dtype="float16", block_size=block_size)
    block.constants["outer"] = np.eye(24, dtype=np.float16)
    block.body = "x = MatMul(p, outer)" + block.body + "q = MatMul(y, outer)"
    block.signature = "(T[N,24] p) => (T[N,24] q)"
    graph = planned(models.fuse(block.model(), skip=["Linear"])[0], tmp_path).graph
    (node,) = (node for node in graph.node if node.domain == "glufuse")
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert [types[name] for name in node.input[1:]].count(onnx.TensorProto.FLOAT16) == 3


def test_unavailable_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("GLUFUSE_ISA", "mmx")
    with pytest.raises(Exception, match="GLUFUSE_ISA is 'mmx', but this processor runs only"):
        library.session_options(plugin=True)


def test_forced_instruction_set_is_the_one_that_runs(kernel, monkeypatch):
    monkeypatch.setenv("GLUFUSE_ISA", kernel.name)
    if kernel.name == "portable16" or (IS_X86 and kernel.name in ARM):
        pytest.skip("only the test host has this instruction set")
    block = Block((200, 300, 40))
    model, x = models.fuse(block.model())[0], block.rows(1)
    assert models.run(model, {"x": x}, plugin=True)[0].tobytes() == kernel(model, x).tobytes()


@pytest.mark.parametrize("skip", [[], ["MLP"]])
def test_eight_threads_on_one_session_give_the_serial_results(skip):
    block = Block((64, 1200, 64), dtype="float16")
    session = models.session(models.fuse(block.model(), skip=skip)[0], plugin=True)

    def run(index):
        return session.run(None, {"x": block.rows(1 + index % 70, index)})[0].tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(400))) == list(map(run, range(400)))


LIBC = ctypes.CDLL(None)


class HeapStatistics(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def allocated_bytes():
    """Not the resident size, which also grows when Linux merges pages into huge ones."""
    mallinfo = LIBC.mallinfo2
    mallinfo.restype = HeapStatistics
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo().sizes
    return mapped + in_use


def growth(action, times):
    sizes = []
    for count in (times // 10, times):
        for _ in range(count):
            action()
        gc.collect()
        sizes.append(allocated_bytes())
    return sizes[1] - sizes[0]


@pytest.mark.skipif(SANITIZE or not hasattr(LIBC, "mallinfo2"), reason="asks glibc 2.33's malloc")
def test_many_runs_and_sessions_leak_nothing():
    block = Block((8, 8, 8), dtype="float16")
    model, feeds = models.fuse(block.model())[0], {"x": block.rows(13)}
    session = models.session(model, plugin=True)

    # The least allocation, leaked by each run, would come to 640 kB.
    assert growth(partial(ctypes.CDLL(None).malloc, 1), 20_000) > 2e5
    assert growth(lambda: session.run(None, feeds), 20_000) < 2e5
    assert growth(lambda: models.session(model, plugin=True, threads=1), 200) < 2e5


@pytest.mark.skipif(SANITIZE or sys.platform != "linux", reason="reads the released ELF file")
def test_library_exports_only_its_entry_points_and_needs_no_python():
    path = glufuse.library_path()
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
    names = [line.split()[-1] for line in symbols.splitlines()]
    assert names == ["GlufuseInstructionSet", "RegisterCustomOps"]
    needed = subprocess.check_output(["readelf", "-d", path], text=True)
    assert "libpython" not in needed
    assert "libonnxruntime" not in needed


@pytest.mark.skipif(not os.environ.get("GLUFUSE_TEST_HUGE"), reason="takes 13 GB of memory")
@pytest.mark.parametrize("op", ["Swish", "SwiGLU", "CumSum", "ReduceXorSum"])
def test_more_than_two_to_the_31_elements(op):
    x = np.ones((2**21 + 3, 1024), np.int16 if op == "ReduceXorSum" else np.float16)
    x[-1] = 2
    original, feeds = {
        "Swish": (gates.swish_model("float16", shape="N,M"), {"a": x}),
        "SwiGLU": (gates.glu_model("SwiGLU", "float16", "N,M"), {"a": x, "b": x}),
        "CumSum": (scan_model("NM", 1, "float16"), {"x": x}),
        "ReduceXorSum": (xor_model("NM"), {"a": x, "b": np.zeros(x.shape, np.int16)}),
    }[op]
    (actual,) = models.run(models.fuse(original)[0], feeds, plugin=True)
    if op == "ReduceXorSum":
        assert actual == x.size + 1024
    else:
        expected = models.run(original, {name: array[-2:] for name, array in feeds.items()})
        models.assert_close([actual[[0, -1]]], expected, 1e-3)
        assert (actual[:-1, -1] == actual[0, -1]).all()


def onnx_cases():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = node.collect_testcases(None)
    wanted = (["CumSum"], ["Swish"], ["SwiGLU"], ["GeGLU"])
    return [case for case in cases if models.op_types(case.model) in wanted]


def test_onnx_node_cases():
    cases = onnx_cases()
    assert {models.op_types(case.model)[0] for case in cases} == {
        "CumSum",
        "Swish",
        "SwiGLU",
        "GeGLU",
    }
    for case in cases:
        model, (inputs, (expected,)) = models.edited(case.model), case.data_sets[0]
        inputs, expected = [np.asarray(_array(x)) for x in inputs], _array(expected)
        if model.graph.node[0].op_type == "CumSum":
            axis = numpy_helper.from_array(inputs.pop(), model.graph.input.pop().name)
            model.graph.initializer.append(axis)
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        model = models.fuse(model)[0]
        assert len(models.fused_nodes(model)) == 1, case.name
        model.ir_version, model.opset_import[0].version = 10, 20
        feeds = {
            v.name: x.astype(np.float32) for v, x in zip(model.graph.input, inputs, strict=True)
        }
        (actual,) = models.run(model, feeds, plugin=True)
        rounding = models.TOLERANCE.get(expected.dtype.name, 0)
        np.testing.assert_allclose(
            actual,
            expected.astype(float),
            case.rtol + rounding,
            max(case.atol, 1e-6),
            err_msg=case.name,
        )


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def test_a_session_may_register_only_some_ops():
    model = models.fuse(models.parse("(T[4] x) => (T[4] y)", "s = Sigmoid(x) y = Mul(x, s)"))[0]
    (node,) = models.fused_nodes(model)
    del model.functions[:]

    def open_with(*names):
        options = library.session_options(plugin=True, op_names=names)
        return library.open_session(model.SerializeToString(), options)

    assert open_with("MLP_1", node.op_type).run(None, {"x": np.zeros(4, np.float32)})[0].size == 4
    with pytest.raises(Exception, match="not a registered"):
        open_with("MLP_1", node.op_type + "s")

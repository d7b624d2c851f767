"""What counts as proved."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from families.activation import gates
from support import ROOT, models

from glufuse.families import FAMILIES

NUMBERS = {"zero": [0], "one": [1], "many": [512], "rest": [-1], "four": [4]}
NUMBERS |= {"turns": np.int64(3), "go": np.array(True), "w": np.ones((8, 5), np.float32)}
LOOP = """y = Loop(turns, go, k) <body = g (int64 i, bool c, T[3,8] v)
    => (bool d, T[3,8] o) {{ d = Identity(c) {} }}>"""
IF = """y = If(go) <then_branch = p () => (T[3,8] o) {{ o = Neg(k) }},
    else_branch = q () => (T[3,8] o) {{ {} }}>"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Slice(x, zero, many)", (None, 8)),
        ("y = Slice(k, zero, many)", (3, 8)),
        ("y = Squeeze(x)", None),
        ("y = MatMul(x, w)", (None, 5)),
        ("u = Squeeze(x) y = Gemm(u, w)", (None, 5)),
        ("y = Add(x, k)", (3, 8)),
        ("y, z = Split(k, sizes)", None),
        (
            "s = Shape(x) r = Gather(s, zero) t = Concat<axis=0>(r, rest, four) y = Reshape(x, t)",
            (None, None, 4),
        ),
        ("y = Reshape(x, sizes)", (None, None)),
        ("y = Expand(x, long)", None),
        (LOOP.format("o = Neg(v)"), (3, 8)),
        (LOOP.format("o = Concat<axis=0>(v, v)"), (None, 8)),
        (LOOP.format("o = Transpose(v)"), (None, None)),
        (LOOP.format("o = Unsqueeze(v, zero)"), None),
        (IF.format("o = Neg(x)"), (None, 8)),
        (IF.format("o = Squeeze(x)"), None),
        ("y = local.Mystery(k)", None),
    ],
)
def test_proved_shapes_owe_nothing_to_what_is_declared(body, expected):
    signature = f"(T[N,8] x, T[3,8] k, int64[2] sizes, int64[{2**40}] long) => (T[3,8] y)"
    model = ir.from_proto(models.parse(signature, body, NUMBERS))
    assert FAMILIES.facts(model).shape(model.graph.outputs[0]) == expected


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/exports/llama.*")), ids=lambda p: p.name)
def test_every_proved_shape_and_constant_of_an_export_holds(path):
    model = onnx.load(path)
    facts = FAMILIES.facts(ir.from_proto(model))
    values = [
        value for node in facts.nodes for value in node.outputs if facts.shape(value) is not None
    ]
    assert len(values) > 100
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(v.name) for v in values)
    for shape in ((1, 1), (2, 5)):
        results = models.run(model, {"x": np.ones(shape, np.int64)}, optimized=False)
        for value, result in zip(values, results, strict=True):
            pairs = zip(facts.shape(value), result.shape, strict=True)
            assert all(size in (None, actual) for size, actual in pairs), value
            assert facts.constant(value) is None or np.array_equal(facts.constant(value), result)


def test_only_proved_sizes_are_written_and_planned_for():
    body = "a = Slice(x, zero, many) s = Sigmoid(a) t = Mul(a, s) y = Neg(t)"
    original = models.parse("(T[N,8] x) => (T[?,8] y)", body, NUMBERS)
    for name in "at":
        original.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, [1, 8]))
    model, report = models.fuse(original)
    for info in (info for info in model.graph.value_info if info.name in "at"):
        assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == [0, 8]
    assert report.sites[0].workspace_max is None


@pytest.mark.parametrize(
    "shapes", [((3, 37), (3, 37)), ((3, 1), (1, 37)), ((3, 37), ()), ((2, 1, 1), (5, 2000))]
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_shapes_that_are_not_known_to_be_equal_fuse_and_broadcast(shapes, dtype):
    original = gates.glu_model("SwiGLU", dtype, shape="")
    model, report = models.fuse(original)
    assert report.counts == {"SwiGLU": 1}
    random = np.random.default_rng(0)
    feeds = {
        name: np.asarray(random.standard_normal(shape), dtype)
        for name, shape in zip("ab", shapes, strict=True)
    }
    expected = models.run(original, feeds)
    models.assert_close(models.run(model, feeds, plugin=True), expected, models.TOLERANCE[dtype])

"""A 16-bit site takes its operands through Casts, so it must know which of them are floats."""

import numpy as np
import onnx
import pytest
from families.attention import attention
from support import models

from glufuse import library

pytestmark = pytest.mark.skipif(library.library_narrows_float16(), reason="needs ONNX Runtime 1.23")


def hide_type(model, name):
    """Passes an input through a SequenceMap, after which its type is not inferred."""
    for node in model.graph.node:
        node.input[:] = ["hidden" if given == name else given for given in node.input]
    steps = onnx.parser.parse_graph(f"""g () => () {{
        listed = SequenceConstruct({name})
        mapped = SequenceMap<body = b (float16[] i) => (float16[] o) {{ o = Neg(i) }}>(listed)
        hidden = ConcatFromSequence<axis = 0>(mapped) }}""")
    nodes = [*steps.node, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)


@pytest.mark.parametrize("name", "qkv")
def test_attention_is_left_alone(name):
    model = attention.GroupQuery(dtype="float16").model()
    del model.graph.output[1:]
    hide_type(model, name)
    report = models.fuse(model)[1]
    assert not report.sites
    assert "type of one of its inputs is unknown" in models.reasons(report)


def test_a_residual_has_the_type_of_its_sum():
    arrays = attention.floats(0, "float16", x=(3, 8), r=(3, 8), w=(8, 8))
    signature, body = "(T[n, 8] x, T[n, 8] r) => (T[n, 8] y)", "p = MatMul(x, w) y = Add(p, r)"
    model = models.parse(signature, body, {"w": arrays.pop("w")}, dtype="float16")
    hide_type(model, "r")
    fused, report = models.fuse(model)
    assert [site.output for site in report.sites] == ["y"]
    models.assert_same_results(model, fused, arrays, 2 * np.finfo("float16").eps)

"""Each distinct fallback body has a name of its own, and is straight-line code."""

import itertools

import numpy as np
import onnx
from families.projection.projections import ACTIVATIONS, Layer
from support import models
from support.generator import generate

from glufuse.families.projection import linear


def side_by_side(layers):
    graphs = [
        onnx.compose.add_prefix(layer.model(), f"n{index}_") for index, layer in enumerate(layers)
    ]
    for other in graphs[1:]:
        for field in ("input", "output", "node", "initializer"):
            getattr(graphs[0].graph, field).extend(getattr(other.graph, field))
    return graphs[0]


def test_sites_that_differ_in_sizes_and_numbers_share_a_name():
    layers = [Layer(depth=8, widths=(32,), scale=2.0), Layer(depth=24, widths=(64,), scale=3.0)]
    original = side_by_side([*layers, Layer(activation="ReLU")])
    fused, report = models.fuse(original)
    assert [site.op for site in report.sites] == ["Linear_1", "Linear_1", "Linear_2"]
    models.assert_same_results(original, fused)


def test_a_second_run_neither_reuses_nor_repeats_a_body():
    original = side_by_side([Layer(activation="ReLU"), Layer(), Layer(activation="ReLU")])
    # While a weight is also an input, its product cannot be fused.
    held = [tensor for tensor in original.graph.initializer if not tensor.name.startswith("n0_")]
    partly = onnx.ModelProto.FromString(original.SerializeToString())
    partly.graph.input.extend(onnx.helper.make_tensor_value_info(t.name, 1, t.dims) for t in held)
    first = models.fuse(partly)[0]
    del first.graph.input[-len(held) :]
    second = models.fuse(first)[0]
    names = [node.op_type for node in models.fused_nodes(second)]
    assert names == ["Linear_1", "Linear_2", "Linear_1"]
    models.assert_same_results(original, second)


def test_with_no_name_left_a_site_is_left_alone():
    choices = itertools.product(["", *ACTIVATIONS], ["", "formula"], [False, True], [1.0, 2.0])
    layers = [Layer(activation=a, norm=n, residual=r, scale=s) for a, n, r, s in choices]
    layers = [layer for layer in layers if not layer.activation or layer.scale == 1]
    original = side_by_side(layers)
    fused, report = models.fuse(original)
    assert {site.op for site in report.sites if site.kind == "Linear"} == set(linear.POOL.names)
    left = [place for place in report.left_alone if "other forms of Linear" in place.reason]
    assert len(left) == len(layers) - linear.POOL.size > 0
    assert np.isclose(report.coverage + sum(place.share for place in left), 1)
    assert not report.warnings
    models.assert_same_results(original, fused)


def test_no_body_has_a_subgraph():
    bodies = []
    for seed in range(20):
        fused = models.fuse(generate(seed).model)[0]
        bodies += [function for function in fused.functions if function.domain == "glufuse"]
    assert len(bodies) > 20
    assert all(len(list(models.all_nodes(body))) == len(body.node) for body in bodies)

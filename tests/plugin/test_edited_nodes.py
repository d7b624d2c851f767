"""Nothing in a model file may crash the process: each fault is an error that names its cause."""

import functools

import numpy as np
import onnx
import pytest
from families.activation import gates
from families.attention.attention import GroupQuery, Spelled
from families.convolution.causal import Causal
from families.convolution.convolutions import ConvLayer
from families.convolution.group_norms import Norm
from families.experts.experts import Mixture
from families.linear_attention.recurrences import Recurrence
from families.norm.norms import GatedNorm
from families.projection.blocks import Block
from families.projection.projections import Layer, embedding_model
from families.reductions.reductions import scan_model, xor_model
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from support import ROOT, contrib, frozen, models

from glufuse.families.activation import table

GATED = ConvLayer((12, 5), 20, (3, 2), gated=True, residual=True)
ORIGINALS = {
    "swish": lambda: gates.swish_model(shape="3,40"),
    "glu": lambda: gates.glu_model("ClampedSwiGLU", "float16", "3,40"),
    "packed": lambda: gates.packed_model("SwiGLU", [3, 40], 1, (0, 1, 20), "float16"),
    "rows": lambda: scan_model([20, 40], 1),
    "columns": lambda: scan_model([20, 40], 0, "float16"),
    "xor": lambda: xor_model([3, 400], "int32", saturated=True, keepdims=True),
    "mlp": lambda: Block(exact_in=("bfloat16",) * 3).model(),
    "four_bit": lambda: Block((70, 70, 40), block_size=32, zero_points=True, level=4).model(),
    "dequantized": lambda: Layer(70, dequantized="signed", bits=8).model(),
    "int16": lambda: Block((140, 70, 40)).model(),
    "linear": lambda: Layer(activation="GELU", norm="op", residual=True, biased=True).model(),
    "layer_norms": lambda: Layer(norm="layer", residual=True, output_norm=True).model(),
    "three": lambda: Layer(widths=(40, 70, 9), block_size=32).model(),
    "table": lambda: embedding_model("alone"),
    "tied": lambda: embedding_model("gemm"),
    "attention": lambda: Spelled(masks=("bias", "keep", "mask"), cached=True).model(),
    "channels_first": lambda: Spelled(
        masks=("bias", "keep"), bias_scale=0.5, masks_again=True, channels_first=True
    ).model(),
    "group_query": lambda: GroupQuery(pairs=8).model(),
    "direct": GATED.model,
    "winograd": lambda: ConvLayer((12,), 20, (3, 3), pads=(1,) * 4).model(),
    "sequence": lambda: ConvLayer((8,), 9, (1, 5), gate_half=1, sequence=True).model(),
    "group norm": lambda: Norm().model(),
    "depthwise": lambda: ConvLayer((12,), 12, (3, 3), depthwise=True).model(),
    "version_1": None,
    "version_2": None,
}
SLIDING = GroupQuery(
    pairs=8, window=9, is_sliding=True, extras=("positions", "mask", "sinks"), norms="nodes"
)
# Each of these describes a model, and makes its inputs for a number of tokens.
DESCRIBED = {
    "experts": Mixture(bits=4, block_size=32, zero_points=True, biased=True),
    "float_experts": Mixture(),
    "recurrence": Recurrence(has_gate_node=True),
    "gated_norm": GatedNorm(),
    "causal": Causal(is_transposed=True),
}
if contrib.HAS_TODAYS_OPS:
    ORIGINALS |= {name: each.model for name, each in {**DESCRIBED, "sliding": SLIDING}.items()}


@functools.cache
def fused(name):
    if name == "version_2":
        return frozen.load(ROOT / "tests/frozen/GatedMLPQZHalf.level4.onnx")[0]
    if name == "version_1":
        return frozen.load(ROOT / "tests/frozen/SwiGLUMLPQ4Z.onnx")[0]
    if name not in ORIGINALS:
        pytest.skip("needs ONNX Runtime 1.32")
    model = models.fuse(ORIGINALS[name](), precision="int16" if name == "int16" else None)[0]
    model.graph.name = name
    return model


def draw(model, size):
    if model.graph.name in DESCRIBED:
        return DESCRIBED[model.graph.name].feeds(size)
    if model.graph.name == "sliding":
        return SLIDING.feeds(size, [size + 300], held=12)
    if "GroupQuery" in models.fused_nodes(model)[0].op_type:
        return GroupQuery(pairs=8).feeds(size, [size + 300])
    if "Attention" in models.fused_nodes(model)[0].op_type:
        return Spelled(masks=("bias", "keep", "mask"), cached=True).feeds(size, size + 300)
    if (op_type := models.fused_types(model)[0]).startswith("Convolution"):
        return GATED.feeds(size + 3, 9) if op_type.endswith("2") else models.draw(model, size + 3)
    return models.draw(model, size=size)


def run(model, feeds=None):
    return models.run(model, feeds or draw(model, 27), plugin=True)


@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        *(("tile", value) for value in (0, -1, 1 << 40, 2**63 - 1, None, 1.5, "wide")),
        *(("workspace_bytes", value) for value in (-1, 1 << 40, None)),
        ("workspace_min", 1 << 40),
    ],
)
def test_absurd_plans(name, attribute, value):
    with pytest.raises(Exception, match=f"glufuse .*'{attribute}'"):
        run(models.edited(fused(name), **{attribute: value}))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("glu", {"tile": 4096}, "a tile of 4096 needs 49152 bytes"),
        ("glu", {"alpha": 1.5}, "'alpha' must be a tensor of 1 float32"),
        ("swish", {"alpha": np.float32([1, 2])}, "'alpha' must be a tensor of 1 float32"),
        ("swish", {"alpha": np.float64(1)}, "'alpha' must be a tensor of 1 float32"),
        ("swish", {"alpha": np.float32("nan")}, "'alpha' must be a tensor of 1 float32"),
        ("swish", {"alpha": onnx.TensorProto(data_type=1, dims=[1])}, "ONNXRuntimeError"),
        ("swish", {"alpha": onnx.TensorProto(data_type=1, dims=[1 << 50])}, "ONNXRuntimeError"),
        ("swish", {"alpha": onnx.TensorProto(data_type=1, dims=[-1])}, "ONNXRuntimeError"),
        ("swish", {"alpha": np.array("one", object)}, "ONNXRuntimeError"),
        ("packed", {"axis": 0}, "disagrees with attribute 'axis'"),
        ("packed", {"gate_slice": np.int64([0, 99, -1, 1])}, "do not divide axis 1"),
        ("rows", {"axis": np.int64(2)}, "axis 2 is outside"),
        ("columns", {"workspace_bytes": 64}, "needs 160 bytes"),
        ("mlp", {"row_block": 60_000}, "workspace_bytes is"),
        ("mlp", {"tile": 100}, "multiple of 128"),
        ("mlp", {"shared_workspace_bytes": 16}, "'shared_workspace_bytes' is 16"),
        ("mlp", {"N_0": 71}, "'shape_0' disagrees"),
        ("mlp", {"activation": "none"}, "'activation' is none"),
        ("mlp", {"activation": "Mish?"}, "'activation'"),
        ("mlp", {"normalizes": 1}, "the packed normalization weights have shape"),
        ("mlp", {"format": "Q"}, "input"),
        ("mlp", {"matrices": 2}, "input"),
        ("direct", {"images": 3}, "input"),
        ("attention", {"has_cache": 0}, "input"),
        ("version_2", {"activation": np.int64(6)}, "'activation'"),
        ("mlp", {"biased_1": 1}, "the packed matrix 1 biases have shape"),
        ("mlp", {"N_0": 71, "shape_0": np.int64([24, 71])}, "do not fit together"),
        ("linear", {"activation": "ClampedSwish"}, "'activation'"),
        ("linear", {"tile": 60_000}, "workspace_bytes is"),
        ("three", {"K_1": 25, "shape_1": np.int64([25, 70])}, "differ in K"),
        ("table", {"N_0": 71, "shape_0": np.int64([24, 71])}, "the packed rows have shape"),
        ("tied", {"N_0": 97, "shape_0": np.int64([24, 97])}, "matrix 0 weights have shape"),
        ("direct", {"strides": [0, 1]}, "'strides' must have 2 integers"),
        ("direct", {"pads": [0, 0, 1 << 40, 0]}, "'pads' must have 4 integers"),
        ("direct", {"kernel_shape": [3, 3]}, "the shape of weights"),
        ("direct", {"dilations": [1000, 1]}, "shorter than the window"),
        ("direct", {"channels_0": np.int64([3, 99])}, "lacks the weights' 17 channels"),
        ("direct", {"channels_0": np.int64([-1, 12])}, "'channels_0' is out of range"),
        ("direct", {"upsampling_1": 2}, "cannot be joined"),
        ("direct", {"residual_channels": np.int64([0, 7])}, "the inputs' shapes"),
        ("direct", {"winograd": 1}, "takes no gate"),
        ("direct", {"has_slopes": 1}, "only a LeakyReLU has slopes"),
        ("direct", {"is_glu": 1, "activates_sum": 1}, "comes before the residual"),
        ("depthwise", {"is_glu": 1}, "has no GLU"),
        ("group norm", {"groups": 5}, "equal groups"),
        ("group norm", {"workspace_min": 0, "workspace_bytes": 9}, "workspace"),
        ("direct", {"group": 17}, "reads one tensor"),
        ("direct", {"shared_workspace_bytes": 64}, "do not hold a tile"),
        ("winograd", {"workspace_min": 0, "workspace_bytes": 999}, "do not hold a tile"),
        ("winograd", {"activation": "Mish?"}, "'activation' must be one of"),
        ("depthwise", {"group": 6}, "do not fit the attributes"),
        ("attention", {"tile": 15}, "'tile' is 15"),
        ("attention", {"workspace_bytes": 20000}, "workspace_bytes is 20000"),
        ("attention", {"shared_workspace_bytes": 8}, "need a shared_workspace_bytes"),
        ("attention", {"key_axes": [0, 3, 1, 2]}, "'key_axes' must order"),
        ("attention", {"key_axes": [0, 1, 3, 2]}, "a cache needs head_dim to be the last"),
        ("attention", {"key_axes": [0, 0, 2, 3]}, "'key_axes' must order"),
        ("attention", {"key_axes": [0, 1, 2]}, "differ in length"),
        ("attention", {"guard": 4}, "'guard' is 4"),
        ("attention", {"key_shape": np.int64([0, 0, 5, 5])}, "does not end in its heads' width"),
        ("attention", {"key_shape": np.int64([0, 0, 2, 12])}, "needs rank 4"),
        ("attention", {"repeats": 3}, "heads are 2 and 6"),
        ("group_query", {"kv_num_heads": 4}, "no multiple"),
        ("group_query", {"num_heads": 10}, "does not hold 10 heads"),
        ("group_query", {"scale": float("inf")}, "'scale' must be a finite"),
        ("group_query", {"local_window_size": 0}, "'local_window_size' is 0"),
        ("group_query", {"has_head_sink": 1}, "input"),
        ("sliding", {"local_window_size": 13}, "room for the window"),
        ("sliding", {"local_window_size": -1}, "'local_window_size' is -1"),
        ("sliding", {"shared_workspace_bytes": 8}, "shared_workspace_bytes"),
        ("experts", {"k": 6}, "'k' is 6"),
        ("experts", {"experts": 6}, "the packed matrix 0 weights have shape"),
        ("experts", {"gated": 0}, "the packed matrix 0 weights have shape"),
        ("experts", {"weighting": "given"}, "input"),
        ("experts", {"shared_workspace_bytes": 16}, "'shared_workspace_bytes' is 16"),
        ("recurrence", {"kv_num_heads": 3}, "do not fit together"),
        ("recurrence", {"update_rule": "linear"}, "'applies_gates' is 1"),
        ("recurrence", {"workspace_min": 0, "workspace_bytes": 64}, "workspace_bytes is 64"),
        ("causal", {"taps": 3}, "the state"),
        ("causal", {"dilation": 6}, "'dilation' is 6"),
        ("version_1", {"hidden_size": 1}, "'sizes' disagrees"),
        ("four_bit", {"block_size_1": 48}, "block_size_1 must be one of"),
        ("four_bit", {"bits_2": 8}, "the packed matrix 2 weights have shape"),
        ("four_bit", {"bits_0": 2}, "'bits_0' is 2"),
        ("four_bit", {"block_size_0": 0}, "the packed matrix 0 scales have shape"),
        ("dequantized", {"block_size_0": 32}, "the packed matrix 0 scales have shape"),
        ("version_1", {"block_size": 16}, "'block_size' is 16"),
        ("four_bit", {"block_size_0": 128}, "the packed matrix 0 weights have shape"),
    ],
)
def test_contradictions(name, changes, cause):
    with pytest.raises(Exception, match=cause):
        run(models.edited(fused(name), **changes))


@pytest.mark.parametrize(
    "name",
    [
        "mlp",
        "four_bit",
        "dequantized",
        "int16",
        "linear",
        "three",
        "table",
        "tied",
        "version_1",
        "experts",
    ],
)
def test_packed_tensors_of_the_wrong_size(name):
    for index in (n for n, tensor in enumerate(fused(name).graph.initializer) if tensor.dims):
        model = models.edited(fused(name))
        del model.graph.value_info[:]
        tensor = model.graph.initializer[index]
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[1:], tensor.name))
        with pytest.raises(Exception, match=r"the packed .* have shape"):
            run(model)


def loosened(model):
    """Without declared shapes, ONNX Runtime lets any input through to the kernel."""
    model = models.edited(model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    ("name", "shapes", "cause"),
    [
        ("glu", [(3, 40), (2, 40)], r"\[3,40\] and \[2,40\] do not match"),
        ("xor", [(3, 40), (3, 41)], "do not match"),
        ("packed", [(3, 41)], "do not divide"),
        ("packed", [()], "is outside"),
        ("mlp", [(3, 25)], "does not end in the weights' K, 24"),
        ("linear", [(3, 24), (2, 40)], r"\[3,40\] and \[2,40\] do not match"),
        ("mlp", [()], "does not end in the weights' K"),
    ],
)
def test_wrong_input_shapes(name, shapes, cause):
    types = models.draw(fused(name))
    feeds = {
        key: np.ones(shape, x.dtype) for (key, x), shape in zip(types.items(), shapes, strict=True)
    }
    with pytest.raises(Exception, match=cause):
        run(loosened(fused(name)), feeds)


@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.parametrize("edit", ["blank", "fewer", "more", "untyped", "two outputs"])
def test_wrong_inputs_and_outputs(name, edit):
    model = models.edited(fused(name))
    node = models.fused_nodes(model)[0]
    if edit == "blank":
        node.input[-1] = ""
    elif edit == "fewer":
        node.input.pop()
    elif edit == "more":
        node.input.append(node.input[0])
    elif edit == "untyped":
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    else:
        node.output.append("extra")
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(model)


NUMBERS = st.sampled_from([-(2**63), -1, 0, 1, 2, 3, 31, 32, 128, 4096, 2**24, 2**30, 2**63 - 1])
STRINGS = ["none", "table", "float", "Q", "QZ", "QF", "DQ", "I16", "given", "gated", "delta"]
STRINGS += [row.name for row in table.ACTIVATIONS]
_PLAN = {"tile", "workspace_bytes", "workspace_min", "workspace_max", "row_block", "segment"}


@settings(max_examples=750)
@given(name=st.sampled_from(list(ORIGINALS)), data=st.data())
def test_any_edit_gives_an_error_or_a_result(name, data):
    stated = models.attributes(models.fused_nodes(fused(name))[0])
    changes = {}
    for key in data.draw(st.lists(st.sampled_from(sorted(stated)), min_size=1, max_size=3)):
        tensors = st.lists(NUMBERS, max_size=4).map(lambda x: np.array(x, np.int64))
        lists = st.lists(st.integers(-1, 4), min_size=1, max_size=9) | st.permutations(range(4))
        kinds = {np.ndarray: tensors, list: lists, float: st.floats(width=32)}
        kinds[bytes] = st.sampled_from([*STRINGS, "", "?"])
        changes[key] = data.draw(kinds.get(type(stated[key]), NUMBERS))
    model = models.edited(fused(name), **changes)
    # A large image that is upsampled 32 times would take minutes under the sanitizers.
    is_upsampled = any(key.startswith("upsampling") for key in changes)
    feeds = draw(model, data.draw(st.sampled_from([0, 1] if is_upsampled else [0, 1, 27])))
    try:
        actual = run(model, feeds)
    except Exception as error:
        assert "ONNXRuntimeError" in str(error)
    else:
        if changes.keys() <= _PLAN:
            np.testing.assert_array_equal(actual[0], run(fused(name), feeds)[0])

"""Runs every standard op on images between two fused regions, with ONNX Runtime's optimizer on."""

import re

import numpy as np
import onnx
import pytest
from support import models

NEWEST_OPSET, CHANNELS, SIDE = 23, 8, 6
IMAGE = (1, CHANNELS, SIDE, SIDE)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "each": RANDOM.uniform(0.5, 1, CHANNELS).astype("f4"),
    "slopes": RANDOM.uniform(0.5, 1, (CHANNELS, 1, 1)).astype("f4"),
    "line": RANDOM.uniform(0.5, 1, SIDE).astype("f4"),
    "matrix": RANDOM.standard_normal((SIDE, SIDE), "f4"),
    "filters": RANDOM.standard_normal((CHANNELS, CHANNELS, 2, 2), "f4"),
    "grid": RANDOM.uniform(-1, 1, (1, 5, 4, 2)).astype("f4"),
    "picks": RANDOM.integers(0, SIDE, IMAGE),
    "turns": RANDOM.standard_normal((1, SIDE, SIDE // 2), "f4"),
    "boxes": np.float32([[0, 0, 3, 4]]),
    "rois": np.float32([[0, 0, 0, 3, 4]]),
    "twice": np.float32([2, 3]),
    "larger": np.float32([1, 1, 2, 3]),
    "none": np.float32([]),
    "updates": np.ones((1, *IMAGE[2:]), "f4"),
    "flags": np.array([True, False] * 4),
}
CONSTANTS |= {"zero": [0], "one": [1], "two": [2], "sides": [2, 3], "back": [-1, 1], "first": 1}
CONSTANTS |= {"four": [1, 0, 2, 1], "eight": [0, 0, 1, 0, 0, 2, 0, 1], "sizes": [4, 9], "half": 0.5}
CONSTANTS |= {"shape": [1, SIDE, CHANNELS, SIDE], "same": IMAGE, "tiles": [1, 2, 1, 3]}
CONSTANTS |= {"pairs": [[0, 1]], "whole": [1, CHANNELS, 4, 9], "batch": [2, 1, 1, 1]}

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Flatten
    Floor Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid HardSwish Hardmax Identity
    IsInf IsNaN LeakyRelu Log LogSoftmax LpNormalization MeanVarianceNormalization Mish Neg NonZero
    Reciprocal Relu Round Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign
    Sqrt Squeeze Tan Tanh ThresholdedRelu Transpose Trilu Unique ArgMax ArgMin Det"""
BINARY = """Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Pow PRelu Sub Sum
    CastLike"""
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
# Each body computes `b` from the image `a`, whose values lie between 0 and 1.
BODIES = [f"b = {name}(a)" for name in UNARY.split()]
BODIES += [f"b = {name}(a, slopes)" for name in BINARY.split()]
BODIES += [f"b = Reduce{name}(a, one)" for name in REDUCTIONS.split()]
BODIES += [f"b = {name}<axis=1>(a)" for name in ("ArgMax", "Hardmax", "Softmax", "LpNormalization")]
BODIES += [
    f"b = {name}Pool<kernel_shape=[2,3], ceil_mode=1>(a)" for name in ("Average", "Lp", "Max")
]
BODIES += [
    "b = ReduceMean<keepdims=0>(a, back)",
    "b = ReduceMax<axes=[1]>(a)",
    "b = Resize(a, none, larger)",
    'b = Resize<mode="linear">(a, none, larger)',
    'b = Resize<mode="cubic">(a, , , whole)',
    "b = Resize<axes=[2,3]>(a, , twice)",
    'b = Resize<axes=[3,2], mode="linear", antialias=1>(a, , , sizes)',
    "b = Pad(a, eight, half)",
    'b = Pad<mode="reflect">(a, four, , sides)',
    "b = Pad(a, four, half, back)",
    "b = CenterCropPad<axes=[2,3]>(a, sizes)",
    "b = CenterCropPad(a, whole)",
    "r = Relu(a) s = Add(r, r) b = Resize<axes=[2,3]>(s, , twice)",
    "b = Cast<to=10>(a)",
    "b = BatchNormalization(a, each, each, each, each)",
    "b = InstanceNormalization(a, each, each)",
    "b = GroupNormalization<num_groups=8>(a, each, each)",
    "b = LayerNormalization(a, line)",
    "b = RMSNormalization(a, line)",
    "b = LRN<size=3>(a)",
    "b = Conv<group=1, strides=[40,1]>(a, filters)",
    "b = ConvTranspose(a, filters)",
    "b = DepthToSpace<blocksize=2>(a)",
    "b = SpaceToDepth<blocksize=2>(a)",
    "b = GridSample(a, grid)",
    "b = RoiAlign(a, boxes, zero)",
    "b = MaxRoiPool<pooled_shape=[2,2]>(a, rois)",
    "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) "
    "b = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)",
    "b = MatMul(a, matrix)",
    'b = Einsum<equation="nchw,wv->nchv">(a, matrix)',
    "b = Attention(a, a, a)",
    "b = RotaryEmbedding(a, turns, turns)",
    "b = CumSum(a, first)",
    "b, i = TopK<axis=1>(a, two)",
    "b = Compress<axis=1>(a, flags)",
    "b = Concat<axis=2>(a, a)",
    "b, c = Split<axis=3, num_outputs=2>(a)",
    "b = Slice(a, one, two, two)",
    "b = Slice(a, zero, one)",
    "b = Reshape(a, shape)",
    "b = Reshape(a, same)",
    "b = Transpose<perm=[0,2,3,1]>(a)",
    "b = Unsqueeze(a, one)",
    "b = Expand(a, batch)",
    "b = Tile(a, tiles)",
    "b = Gather<axis=1>(a, sides)",
    "b = Gather<axis=2>(a, first)",
    "b = GatherElements<axis=3>(a, picks)",
    "b = GatherND(a, pairs)",
    'b = ScatterElements<axis=3, reduction="max">(a, picks, a)',
    "b = ScatterND(a, pairs, updates)",
    "b = ReverseSequence<batch_axis=0, time_axis=1>(a, two)",
    "c = Less(a, half) n = Not(c) o = Or(c, n) x2 = Xor(o, n) d = And(x2, o) b = Where(d, a, half)",
    "b = Mod<fmod=1>(a, slopes)",
    "q = QuantizeLinear(a, each) b = DequantizeLinear(q, each)",
    "b, s, z = DynamicQuantizeLinear(a)",
    "s = SplitToSequence<axis=1>(a) b = ConcatFromSequence<axis=2>(s)",
    "s = SequenceConstruct(a, a) b = SequenceAt(s, first)",
    "o = Optional(a) b = OptionalGetElement(o)",
]
# These ops are not tested here. They take no float image, or give random results, or hold
# subgraphs, which the random graph generator covers.
OTHERS = """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow
    Col2Im Constant ConstantOfShape ConvInteger EyeLike GRU Gemm HammingWindow
    HannWindow If ImageDecoder LSTM Loop MatMulInteger MelWeightMatrix Multinomial
    NonMaxSuppression OneHot OptionalHasElement QLinearConv QLinearMatMul
    RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range RegexFullMatch STFT Scan
    Scatter SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    StringConcat StringNormalizer StringSplit TfIdfVectorizer Upsample"""
CONSTANTS |= {"offsets": RANDOM.uniform(-1, 1, (1, 8, SIDE - 1, SIDE - 1)).astype("f4")}
CONSTANTS |= {"labels": RANDOM.integers(0, CHANNELS, (1, SIDE, SIDE)), "pieces": [1, 8, -1, 2]}
BODIES += [
    "b = DeformConv(a, filters, offsets)",
    'b = SoftmaxCrossEntropyLoss<reduction="none">(a, labels)',
    'b = NegativeLogLikelihoodLoss<reduction="none">(a, labels)',
    "r = Reshape(a, pieces) b = DFT(r)",
]


def parse(signature, body, opset, **weights):
    used = {name: x for name, x in CONSTANTS.items() if name in re.split(r"\W", body)}
    return models.parse(
        signature, body.replace(", ,", ', "",').replace(", ,", ', "",'), used | weights, opset=opset
    )


def swish_conv(x, y, weights):
    return f" {y}_sums = Conv({x}, {weights}) {y}_s = Sigmoid({y}_sums) {y} = Mul({y}_sums, {y}_s) "


def between_regions(body, opset):
    """Returns a model with `body` between two regions, or None if ONNX Runtime cannot run it."""
    body += " wide = Cast<to=1>(b)"
    alone = parse(f"(T{list(IMAGE)} a) => (T[] wide)", body, opset)
    alone.graph.output[0].type.tensor_type.ClearField("shape")
    try:
        result = models.run(alone, {"a": RANDOM.uniform(0.1, 0.9, IMAGE).astype("f4")})[0]
    except Exception:
        return None
    weights = {"before": RANDOM.standard_normal((CHANNELS, CHANNELS, 1, 1), "f4") / 4}
    if result.ndim == 4:
        body += " image = Identity(wide)"
    else:
        body, weights["column"] = body + " image = Reshape(wide, column)", [1, 1, -1, 1]
    channels = result.shape[1] if result.ndim == 4 else 1
    weights["after"] = RANDOM.standard_normal((4, channels, 1, 1), "f4")
    first = swish_conv("x", "t", "before") + "u = Conv(t, before) a = Sigmoid(u) "
    body = first + body + swish_conv("image", "y", "after")
    return parse(f"(T{list(IMAGE)} x) => (T[?,4,?,?] y)", body, opset, **weights)


@pytest.mark.parametrize("body", BODIES)
def test_between_two_regions(body, tmp_path):
    found = (between_regions(body, opset) for opset in (NEWEST_OPSET, 21, 17))
    newest = next(filter(None, found), None)
    assert newest or "RMS" in body or "Attention" in body or "Rotary" in body or "Deform" in body
    feeds = {"x": np.random.default_rng(1).standard_normal(IMAGE, "f4")}
    for original in filter(None, [newest, between_regions(body, 13)]):
        fused, report = models.fuse(original)
        assert report.counts["Conv"] >= 3
        expected = models.run(original, feeds, optimized=False)
        restored = models.restored(fused, tmp_path)
        assert models.op_types(restored).count("Flatten") == body.count("Flatten")
        for model, plugin in ((fused, True), (fused, False), (restored, False)):
            models.assert_close(models.run(model, feeds, plugin=plugin), expected, 1e-3)


def test_no_standard_op_is_forgotten():
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {s.name for s in schemas if not s.domain and s.since_version <= NEWEST_OPSET}
    assert standard <= {*re.split(r"\W", " ".join(BODIES)), *OTHERS.split()}


@pytest.mark.parametrize("batch", [0, 2])
def test_an_op_between_the_callers_transpose_and_a_region(batch):
    body = "a = Transpose<perm=[0,3,1,2]>(x) b = Resize<axes=[2,3]>(a, , twice)"
    weights = RANDOM.standard_normal((4, CHANNELS, 1, 1), "f4")
    original = parse(
        "(T[N,H,W,8] x) => (T[?,4,?,?] y)", body + swish_conv("b", "y", "w"), 21, w=weights
    )
    feeds = {"x": RANDOM.standard_normal((batch, 3, 5, CHANNELS), "f4")}
    fused, expected = models.fuse(original)[0], models.run(original, feeds, optimized=False)
    models.assert_close(models.run(fused, feeds, plugin=True), expected, 1e-5)


def test_a_loop_that_reads_an_image_of_a_region():
    """Without the library, the Loop would otherwise read it under a name from a function's body."""
    image = "T[?,8,?,?]"
    step = "on = Identity(go) h = Conv(s, w) g = Add(h, t) r = Conv(g, w)"
    loop = f"step (int64 i, bool go, {image} s) => (bool on, {image} r) {{ {step} }}"
    body = (
        f"t = Conv(x, w) a = Conv(t, w) c = Add(a, t) u = Conv(c, w) y = Loop<body={loop}>(n, , u)"
    )
    random = np.random.default_rng(0)
    constants = {"w": random.standard_normal((8, 8, 1, 1), "f4") / 3, "n": np.array(2)}
    original = models.parse(f"({image} x) => ({image} y)", body, constants)
    fused, report = models.fuse(original)
    assert report.counts == {"Conv": 5}
    models.assert_same_results(original, fused, {"x": random.standard_normal((2, 8, 3, 4), "f4")})


@pytest.mark.parametrize("copy", ["Identity(t)", "Cast<to=1>(t)", "Neg(t)"])
@pytest.mark.parametrize(
    "branch", ["s = Softmax(u) o = Conv(s, w)", "d = Conv(b, w) e = Softmax(d) o = Add(e, u)"]
)
def test_a_branch_that_reads_the_callers_transpose_before_a_region(copy, branch):
    """Without the library, a fallback holds an equal Transpose, whose name the branch reuses."""
    image = "T[2,8,8]"
    body = f"""t = Transpose<perm=[0,2,1]>(x) u = {copy} a = Conv(t, v) b = Softmax(a)
        y = If(given) <then_branch = p () => ({image} o) {{ {branch} }},
        else_branch = q () => ({image} n) {{ n = Neg(b) }}>"""
    random = np.random.default_rng(0)
    constants = {name: random.standard_normal((8, 8, 1), "f4") for name in "vw"}
    original = models.parse(f"({image} x, bool given) => ({image} y)", body, constants)
    fused, report = models.fuse(original)
    assert report.counts == {"Conv": 2}
    feeds = {"x": random.standard_normal((2, 8, 8), "f4"), "given": np.array(True)}
    models.assert_same_results(original, fused, feeds)

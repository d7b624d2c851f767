"""The matchers, the packing and the bodies are broken on purpose. The check sees each break."""

import dataclasses
import math

import numpy as np
import pytest
from families.activation import gates
from families.attention.attention import GroupQuery, Spelled
from families.projection.blocks import Block
from families.projection.projections import Layer, embedding_model
from families.reductions.reductions import scan_model, xor_model
from support import models
from support.breaks import after, fields, instead

from glufuse.families import cumsum, xor_sum
from glufuse.families.activation import halves as halving
from glufuse.families.activation import match, spellings, table
from glufuse.families.attention import match_group_query, match_softmax
from glufuse.families.attention.dot_product import MaskEncoding
from glufuse.families.projection import match_mlp, match_norm
from glufuse.graph import algebra, ops
from glufuse.graph.body import Body
from glufuse.weights import affine, dense, dequantized, store
from glufuse.weights.codes import Codes
from glufuse.weights.dequantized import Dequantized
from glufuse.weights.int16 import Int16
from glufuse.weights.matrix import Matrix

PAIR = "(T[N,12] a, T[N,12] b) => (T[N,12] h)"
ERF = "z = Div(a, root) e = Erf(z) p = Add(e, one) g = Mul(a, p) t = Mul(g, half) h = Mul(t, b)"
CUBIC = "q = Mul(a, a) c = Mul(q, a) k = Mul(c, cubic) u = Add(a, k) z = Mul(u, slope) e = Tanh(z)"
CUBIC += " p = Add(e, one) g = Mul(a, p) t = Mul(g, half) h = Mul(t, b)"
NUMBERS = {"root": math.sqrt(2), "one": 1.0, "half": 0.5, "zero": 0.0}
NUMBERS |= {"cubic": table.GELU_CUBIC, "slope": table.GELU_SCALE}
SQUARE = (32, 32, 32)


def pair(body, dtype="float32", **numbers):
    return models.parse(PAIR, body, NUMBERS | numbers, dtype=dtype)


def block(*arguments, scale=1, edit=("", ""), **options):
    made = Block(*arguments, **options)
    for name, array in made.constants.items():
        made.constants[name] = (array * scale).astype(array.dtype) if "weight" in name else array
    made.body = made.body.replace(*edit)
    return made.model()


def parameter(name, change):
    def edit(site):
        changed = {**site.parameters, name: change(site.parameters[name])}
        return dataclasses.replace(site, parameters=changed)

    return edit


def packing(change):
    """A break in each matrix that is packed: float weights, scales or zero points."""

    def apply(monkeypatch):
        def panels(matrix, read, *layout):
            return right(matrix, lambda: change(read()) if read().ndim == 2 else read(), *layout)

        right = Matrix._panels
        monkeypatch.setattr(Matrix, "_panels", panels)

    return apply


def group_query(**changes):
    def edit(site):
        return dataclasses.replace(site, integers={**site.integers, **changes})

    return after(match_group_query, "GroupQuery", edit)


def gate_taken_for(gate):
    return after(spellings, "find_activation", fields(function=gate))


def body_op(op_type, wrong):
    """The bodies record another node in place of each `op_type`."""

    def apply(monkeypatch):
        def record(body, *inputs, **attributes):
            return wrong(body.__getattr__, *inputs, **attributes)

        monkeypatch.setattr(Body, op_type, record, raising=False)

    return apply


def swapped(halves):
    return halves[0], dataclasses.replace(halves[1], gate=halves[1].value, value=halves[1].gate)


def last_changed(array):
    array = array.copy()
    array[-1, -1] += 1
    return array


def four_bit(**options):
    return block((64, 64, 32), block_size=32, **options)


def halves(size=12, layout=0):
    return gates.packed_model("SwiGLU", [3, size], 1, gates.layouts(size // 2)[layout])


BREAKS = {
    # Matchers
    **{
        f"erf taken for tanh, {dtype}, {form}": (make, gate_taken_for(table.TANH_GELU))
        for dtype in models.FLOATS
        for form, make in {
            "one op": lambda t=dtype: gates.glu_model("GeGLU", t),
            "spelled out": lambda t=dtype: pair(ERF, t),
            "in a block": lambda t=dtype: block(gate="GeGLU", dtype=t),
        }.items()
    },
    **{
        f"tanh taken for erf, {dtype}": (lambda t=dtype: pair(CUBIC, t), gate_taken_for(table.GELU))
        for dtype in models.FLOATS
    },
    "erf taken for tanh, level 4": (
        lambda: four_bit(gate="GeGLU", level=4),
        gate_taken_for(table.TANH_GELU),
    ),
    "erf taken for tanh, a large block": (
        lambda: block((1024, 2816, 1024), "GeGLU"),
        gate_taken_for(table.TANH_GELU),
    ),
    "Relu taken for GELU": (lambda: gates.glu_model("ReGLU"), gate_taken_for(table.GELU)),
    "a near miss of GELU's constant": (
        lambda: pair(CUBIC, cubic=0.0448),
        instead(algebra.Algebra, "close", lambda *_: True),
    ),
    "alpha a thousandth off": (
        lambda: gates.swish_model("float16"),
        after(match, "_make_site", parameter("alpha", lambda x: x * 1.001)),
    ),
    "a factor lost": (
        lambda: pair("s = Sigmoid(a) t = Mul(s, half) h = Mul(a, t)"),
        instead(algebra.Term, "total_scale", lambda _: 1.0),
    ),
    "gate and value exchanged": (
        lambda: gates.glu_model("SwiGLU"),
        after(match, "_with_halves", lambda s: dataclasses.replace(s, inputs=s.inputs[::-1])),
    ),
    "a limit lost": (
        lambda: gates.glu_model("ClampedSwiGLU"),
        after(match, "_with_clamps", parameter("value_min", lambda _: -np.inf)),
    ),
    "a Clip taken for Relu": (
        lambda: pair("t = Clip(a, zero) h = Mul(t, b)"),
        instead(match, "_require_legal", lambda *_: None),
    ),
    "a scale before the gate lost": (
        lambda: pair("t = com.microsoft.ScaledSiLU<alpha=1.01>(a) h = Mul(t, b)"),
        after(spellings, "find_activation", fields(x_scale=1.0)),
    ),
    "halves exchanged": (halves, after(match, "find_halves", swapped)),
    "halves of a long axis exchanged": (
        lambda: halves(10**9),
        after(match, "find_halves", swapped),
    ),
    "interleaved taken for side by side": (
        lambda: halves(layout=2),
        after(
            halving,
            "_of_axis",
            lambda p: dataclasses.replace(p, indices=range(6 * p.indices[0], 6 * p.indices[0] + 6)),
        ),
    ),
    "a bias lost": (
        lambda: block(biased=True),
        instead(affine, "with_bias", lambda _, p, *__: p),
    ),
    "Gemm's alpha lost": (
        lambda: block(edit=("MatMul(h", "Gemm<alpha=1.001>(h")),
        after(affine, "read_product", fields(scale=1.0)),
    ),
    "a Transpose missed": (
        lambda: block(
            SQUARE, edit=("y = MatMul(h, y_weight", "w = Transpose(y_weight) y = MatMul(h, w")
        ),
        after(dense, "read_weight", fields(transposed=False)),
    ),
    "a weight's rounding Cast missed": (
        lambda: block(
            edit=(
                "y = MatMul(h, y_weight",
                "v = Cast<to=10>(y_weight) w = Cast<to=1>(v) y = MatMul(h, w",
            )
        ),
        after(dense, "read_weight", fields(casts=())),
    ),
    "projections exchanged": (block, after(match_mlp, "ups_of", lambda both: both[::-1])),
    "level 0 taken for 4": (
        four_bit,
        after(Codes, "attributes", lambda stated: {**stated, "accuracy_level": 4}),
    ),
    "a scale after a projection lost": (
        lambda: Layer(scale=1.001).model(),
        instead(affine, "scaled", lambda projection, _: projection),
    ),
    "a lone erf taken for tanh": (
        lambda: Layer(activation="GELU").model(),
        gate_taken_for(table.TANH_GELU),
    ),
    "another epsilon": (
        lambda: Layer(norm="formula").model(),
        after(match_norm, "ending_in", fields(epsilon=2e-5)),
    ),
    "a normalization's weights lost": (
        lambda: Layer(norm="op").model(),
        after(match_norm, "_vector", np.ones_like),
    ),
    "another table taken for the head's": (
        lambda: embedding_model("copied", changed=True),
        instead(dense.Dense, "repeats", lambda *_: True),
    ),
    **{
        f"a scan backwards, {dtype}": (
            lambda t=dtype: scan_model([4, 99], 1, t),
            after(cumsum, "_make_site", fields(reverse=1)),
        )
        for dtype in models.FLOATS
    },
    "a scan that is exclusive": (
        lambda: scan_model([4, 99], 1, "bfloat16"),
        after(cumsum, "_make_site", fields(exclusive=1)),
    ),
    "a scan along another axis": (
        lambda: scan_model([9, 9], 1),
        after(cumsum, "_make_site", fields(axis=0)),
    ),
    "a sum that drops its axes": (
        lambda: xor_model([3, 50], keepdims=True),
        after(xor_sum, "_make_site", fields(keepdims=0)),
    ),
    # Packing
    "rows shifted": (block, packing(lambda w: np.roll(w, 1, 0))),
    "rows shifted, and results that underflow float16": (
        lambda: block(dtype="float16", scale=1e-4),
        packing(lambda w: np.roll(w, 1, 0)),
    ),
    "rows shifted, and results that overflow float16": (
        lambda: block(dtype="float16", scale=3000),
        packing(lambda w: np.roll(w, 1, 0)),
    ),
    "one weight changed": (lambda: block((200, 600, 200)), packing(last_changed)),
    "weights rounded to float16": (
        block,
        instead(store, "narrowest_type", lambda *_, **__: ops.FLOAT16),
    ),
    "nibbles exchanged": (
        lambda: four_bit(level=4),
        after(Codes, "_words", lambda w: w << 4 | w >> 4),
    ),
    "one nibble changed, level 4": (
        lambda: four_bit(level=4),
        after(Codes, "_words", last_changed),
    ),
    "zero points shifted": (
        lambda: four_bit(zero_points=True),
        packing(lambda w: np.roll(w, 1, 1) if w.shape == (1, 64) else w),
    ),
    "scales of the wrong block": (
        lambda: four_bit(level=4),
        packing(lambda w: w[::-1] if w.dtype.kind == "f" else w),
    ),
    "signed codes taken for unsigned": (
        lambda: block(dequantized="signed", bits=8, zero_points=True),
        instead(dequantized, "_SIGNED", ()),
    ),
    "a dequantizer's zero points lost": (
        lambda: block(dequantized="unsigned", block_size=16, zero_points=True),
        after(dequantized, "_read", fields(zero_points=None)),
    ),
    "a dequantizer's scales reversed": (
        lambda: block(dequantized="signed", transposed=True),
        after(Dequantized, "_block_scales", lambda scales: scales[:, ::-1]),
    ),
    "float zero points rounded": (
        lambda: four_bit(zero_points="float"),
        packing(lambda w: np.round(w) if w.dtype.kind == "f" and w.max() > 1 else w),
    ),
    "int16 pairs exchanged": (block, after(Int16, "_pairs", lambda pairs: pairs[..., ::-1])),
    "int16 codes that lose their low byte": (block, after(Int16, "_pairs", lambda p: p & -256)),
    # Bodies
    "a body with tanh for erf": (
        lambda: gates.glu_model("GeGLU", "bfloat16"),
        body_op("Erf", lambda op, x: op("Tanh")(x)),
    ),
    "a body with another cubic": (
        lambda: gates.glu_model("TanhGeGLU"),
        instead(table, "GELU_CUBIC", 0.045),
    ),
    "a body without alpha": (
        lambda: gates.swish_model(alpha=1.702),
        instead(Body, "parameter", lambda op, _: op.number(1)),
    ),
    "a body without limits": (
        lambda: gates.glu_model("ClampedSwiGLU"),
        body_op("Clip", lambda op, x, *_: x),
    ),
    "a body that gives float32": (
        lambda: gates.glu_model("ReGLU", "float16"),
        instead(Body, "narrow", Body.widen),
    ),
    "a body without biases": (lambda: block(biased=True), body_op("Add", lambda op, x, _: x)),
    "a body that unpacks in the wrong order": (
        lambda: block(SQUARE),
        body_op("Transpose", lambda op, x, perm: op("Transpose")(x, perm=[2, 0, 1])),
    ),
    "a body without zero points": (
        lambda: four_bit(zero_points=True, level=4),
        body_op("MatMulNBits", lambda op, *inputs, **a: op("MatMulNBits")(*inputs[:3], **a)),
    ),
    "a body without its residual": (
        lambda: Layer(residual=True).model(),
        body_op("Add", lambda op, x, _: x),
    ),
    "a body that never normalizes": (
        lambda: Layer(norm="op").model(),
        instead(Body, "normalize", lambda op, x, *_: op.Identity(x)),
    ),
    "a body that scans forward": (
        lambda: scan_model([4, 99], 1, reverse=True),
        body_op("CumSum", lambda op, *inputs, **_: op("CumSum")(*inputs)),
    ),
    "a body with OR for XOR": (
        lambda: xor_model([3, 50]),
        body_op("BitwiseXor", lambda op, *x: op("BitwiseOr")(*x)),
    ),
    "attention with a scale that is 1% off": (
        Spelled().model,
        after(
            match_softmax,
            "absorb_layout_ops",
            lambda s: dataclasses.replace(s, scale=s.scale * 1.01),
        ),
    ),
    "attention without its cap": (
        Spelled(softcap=8).model,
        after(match_softmax, "absorb_layout_ops", fields(softcap=0.0)),
    ),
    "attention without its guard": (
        Spelled(masks=("mask",), guard=True).model,
        after(match_softmax, "absorb_layout_ops", fields(guard=0)),
    ),
    "attention taken for causal": (
        Spelled().model,
        after(match_softmax, "absorb_layout_ops", fields(causal=1)),
    ),
    "attention with an inverted mask": (
        Spelled(masks=("keep",)).model,
        after(match_softmax, "_mask", fields(encoding=MaskEncoding.INVERTED)),
    ),
    "attention whose body prepends to its cache": (
        Spelled(cached=True).model,
        body_op(
            "Concat", lambda op, *x, axis: op("Concat")(*x[:: 1 if axis == 0 else -1], axis=axis)
        ),
    ),
    "attention that turns the wrong pairs": (
        GroupQuery(pairs=8, interleaved=True).model,
        group_query(rotary_interleaved=0),
    ),
    "attention with a window one too wide": (
        GroupQuery(window=100).model,
        group_query(local_window_size=101),
    ),
    "a body that does not load": (block, body_op("Flatten", lambda op, x, **_: op("Flat")(x))),
}


@pytest.mark.parametrize("name", BREAKS)
def test_the_check_catches(name, monkeypatch):
    make, apply_break = BREAKS[name]
    model, precision = make(), "int16" if name.startswith("int16") else None
    assert not models.fuse(model, precision=precision)[1].warnings
    apply_break(monkeypatch)
    report = models.fuse(model, precision=precision)[1]
    failed = {near.kind for near in report.left_alone if near.code == "check"}
    assert failed
    assert {(near.kind, near.output) for near in report.left_alone}.isdisjoint(
        (site.kind, site.output) for site in report.sites
    )
    assert "MLP" not in report.counts
    # It is the comparison that objects, and not a mistake in the break.
    assert ("cannot be checked" in report.warnings[0]) == name.endswith(("load", "gives float32"))

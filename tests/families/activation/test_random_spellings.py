"""Random spellings of each activation, and near misses of them."""

import math

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models

FLAWS = [None] * 5 + ["constant", "leak", "override", "broadcast", "rank", "other input"]


class Speller:
    def __init__(self, draw, dtype, flaw):
        self.draw, self.dtype, self.flaw = draw, dtype, flaw
        self.lines, self.constants, self.overridable = [], {}, []
        # The type that the nodes compute in.
        self.wide = "float32" if dtype != "float32" and self.coin() else dtype

    def coin(self):
        return self.draw(st.booleans())

    def node(self, op, *inputs):
        if op in ("Add", "Mul", "Max"):
            inputs = self.draw(st.permutations(inputs))
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {op}({', '.join(inputs)})")
        return name

    def cast(self, value, dtype):
        return self.node(f"Cast<to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>", value)

    def number(self, value):
        flawed = self.flaw in ("constant", "override", "rank") and self.draw(st.integers(0, 2)) == 0
        if flawed and self.flaw == "constant":
            value = value * self.draw(st.sampled_from([1.02, 0.9, -1])) or 0.5
        shape = (
            (1, 1, 1) if flawed and self.flaw == "rank" else self.draw(st.sampled_from([(), (1,)]))
        )
        name, behind_cast = f"c{len(self.constants)}", self.coin()
        self.constants[name] = np.full(shape, value, "float64" if behind_cast else self.wide)
        if flawed and self.flaw == "override":
            self.overridable.append(name)
        return self.cast(name, self.wide) if behind_cast else name

    def product(self, *factors):
        factors = list(self.draw(st.permutations(factors)))
        while len(factors) > 1:
            at = self.draw(st.integers(0, len(factors) - 2))
            factors[at : at + 2] = [self.node("Mul", *factors[at : at + 2])]
            if self.draw(st.integers(0, 7)) == 0:
                factors[at] = self.cast(factors[at], self.wide)
        return factors[0]

    def times(self, x, factor):
        if self.coin():
            return self.node("Mul", x, self.number(factor))
        return self.node("Div", x, self.number(1 / factor))

    def one_plus(self, value):
        return self.node("Add", value, self.number(1))

    def factors(self, kind, x, inner):
        if kind == "ReGLU":
            return [self.node("Relu", x) if self.coin() else self.node("Max", x, self.number(0))]
        if kind in ("Swish", "SwiGLU"):
            alpha = self.draw(st.sampled_from([1, 1.702, -0.5]))
            if self.coin():
                return [x, self.node("Sigmoid", inner if alpha == 1 else self.times(inner, alpha))]
            curve = self.one_plus(self.node("Exp", self.times(inner, -alpha)))
            return [x, self.node("Reciprocal", curve)]
        if self.coin():
            curve = self.node("Erf", self.times(inner, math.sqrt(0.5)))
        else:
            cube = [self.node("Pow", x, self.number(3))] if self.coin() else [x, x, x]
            cubic = self.node("Add", inner, self.product(*cube, self.number(0.044715)))
            curve = self.node("Tanh", self.times(cubic, math.sqrt(2 / math.pi)))
        return [x, self.number(0.5), self.one_plus(curve)]

    def model(self, kind):
        a, b = (self.cast(x, self.wide) if self.wide != self.dtype else x for x in "ab")
        factors = self.factors(kind, a, b if self.flaw == "other input" else a)
        result = self.product(*factors, *([] if kind == "Swish" else [b]))
        leaks = [self.draw(st.sampled_from(self.lines)).split()[0]] if self.flaw == "leak" else []
        outputs = [self.cast(value, self.dtype) for value in (result, *leaks)]
        width = 1 if self.flaw == "broadcast" else 19
        signature = f"(T[N,{width}] a, T[N,19] b) => ({', '.join(f'T[] {y}' for y in outputs)})"
        model = models.parse(signature, " ".join(self.lines), self.constants, dtype=self.dtype)
        for name in self.overridable:
            array = self.constants[name]
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
        return model


@settings(max_examples=400)
@given(
    kind=st.sampled_from(["Swish", "SwiGLU", "ReGLU", "GeGLU"]),
    dtype=st.sampled_from(["float32", "float16"]),
    flaw=st.sampled_from(FLAWS),
    data=st.data(),
)
def test_right_spellings_fuse_and_no_result_changes(kind, dtype, flaw, data):
    speller = Speller(data.draw, dtype, flaw)
    original = speller.model(kind)
    model, report = models.fuse(original)
    assert not report.warnings
    if flaw is None:
        assert report.counts == {kind: 1}
        assert set(models.op_types(model)) <= {report.sites[0].op, "Cast", "Sum"}
    feeds = models.draw(original)
    feeds |= {name: np.asarray(speller.constants[name] * 2 + 1) for name in speller.overridable}
    expected = models.run(original, feeds)
    for plugin in (True, False):
        models.assert_close(
            models.run(model, feeds, plugin=plugin), expected, models.TOLERANCE[dtype]
        )
    assert not models.fuse(model)[1].sites

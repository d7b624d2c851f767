"""Small encoders, with the masks, layouts and heads that exporters write."""

import re
from dataclasses import dataclass

import numpy as np
import onnx
from support import models

WIDTH, HEADS, VOCABULARY, LENGTH = 32, 2, 40, 70

_ROW = "row = Unsqueeze(attention_mask, one_two) seen = Cast<to=9>(row) "
_POSITIONS = "n = Gather(sizes, one) keys = Range(nought, n, one) queries = Unsqueeze(keys, ones) "
# Each text masks the scores `s` of a layer, and gives `masked`.
MASKS = {
    "lowest": _ROW + "m = Where(seen, zero, lowest) masked = Add(s, m)",
    "-10,000": "row = Unsqueeze(attention_mask, one_two) f = Cast<to=1>(row) g = Sub(unit, f)"
    " m = Mul(g, large) masked = Add(s, m)",
    "boolean": _ROW + "masked = Where(seen, s, infinity)",
    "causal": _ROW
    + "shape = Shape(key) sizes = Gather(shape, batch_and_keys) "
    + _POSITIONS
    + "earlier = LessOrEqual(keys, queries) both = And(seen, earlier)"
    " m = Where(both, zero, lowest) masked = Add(s, m)",
    "with a bias": _ROW
    + "sizes = Shape(input_ids) "
    + _POSITIONS
    + "gap = Sub(keys, queries) away = Abs(gap) far = Cast<to=1>(away) bias = Mul(far, slope)"
    " b = Add(s, bias) m = Where(seen, zero, lowest) masked = Add(b, m)",
    # It hides as many keys at the end as the mask has zeros, wherever those are.
    "lengths": "sizes = Shape(input_ids) "
    + _POSITIONS
    + "count = ReduceSum(attention_mask, ones) within = Less(keys, count)"
    " seen = Unsqueeze(within, one_two) m = Where(seen, zero, lowest) masked = Add(s, m)",
    # A token does not see itself, so a text of one token attends to its padding.
    "others only": _ROW
    + "sizes = Shape(input_ids) "
    + _POSITIONS
    + "own = Equal(keys, queries) bias = Where(own, infinity, zero) b = Add(s, bias)"
    " m = Where(seen, zero, lowest) masked = Add(b, m)",
    "none": "masked = Identity(s)",
    "inverted": _ROW + "m = Where(seen, lowest, zero) masked = Add(s, m)",
    "weak": _ROW + "m = Where(seen, zero, slope) masked = Add(s, m)",
}
# Each text turns the heads `raw` into `heads`.
HEAD_STEPS = {
    "plain": "heads = Identity(raw)",
    "rotated": "a, b = Split<axis=3, num_outputs=2>(raw) c = Neg(b) d = Concat<axis=-1>(c, a)"
    " heads = Add(raw, d)",
    "of unit length": "size = ReduceL2(raw, last) heads = Div(raw, size)",
}
_COLUMN = "column = Unsqueeze(attention_mask, last) weights = Cast<to=1>(column) "
_MEAN = "sum = ReduceSum<keepdims=0>(kept, ones) count = ReduceSum<keepdims=0>(weights, ones)"
_MEAN += " some = Max(count, unit) y = Div(sum, some)"
# Each text turns the last layer's `h` into `y`.
TAILS = {
    "tokens": "y = Identity(h)",
    "normalized tokens": "size = ReduceL2(h, last) y = Div(h, size)",
    "masked unit tokens": _COLUMN + "kept = Mul(h, weights) size = ReduceL2(kept, last)"
    " y = Div(kept, size)",
    "short integers": "s = Sign(h) d = Dropout(s) y = Cast<to=5>(d)",
    "labels": "y = ArgMax<axis=2, keepdims=0>(h)",
    "channels first": "y = Transpose<perm=[0, 2, 1]>(h)",
    "masked mean": _COLUMN + "kept = Mul(h, weights) " + _MEAN,
    "masked mean of unit vectors": _COLUMN + "size = ReduceL2(h, last) u = Div(h, size)"
    " kept = Mul(u, weights) " + _MEAN,
    "masked mean in the tokens' type": "column = Unsqueeze(attention_mask, last)"
    " weights = CastLike(column, h) kept = Mul(h, weights) " + _MEAN,
    "masked max": _COLUMN + "is_real = Cast<to=9>(column) kept = Where(is_real, h, large)"
    " y = ReduceMax<keepdims=0>(kept, ones)",
    "weighted by a product": "row = Unsqueeze(attention_mask, ones) weights = Cast<to=1>(row)"
    " y = MatMul(weights, h)",
    "first token": "y = Gather<axis=1>(h, nought)",
    "last position": "y = Slice(h, last, end, ones)",
    "last real token": "count = ReduceSum(attention_mask, ones) at = Sub(count, ones)"
    " y = GatherND<batch_dims=1>(h, at)",
    "last real token by elements": "count = ReduceSum(attention_mask, ones) at = Sub(count, ones)"
    " c = Unsqueeze(at, last) wide = Expand(c, one_row) y = GatherElements<axis=1>(h, wide)",
    "second text": "y = Slice(h, ones, twos)",
    "plain mean": "y = ReduceMean<keepdims=0>(h, ones)",
    "mean under another mask": "column = Unsqueeze(input_ids, last) weights = Cast<to=1>(column)"
    " kept = Mul(h, weights) " + _MEAN,
    "convolution": "t = Transpose<perm=[0, 2, 1]>(h) y = Conv<pads=[1, 1]>(t, filters)",
    "softmax over tokens": "y = Softmax<axis=1>(h)",
    "running sum": "y = CumSum(h, one)",
    "regrouped": "y = Reshape(h, swapped_sizes)",
    "all but the first": "y = Slice(h, ones, end, ones)",
    "pairs": "t = Transpose<perm=[0, 2, 1]>(h) y = MatMul(h, t)",
}
_SHARED = {"input_ids", "attention_mask"}
_CONSTANTS = {
    "zero": 0.0,
    "unit": 1.0,
    "slope": -0.05,
    "large": -10000.0,
    "lowest": np.finfo(np.float32).min,
    "infinity": -np.inf,
    "nought": np.int64(0),
    "one": np.int64(1),
    "ones": [1],
    "twos": [2],
    "one_row": [1, 1, WIDTH],
    "last": [-1],
    "end": [2**63 - 1],
    "one_two": [1, 2],
    "batch_and_keys": [0, 2],
    "split": [0, 0, HEADS, -1],
    "merged": [0, 0, WIDTH],
    "swapped_sizes": [0, WIDTH, -1],
}


@dataclass
class Encoder:
    mask: str = "lowest"
    heads: str = "plain"
    tail: str = "tokens"
    normalizes_first: bool = False
    second_mask: str = ""  # that of the second layer, if it differs

    def model(self):
        self._random, self._text = np.random.default_rng(0), []
        self._constants = dict(_CONSTANTS)
        self._constants["filters"] = self._random.normal(0, 0.1, (4, WIDTH, 3)).astype("f")
        x = self._add("y = Gather(table, input_ids)", table=self._weights(VOCABULARY, WIDTH))
        for mask in (self.mask, self.second_mask or self.mask):
            x = self._block(x, lambda rows, mask=mask: self._attention(rows, mask))
            x = self._block(x, self._mlp)
        result = self._add(TAILS[self.tail], h=x)
        text = " ".join([*self._text, f"result = Identity({result})"])
        used = {
            name: value
            for name, value in self._constants.items()
            if re.search(rf"\b{name}\b", text)
        }
        signature = "(int64[B,S] input_ids, int64[B,S] attention_mask) => ()"
        model = models.parse(signature, text, used)
        model.graph.output.add(name="result")
        return onnx.shape_inference.infer_shapes(model)

    def _add(self, text, result="y", **inputs):
        """Appends some nodes, whose own values get fresh names."""

        def rename(match):
            word = match[0]
            if word in _SHARED or word in self._constants or word in inputs:
                return inputs.get(word, word)
            return f"{word}_{len(self._text)}"

        self._text.append(re.sub(r"(?<![<\w])(?<!, (?=\w+=))[a-z_]+\b(?!=)", rename, text))
        return f"{result}_{len(self._text) - 1}"

    def _weights(self, *shape):
        name = f"w{len(self._constants)}"
        self._constants[name] = self._random.normal(0, shape[0] ** -0.5, shape).astype("f")
        return name

    def _linear(self, x):
        weights = {"w": self._weights(WIDTH, WIDTH), "b": self._weights(WIDTH)}
        return self._add("p = MatMul(x, w) y = Add(p, b)", x=x, **weights)

    def _normalized(self, x):
        weights = {"w": self._weights(WIDTH), "b": self._weights(WIDTH)}
        self._constants[weights["w"]] += 1
        return self._add("y = LayerNormalization(x, w, b)", x=x, **weights)

    def _block(self, x, compute):
        result = compute(self._normalized(x) if self.normalizes_first else x)
        total = self._add("y = Add(a, b)", a=result, b=x)
        return total if self.normalizes_first else self._normalized(total)

    def _mlp(self, x):
        return self._linear(self._add("y = Gelu(x)", x=self._linear(x)))

    def _attention(self, x, mask):
        to_heads = "r = Reshape(x, split) y = Transpose<perm=[0, 2, 1, 3]>(r)"
        q, k, v = (self._add(to_heads, x=self._linear(x)) for _ in range(3))
        q, k = (self._add(HEAD_STEPS[self.heads], "heads", raw=each) for each in (q, k))
        scores = self._add("t = Transpose<perm=[0, 1, 3, 2]>(k) y = MatMul(q, t)", q=q, k=k)
        masked = self._add(MASKS[mask], "masked", s=scores, key=k)
        text = "p = Softmax(s) a = MatMul(p, v) t = Transpose<perm=[0, 2, 1, 3]>(a)"
        return self._linear(self._add(text + " y = Reshape(t, merged)", s=masked, v=v))


def masks(length=LENGTH):
    """Returns a mask of each kind of padding. All but the last have a text without any."""
    positions, lengths = np.arange(length), np.array([[length], [1], [length // 3], [length - 1]])
    right = positions < lengths
    found = {"none": right | True, "right": right, "left": right[:, ::-1]}
    found["holes"] = right & (positions % 3 != 1) | (lengths == length)
    found["an empty text"] = right & (lengths > 1)
    found["all empty"] = right & False
    return {name: mask.astype(np.int64) for name, mask in found.items()}


def feeds(mask):
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, mask.shape)
    return {"input_ids": tokens, "attention_mask": mask}

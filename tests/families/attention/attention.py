"""Builds attention models, their inputs, and their expected results in float64."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper
from support import contrib, models

LOWEST = float(np.finfo(np.float32).min)


def floats(seed, dtype="float32", **shapes):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def softmax(scores):
    with np.errstate(all="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)


@functools.cache
def fused(description, **options):
    model, report = models.fuse(description.model(), **options)
    assert report.counts == {"Attention": 1}, (models.reasons(report), report.warnings)
    return model


@dataclass(frozen=True)
class Spelled:
    """Attention written as separate nodes around a Softmax. Every size but head_dim is dynamic.

    With `by_position`, the inputs are [batch, position, head, head_dim].
    """

    head_dim: int = 24
    value_head_dim: int = 24
    masks: tuple = ()  # any of "bias", "keep" and "mask"
    fill: float = -np.inf
    softcap: float = 0
    guard: bool = False
    repeats: int = 1
    cached: bool = False
    by_position: bool = False
    dtype: str = "float32"
    bias_scale: float = 1  # It scales the sum of the scores and the bias.
    masks_again: bool = False  # Whether "keep" also zeroes weights after the Softmax.
    channels_first: bool = False

    def model(self, opset=20):
        head_dims = {"q": self.head_dim, "k": self.head_dim, "v": self.value_head_dim}
        axes = "{},?" if self.channels_first else "?,{}"
        inputs = [f"T[?,?,{axes.format(size)}] {name}" for name, size in head_dims.items()]
        order = "[0,2,1,3]" if self.by_position else "[0,1,2,3]"
        order = "[0,1,3,2]" if self.channels_first else order
        body = "".join(f"{x}1 = Transpose<perm={order}>({x}) " for x in "qkv")
        outputs = ["T[?,?,?,?] y"]
        for x in "kv":
            last = f"{x}1"
            if self.cached:
                inputs.append(f"T[?,?,?,{head_dims[x]}] past_{x}")
                outputs.append(f"T[?,?,?,?] present_{x}")
                body, last = (
                    f"{body} present_{x} = Concat<axis=2>(past_{x}, {last}) ",
                    f"present_{x}",
                )
            if self.repeats > 1:
                body += f"""{x}2 = Unsqueeze({last}, two) {x}3 = Expand({x}2, copies)
                    {x}s = Shape({last}) {x}n = Mul({x}s, factors) {x}4 = Reshape({x}3, {x}n) """
            else:
                body += f"{x}4 = Identity({last}) "
        body += (
            "kt = Transpose<perm=[0,1,3,2]>(k4) product = MatMul(q1, kt) s = Mul(product, scale) "
        )
        last = "s"
        if self.softcap:
            body, last = f"{body} s1 = Div(s, cap) s2 = Tanh(s1) s3 = Mul(s2, cap) ", "s3"
        for name in self.masks:
            inputs.append(f"{'bool' if name == 'keep' else 'T'}[?,?,?,?] {name}")
            step = f"Where(keep, {last}, fill)" if name == "keep" else f"Add({last}, {name})"
            body, last = f"{body} with_{name} = {step} ", f"with_{name}"
            if name == "bias" and self.bias_scale != 1:
                body, last = f"{body} rescaled = Mul(with_bias, again) ", "rescaled"
        body += f"p = Softmax<axis=-1>({last}) "
        if self.masks_again:
            body += "w = Where(keep, p, zero) "
        else:
            body += "n = IsNaN(p) w = Where(n, zero, p) " if self.guard else "w = Identity(p) "
        if self.channels_first:
            body += f"wt = Transpose<perm={order}>(w) vt = Transpose<perm={order}>(v4)"
            body += " y = MatMul(vt, wt)"
        else:
            body += f"a = MatMul(w, v4) y = Transpose<perm={order}>(a)"
        constants = {
            "scale": self.scale,
            "cap": float(self.softcap),
            "fill": self.fill,
            "zero": 0.0,
            "again": float(self.bias_scale),
        }
        constants |= {
            "two": [2],
            "copies": [self.repeats, 1, 1],
            "factors": [1, self.repeats, 1, 1],
        }
        used = {name: x for name, x in constants.items() if f" {name}" in body}
        signature = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
        return models.parse(signature, body, used, opset=opset, dtype=self.dtype)

    @property
    def scale(self):
        return float(np.dtype(self.dtype).type(self.head_dim**-0.5))

    def feeds(self, queries, keys, batch=2, kv_heads=2, seed=0):
        """Returns random inputs. The masks leave every query at least one key."""
        fresh, heads = min(queries, keys) if self.cached else keys, kv_heads * self.repeats
        shapes = {
            "q": (batch, heads, queries, self.head_dim),
            "k": (batch, kv_heads, fresh, self.head_dim),
        }
        shapes["v"] = (batch, kv_heads, fresh, self.value_head_dim)
        pasts = {f"past_{x}": (batch, kv_heads, keys - fresh, shapes[x][3]) for x in "kv"}
        if self.by_position:
            shapes = {name: (a, c, b, d) for name, (a, b, c, d) in shapes.items()}
        if self.channels_first:
            shapes = {name: (a, b, d, c) for name, (a, b, c, d) in shapes.items()}
        shapes |= dict.fromkeys(self.masks, (batch, heads, queries, keys))
        feeds = floats(seed, self.dtype, **shapes, **(pasts if self.cached else {}))
        if "keep" in feeds:
            feeds["keep"] = feeds["keep"] > -0.5
            feeds["keep"][..., :1] = True
        return feeds

    def exact(self, feeds):
        """Returns the expected outputs in float64.

        A score plus a mask is rounded to float32, since a large mask absorbs the score in that
        type.
        """
        x = {name: array.astype(np.float64) for name, array in feeds.items()}
        swapped = (2, 3) if self.channels_first else (1, 2) if self.by_position else (1, 1)
        q, k, v = (x[name].swapaxes(*swapped) for name in "qkv")
        if self.cached:
            k, v = np.concatenate([x["past_k"], k], 2), np.concatenate([x["past_v"], v], 2)
        with np.errstate(all="ignore"):
            scores = q @ np.repeat(k, self.repeats, 1).swapaxes(2, 3) * self.scale
            scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
            for name in self.masks:
                if name == "keep":
                    scores = np.where(feeds[name], scores, self.fill)
                else:
                    scores = (scores + x[name]).astype(np.float32).astype(np.float64)
                scores = scores * self.bias_scale if name == "bias" else scores
            weights = np.nan_to_num(softmax(scores)) if self.guard else softmax(scores)
            weights = np.where(feeds["keep"], weights, 0) if self.masks_again else weights
            y = weights @ np.repeat(v, self.repeats, 1)
        return [y.swapaxes(*swapped), *([k, v] if self.cached else [])]

    def run(self, kernel, feeds, threads=1, **options):
        names = ["q", "k", "v", *self.masks, *(["past_k", "past_v"] if self.cached else [])]
        arrays = [feeds[name] for name in names]
        wide = [
            x.astype(np.float32) if x.dtype != bool else x for x in arrays[: 3 + len(self.masks)]
        ]
        return kernel.run(fused(self, **options), *wide, *arrays[len(wide) :], threads=threads)


@dataclass(frozen=True)
class GroupQuery:
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 16
    packed: bool = False
    pairs: int = 0  # how many pairs the rotary embedding rotates
    interleaved: bool = False
    window: int = -1
    softcap: float = 0.0
    scale: float = 0.0
    dtype: str = "float32"
    extras: tuple = ()  # some of positions, mask and sinks
    is_smooth: bool = False
    is_sliding: bool = False
    norms: str = ""  # "inputs" of the op, or "nodes" before it

    @property
    def names(self):
        names = ["q", "", ""] if self.packed else ["q", "k", "v"]
        names += ["past_k", "past_v", "last", "total"]
        names += ["cos", "sin"] if self.pairs else ["", ""]
        names += [name if name in self.extras else "" for name in ("positions", "mask", "sinks")]
        names += ["", "", *self.norm_weights] if self.norms == "inputs" else []
        while not names[-1]:
            names.pop()
        return names

    @property
    def norm_weights(self):
        return (
            floats(1, self.dtype, q_norm=self.head_dim, k_norm=self.head_dim) if self.norms else {}
        )

    def model(self, **attributes):
        attributes = {
            "num_heads": self.heads,
            "kv_num_heads": self.kv_heads,
            "do_rotary": int(self.pairs > 0),
            "rotary_interleaved": int(self.interleaved),
            "local_window_size": self.window,
            "softcap": self.softcap,
            "scale": self.scale,
            **({"smooth_softmax": 1} if self.is_smooth else {}),
            **({"sliding_window_cache": 1} if self.is_sliding else {}),
            **({"qk_norm_epsilon": 0.5} if self.norms == "inputs" else {}),
            **attributes,
        }
        outputs = ["y", "present_k", "present_v"]
        node = helper.make_node(
            "GroupQueryAttention", self.names, outputs, domain="com.microsoft", **attributes
        )
        model = one_node(node, self.feeds(2, [3]), [3, 4, 4])
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in self.norm_weights.items()
        )
        if self.norms == "nodes":
            self._add_norm_nodes(model)
        return model

    def _add_norm_nodes(self, model):
        """Normalizes each head between two Reshapes, as genai's builder does."""
        for index, (name, heads) in enumerate((("q", self.heads), ("k", self.kv_heads))):
            split, normal, merged = (f"{name}_{step}" for step in ("split", "normal", "merged"))
            for suffix, width in (("heads", self.head_dim), ("rows", heads * self.head_dim)):
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.int64([0, -1, width]), f"{name}_{suffix}")
                )
            model.graph.node[-1].input[index] = merged
            for node in (
                helper.make_node("Reshape", [normal, f"{name}_rows"], [merged]),
                helper.make_node(
                    "SimplifiedLayerNormalization", [split, f"{name}_norm"], [normal], epsilon=0.5
                ),
                helper.make_node("Reshape", [name, f"{name}_heads"], [split]),
            ):
                model.graph.node.insert(0, node)

    def feeds(self, queries, lengths, held=None, seed=0):
        """Returns random inputs. `held` is the length of the past buffers."""
        batch, total = len(lengths), max(lengths)
        width = (self.heads + 2 * self.kv_heads * self.packed) * self.head_dim
        fresh = (batch, queries, self.kv_heads * self.head_dim)
        past = (batch, self.kv_heads, total - queries if held is None else held, self.head_dim)
        shapes = {"k": fresh, "v": fresh, "past_k": past, "past_v": past}
        feeds = floats(seed, self.dtype, q=(batch, queries, width), **shapes)
        feeds |= {"last": np.int32(lengths) - 1, "total": np.array(total, np.int32)}
        angles = np.random.default_rng(0).uniform(-3, 3, (total, self.pairs))
        feeds |= {
            "cos": np.cos(angles).astype(self.dtype),
            "sin": np.sin(angles).astype(self.dtype),
        }
        feeds |= floats(seed + 1, self.dtype, mask=(batch, 1, queries, total), sinks=self.heads)
        positions = np.random.default_rng(seed).integers(0, total, (batch, queries))
        # In a first prompt ONNX Runtime reads only the first id, and counts up from it.
        feeds["positions"] = positions * 0 + np.arange(total) if queries == total else positions
        return {name: feeds[name] for name in self.names if name in feeds}

    def _transform(self, x, norm, positions, feeds):
        x, pairs = x.copy(), self.pairs
        if self.norms:
            x *= self.norm_weights[norm] / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5)
        if pairs:
            cos, sin = (feeds[name][positions] for name in ("cos", "sin"))
            index = np.arange(pairs)
            first, second = (
                (2 * index, 2 * index + 1) if self.interleaved else (index, index + pairs)
            )
            rotated = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin.astype(float))
            x[..., first], x[..., second] = rotated.real, rotated.imag
        return x

    def exact(self, feeds):
        """Returns the expected outputs in float64, with NaN in the rows that are padding."""
        rows = np.concatenate([feeds[name] for name in "qkv" if name in feeds], 2).astype(float)
        batch, count, _ = rows.shape
        split = rows.reshape(batch, count, -1, self.head_dim).swapaxes(1, 2)
        q, k, v = np.split(split, [self.heads, self.heads + self.kv_heads], 1)
        capacity = max(int(feeds["total"]), feeds["past_k"].shape[2])
        y, keys, values = (
            np.full(q.shape, np.nan),
            *np.zeros((2, *k.shape[:2], capacity, self.head_dim)),
        )
        for entry, length in enumerate(feeds["last"] + 1):
            start = 0 if count == feeds["total"] else length - count
            keys[entry, :, :start] = feeds["past_k"][entry, :, :start]
            values[entry, :, :start] = feeds["past_v"][entry, :, :start]
            places = feeds["positions"][entry] if "positions" in feeds else start + np.arange(count)
            keys[entry, :, start : start + count] = self._transform(
                k[entry], "k_norm", places, feeds
            )
            values[entry, :, start : start + count] = v[entry]
            key, value = (
                np.repeat(x[entry], self.heads // self.kv_heads, 0) for x in (keys, values)
            )
            scores = self._transform(q[entry], "q_norm", places, feeds) @ key.swapaxes(1, 2)
            scores *= self.scale or self.head_dim**-0.5
            scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
            distances = start + np.arange(count)[:, None] - np.arange(capacity)
            is_seen = (distances >= 0) & ((distances < self.window) | (self.window < 0))
            if "mask" in feeds:
                scores[..., : feeds["total"]] += feeds["mask"][entry]
            sinks = np.zeros((self.heads, count, 1)) - (0 if self.is_smooth else np.inf)
            if "sinks" in feeds:
                sinks[:] = feeds["sinks"][:, None, None]
            scores = np.concatenate([np.where(is_seen, scores, -np.inf), sinks], axis=2)
            weighted = softmax(scores)[..., :-1] @ value
            y[entry, :, : length - start] = weighted[:, : length - start]
        return [y.swapaxes(1, 2).reshape(batch, count, -1), keys, values]

    def run(self, kernel, feeds, threads=1, **options):
        return contrib.run_kernel(kernel, fused(self, **options), feeds, threads)


def one_node(node, feeds, ranks, opset=20):
    """Returns a model of one node.

    Only each input's last axis and its number of heads are static. A mask is wholly dynamic.
    """
    inputs = []
    for name, array in feeds.items():
        shape = [None] * array.ndim
        if array.ndim > 1 and "mask" not in name and name != "positions":
            shape[-1] = array.shape[-1]
            shape[1] = array.shape[1] if array.ndim == 4 else shape[1]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        inputs.append(helper.make_tensor_value_info(name, element, shape))
    element = inputs[0].type.tensor_type.elem_type
    outputs = [
        helper.make_tensor_value_info(name, element, [None] * rank)
        for name, rank in zip(node.output, ranks, strict=False)
    ]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "g", inputs, outputs)
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)

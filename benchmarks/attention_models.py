"""Builds one attention site in each form that models use. Sequence lengths stay dynamic."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from glufuse.graph.shapes.known import Array

Case = tuple[onnx.ModelProto, dict[str, Array]]


class Sizes(NamedTuple):
    queries: int
    keys: int  # This counts both the cached keys and the new ones.
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of_sweep(cls, rows: int, first: int, second: int, third: int) -> Sizes:
        """Derives head_dim, the cached keys and the heads from a sweep's three widths, in order."""
        kv_heads, group = 1 + third % 5, 1 + third // 5 % 4
        queries = min(rows, 1024)
        head_dim = 2 + (first - 2) % 256
        return cls(queries, queries + second // 4, kv_heads * group, kv_heads, head_dim)


def _model(
    body: str, feeds: dict[str, Array], constants: dict[str, Array], outputs: str, opset: int = 20
) -> Case:
    inputs = []
    for name, array in feeds.items():
        is_mask = name == "mask"
        dynamic = {-2, -1} if is_mask else {-2} if array.ndim > 2 else set()
        shape = [None if n in dynamic else array.shape[n] for n in range(-array.ndim, 0)]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        inputs.append(helper.make_tensor_value_info(name, element, shape))
    graph = onnx.parser.parse_graph(f"g () => () {{ {body} }}")
    graph.input.extend(inputs)
    element = inputs[0].type.tensor_type.elem_type
    graph.output.extend(helper.make_tensor_value_info(n, element, None) for n in outputs.split())
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def _floats(dtype: str, **shapes: tuple[int, ...]) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def _merged(sizes: Sizes, dtype: str, *, has_past: bool) -> dict[str, Array]:
    queries, keys, heads, kv_heads, head_dim = sizes
    new = (1, queries if has_past else keys, kv_heads * head_dim)
    feeds = _floats(dtype, q=(1, queries, heads * head_dim), k=new, v=new)
    past = (1, kv_heads, keys - queries, head_dim)
    names = ("past_key_values_key", "past_key_values_value") if has_past else ()
    return feeds | _floats(dtype, **dict.fromkeys(names, past))


def _causal_mask(sizes: Sizes) -> Array:
    return np.tri(sizes.queries, sizes.keys, sizes.keys - sizes.queries, bool)[None, None]


def group_query(dtype: str, sizes: Sizes) -> Case:
    """Builds GroupQueryAttention with rotary embedding, which needs head_dim in steps of 16."""
    sizes = sizes._replace(head_dim=-(-sizes.head_dim // 16) * 16)
    feeds = _merged(sizes, dtype, has_past=True)
    feeds |= {"last": np.array([sizes.keys - 1], np.int32), "total": np.array(sizes.keys, np.int32)}
    angles = np.arange(sizes.keys)[:, None] / 1e4 ** np.linspace(0, 1, sizes.head_dim // 2)
    tables = {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    body = f"""logits, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = {sizes.heads}, kv_num_heads = {sizes.kv_heads}, do_rotary = 1>
        (q, k, v, past_key_values_key, past_key_values_value, last, total, cos, sin)"""
    return _model(body, feeds, tables, "logits present_key present_value")


def sliding_with_sinks(sizes: Sizes) -> Case:
    """Builds gpt-oss's attention, on a full sliding cache whose window is the cached length."""
    model, feeds = group_query("float32", sizes._replace(keys=sizes.keys + 1))
    (node,) = model.graph.node
    settings = {"local_window_size": sizes.keys + 1 - sizes.queries, "sliding_window_cache": 1}
    node.attribute.extend(helper.make_attribute(*pair) for pair in settings.items())
    node.input.extend(["", "", "sinks"])
    model.graph.initializer.append(numpy_helper.from_array(np.ones(sizes.heads, "f"), "sinks"))
    return model, feeds


def decomposed(dtype: str, is_decoder: bool, sizes: Sizes) -> Case:
    """Builds attention from MatMul and Softmax nodes.

    A decoder has a KV cache, grouped query heads and a causal mask. An encoder has none of them.
    """
    sizes = sizes if is_decoder else sizes._replace(kv_heads=sizes.heads)
    _, _, heads, kv_heads, head_dim = sizes
    feeds = _merged(sizes, dtype, has_past=is_decoder)
    lists = {"merged": [1, 0, -1], "axis": [2]}
    lists |= {"copies": [heads // kv_heads, 1, 1], "repeated": [1, heads, -1, head_dim]}
    lists |= {"q_split": [1, -1, heads, head_dim], "split": [1, -1, kv_heads, head_dim]}
    constants = {name: np.array(values, np.int64) for name, values in lists.items()}
    constants["scale"] = np.array(head_dim**-0.5, dtype)
    body, outputs = "q1 = Reshape(q, q_split) q4 = Transpose<perm = [0, 2, 1, 3]>(q1) ", "y"
    for x, name in (("k", "key"), ("v", "value")):
        body += f"{x}1 = Reshape({x}, split) "
        body += f"{x}{2 if is_decoder else 4} = Transpose<perm = [0, 2, 1, 3]>({x}1) "
        if is_decoder:
            body += f"present_{name} = Concat<axis = 2>(past_key_values_{name}, {x}2) "
            body += f"{x}3 = Unsqueeze(present_{name}, axis) {x}5 = Expand({x}3, copies) "
            body += f"{x}4 = Reshape({x}5, repeated) "
            outputs += f" present_{name}"
    body += "kt = Transpose<perm = [0, 1, 3, 2]>(k4) s = MatMul(q4, kt) t = Mul(s, scale) "
    body += "u = Add(t, mask) p = Softmax(u) " if is_decoder else "p = Softmax(t) "
    body += "a = MatMul(p, v4) b = Transpose<perm = [0, 2, 1, 3]>(a) y = Reshape(b, merged)"
    if is_decoder:
        feeds["mask"] = np.where(_causal_mask(sizes), 0, np.finfo(dtype).min).astype(dtype)
    return _model(body, feeds, constants, outputs)


def standard(sizes: Sizes) -> Case:
    feeds = _merged(sizes, "float32", has_past=False) | {"mask": _causal_mask(sizes)}
    heads = f"q_num_heads = {sizes.heads}, kv_num_heads = {sizes.kv_heads}"
    return _model(f"y = Attention<{heads}>(q, k, v, mask)", feeds, {}, "y", opset=23)


def multi_head(sizes: Sizes) -> Case:
    """Builds MultiHeadAttention without a mask, so that ONNX Runtime uses its streaming kernel."""
    feeds = _merged(sizes._replace(kv_heads=sizes.heads), "float32", has_past=False)
    body = f"y = com.microsoft.MultiHeadAttention<num_heads = {sizes.heads}>(q, k, v)"
    return _model(body, feeds, {}, "y")

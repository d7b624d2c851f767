"""Measures routing and accuracy on the trained experts of Granite 3.1 1B-A400M, by IBM.

genai's builder lacks that architecture. So each layer is written here as one MoE or QMoE node, and
is given the rows and the router's logits that PyTorch computes for the README's first tokens.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import harness
import numpy as np
import onnx
import torch
import transformers
from onnx import helper, numpy_helper

from glufuse.graph.shapes.known import Array

NAME, TOKENS, BLOCK = "ibm-granite/granite-3.1-1b-a400m-instruct", 256, 32
LAYERS, DECODED_TOKENS = (0, 7, 15, 23), 32
# Each has the bits of its weights, or 0 for floats, and its accuracy level.
FORMATS = {"float": (0, 0), "4-bit": (4, 0), "4-bit, level 4": (4, 4), "8-bit": (8, 0)}


class Layer(NamedTuple):
    x: Array
    logits: Array
    up: Array  # [expert, gates and values in turn, input]
    down: Array
    k: int


def trained_layers() -> Iterator[Layer]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    blocks, rows = [model.model.layers[index].block_sparse_moe for index in LAYERS], []
    for block in blocks:
        block.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][0].numpy()))
    text = (harness.ROOT / "README.md").read_text("utf-8")
    with torch.no_grad():
        model(
            torch.tensor([transformers.AutoTokenizer.from_pretrained(NAME).encode(text)[:TOKENS]])
        )
    for block, x in zip(blocks, rows, strict=True):
        # The router's matrix is the only one of rank 2, and the up matrices come before the down.
        tensors = [parameter.detach().numpy() for parameter in block.parameters()]
        router, up, down = sorted(tensors, key=np.ndim)
        interleaved = np.stack(np.split(up, 2, axis=1), axis=2).reshape(up.shape)
        yield Layer(x, x @ router.T, interleaved, down, model.config.num_experts_per_tok)


def stored(weights: Array, bits: int) -> tuple[list[Array], Array]:
    """Returns the node's tensors for these weights, and the weights that they stand for."""
    if not bits:
        return [weights], weights
    blocks, middle = weights.reshape(*weights.shape[:2], -1, BLOCK), 1 << bits - 1
    scales = np.maximum(np.abs(blocks).max(3, keepdims=True) / (middle - 1), 1e-20)
    steps = np.round(blocks / scales)
    codes = (steps + middle).astype(np.uint8).reshape(weights.shape)
    packed = codes[..., ::2] + 16 * codes[..., 1::2] if bits == 4 else codes
    return [packed, scales[..., 0]], (steps.astype(np.float64) * scales).reshape(weights.shape)


def build(layer: Layer, bits: int, level: int) -> tuple[onnx.ModelProto, Layer]:
    (up_tensors, up), (down_tensors, down) = stored(layer.up, bits), stored(layer.down, bits)
    tensors = [numpy_helper.from_array(x, f"w{n}") for n, x in enumerate(up_tensors + down_tensors)]
    names = [tensor.name for tensor in tensors]
    names.insert(len(up_tensors), "")  # There is no bias.
    stated: dict[str, Any] = {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "normalize_routing_weights": 1,
    }
    if bits:
        stated |= {"expert_weight_bits": bits, "block_size": BLOCK, "accuracy_level": level}
    node = helper.make_node(
        "QMoE" if bits else "MoE",
        ["x", "logits", *names],
        ["y"],
        domain="com.microsoft",
        k=layer.k,
        **stated,
    )
    widths = {"x": layer.x.shape[1], "logits": len(up), "y": layer.x.shape[1]}
    values = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["tokens", n])
        for name, n in widths.items()
    ]
    graph = helper.make_graph([node], "layer", values[:2], values[2:], tensors)
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), layer._replace(
        up=up, down=down
    )


def exact(layer: Layer) -> Array:
    logits, y = layer.logits.astype(np.float64), np.zeros(layer.x.shape)
    is_chosen = logits >= np.sort(logits)[:, -layer.k, None]
    weights = np.exp(logits) * is_chosen
    weights /= weights.sum(1, keepdims=True)
    for expert, tokens in enumerate(is_chosen.T):
        both = layer.x[tokens].astype(np.float64) @ layer.up[expert].T
        hidden = both[:, ::2] / (1 + np.exp(-both[:, ::2])) * both[:, 1::2]
        y[tokens] += weights[tokens, expert, None] * (hidden @ layer.down[expert].T)
    return y


def token_errors(session: Any, layer: Layer, expected: Array) -> Array:
    """Returns each token's relative RMS error, first in one prompt and then one token at a time."""
    pieces = [slice(None), *(slice(n, n + 1) for n in range(DECODED_TOKENS))]
    results = [
        session.run(None, {"x": layer.x[own], "logits": layer.logits[own]})[0] for own in pieces
    ]
    expected = np.concatenate([expected, expected[:DECODED_TOKENS]])
    return np.asarray(
        np.linalg.norm(np.concatenate(results) - expected, axis=1)
        / np.linalg.norm(expected, axis=1)
    )


def main() -> None:
    layers = list(trained_layers())
    harness.header("Weights", "Runtime", "Prefill", "Decode", "Worst token")
    for name, (bits, level) in FORMATS.items():
        errors: dict[str, list[Array]] = {"stock": [], "glufuse": []}
        for trained in layers:
            model, layer = build(trained, bits, level)
            with harness.optimized(model) as paths:
                for runtime, path in zip(errors, paths, strict=True):
                    session = harness.session(path, plugin=runtime == "glufuse")
                    errors[runtime].append(token_errors(session, layer, exact(layer)))
        for runtime, found in errors.items():
            prefill, decode = np.split(np.array(found), [TOKENS], axis=1)
            harness.row(
                name, runtime, *(f"{x:.1e}" for x in (prefill.mean(), decode.mean(), np.max(found)))
            )


if __name__ == "__main__":
    main()

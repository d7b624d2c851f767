"""Mixtures of experts."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from attention_models import Case

from sweep_models.builder import Builder, Groups


def experts(storage: str, rows: int, width: int, hidden: int, other: int) -> Case:
    """Routes each of up to 256 rows to 2 of 3 to 9 experts."""
    builder, count, rows = Builder(storage), 3 + other % 7, min(rows, 256)
    block = 32 if "by column" not in storage and "float" not in storage else 2
    width, hidden = (-(-min(size, 2048) // block) * block for size in (width, hidden))
    builder.input("x", builder.floats(rows, width))
    builder.input("logits", builder.floats(rows, count))
    stated, inputs = 'k=2, activation_type="swiglu", swiglu_fusion=1', []
    bits = 0 if "float" in storage else int(storage[0])
    for name, N, K in (("up", 2 * hidden, width), ("down", width, hidden)):
        if bits:
            builder.constants[name] = builder.random.integers(
                0, 256, (count, N, K * bits // 8), np.uint8
            )
            scales = builder.floats(count, N, *([K // block] if block > 2 else []))
            builder.constants[f"{name}_scales"] = np.abs(scales) / np.float32(
                2**bits * math.sqrt(K) / 4
            )
        else:
            builder.constants[name] = builder.matrix(K, count * N).T.reshape(count, N, K)
        inputs.append(f'{name}, {name}_scales, ""' if bits else f'{name}, ""')
    if bits:
        stated += f", expert_weight_bits={bits}" + f", block_size={block}" * (block > 2)
        stated += ", accuracy_level=4" * ("level 4" in storage)
    op_type = "QMoE" if bits else "MoE"
    return builder.finish(
        f"y = com.microsoft.{op_type}<{stated}>(x, logits, {', '.join(inputs)})", "y"
    )


EXPERT_STORAGES = ["float32", "4-bit", "4-bit at level 4", "4-bit by column", "8-bit"]


GROUPS: Groups = {
    "Experts": {f"MoE, {storage}": partial(experts, storage) for storage in EXPERT_STORAGES},
}

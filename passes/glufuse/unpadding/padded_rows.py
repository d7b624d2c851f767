"""What is known of a tensor's rows of padding, and how elementwise ops carry that on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from glufuse.graph import ops
from glufuse.unpadding.axes import TokenAxes

# These give a finite result for the small numbers that skipped rows hold.
_KEEP_FINITE = {"Abs", "Add", "Cast", "CastLike", "Clip", "Erf", "Gelu", "Identity", "Max", "Min"}
_KEEP_FINITE |= {"Mul", "Neg", "Relu", "RotaryEmbedding", "Sigmoid", "Sub", "Sum", "Tanh", "Where"}
_KEEP_FINITE |= {f"{ops.MICROSOFT}.RotaryEmbedding"}
_ON_NUMBERS: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "Less": operator.lt,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "Sub": operator.sub,
}


@dataclass(frozen=True)
class Rows:
    """Describes one operand. The defaults suit a tensor that skipping leaves as it was."""

    axes: TokenAxes | None = None
    is_data: bool = False  # whether it comes from the tokens, and not just from the mask
    is_exact: bool = True  # whether its rows of padding are those of the original model
    is_finite: bool = True
    fill: float | None = None  # the one number that those rows hold, if it is known


def combined(name: str, operands: Sequence[Rows], axes: TokenAxes) -> Rows:
    """Describes the result of an op that treats each token alone.

    A Mul by zero is exact only if the caller makes the other operand finite.
    """
    is_data, fills = any(x.is_data for x in operands), [x.fill for x in operands]
    if name == "Where" and fills[0] is not None:
        chosen = operands[1 if fills[0] else 2]
        return Rows(axes, is_data, chosen.is_exact, chosen.is_finite, chosen.fill)
    if (name == "Mul" and 0 in fills) or (name == "Div" and fills[0] == 0 and operands[1].is_exact):
        return Rows(axes, is_data, fill=0)
    fill = None
    if name in ("Cast", "CastLike", "Identity") and fills[0] in (0, 1):
        fill = fills[0]
    elif name in _ON_NUMBERS and None not in fills:
        fill = float(_ON_NUMBERS[name](*fills))
    is_exact = all(x.is_exact for x in operands)
    is_finite = is_exact or (name in _KEEP_FINITE and all(x.is_finite for x in operands))
    return Rows(axes, is_data, is_exact, is_finite, fill)

"""Records the nodes that choose, at run time, which tokens are computed.

Those are the real tokens. But a sequence is computed whole if that alone keeps its results: if a
real token can see padding or cannot see itself, or if a selection reads a padded position. So only
the masks that reach attention decide, however the model derives them.
"""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from glufuse.fusion.op_info import MaskInput
from glufuse.graph.body import Body
from glufuse.unpadding.axes import TokenAxes
from glufuse.unpadding.flow import HIDDEN, Flow
from glufuse.unpadding.hoisting import Hoister

# A mask lets a key be seen if it adds at least this to its score.
_VISIBLE = -1000.0
_HEAD_AND_QUERY = [1, 2]

_Mask = tuple[ir.Value, MaskInput, bool]  # the last says that it is the same for all queries


class Kept:
    """Its nodes are in `op`. Each risk below is positive in the sequences that must stay whole."""

    def __init__(self, flow: Flow, op: Body) -> None:
        self._flow, self._op = flow, op
        self.hoister = Hoister(flow, op)
        self._added = functools.cache(self._record_added)
        self.is_real = self._real_tokens()
        risks = [self._risk_in_attention(), *map(self._risk_in_selection, flow.selections)]
        worst = op.along("ReduceMax", _fold(op, "Max", risks), [1])
        self.is_kept = op.Or(self.is_real, op.Greater(worst, op.number(0)))
        self.as_floats = op.widen(self.is_kept)

    def _real_tokens(self) -> ir.Value:
        """All tokens count as real if the mask does not have their shape, or broadcast to it."""
        op, sizes, own = self._op, self.hoister.sizes, self._op.Shape(self._flow.mask)
        excess = op.Where(op.Equal(own, op.integers(1)), op.integers(0), op.Sub(sizes, own))
        pads = op.Concat(op.integers([0, 0]), excess, axis=0)
        fitted = op.Pad(op.Abs(op.widen(self._flow.mask)), pads)
        misfit = op.along("ReduceMax", op.Abs(op.widen(excess)), [0])
        return op.Expand(op.Cast(op.Add(fitted, misfit), to=int(ir.DataType.BOOL)), sizes)

    def _risk_in_attention(self) -> ir.Value:
        flow, op = self._flow, self._op
        every: dict[_Mask, None] = {}
        hiding: dict[tuple[_Mask, ...], None] = {}
        for node, layout in flow.attentions.items():
            own = []
            for each in layout.masks:
                value = node.inputs[each.input]
                assert value is not None
                sizes = flow.facts.shape(value) or ()
                mask = self.hoister.hoist(value), each, len(sizes) == 4 and sizes[2] == 1
                every[mask] = None
                own += [mask] if value in flow.from_mask else []
            hiding[tuple(own)] = None
        to_itself = _fold(op, "Min", list(map(self._lowest_to_itself, every)))
        by_attention = [_fold(op, "Min", list(map(self._highest_to_key, own))) for own in hiding]
        is_blind = op.Sub(op.number(_VISIBLE), to_itself)
        is_seen = op.Sub(_fold(op, "Max", by_attention), op.number(HIDDEN))
        return op.Where(self.is_real, op.Flatten(is_blind), op.Flatten(is_seen))

    def _record_added(self, value: ir.Value, mask: MaskInput) -> ir.Value:
        """Returns what a mask adds to the scores."""
        op = self._op
        if mask.fill is not None:
            return op.Where(value, op.number(0), op.number(mask.fill))
        return value if mask.factor == 1 else op.Mul(value, op.number(mask.factor))

    def _lowest_to_itself(self, mask: _Mask) -> ir.Value:
        """Returns a lower bound on what a mask adds to each token's score for its own key."""
        op, added = self._op, self._added(*mask[:2])
        if not mask[2]:
            added = op.Max(added, self._diagonal)
        return op.along("ReduceMin", added, _HEAD_AND_QUERY)

    def _highest_to_key(self, mask: _Mask) -> ir.Value:
        """Returns an upper bound on what a mask adds to the real queries' scores for each key."""
        op, added = self._op, self._added(*mask[:2])
        if not mask[2]:
            added = op.Add(added, self._real_queries)
        return op.along("ReduceMax", added, _HEAD_AND_QUERY)

    def _positions(self, axis: int) -> ir.Value:
        op = self._op
        return op.Range(
            op.integers(0), op.Gather(self.hoister.sizes, op.integers(axis)), op.integers(1)
        )

    @functools.cached_property
    def _diagonal(self) -> ir.Value:
        """It is minus infinity where the query is the key, and zero elsewhere."""
        op, keys = self._op, self._positions(1)
        is_own = op.Equal(keys, op.along("Unsqueeze", keys, [0, 1, 3]))
        return op.Where(is_own, op.number(-math.inf), op.number(0))

    @functools.cached_property
    def _real_queries(self) -> ir.Value:
        op = self._op
        added = op.Where(self.is_real, op.number(0), op.number(-math.inf))
        return op.along("Unsqueeze", added, [1, 3])

    def _risk_in_selection(self, node: ir.Node) -> ir.Value:
        """Applies a selection to the numbers of the sequences, which only padded positions hold."""
        op, source = self._op, node.inputs[0]
        assert source is not None
        numbers = op.along("Unsqueeze", self._positions(0), [1])
        marks = op.Where(self.is_real, op.integers(-1), numbers)
        rest = [value and self.hoister.hoist(value) for value in node.inputs[1:]]
        if node.op_type == "GatherElements":  # each channel has an index of its own
            by_channel = op.GatherElements(marks, op.Flatten(rest[0]), axis=1)
            selected = op.along("ReduceMax", by_channel, [1])
        else:
            rank = len(self._flow.symbols.shape(source) or ())
            marks = laid_out(op, marks, self._flow.rows[source].axes, rank)
            selected = op.op(node.op_type, [marks, *rest], dict(node.attributes))
        is_read = op.Equal(numbers, op.Flatten(selected, axis=0))
        return op.along("ReduceMax", op.widen(is_read), [1])


def laid_out(op: Body, flags: ir.Value, axes: TokenAxes | None, rank: int) -> ir.Value:
    """Rearranges a tensor of [batch, tokens] so that it broadcasts to one with these axes."""
    assert axes is not None
    if axes.batch == axes.token:
        flags = op.Reshape(flags, op.integers([-1]))
    elif axes.batch > axes.token:
        flags = op.Transpose(flags)
    others = [axis for axis in range(rank) if axis not in axes]
    return op.along("Unsqueeze", flags, others) if others else flags


def _fold(op: Body, op_type: str, values: list[ir.Value]) -> ir.Value:
    return op.op(op_type, values) if len(values) > 1 else values[0]

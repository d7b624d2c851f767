"""Proves that the rows of padding can be skipped, by following them from the first layer on.

Skipping changes those rows, so every node that reads them must treat each token alone. The
exceptions are attention, a selection of one token, and a reduction after the mask has cleared them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from glufuse.fusion.family import Families
from glufuse.fusion.op_info import AttentionLayout, MaskInput
from glufuse.graph import ops, row_ops
from glufuse.graph.editing import op_name, subgraphs
from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.selections import read_selection
from glufuse.graph.shapes.known import declared_dims
from glufuse.unpadding import masks
from glufuse.unpadding.axes import MOVES, REDUCTIONS, AxisRules, TokenAxes
from glufuse.unpadding.padded_rows import Rows, combined

# A mask hides a key if it adds at most this to its score. Models use -10,000 or less.
HIDDEN = -9000.0
_LEADING, _MERGED = TokenAxes(0, 1), TokenAxes(0, 0)
_ROTATIONS = ("RotaryEmbedding", f"{ops.MICROSOFT}.RotaryEmbedding")


class Flow:
    """Its constructor changes nothing in the model, and raises Refused if there is no proof."""

    def __init__(self, facts: Facts, families: Families) -> None:
        self.facts, self._families = facts, families
        self.mask, first = masks.find_mask(facts, families)
        self.tokens = masks.find_tokens(facts, families, first)
        self.from_mask = masks.computed_from(facts, self.mask)
        self.from_tokens = masks.computed_from(facts, self.tokens)
        self.skipping: list[ir.Node] = []  # the fused nodes that skip rows
        self.attentions: dict[ir.Node, AttentionLayout] = {}
        self.selections: list[ir.Node] = []  # the nodes that read one token of each sequence
        # The inputs, by node and index, whose skipped rows must be set to zero to be finite.
        self.unsafe_reads: list[tuple[ir.Node, int]] = []
        self.rows: dict[ir.Value, Rows] = {}

        self.symbols = facts.blank_symbols()
        self.batch, self.length = self.symbols.shape(self.mask) or ()
        self._rules = AxisRules(facts, self.symbols, self.batch, self.length)
        # The kernels check at run time that the sizes of these inputs agree.
        for value in facts.main_graph.inputs:
            if (declared_dims(value) or ())[:2] == declared_dims(self.mask):
                self.symbols.assume(value, self._rules.sizes(_LEADING))
        self._note(self.mask, Rows(_LEADING, fill=0))
        self._note(self.tokens, Rows(_LEADING, is_data=True))
        for node in facts.main_graph:
            self._follow(node)
        if first not in self.attentions:
            raise _mixes(first, "has queries, keys and values that are not the same tokens")
        reaching = (first.inputs[each.input] for each in self.attentions[first].masks)
        masks.require_same_length(facts, self.from_mask, self.tokens, filter(None, reaching))

    def _note(self, value: ir.Value, rows: Rows) -> None:
        assert rows.axes is not None
        self.rows[value] = rows
        self.symbols.assume(value, self._rules.sizes(rows.axes))

    def _rank(self, value: ir.Value | None) -> int:
        return len(self.symbols.shape(value) or ()) if value else 0

    def _is_data(self, value: ir.Value | None) -> bool:
        return value in self.rows and self.rows[value].is_data

    def _follow(self, node: ir.Node) -> None:
        self.symbols.follow(node)
        inner = (x for body in subgraphs(node) for each in body.all_nodes() for x in each.inputs)
        if any(map(self._is_data, inner)):
            raise _mixes(node, "reads the tokens in a subgraph")
        if op_name(node) not in masks.SHAPE_READERS and not self.rows.keys().isdisjoint(
            node.inputs
        ):
            for output, rows in zip(node.outputs, self._results(node), strict=False):
                if self._rank(output) > max(rows.axes or ()):
                    self._note(output, rows)
                elif rows.is_data and (output.uses() or output.is_graph_output()):
                    raise _mixes(node, "gives a result of unknown rank")
        if self.tokens in node.outputs:
            self._note(self.tokens, Rows(_LEADING, is_data=True))

    def _results(self, node: ir.Node) -> Sequence[Rows]:
        """Describes the node's first outputs. The others have no rows, and are as they were."""
        name, info = op_name(node), self._families.info(node)
        data = [index for index, value in enumerate(node.inputs) if self._is_data(value)]
        if name == "CastLike":  # its second input gives only a type
            data = [index for index in data if index == 0]
        if info and data and (layout := info.attends(node)):
            return [self._attention(node, layout)]
        found = self._of_each_token(node, data) or self._moved(node, data)
        if found:
            return [found] * len(node.outputs)
        if data and not (self._selects(node, data) or self._sums_real_tokens(node, data)):
            is_reduction = name in REDUCTIONS
            raise _mixes(node, "reduces the tokens without the mask" if is_reduction else "")
        return []

    def _aligned(self, node: ir.Node, index: int, axes: TokenAxes) -> Rows:
        """Describes an operand that broadcasts to a result whose tokens lie along `axes`."""
        value = node.inputs[index]
        if value is None:
            return Rows()
        rows = self.rows.get(value, Rows(fill=self.facts.scalar(value)))
        shift = self._rank(node.outputs[0]) - self._rank(value)
        if rows.axes is None or rows.axes.shifted(shift) == axes:
            return rows
        if rows.is_data:
            raise _mixes(node, "")
        return Rows()

    def _of_each_token(self, node: ir.Node, data: Sequence[int]) -> Rows | None:
        name, info = op_name(node), self._families.info(node)
        indices = (
            info.row_inputs(self.facts, node) if info else row_ops.row_inputs(self.facts, node)
        )
        indices = [n for n in ((0,) if name in _ROTATIONS else indices) if n < len(node.inputs)]
        lead = next(iter(data or [n for n in indices if node.inputs[n] in self.rows]), None)
        if lead is None or not set(data).issubset(indices):
            return None
        source, rank = node.inputs[lead], self._rank(node.outputs[0])
        own = self.rows[source].axes if source else None
        assert own is not None
        axes = own.shifted(rank - self._rank(source))
        if not rank or (name not in row_ops.ELEMENTWISE and max(axes) == rank - 1):
            return None
        operands = [self._aligned(node, index, axes) for index in indices]
        is_whole_rows = (axes, rank) in ((_LEADING, 3), (_MERGED, 2)) and own == axes
        if info and info.takes_kept and 0 in data and is_whole_rows:
            self.skipping.append(node)
            return Rows(axes, True, False, all(x.is_finite for x in operands[1:]))
        if name == "Mul" and any(x.fill == 0 for x in operands):
            self._require_finite(node, data)
        return combined(name, operands, axes)

    def _moved(self, node: ir.Node, data: Sequence[int]) -> Rows | None:
        name = op_name(node)
        lead = data[0] if data and name == "Concat" else 0
        source = node.inputs[lead]
        if name not in MOVES | REDUCTIONS or source is None or source not in self.rows:
            return None
        rows = self.rows[source]
        assert rows.axes is not None
        axes = self._rules.after(node, source, rows.axes)
        if axes is None or (name != "Concat" and any(data)):
            return None
        if name == "Concat":
            operands = [self._aligned(node, index, axes) for index in range(len(node.inputs))]
            return combined("Sum", operands, axes)
        return (
            combined(name, [rows], axes)
            if name in REDUCTIONS
            else dataclasses.replace(rows, axes=axes)
        )

    def _selects(self, node: ir.Node, data: Sequence[int]) -> bool:
        """Notes a node that keeps one token of each sequence, as a classifier does."""
        source = node.inputs[0]
        if source is None or list(data) != [0]:
            return False
        layout = self.rows[source].axes, self._rank(source)
        axis = node.attributes.get_int("axis", 0) if op_name(node) == "Gather" else None
        if layout == (_MERGED, 2):
            is_one = axis == 0 and self._rank(node.inputs[1]) <= 1
        elif op_name(node) == "GatherElements":
            sizes = self.symbols.shape(node.inputs[1] or source) or ()
            is_one = layout == (_LEADING, 3) and node.attributes.get_int("axis") in (1, -2)
            is_one &= [size.number for size in sizes[1:2]] == [1]
        else:
            found = read_selection(self.facts, node) if layout == (_LEADING, 3) else None
            is_one = found is not None and found.kept == 1 and axis in (None, 1, -2)
            if op_name(node) == "Slice":
                axes = optional(node, 3)
                is_one &= axes is not None and self.facts.integers(axes) in ([1], [-2])
        if is_one:
            self.selections.append(node)
        return is_one

    def _sums_real_tokens(self, node: ir.Node, data: Sequence[int]) -> bool:
        """Whether a node reduces tokens whose padding is as in the original, or has no weight."""
        name, first = op_name(node), self.rows.get(node.inputs[0] or self.mask, Rows())
        if name in REDUCTIONS:
            return first.is_exact
        if name != "MatMul" or list(data) != [1] or first.fill != 0:
            return False
        weights, tokens = node.inputs
        is_inner = first.axes == TokenAxes(0, 2) and self._rank(weights) == self._rank(tokens) == 3
        if tokens is None or not is_inner or self.rows[tokens].axes != _LEADING:
            return False
        self._require_finite(node, data)
        return True

    def _require_finite(self, node: ir.Node, indices: Sequence[int]) -> None:
        for index in indices:
            if (value := node.inputs[index]) and not self.rows[value].is_finite:
                self.unsafe_reads.append((node, index))

    def _attention(self, node: ir.Node, layout: AttentionLayout) -> Rows:
        for value, axes in zip(node.inputs, layout.inputs, strict=False):
            if value is None or not self._is_data(value) or self.rows[value].axes != axes:
                raise _mixes(node, "has queries, keys and values that are not the same tokens")
        if any(node.inputs[each.input] in self.from_tokens for each in layout.masks):
            raise _mixes(node, "has a bias that is computed from the tokens")
        own = [each for each in layout.masks if node.inputs[each.input] in self.from_mask]
        if not own:
            raise _mixes(node, f"does not take the mask '{self.mask.name}'")
        self._require_hiding(node, own)
        self._require_finite(node, (1, 2))
        self.attentions[node] = layout
        self.skipping.append(node)
        return Rows(TokenAxes(*layout.result), True, False, False)

    def _require_hiding(self, node: ir.Node, own: Sequence[MaskInput]) -> None:
        """Refuses a mask in which zero may not mean padding, as it does not in an added mask."""
        added: list[float | None] = []
        for each in own:
            fill = self.rows.get(node.inputs[each.input] or self.mask, Rows()).fill
            if fill is None or each.fill is None:
                added.append(None if fill is None else fill * each.factor)
            else:
                added.append(0 if fill else each.fill)
        dtype = self.facts.dtype(self.mask)
        is_usual = self.mask.name in masks.MASK_NAMES and dtype and not dtype.is_floating_point()
        if not any(is_usual if x is None else x <= HIDDEN for x in added):
            reason = f"a zero in '{self.mask.name}' is not known to hide a token from attention"
            raise Refused(Code.VARIANT, reason)


def _mixes(node: ir.Node, how: str) -> Refused:
    place = f"the {node.op_type} at '{node.outputs[0].name}'"
    return Refused(Code.VARIANT, f"{place} {how or 'may mix tokens outside attention'}")

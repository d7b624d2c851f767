"""Which dynamic sizes are proved equal: each is a number times some symbols.

A symbol stands for one size of one value. Unlike a name in the file, it reaches another value only
by an op's own rule. The facts hold for every run that succeeds and whose tensors are not empty.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.graph.editing import op_name
from glufuse.graph.shapes.known import MAX_CONSTANT_ELEMENTS, MAX_RANK, Known

# Beyond these a size gets a symbol of its own, so that no chain of nodes can grow one.
_MAX_SYMBOLS, _MAX_FACTOR = 8, 1 << 48

_KEEP_SHAPE = {"Cast", "CastLike", "Cos", "Identity", "LayerNormalization", "Neg", "Not", "Sin"}
_KEEP_SHAPE |= {"RMSNormalization", "Reciprocal", "RotaryEmbedding", "Softmax", "Sqrt", "Tanh"}
_KEEP_SHAPE |= {"SimplifiedLayerNormalization", "com.microsoft.RotaryEmbedding"}
_KEEP_SHAPE |= {"InstanceNormalization", "com.microsoft.MRotaryEmbedding"}
_BROADCAST = {"Add", "And", "Div", "Max", "Min", "Mul", "Or", "Pow", "Sub", "Sum", "Where"}
_BROADCAST |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_KEEP_ELEMENTS = {"Identity", "Reshape", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class Size:
    factor: int
    symbols: tuple[int, ...] = ()  # sorted

    @property
    def number(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: Size) -> Size:
        return Size(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def over(self, other: Size) -> Size | None:
        """Returns this size divided by `other`, or None if the division is not exact."""
        mine, theirs = Counter(self.symbols), Counter(other.symbols)
        if other.factor == 0 or self.factor % other.factor or theirs - mine:
            return None
        return Size(self.factor // other.factor, tuple(sorted((mine - theirs).elements())))


ONE, INFERRED = Size(1), Size(-1)
Sizes = Sequence[Size]


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


class Symbols:
    def __init__(self, nodes: Iterable[ir.Node], known: Mapping[ir.Value, Known]) -> None:
        self._known = known
        self._numbers = itertools.count()
        self._shapes: dict[ir.Value, Sizes | None] = {}
        self._elements: dict[ir.Value, Sizes] = {}
        self._broadcasts: dict[frozenset[Size], Size] = {}
        self._members: dict[Size, frozenset[Size]] = {}
        for node in nodes:
            self.follow(node)

    def follow(self, node: ir.Node) -> None:
        """Applies a node's rule. A node that has none only gives its outputs new symbols."""
        with contextlib.suppress(LookupError, ValueError):
            self._shapes[node.outputs[0]] = self._merged(node.outputs[0], self._shape_of(node))
        with contextlib.suppress(LookupError, ValueError):
            self._record_elements(node)

    def assume(self, value: ir.Value, sizes: Mapping[int, Size]) -> None:
        """Sets some sizes of a value of known rank, by axis, for a caller that knows them."""
        known = self.shape(value) or ()
        self._shapes[value] = [sizes.get(axis, size) for axis, size in enumerate(known)]

    def shape(self, value: ir.Value) -> Sizes | None:
        if value not in self._shapes:
            self._shapes[value] = self._merged(value, None)
        return self._shapes[value]

    def elements(self, value: ir.Value) -> Sizes | None:
        """Returns the elements of a scalar or a vector of sizes, or None if they are unknown.

        An element that has symbols is never negative.
        """
        array = self._known[value].constant
        if array is not None and array.dtype.kind in "ib" and array.ndim <= 1:
            return [Size(int(number)) for number in array.ravel()]
        return self._elements.get(value)

    def covers(self, size: Size, other: Size) -> bool:
        """Whether `other` is proved to be `size` or 1, so that it broadcasts to `size`."""
        return other in (size, ONE) or other in self._members.get(size, ())

    def _fresh(self) -> Size:
        return Size(1, (next(self._numbers),))

    def _bounded(self, size: Size | None) -> Size:
        if size is None or len(size.symbols) > _MAX_SYMBOLS or abs(size.factor) > _MAX_FACTOR:
            return self._fresh()
        return size

    def _merged(self, value: ir.Value, found: Sequence[Size | None] | None) -> Sizes | None:
        known = self._known[value]
        proved = None if known.is_sequence else known.sizes
        if found is None or len(found) > MAX_RANK or (proved and len(proved) != len(found)):
            found = None if proved is None else [None] * len(proved)
        if found is None:
            return None
        pairs = zip(proved or [None] * len(found), found, strict=True)
        return [self._bounded(size) if number is None else Size(number) for number, size in pairs]

    def _input(self, read: Callable[[ir.Value], Sizes | None], node: ir.Node, index: int) -> Sizes:
        value = node.inputs[index]
        if value is None or (sizes := read(value)) is None:
            raise LookupError
        return sizes

    def _numbers_of(self, node: ir.Node, index: int) -> list[int]:
        sizes = self._input(self.elements, node, index)
        if any(size.symbols for size in sizes):
            raise LookupError
        return [size.factor for size in sizes]

    def _all(self, read: Callable[[ir.Value], Sizes | None], node: ir.Node) -> list[Sizes]:
        return [self._input(read, node, index) for index in range(len(node.inputs))]

    # Shapes

    def _shape_of(self, node: ir.Node) -> Sequence[Size | None] | None:
        name, x = op_name(node), self._input(self.shape, node, 0)
        if name in _KEEP_SHAPE:
            return x
        if name in _BROADCAST:
            return self._broadcast(*self._all(self.shape, node))
        if name == "Expand":
            return self._broadcast(x, self._input(self.elements, node, 1))
        if name == "Transpose":
            return [x[axis] for axis in permutation(node, len(x))]
        if name == "Unsqueeze":
            sizes = list(x)
            for axis in self.new_axes(node, len(x)):
                sizes.insert(axis, ONE)
            return sizes
        if name == "Reshape":
            return _reshaped(node, x, self._input(self.elements, node, 1))
        if name == "Flatten":
            axis = node.attributes.get_int("axis", 1)
            return [product(x[:axis]), product(x[axis:])]
        if name == "Concat":
            joined: list[Size | None] = list(x)
            if len(node.inputs) > 1:
                joined[node.attributes.get_int("axis", 0)] = None
            return joined
        if name == "MatMul":
            y = self._input(self.shape, node, 1)
            return [*self._broadcast(x[:-2], y[:-2]), x[-2], y[-1]] if len(y) > 1 else None
        return [*x[:-1], None] if name == "com.microsoft.MatMulNBits" else None

    def new_axes(self, unsqueeze: ir.Node, rank: int) -> list[int]:
        """Returns the axes that an Unsqueeze adds to an input of this rank, in rising order."""
        axes = unsqueeze.attributes.get_ints("axes") or self._numbers_of(unsqueeze, 1)
        return sorted(axis % (rank + len(axes)) for axis in axes)

    def _broadcast(self, *shapes: Sizes) -> list[Size]:
        result = []
        for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=ONE):
            members = frozenset(m for size in sizes for m in self._members.get(size, [size]))
            members -= {ONE}
            if len(members) <= 1:
                result.append(next(iter(members), ONE))
            elif len(members) > _MAX_SYMBOLS:
                result.append(self._fresh())
            else:
                result.append(self._broadcasts.setdefault(members, self._fresh()))
                self._members[result[-1]] = members
        return result[::-1]

    # The elements of small integer tensors

    def _record_elements(self, node: ir.Node) -> None:
        shape = self.shape(node.outputs[0])
        if shape is not None and len(shape) <= 1 and not node.domain:
            found = self._elements_of(node)
            if found is not None and len(found) <= MAX_CONSTANT_ELEMENTS:
                self._elements[node.outputs[0]] = found

    def _elements_of(self, node: ir.Node) -> Sizes | None:
        name, attributes = node.op_type, node.attributes
        if name == "Shape":
            sizes = self._input(self.shape, node, 0)
            return sizes[attributes.get_int("start") : attributes.get_int("end")]
        x = self._input(self.elements, node, 0)
        if name in _KEEP_ELEMENTS or (
            name == "Cast" and attributes.get_int("to") == ir.DataType.INT64
        ):
            return x
        if name == "Concat":
            return [size for sizes in self._all(self.elements, node) for size in sizes]
        if name == "Gather":
            return [x[index] for index in self._numbers_of(node, 1)]
        if name == "Slice" and not any(node.inputs[4:]):
            (start,), (end,) = self._numbers_of(node, 1), self._numbers_of(node, 2)
            return x[start:end]
        if name == "ConstantOfShape":
            (count,), fill = self._numbers_of(node, 0), attributes.get_tensor("value")
            is_small = fill and fill.dtype == ir.DataType.INT64 and count <= MAX_CONSTANT_ELEMENTS
            return [Size(fill.numpy().item())] * count if fill and is_small else None
        if name in ("Add", "Equal", "Mul", "Where"):
            operands = self._all(self.elements, node)
            count = max(map(len, operands))
            spread = [list(sizes) * count if len(sizes) == 1 else sizes for sizes in operands]
            return [self._combined(name, *sizes) for sizes in zip(*spread, strict=True)]
        return None

    def _combined(self, name: str, a: Size, b: Size, otherwise: Size = ONE) -> Size:
        are_numbers, has_negative = not a.symbols and not b.symbols, min(a.factor, b.factor) < 0
        if name == "Where" and not a.symbols:
            return b if a.factor else otherwise
        if name == "Equal" and (are_numbers or has_negative):
            return Size(int(a == b))
        if name == "Mul" and are_numbers and abs(a.factor * b.factor) <= _MAX_FACTOR:
            return a * b
        if name in ("Add", "Mul") and not has_negative:
            return self._bounded(a * b if name == "Mul" else None)
        raise LookupError


def permutation(transpose: ir.Node, rank: int) -> Sequence[int]:
    order = transpose.attributes.get_ints("perm") or range(rank)[::-1]
    if sorted(order) != list(range(rank)):
        raise ValueError("it is no permutation")
    return order


def _reshaped(node: ir.Node, x: Sizes, target: Sizes) -> Sequence[Size | None]:
    copies = not node.attributes.get_int("allowzero")
    sizes = [x[axis] if copies and size == Size(0) else size for axis, size in enumerate(target)]
    rest = product(x).over(product(size for size in sizes if size != INFERRED))
    return [rest if size == INFERRED else size for size in sizes]

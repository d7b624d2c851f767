"""Building one graph, subgraph or function body."""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

# Names that glufuse, its functions or onnx_ir would choose themselves.
TEMPTING = ["x", "y", "gate", "value", "val_0", "val_1", "val_2", "restored_0", "returned", "in0"]
SUFFIXES = [".float32", ".input", ".widened", ".cast", ".gate_value_weights", "_2"]


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass
class Plan:
    """What all the scopes of a model share."""

    random: np.random.Generator
    dtype: str
    width: int
    opset: int
    has_functions: bool
    functions: list = field(default_factory=list)
    overrides: dict = field(default_factory=dict)  # initializers that the caller replaces
    quantizes: bool = False
    has_stale_sizes: bool = False
    precision: str | None = None

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]


class Scope:
    def __init__(self, plan, outer=None, is_function=False):
        self.plan, self.outer = plan, outer
        self.is_function = is_function or bool(outer and outer.is_function)
        self.nodes, self.initializers, self.value_info, self.outputs = [], [], [], []
        self.names, self.inner_names = [], set()
        self.depth = outer.depth + 1 if outer else 0
        self.dtype = outer.dtype if outer else plan.dtype  # that the current stage computes in

    @property
    def is_main(self):
        return self.outer is None and not self.is_function

    def visible(self):
        return [*self.names, *(self.outer.visible() if self.outer else [])]

    def name(self, wanted=None):
        """Sibling subgraphs and functions reuse each other's names."""
        taken = {*self.visible(), *self.inner_names}
        if wanted is None and self.plan.chance(0.3):
            derived = self.plan.pick(*self.names[-4:] or ["v"]) + self.plan.pick(*SUFFIXES)
            wanted = self.plan.pick(derived, self.plan.pick(*TEMPTING))
        number = len(self.names)
        while wanted is None or wanted in taken:
            wanted, number = f"v{number}", number + 1
        return self.claim(wanted)

    def claim(self, name):
        self.names.append(name)
        outer = self.outer
        while outer:
            outer.inner_names.add(name)
            outer = outer.outer
        return name

    def op(self, op_type, *inputs, outputs=1, **attributes):
        domain, _, op_type = op_type.rpartition(".")
        if op_type in ("Add", "Mul", "Max") and self.plan.chance():
            inputs = inputs[::-1]
        names = [self.name() for _ in range(outputs)]
        label = names[0] if self.plan.chance() else ""
        self.nodes.append(
            helper.make_node(op_type, inputs, names, label, domain=domain, **attributes)
        )
        return names[0] if outputs == 1 else names

    def constant(self, array):
        if self.is_function or self.plan.chance(0.3):
            return self.op("Constant", value=numpy_helper.from_array(np.asarray(array)))
        self.initializers.append(numpy_helper.from_array(np.asarray(array), self.name()))
        return self.initializers[-1].name

    def number(self, value):
        return self.constant(np.full(self.plan.pick((), (), (1,)), value, self.dtype))

    def scalar(self, value):
        return self.constant(np.asarray(value, self.dtype))

    def integers(self, *values):
        return self.constant(np.array(values, np.int64))

    def cast(self, x, dtype):
        return self.op("Cast", x, to=code(dtype))

    def with_axes(self, op_type, x, axes, **attributes):
        if self.plan.opset < 13:
            return self.op(op_type, x, axes=axes, **attributes)
        return self.op(op_type, x, self.integers(*axes), **attributes)

    def slice(self, x, start, end, axis, step=1):
        bounds = (self.integers(bound) for bound in (start, end, axis, step))
        return self.op("Slice", x, *bounds)

    def halve(self, x, axis):
        count = {"num_outputs": 2} if self.plan.opset >= 18 else {}
        return self.op("Split", x, outputs=2, axis=axis, **count)

    def rows(self, x):
        """How many there are, as a vector."""
        return self.op("Gather", self.op("Shape", x), self.integers(0))

    def as_rows(self, x):
        return self.op("Reshape", x, self.integers(-1, self.plan.width))

    def show(self, x, dtype=None):
        """Give a value another reader: the caller, where that can be."""
        if self.is_main and all(output.name != x for output in self.outputs):
            self.outputs.append(helper.make_tensor_value_info(x, code(dtype or self.dtype), None))
        else:
            self.op("Shape", x)

    def graph(self, inputs, outputs):
        return helper.make_graph(
            self.nodes, "graph", inputs, outputs, self.initializers, value_info=self.value_info
        )

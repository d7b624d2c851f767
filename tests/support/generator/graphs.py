"""Chains of stages, nested in control flow and functions, and the model around them."""

from dataclasses import dataclass

import numpy as np
import onnx
from families.activation import generator as activation
from families.attention import generator as attention
from families.convolution import generator as convolution
from families.experts import generator as experts
from families.linear_attention import generator as linear_attention
from families.projection import generator as projection
from families.reductions import generator as reductions
from onnx import helper

from support.generator import disguises, sites
from support.generator.scope import Plan, Scope, code

MAX_DEPTH = 2
FAMILIES = (activation, reductions, projection, attention, convolution, experts, linear_attention)
STAGES = [stage for family in FAMILIES for stage in family.STAGES]
BOOL, INT64 = onnx.TensorProto.BOOL, onnx.TensorProto.INT64


def rows_info(scope, name, declared=True):
    shape = scope.plan.pick(None, [None, scope.plan.width]) if declared else None
    return helper.make_tensor_value_info(name, code(scope.dtype), shape)


def chain(scope, x, length):
    plan = scope.plan
    for index in range(length):
        if scope.depth < MAX_DEPTH and plan.chance(0.3):
            x = plan.pick(branch, loop, scan, call, call, mapped)(scope, x)
            continue
        # ONNX Runtime computes nothing in bfloat16.
        own = scope.dtype
        if own == "bfloat16" or plan.chance(0.15):
            scope.dtype = "float32"
            x = scope.cast(x, "float32")
        if plan.chance(0.5):
            x = plan.pick(*disguises.STAGES)(scope, x)
        # Only an activation right between the Casts is a bfloat16 site.
        is_bare = own == "bfloat16" and plan.chance(0.25)
        x = (activation.swish if is_bare else plan.pick(*STAGES))(scope, x)
        if plan.chance(0.3):
            x = disguises.divided_by_rows(scope, x)
        # Products of products would grow without bound.
        if index % 2 or (not scope.is_main and index == length - 1):
            x = scope.op("Tanh", x)
        if scope.dtype != own:
            scope.dtype, x = own, scope.cast(x, own)
    return x


def inner_chain(scope, x):
    """Its result is made in this scope."""
    result = chain(scope, x, scope.plan.pick(1, 1, 2))
    return result if result != x and result in scope.names else scope.op("Identity", result)


def branch(scope, x):
    x = sites.again(scope, x)
    bodies = []
    for inner in (Scope(scope.plan, scope) for _ in range(2)):
        bodies.append(inner.graph([], [rows_info(inner, inner_chain(inner, x))]))
    is_many = scope.op("Greater", scope.rows(x), scope.integers(2))
    return scope.op("If", is_many, then_branch=bodies[0], else_branch=bodies[1])


def loop(scope, x):
    """It may stop early. Its body may hide an outer name, and read that value by another."""
    plan, alias, inner = scope.plan, scope.op("Identity", x), Scope(scope.plan, scope)
    turn, going = inner.name(), inner.name()
    carried = inner.claim(x) if plan.chance(0.4) else inner.name()
    result = inner_chain(inner, plan.pick(carried, carried, alias))
    again = inner.op("Less", turn, inner.constant(np.int64(plan.pick(0, 1, 5))))
    scalars = [
        helper.make_tensor_value_info(*pair, [])
        for pair in ((turn, INT64), (going, BOOL), (again, BOOL))
    ]
    stacked = helper.make_tensor_value_info(inner.op("Identity", turn), INT64, [])
    body = inner.graph(
        [*scalars[:2], rows_info(inner, carried)], [scalars[2], rows_info(inner, result), stacked]
    )
    start = scope.constant(np.int64(2)), scope.constant(np.array(True))
    result, turns = scope.op("Loop", *start, x, outputs=2, body=body)
    if scope.dtype == "bfloat16" or plan.chance():
        return result
    alpha = scope.cast(scope.rows(turns), scope.dtype)
    return scope.op("Mul", result, scope.op("Sigmoid", scope.op("Mul", result, alpha)))


def scan(scope, x):
    if scope.dtype == "bfloat16":
        return x
    inner = Scope(scope.plan, scope)
    row = inner.name()
    result = inner.op("Tanh", activation.gated(inner, row, inner.op("Neg", row)))
    # ONNX Runtime has to know the rank of the result: from a declaration, or else by inference.
    declared = scope.plan.pick([row], [result], [row, result], [row, result], [])
    ends = [
        helper.make_tensor_value_info(name, code(scope.dtype), [None] if name in declared else None)
        for name in (row, result)
    ]
    body = inner.graph(ends[:1], ends[1:])
    return scope.op("Scan", x, num_scan_inputs=1, body=body)


def mapped(scope, x):
    if scope.plan.opset < 17 or scope.dtype == "bfloat16" or not scope.is_main:
        return x
    inner = Scope(scope.plan, scope)
    element = inner.name()
    body = inner.graph(
        [rows_info(inner, element, False)],
        [rows_info(inner, activation.swish(inner, element), False)],
    )
    results = scope.op("SequenceMap", scope.op("SequenceConstruct", x, x), body=body)
    return scope.op("ConcatFromSequence", results, axis=0)


def call(scope, x):
    """A function with an attribute, that is called once or twice, and may return half a site."""
    plan = scope.plan
    if not plan.has_functions:
        return x
    inner = Scope(plan, is_function=True)
    inner.depth, inner.dtype = scope.depth + 1, scope.dtype
    argument = inner.name("x")
    result, is_half = inner_chain(inner, argument), scope.dtype != "bfloat16" and plan.chance()
    if is_half:
        alpha = inner.op("Constant")
        inner.nodes[-1].attribute.add(name="value", ref_attr_name="k", type="TENSOR")
        curve = inner.op("Sigmoid", inner.op("Mul", result, inner.cast(alpha, inner.dtype)))
    name, outputs = f"f{len(plan.functions)}", [result, curve] if is_half else [result]
    imports = [
        helper.make_opsetid(*pair)
        for pair in (("", plan.opset), ("com.microsoft", 1), ("local", 1))
    ]
    plan.functions.append(
        helper.make_function("local", name, [argument], outputs, inner.nodes, imports, ["k"])
    )
    for _ in range(plan.pick(1, 2)):
        number = onnx.numpy_helper.from_array(np.float32(plan.pick(1, 0.75)))
        results = scope.op(f"local.{name}", x, outputs=len(outputs), k=number)
        x = scope.op("Mul", *results) if is_half else results
    return x


@dataclass
class Generated:
    model: onnx.ModelProto
    plan: Plan
    spoiled_row: int

    def feeds(self, rows):
        random = np.random.default_rng(rows)
        x = random.standard_normal((rows, self.plan.width)).astype(self.plan.dtype)
        a, b = random.integers(-(2**15), 2**15, (2, rows, 9), np.int16)
        return {"rows": x, "a": a, "b": b, **self.plan.overrides}

    def spoiled(self, feeds, value):
        """With an outlier, or a value that is not finite, in one place."""
        x = feeds["rows"].copy()
        with np.errstate(over="ignore"):
            x[self.spoiled_row % len(x), -1] = value
        return feeds | {"rows": x}


def generate(seed):
    random = np.random.default_rng(seed)
    dtype = str(
        random.choice(["float32", "float16", "bfloat16", "float64"], p=[0.5, 0.3, 0.14, 0.06])
    )
    # Control flow takes bfloat16 from opset 16.
    opset = int(random.choice([*([] if dtype == "bfloat16" else [11, 12, 13]), 17, 18, 20, 21]))
    plan = Plan(random, dtype, int(random.choice([2, 6, 16, 34])), opset, random.random() < 0.7)
    plan.precision = "int16" if seed % 5 == 1 else None
    scope = Scope(plan)
    rows = plan.pick("N", "N", None, -1)
    shape = [rows, plan.pick(plan.width, plan.width, "M")]
    inputs = [helper.make_tensor_value_info(scope.claim("rows"), code(dtype), shape)]
    for name in "ab":
        inputs.append(helper.make_tensor_value_info(scope.claim(name), code("int16"), ["N", 9]))
    result = chain(scope, "rows", plan.pick(1, 2, 3, 4))
    scope.show(scope.op("Identity", result) if result == "rows" or plan.chance(0.2) else result)

    is_old = not plan.functions and not plan.overrides and plan.chance(0.1)
    is_old &= not any(a.HasField("g") for node in scope.nodes for a in node.attribute)
    for tensor in scope.initializers:
        if is_old or tensor.name in plan.overrides:
            inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    imports = {"ai.onnx" if not plan.functions and plan.chance(0.1) else "": opset}
    imports |= {"local": 1} if plan.functions else {}
    imports |= {"com.microsoft": 1} if plan.functions or plan.chance(0.7) else {}
    model = helper.make_model(
        scope.graph(inputs, scope.outputs),
        functions=plan.functions,
        opset_imports=[helper.make_opsetid(*pair) for pair in imports.items()],
        ir_version=3 if is_old else plan.pick(8, 10),
    )
    return Generated(model, plan, int(random.integers(100)))

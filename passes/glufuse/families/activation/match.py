"""Matches activations and GLUs. An elementwise product becomes a site if:

1. two of its factors, or one op, form an activation, with constants right for the type;
2. at most one other factor remains, and the scalars multiply to exactly 1;
3. the gate, the value and the result have one type, and a kernel takes it;
4. no constant raises the rank, and gate and value are not known to differ in shape;
5. nothing else reads an intermediate result.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator

import onnx_ir as ir

from glufuse.families.activation import spellings, table
from glufuse.families.activation.halves import find_halves, halves_of_last_axis
from glufuse.families.activation.site import ActivationSite, Halves
from glufuse.families.activation.spellings import FoundActivation
from glufuse.graph import ops
from glufuse.graph.algebra import Algebra, Term
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.patterns import clamp
from glufuse.graph.refusals import Code, Refusal, Refused
from glufuse.weights.affine import min_rank

ROOTS = (
    "Mul",
    "Div",
    "Cast",
    "CastLike",
    *spellings.ACTIVATION_OPS,
    *spellings.GLU_OPS,
    *spellings.UNGATED_OPS,
)
_MAX_FACTORS = 12
# The kernel multiplies alpha by log2(e), in float32.
_MAX_ALPHA = 1e38


def match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[ActivationSite | Refusal]:
    """Yields a refusal for each near miss that ends at `root`, and stops at the first site."""
    output = root.outputs[0]
    dtype = facts.dtype(output)
    # Other sites read past a no-op Cast, so none may be a site's output.
    if facts.through_casts(output) is not output or (dtype and not dtype.is_floating_point()):
        return
    algebra = Algebra(facts, dtype if dtype in ops.FLOAT_TYPES else ops.FLOAT32)
    if rule := spellings.GLU_OPS.get(op_name(root)):
        whole = rule(facts, root)
        if whole and whole.function.kind not in skip:
            yield _whole_glu(algebra, whole, root)
        return
    for product in algebra.products(output):
        for result in _match_product(algebra, product, skip):
            yield result
            if isinstance(result, ActivationSite):
                return
    rule = spellings.UNGATED_OPS.get(op_name(root))
    if rule and (ungated := rule(facts, root)):
        # Such an activation has no fused op of its own, so a refusal is not worth reporting.
        with contextlib.suppress(Refused):
            yield _make_site(algebra, ungated, None, output)


def lone_activations(facts: Facts, skip: Collection[str]) -> dict[ir.Value, ActivationSite]:
    """Returns the ungated activations that another family's node could apply, keyed by input."""
    found: dict[ir.Value, ActivationSite] = {}
    for node in facts.nodes:
        if op_name(node) not in ROOTS or not node.outputs:
            continue
        with contextlib.suppress(Refused):  # raised if the node lacks an input
            for site in match(facts, node, skip):
                if isinstance(site, ActivationSite) and not (site.has_value or site.prepares_gate):
                    # A later one may contain an earlier one, as a Swish does its Sigmoid.
                    found[site.inputs[0]] = site
    return found


def _match_product(
    algebra: Algebra, product: Term, skip: Collection[str]
) -> Iterator[ActivationSite | Refusal]:
    factors = product.factors()
    if len(factors) > _MAX_FACTORS:
        return
    for factor in factors:
        try:
            activation = spellings.find_activation(algebra, factor, factors)
        except Refused as refusal:
            curve = spellings.read_curve(algebra, factor)
            is_gelu = curve is not None and curve.node.op_type in ("Erf", "Tanh")
            if curve and (kind := "GeGLU" if is_gelu else "Swish") not in skip:
                yield refusal.at(kind, curve.node.outputs[0])
            continue
        if activation is not None:
            yield from _match_other_factors(algebra, activation, product, skip)


def _whole_glu(
    algebra: Algebra, activation: FoundActivation, node: ir.Node
) -> ActivationSite | Refusal:
    output = node.outputs[0]
    if op_name(node) != "com.microsoft.SwiGLU" or optional(node, 1):
        return _site_or_refusal(algebra, activation, operands(node, 2)[1], output)
    try:
        site = _make_site(algebra, activation, activation.x, output)
        halves = halves_of_last_axis(algebra.facts, site.inputs[0])
    except Refused as refusal:
        return refusal.at("SwiGLU", output)
    return _packed(site, site.inputs[0], halves)


def _match_other_factors(
    algebra: Algebra, activation: FoundActivation, product: Term, skip: Collection[str]
) -> Iterator[ActivationSite | Refusal]:
    """Yields the site or refusal that an activation makes with the product's other factors.

    Those factors are first tried as one subtree, and then one by one.
    """
    own = list(activation.factors)
    result: ActivationSite | Refusal | None = None
    for tree in (product.isolate(own), product):
        rest = [factor for factor in tree.factors() if factor not in own]
        kind = activation.function.kind_of(has_value=bool(rest))
        if kind in skip:
            return
        if len(rest) > 1 or any(factor.inverted for factor in rest):
            continue
        scale = tree.total_scale() * activation.scale
        if scale == 1:
            result = _site_or_refusal(
                algebra, activation, rest[0].value if rest else None, product.value
            )
        else:
            result = Refusal(kind, own[0].value, Code.NEAR_MISS, f"it is multiplied by {scale:.7g}")
        # A GELU or ReLU without a value has no fused op, so its refusal is not worth reporting.
        if isinstance(result, Refusal) and not rest and kind != "Swish":
            return
        if scale == 1:
            break
    if result:
        yield result


def _site_or_refusal(
    algebra: Algebra, activation: FoundActivation, value: ir.Value | None, output: ir.Value
) -> ActivationSite | Refusal:
    try:
        site = _make_site(algebra, activation, value, output)
    except Refused as refusal:
        anchor = activation.factors[0].value if activation.factors else output
        return refusal.at(activation.function.kind_of(has_value=value is not None), anchor)
    return site if value is None else _with_halves(algebra, _with_clamps(algebra, site))


def _make_site(
    algebra: Algebra, activation: FoundActivation, value: ir.Value | None, output: ir.Value
) -> ActivationSite:
    facts = algebra.facts
    inputs = tuple(algebra.source(operand) for operand in (activation.x, value) if operand)
    alpha = activation.parameters.get("alpha", 1)
    if not abs(alpha) <= _MAX_ALPHA or any(map(math.isnan, activation.parameters.values())):
        raise Refused(Code.NEAR_MISS, "its alpha or its limits are out of range")
    if any(facts.scalar(operand) is not None for operand in inputs):
        raise Refused(Code.INCOMPLETE, "its gate or its value is one constant number")
    site = ActivationSite(
        activation.function,
        activation.parameters,
        inputs,
        output,
        algebra.dtype,
        activation.bias and algebra.source(activation.bias),
        activation.x_scale,
    )
    for operand in (*site.operands, output):
        if (dtype := facts.dtype(operand)) != algebra.dtype:
            if dtype is None:
                raise Refused(Code.TYPE, f"the type of '{operand.name}' is unknown")
            mixed = dtype in ops.FLOAT_TYPES
            raise Refused(
                Code.TYPE,
                "its types differ" if mixed else f"no kernel takes {ops.type_name(dtype)}",
            )
    if value is not None and facts.one_broadcasts(*inputs):
        raise Refused(Code.SHAPE, "the gate and the value do not have one shape")
    _require_legal(facts, site)
    return site


def _require_legal(facts: Facts, site: ActivationSite) -> None:
    rank = max(min_rank(facts, operand) for operand in site.inputs)
    for node in facts.between(site.operands, site.output):
        is_clipped_relu = op_name(node) == "Clip" and site.function is table.RELU
        if is_clipped_relu and clamp(facts, node.outputs[0])[2] != math.inf:
            raise Refused(
                Code.NEAR_MISS, "its Clip turns infinity into the largest number, as Relu does not"
            )
        for operand in facts.data_inputs(node):
            constant = None if operand in site.operands else facts.constant(operand)
            if constant is not None and constant.ndim > rank:
                raise Refused(
                    Code.SHAPE, f"the constant '{operand.name}' may raise the result's rank"
                )
    facts.require_exclusive(site)


def _unclamped(facts: Facts, value: ir.Value) -> tuple[ir.Value, float, float]:
    """Returns the input, min and max of one Clip, or of a Min and a Max in either order."""
    x, low, high = clamp(facts, facts.through_casts(value))
    inner, inner_low, inner_high = clamp(facts, facts.through_casts(x))
    both = max(low, inner_low), min(high, inner_high)
    if both[0] <= both[1]:
        return facts.through_casts(inner), *both
    return facts.through_casts(x), low, high


def _unshifted(facts: Facts, value: ir.Value) -> tuple[ir.Value, float]:
    node = value.producer()
    if node is not None and op_name(node) == "Add":
        a, b = operands(node, 2)
        for x, other in ((a, b), (b, a)):
            if (offset := facts.scalar(other)) is not None and math.isfinite(offset):
                return x, offset
    return value, 0.0


def _with_clamps(algebra: Algebra, site: ActivationSite) -> ActivationSite:
    """Extends a SwiGLU to gpt-oss's swish(min(gate, limit)) * (clip(value) + offset) if it can."""
    if site.function is not table.SWISH or site.prepares_gate or site.parameters["alpha"] <= 0:
        return site
    facts = algebra.facts
    gate, gate_min, gate_max = _unclamped(facts, site.inputs[0])
    value, offset = _unshifted(facts, site.inputs[1])
    value, value_min, value_max = _unclamped(facts, value)
    if gate_min > -ops.FLOAT32_MAX or gate_max >= ops.FLOAT32_MAX:
        return site
    # A Clip with an absent limit clamps to the largest number of the type that ONNX Runtime runs it
    # in, so its result depends on that type.
    if ops.FLOAT32_MAX in (-value_min, value_max):
        return site
    limits = {"gate_max": gate_max, "value_min": value_min, "value_max": value_max}
    parameters = {**site.parameters, **limits, "value_offset": offset}
    clamped = dataclasses.replace(
        site, function=table.CLAMPED_SWISH, inputs=(gate, value), parameters=parameters
    )
    try:
        _require_legal(facts, clamped)
    except Refused:
        return site
    return clamped


def _with_halves(algebra: Algebra, site: ActivationSite) -> ActivationSite:
    """Reads gate and value in place, if they are halves of one tensor and have no other reader."""
    found = None if site.prepares_gate else find_halves(algebra.facts, *site.inputs)
    if found is None:
        return site
    packed = _packed(site, *found)
    try:
        algebra.facts.require_exclusive(packed)
    except Refused:
        return site
    return packed


def _packed(site: ActivationSite, whole: ir.Value, halves: Halves) -> ActivationSite:
    return dataclasses.replace(site, inputs=(whole,), halves=halves)

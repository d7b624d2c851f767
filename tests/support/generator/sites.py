"""Pieces that the stages of every family are built from."""

import numpy as np

END = 2**63 - 1


def doubtful(scope, value):
    """A constant that is mostly right; else a near miss, or one that the caller replaces."""
    plan = scope.plan
    if plan.chance(0.04):
        return scope.number(value * plan.pick(1.25, 0.75, -1) or 0.5)
    name = scope.number(value)
    is_initializer = scope.is_main and scope.initializers and scope.initializers[-1].name == name
    if is_initializer and plan.chance(0.04):
        plan.overrides[name] = np.full(scope.initializers[-1].dims, value / 2 + 0.25, scope.dtype)
    return name


def leaky(scope, value):
    if scope.plan.chance(0.04):
        scope.show(value)
    return value


def again(scope, x):
    """The same value, perhaps by another name."""
    choice = scope.plan.pick("same", "same", "same", "Identity", "Cast")
    if choice == "same":
        return x
    return scope.op("Identity", x) if choice == "Identity" else scope.cast(x, scope.dtype)


def product(scope, *factors):
    factors = [factors[n] for n in scope.plan.random.permutation(len(factors))]
    while len(factors) > 1:
        at = scope.plan.random.integers(len(factors) - 1)
        factors[at : at + 2] = [scope.op("Mul", *factors[at : at + 2])]
    return factors[0]

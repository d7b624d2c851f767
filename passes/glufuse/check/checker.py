"""Compares a site's kernel, its fallback and its original nodes with a float64 reference.

All three run in float32 whatever the site's type, since 16-bit rounding would hide small mistakes
and underflow would hide any. A 16-bit node is then also run in its own type.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from glufuse.check import samples, standard_ops
from glufuse.check.estimates import MARGIN, Estimate
from glufuse.check.probes import make_probe
from glufuse.check.reference import evaluate
from glufuse.check.runners import Runners
from glufuse.errors import GlufuseError, first_line
from glufuse.fusion.family import Families, ReferenceRule
from glufuse.fusion.naming import body_of
from glufuse.fusion.probe import Probe
from glufuse.fusion.replacement import Replacement
from glufuse.graph import ops
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array

# An error ratio is a result's largest error, as a multiple of the estimated rounding error. Where
# rounding errors line up, any float32 arithmetic has a ratio above 1. The fused node's ratio may
# then be this many times the original's, provided that the original's is at most _MAX_ERROR_RATIO.
_MAX_TIMES_ORIGINAL = 4
_MAX_ERROR_RATIO = 25
_CHUNK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # why the site failed, or None if it passed
    error: float = 0.0  # the kernel's largest error, relative to the largest result
    rounding_error: float | None = None  # how far rounding the weights moved the results
    largest: float = 0.0  # the largest magnitude among the results
    activation_error: float | None = None  # how far rounding the activations moved the results


class _Failed(Exception):
    """The site failed the check. The message becomes `Verdict.fault`."""


class _Inconclusive(_Failed):
    """The original nodes gave no result that the fused node could be compared with."""


class Checker:
    def __init__(self, facts: Facts, families: Families) -> None:
        self._facts, self._families, self._runners = facts, families, Runners(facts.model)
        self._verdicts: dict[object, Verdict] = {}
        self._checked_signatures: set[object] = set()

    @property
    def count(self) -> int:
        """The number of distinct sites that have passed."""
        return sum(verdict.fault is None for verdict in self._verdicts.values())

    def judge(self, replacement: Replacement) -> Verdict:
        identity: object = replacement.site
        try:
            probe = make_probe(self._facts, replacement.site)
            site, spec, probe = replacement.site.shortened(replacement.spec, probe)
            replacement = dataclasses.replace(replacement, site=site, spec=spec)
            shape = replacement.site.sample_shape(self._facts)
            body = body_of(replacement.function(self._facts.model))
            signature = (_signature(replacement, probe, shape), body)
            identity = (signature, *(constant.identity for constant in probe.constants))
            if identity not in self._verdicts:
                # A fallback only rearranges a site's weights, so it is run for just one site of
                # each signature.
                is_new = not replacement.spec.weights or signature not in self._checked_signatures
                self._verdicts[identity] = self._try(replacement, probe, shape, is_new)
                self._checked_signatures.add(signature)
        except (GlufuseError, MemoryError, OSError):
            raise
        except _Failed as failure:
            self._verdicts[identity] = Verdict(str(failure))
        except Exception as error:  # ONNX Runtime's errors share no base class
            self._verdicts[identity] = Verdict(f"it cannot be checked: {first_line(error)}")
        return self._verdicts[identity]

    def _try(
        self, replacement: Replacement, probe: Probe, shape: tuple[int, ...], with_fallback: bool
    ) -> Verdict:
        strips = []
        for site, spec, narrow in replacement.site.strips(replacement.spec, probe):
            strips.append((dataclasses.replace(replacement, site=site, spec=spec), narrow))
        verdicts = self._try_strips(strips, shape, with_fallback)
        if strips and len(verdicts) == len(strips):
            return _join(verdicts)
        return self._trial(replacement, probe, shape).run(with_fallback=with_fallback)

    def _trial(self, replacement: Replacement, probe: Probe, shape: tuple[int, ...]) -> _Trial:
        rules = {**standard_ops.RULES, **self._families.of_kind(replacement.site.kind).reference}
        return _Trial(self._runners, rules, replacement, probe, shape)

    def _try_strips(
        self, strips: list[tuple[Replacement, Probe]], shape: tuple[int, ...], with_fallback: bool
    ) -> list[Verdict]:
        """Returns the verdicts of the conclusive strips.

        A strip is inconclusive if, for example, all of its results are masked.
        """
        verdicts = []
        for index, strip in enumerate(strips):
            # The fallback runs on the first strip, which has many panels to put in order, and on
            # the last, which has the ragged edge.
            runs_fallback = with_fallback and index in (0, len(strips) - 1)
            trial = self._trial(*strip, shape)
            with contextlib.suppress(_Inconclusive):
                verdicts.append(trial.run(with_fallback=runs_fallback))
        return verdicts


def _join(verdicts: list[Verdict]) -> Verdict:
    """Combines the verdicts of a site's strips into one for the whole site."""
    largest = max(verdict.largest for verdict in verdicts)

    def worst(read: Callable[[Verdict], float | None]) -> float | None:
        errors = []
        for verdict in verdicts:
            if (error := read(verdict)) is not None:
                errors.append(error * verdict.largest / largest if largest else 0.0)
        return max(errors, default=None)

    return Verdict(
        error=worst(lambda verdict: verdict.error) or 0.0,
        rounding_error=worst(lambda verdict: verdict.rounding_error),
        largest=largest,
        activation_error=worst(lambda verdict: verdict.activation_error),
    )


def _signature(replacement: Replacement, probe: Probe, shape: tuple[int, ...]) -> object:
    """Returns a key that is equal for sites that differ only in the values of their constants."""
    site = replacement.site
    attributes = [
        (name, value if isinstance(value, int | float | str | tuple) else value.tobytes())
        for name, value in replacement.attributes.items()
    ]
    weights = [(tensor.dtype, tensor.shape.numpy()) for tensor in replacement.spec.weights.values()]
    order = [probe.operands.index(v) if v in probe.operands else None for v in site.operands]
    fused = (replacement.op, site.dtype, site.check_key, *attributes, *weights, *order)
    return fused, probe.steps, probe.results, shape


@dataclass(frozen=True)
class _Case:
    inputs: list[Array]  # the probe's operands
    operands: list[Array]  # the fused node's operands
    exact: Estimate  # the reference result, with activations quantized as the kernel may
    unquantized: Estimate


@dataclass(frozen=True)
class _Error:
    relative: float  # the largest error, divided by the largest result
    largest_result: float


class _Trial:
    """Runs the check on one site.

    Its original weights and its packed weights are never in memory at the same time.
    """

    def __init__(
        self,
        runners: Runners,
        rules: Mapping[str, ReferenceRule],
        replacement: Replacement,
        probe: Probe,
        shape: tuple[int, ...],
    ) -> None:
        self._runners, self._replacement, self._probe = runners, replacement, probe
        self._site = replacement.site
        self._evaluate = functools.partial(evaluate, rules, probe.steps)
        self._inputs = list(samples.draw(self._site, probe, shape))

    def run(self, *, with_fallback: bool) -> Verdict:
        if not self._site.dtype.is_floating_point():
            return self._run_integers()
        constants = self._read_constants(rounded=True)
        cases = [self._case(inputs, constants, with_fallback) for inputs in self._inputs]
        if not any(np.isfinite(case.exact.noise).any() for case in cases):
            raise _Inconclusive("the original gives no finite result to compare with")
        if infinite := self._site.with_infinities(self._inputs[0]):
            self._try_infinities(infinite, constants)
        del constants

        ratios, errors = self._run_fused(cases, with_fallback)
        if with_fallback or max(ratios.values()) > 1:
            allowed = max(1, _MAX_TIMES_ORIGINAL * self._error_ratio_of_original())
            for subject, ratio in ratios.items():
                if not ratio <= allowed:
                    raise _Failed(_too_far(subject, ratio))
        error = max(each.relative for each in errors)
        rounding_error = error if self._site.is_approximate else self._rounding_error(cases[0])
        activation_error = None
        if self._site.rounds_more:
            case = cases[0]
            activation_error = _error(case.exact.value, case.unquantized, ops.FLOAT32).relative
        return Verdict(None, error, rounding_error, errors[0].largest_result, activation_error)

    def _read_constants(self, *, rounded: bool) -> list[Array]:
        types = self._replacement.spec.rounded if rounded else {}
        arrays = []
        for constant in self._probe.constants:
            array, dtype = constant.read(), types.get(constant.source)
            arrays.append(array.astype(dtype.numpy()) if dtype else array)
        return arrays

    def _case(self, inputs: list[Array], constants: list[Array], with_fallback: bool) -> _Case:
        probe = self._probe
        compute = functools.partial(self._evaluate, [*inputs, *constants])
        rounds_rows = any(matrix.row_group for matrix in self._site.matrices)
        exact = unquantized = compute(probe.results, quantize=rounds_rows)
        if rounds_rows and (with_fallback or self._site.rounds_more):
            unquantized = compute(probe.results)
        given = dict(zip(probe.operands, inputs, strict=True))
        if probe.derived is not None:
            with np.errstate(over="ignore"):
                (derived,) = set(self._site.operands) - given.keys()
                given[derived] = compute([probe.derived]).value.astype(np.float32)
        return _Case(inputs, [given[value] for value in self._site.operands], exact, unquantized)

    def _in_type(self, dtype: ir.DataType) -> Replacement:
        return dataclasses.replace(self._replacement, output_type=dtype)

    def _typed_nodes(self) -> list[tuple[Replacement, ir.DataType]]:
        """Returns the nodes to run: one in float32, and one in the model's type if that differs."""
        if self._site.dtype == ops.FLOAT32 or self._replacement.is_widened:
            return [(self._replacement, ops.FLOAT32)]
        wide = (self._in_type(ops.FLOAT32), ops.FLOAT32)
        # An operand that is derived from the gate would have to be rounded to 16 bits.
        if self._probe.derived is not None:
            return [wide]
        return [wide, (self._replacement, self._site.dtype)]

    def _try_infinities(self, inputs: list[Array], constants: list[Array]) -> None:
        case = self._case(inputs, constants, False)
        actual = self._runners.kernel(self._in_type(ops.FLOAT32), case.operands, [])
        is_finite = np.abs(case.exact.value) < ops.FLOAT32_MAX / 2
        if actual.shape != is_finite.shape or not np.isfinite(actual[is_finite]).all():
            raise _Failed("at an infinite gate the original is finite, and its kernel is not")

    def _run_fused(
        self, cases: list[_Case], with_fallback: bool
    ) -> tuple[dict[str, float], list[_Error]]:
        """Returns the error ratios of the kernel and the fallback, and each kernel run's error."""
        weights = [tensor.numpy() for tensor in self._replacement.spec.weights.values()]
        ratios, errors = {"its kernel": 0.0, "its fallback": 0.0}, []

        def note(subject: str, actual: Array, exact: Estimate, dtype: ir.DataType) -> None:
            ratios[subject] = max(ratios[subject], _error_ratio(actual, exact, dtype))

        for case, (replacement, dtype) in itertools.product(cases, self._typed_nodes()):
            operands = [
                samples.in_type(array, self._site.dtype if value in self._site.unwidened else dtype)
                for value, array in zip(self._site.operands, case.operands, strict=True)
            ]
            actual = self._runners.kernel(replacement, operands, weights)
            note("its kernel", actual, case.exact, dtype)
            errors.append(_error(actual, case.exact, dtype))
            if self._site.HAS_ROWS and operands[0].ndim > 1:
                actual = self._runners.kernel(replacement, list(map(_first_row, operands)), weights)
                note("its kernel", actual, case.exact.moved(_first_row), dtype)
            if with_fallback:
                actual = self._runners.fallback(replacement, operands, weights)
                note("its fallback", actual, case.unquantized, dtype)
        return ratios, errors

    def _error_ratio_of_original(self) -> float:
        if not self._site.original_runs:
            return 0
        constants, worst = self._read_constants(rounded=True), 0.0
        for inputs in self._inputs:
            actual = self._runners.original(self._probe, [*inputs, *constants])
            if actual is not None:
                exact = self._evaluate([*inputs, *constants], self._probe.results)
                worst = max(worst, _error_ratio(actual, exact, ops.FLOAT32))
        if not worst <= _MAX_ERROR_RATIO:
            raise _Inconclusive(_too_far("the original itself", worst))
        return worst

    def _rounding_error(self, case: _Case) -> float | None:
        if not self._replacement.spec.rounded:
            return None
        before = self._case(case.inputs, self._read_constants(rounded=False), False).exact
        return _error(case.exact.value, before, ops.FLOAT32).relative

    def _run_integers(self) -> Verdict:
        """Requires the kernel and the fallback to equal the original nodes exactly.

        The original is the reference, because an overflowing sum depends on ONNX Runtime's version.
        """
        constants = self._read_constants(rounded=False)
        runners: dict[str, Callable[[Replacement, Sequence[Array], Sequence[Array]], Array]]
        runners = {"its kernel": self._runners.kernel, "its fallback": self._runners.fallback}
        for inputs in self._inputs:
            expected = self._runners.original(self._probe, [*inputs, *constants])
            if expected is None:
                raise _Failed("ONNX Runtime cannot run the original")
            given = dict(zip(self._probe.operands, inputs, strict=True))
            for subject, run in runners.items():
                actual = run(self._replacement, [given[v] for v in self._site.operands], [])
                if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
                    raise _Failed(f"{subject} differs from the original")
        return Verdict()


def _first_row(rows: Array) -> Array:
    return rows[..., :1, :]


def _too_far(subject: str, ratio: float) -> str:
    if math.isinf(ratio):
        return f"{subject} differs from the exact result in shape or in being finite"
    return f"{subject} differs from the exact result by {ratio:.3g} times what rounding explains"


def _differences(
    actual: Array, exact: Estimate, dtype: ir.DataType
) -> Iterator[tuple[Array, Array, Array]]:
    """Yields the errors, tolerances and magnitudes of the results, one chunk at a time.

    Results that may overflow `dtype` are left out.
    """
    limits = ml_dtypes.finfo(dtype.numpy())
    arrays = [np.ravel(x) for x in np.broadcast_arrays(actual, exact.value, exact.noise)]
    for start in range(0, actual.size, _CHUNK_ELEMENTS):
        computed, expected, noise = (array[start : start + _CHUNK_ELEMENTS] for array in arrays)
        magnitudes = np.abs(expected)
        with np.errstate(all="ignore"):
            rounding = float(limits.eps) * magnitudes + float(limits.smallest_subnormal)
            tolerances = MARGIN * noise + rounding
            fits = magnitudes + tolerances < float(limits.max)
            errors = np.abs(computed.astype(np.float64) - expected)
        yield (
            np.nan_to_num(errors[fits], nan=np.inf, posinf=np.inf),
            tolerances[fits],
            magnitudes[fits],
        )


def _error_ratio(actual: Array, exact: Estimate, dtype: ir.DataType) -> float:
    """Returns the largest error, with each error measured as a multiple of its tolerance."""
    if actual.shape != exact.value.shape:
        return math.inf
    worst = 0.0
    for errors, tolerances, _ in _differences(actual, exact, dtype):
        worst = (errors / tolerances).max(initial=worst)
    return float(worst)


def _error(actual: Array, exact: Estimate, dtype: ir.DataType) -> _Error:
    if actual.shape != exact.value.shape:
        return _Error(math.inf, 0.0)
    worst = largest = 0.0
    for errors, _, magnitudes in _differences(actual, exact, dtype):
        worst, largest = errors.max(initial=worst), magnitudes.max(initial=largest)
    return _Error(float(worst / largest) if largest else 0.0, float(largest))

"""The check before saving: each fused node against the subgraph that it replaces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from glufuse import ops
from glufuse.errors import GlufuseError, first_line
from glufuse.match.constants import stored_tensor
from glufuse.match.facts import Facts
from glufuse.match.sites import Array, Site
from glufuse.report import Progress
from glufuse.rewrite.nodes import Replacement, computes_in_integers
from glufuse.runtime import library, probes
from glufuse.runtime.microsoft_ops import REFERENCE_OPS

# Relative to the largest result. The original may round after every node; the fused node once.
_TOLERANCES = {ops.FLOAT32: 2e-5, ops.FLOAT16: 1e-2, ops.BFLOAT16: 5e-2}
# The original runs on unquantized activations, so this is the error of quantizing them twice.
_INTEGER_TOLERANCE = 5e-2
# Inputs shrink until the original's own results are finite.
_SCALES = (1.0, 1 / 32, 1 / 1024)
_FLOAT_INPUTS_OF_MATMULNBITS = (0, 2, 5)

Runner = Callable[[Sequence[Array]], Array]


@dataclass
class Verdict:
    checks: int = 0
    worst_error: float = 0.0
    rounding_error: float | None = None


def check(facts: Facts, replacements: Sequence[Replacement], progress: Progress) -> Verdict:
    verdict = Verdict()
    runners: dict[tuple[bytes, bytes], tuple[Runner, Runner]] = {}
    seen: set[object] = set()
    for done, replacement in enumerate(replacements):
        progress("Checking", done, len(replacements))
        site = replacement.site
        probe, shapes = probes.make_probe(facts, replacement), probes.shapes_for(facts, site)
        models = (probe.original, probe.fused)
        identity = (models, *shapes, *probe.weights)
        if identity in seen:
            continue
        seen.add(identity)
        try:
            if models not in runners:
                runners[models] = _original_runner(probe.original), _ort_runner(probe.fused, True)
            error, rounding = _compare(replacement, probe, shapes, *runners[models])
        except Exception as failure:  # ONNX Runtime's errors share no base class
            raise GlufuseError(
                f"cannot check the {site.kind} at '{site.output.name}': {first_line(failure)}"
            ) from failure
        if not error <= _tolerance(site):
            raise GlufuseError(
                f"the fused {site.kind} at '{site.output.name}' differs from the original by "
                f"{error:.3g} (the limit is {_tolerance(site):.3g}); nothing was written"
            )
        verdict.checks += 1
        verdict.worst_error = max(verdict.worst_error, error)
        if rounding is not None:
            verdict.rounding_error = max(verdict.rounding_error or 0.0, rounding)
    return verdict


def _tolerance(site: Site) -> float:
    if site.kind == "CumSum" and site.dtype == ops.BFLOAT16:
        return 0.25  # the reference evaluator accumulates in bfloat16
    return _INTEGER_TOLERANCE if computes_in_integers(site) else _TOLERANCES.get(site.dtype, 0.0)


def _compare(
    replacement: Replacement,
    probe: probes.Probe,
    shapes: Sequence[tuple[int, ...]],
    original: Runner,
    fused: Runner,
) -> tuple[float, float | None]:
    """The fused node's error; and, if weights were rounded, how far that moved the original."""
    weights = [tensor.numpy() for value in probe.weights if (tensor := stored_tensor(value))]
    for scale in _SCALES:
        cases = list(probes.draw_inputs(replacement.site, shapes, scale))
        expected = [original([*case, *weights]) for case in cases]
        if all(np.isfinite(result).all() for result in expected):
            break
    rounding = None
    if replacement.packed and (rounded := replacement.packed.rounded):
        for index, value in enumerate(probe.weights):
            if value in rounded:
                exact = weights[index]
                weights[index] = exact.astype(rounded[value].numpy()).astype(exact.dtype)
        unrounded, expected = expected, [original([*case, *weights]) for case in cases]
        rounding = max(map(relative_error, expected, unrounded))
    del weights
    packed = [tensor.numpy() for tensor in replacement.weights.values()]
    actual = [fused([*case, *packed]) for case in cases]
    return max(map(relative_error, actual, expected)), rounding


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest finite expected value."""
    if actual.shape != expected.shape:
        return float("inf")
    differs = (actual != expected) & ((actual == actual) | (expected == expected))
    if not differs.any():
        return 0.0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(all="ignore"):
        error = float(np.abs(actual - expected)[differs].max() / largest)
    # Integers beyond 2^53 can differ and still be one float.
    return float("inf") if np.isnan(error) else max(error, float(np.finfo(np.float64).eps))


def _feeds(arrays: Sequence[Array]) -> dict[str, Array]:
    return {f"in{index}": array for index, array in enumerate(arrays)}


def _ort_runner(model: bytes, plugin: bool) -> Runner:
    options = library.session_options(plugin=plugin)
    options.enable_cpu_mem_arena = False  # which would keep a block's worth of memory
    session = library.open_session(model, options)
    return lambda arrays: np.asarray(library.run(session, _feeds(arrays))[0])


def _widen_four_bit_products(graph: onnx.GraphProto) -> None:
    """ONNX Runtime 1.20 gets a float16 MatMulNBits wrong if its scales are not constants."""
    dtype, nodes = graph.input[0].type.tensor_type.elem_type, list(graph.node)
    if dtype != ops.FLOAT16:
        return
    del graph.node[:]
    for node in nodes:
        if node.op_type != "MatMulNBits":
            graph.node.append(node)
            continue
        result = node.output[0]
        for index, name in enumerate(node.input):
            if name and index in _FLOAT_INPUTS_OF_MATMULNBITS:
                node.input[index] = f"{result}.{index}"
                graph.node.append(make_node("Cast", [name], [node.input[index]], to=ops.FLOAT32))
        node.output[0] = f"{result}.wide"
        graph.node.extend([node, make_node("Cast", node.output, [result], to=dtype)])


def _original_runner(model: bytes) -> Runner:
    proto = onnx.load_from_string(model)
    _widen_four_bit_products(proto.graph)
    standard = next(entry for entry in proto.opset_import if entry.domain == "")
    opset, standard.version = standard.version, library.loadable_opset(standard.version)
    try:
        return _ort_runner(proto.SerializeToString(), False)
    except Exception:  # it has no kernel for one of the nodes
        standard.version = opset
    reference = ReferenceEvaluator(proto, new_ops=REFERENCE_OPS)

    def run(arrays: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(next(iter(reference.run(None, _feeds(arrays)))))

    return run

"""The pass on a model in memory, and its report."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Unpack

import onnx_ir as ir

from glufuse.errors import OptionError, reading_a_model
from glufuse.families import FAMILIES
from glufuse.fusion import coverage, functions, last_logits, records
from glufuse.fusion.float16 import library_hazard
from glufuse.fusion.left_alone import LeftAloneList
from glufuse.fusion.options import SELECTION, Options
from glufuse.fusion.restoring import restore_model
from glufuse.fusion.row_selection import move_selections
from glufuse.graph import ops, versions
from glufuse.graph.editing import count_nodes, holds_fused_nodes, op_name
from glufuse.graph.facts import DEQUANTIZERS, optional
from glufuse.graph.refusals import SKIPPED, Code, Refused
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.graph.shapes.inference import dimension_names
from glufuse.library import load_warnings
from glufuse.options import Keywords, parse_options
from glufuse.progress import Progress, silent
from glufuse.report import NEEDS_NO_LIBRARY, REGISTER, Report, text
from glufuse.rounds import Rounds
from glufuse.unpadding import rewrite as unpadding

# With less than this share of its weights' bytes left, a model gains even if it is no faster.
_WORTHWHILE_SIZE = 0.9
CANNOT_UNPAD = "cannot skip padding"
_UNPAD_ADVICE = (
    "For padded batches, --unpad does no work for the padding, whose results then become zeros."
)
NO_DECODER = (
    "only a decoder can keep its last logits: a model with the input input_ids or inputs_embeds, "
    "and the output logits of shape [batch, tokens, vocabulary]"
)


@reading_a_model()
def fuse(model: ir.Model, options: Options, progress: Progress = silent) -> Report:
    """Rewrite `model` in place. Packed weights are lazy: they read the originals when used."""
    versions.complete_imports(model)
    count = count_nodes(model)
    report = Report(options.target.name, count, count)
    report.weight_bytes_before = report.weight_bytes_after = coverage.weight_bytes(model)
    if options.logits:
        _cut_logits(model, report)
    if obstacle := _obstacle(model, options, report):
        work = coverage.measure(FAMILIES.facts(model), FAMILIES)
        report.left_alone = LeftAloneList().finish([], work, lambda kind: obstacle)
        report.multiply_adds = work.total
    else:
        _fuse_sites(model, options, report, progress)
    if options.rounds_activations:
        _round_activations(model, report)
    if SELECTION not in options.skip and (report.logits or not obstacle):
        with versions.weights_as_constants(model), _overridable(model, options.overridden):
            moved = move_selections(model, FAMILIES, everywhere=options.everywhere)
        report.moved_selections = moved
        # A site that now has a known number of rows may have become worth fusing.
        if moved and not obstacle and any(x.code == Code.NO_GAIN for x in report.left_alone):
            _fuse_sites(model, options, report, progress)
            report.warnings = list(dict.fromkeys(report.warnings))
    with versions.weights_as_constants(model), _overridable(model, options.overridden):
        _unpad(model, options, report)
    report.nodes_after = count_nodes(model)
    report.has_changed |= bool(report.accuracy_level or report.moved_selections)
    if report.has_changed and not report.is_worthwhile:
        report.next_step = REGISTER if holds_fused_nodes(model) else NEEDS_NO_LIBRARY
    report.has_changed |= bool(report.sites)
    return report


def _cut_logits(model: ir.Model, report: Report) -> None:
    if decoder := last_logits.find_decoder(model, FAMILIES):
        last_logits.require_cuttable(model, decoder)
        report.logits = "last"
        if not decoder.gives_one_token:
            last_logits.cut(model, decoder)
            report.has_changed = True


def _unpad(model: ir.Model, options: Options, report: Report) -> None:
    if not options.unpad:
        if report.is_worthwhile and unpadding.could_unpad(model, FAMILIES):
            report.suggestions.append(_UNPAD_ADVICE)
        return
    try:
        if not unpadding.skips_padding(model):
            unpadding.unpad(model, FAMILIES)
            report.has_changed = True
    except Refused as refused:
        report.why_padded = str(refused)
        report.warnings.append(f"{CANNOT_UNPAD}: {refused}")
    else:
        report.unpad = report.is_worthwhile = True
        report.next_step = REGISTER


def require_unpadded(report: Report) -> None:
    if report.why_padded:
        raise OptionError(f"{CANNOT_UNPAD}: {report.why_padded}")


def _round_activations(model: ir.Model, report: Report) -> None:
    for family in FAMILIES:
        if family.round_activations(model):
            report.accuracy_level = ops.INTEGER_ACCURACY_LEVEL
    if report.accuracy_level:
        records.note_change(model, records.ROUNDED_ACTIVATIONS)
    nodes = list(model.graph.all_nodes())
    weights = (optional(node, 0) for node in nodes if op_name(node) in DEQUANTIZERS)
    matrices = [stored_tensor(value) for value in weights if value]
    if count := sum(tensor is not None and len(tensor.shape) == 2 for tensor in matrices):
        unfused = text.count(count, "unfused DequantizeLinear")
        report.warnings.append(f"ONNX Runtime itself chooses the accuracy level of {unfused}")
    elif all(
        node.attributes.get_int("accuracy_level") != ops.INTEGER_ACCURACY_LEVEL for node in nodes
    ):
        report.warnings.append("the model has no product that accuracy level 4 applies to")


def _fuse_sites(model: ir.Model, options: Options, report: Report, progress: Progress) -> None:
    unknown = sorted(options.dims.keys() - dimension_names(model))
    report.warnings += [f"the model has no dimension named '{name}'" for name in unknown]
    report.warnings += functions.warnings(model)

    causes = FAMILIES.kinds_skipped_for(options.effects)
    options = options.skipping(causes)

    def why_skipped(kind: str) -> Refused | None:
        if kind in causes:
            return Refused(Code.SKIPPED, f"no kernel follows the session option {causes[kind]}")
        return SKIPPED if kind in options.skip else None

    rounds = Rounds(model, options, report, progress)
    with (
        rounds.decomposer.putting_back(),
        versions.weights_as_constants(model),
        _overridable(model, options.overridden),
    ):
        last = rounds.run()
        work = coverage.measure(last.facts, FAMILIES)
        report.left_alone = rounds.left_alone.finish(report.sites, work, why_skipped)
    rounds.finish()
    if report.sites:
        hazard = library_hazard(model, FAMILIES.shape_rules)
        report.warnings += filter(None, [*load_warnings(model), hazard])
    _sum_up(report, model, options, work)


def fuse_loaded(model: ir.Model, options: Options, progress: Progress = silent) -> Report:
    """Like `fuse`, but first restores a model whose fused nodes would ignore an option."""
    if ignored := options.overridden.intersection(records.absorbed_constants(model)):
        raise OptionError(
            f"shared_initializers cannot replace '{min(ignored)}', which this optimized model "
            "holds in a fused node; optimize the original model instead"
        )
    conflict = FAMILIES.find_conflict(model, options.effects)
    if options.rounds_activations and FAMILIES.could_round(model):
        conflict = conflict or "accuracy_level"
    # The ops of earlier releases cannot skip rows.
    if options.unpad and FAMILIES.holds_legacy_ops(model) and _unpads_if_restored(model, options):
        conflict = conflict or "unpad"
    if conflict:
        restore_model(model, FAMILIES, progress)
    was_fused = holds_fused_nodes(model)
    report = fuse(model, options, progress)
    if conflict:
        report.has_changed = True
        report.warnings.append(f"it was restored and optimized again, for the option {conflict}")
    if was_fused and options.precision:
        report.warnings.append("nodes that were already fused keep their precision; restore first")
    return report


def _unpads_if_restored(model: ir.Model, options: Options) -> bool:
    """Tries it on a copy, since restoring drops choices such as 16-bit integers."""
    trial = model.clone()
    restore_model(trial, FAMILIES, silent)
    return fuse(trial, options).unpad


@reading_a_model()
def is_cuttable_decoder(model: ir.Model) -> bool:
    """Whether a model is a decoder. Raises for one that cannot keep only its last logits."""
    versions.complete_imports(model)
    if decoder := last_logits.find_decoder(model, FAMILIES):
        last_logits.require_cuttable(model, decoder)
    return decoder is not None


def require_decoder(model: ir.Model, options: Options) -> None:
    """Raises if the options ask for the last logits, and the model cannot give them."""
    if options.logits and not is_cuttable_decoder(model):
        raise OptionError(NO_DECODER)


def _obstacle(model: ir.Model, options: Options, report: Report) -> Refused | None:
    """Returns why nothing at all may be fused, or None. It also puts the reason in the report."""
    opset = model.opset_imports.get("", 0)
    if opset < ops.OLDEST_OPSET:
        report.warnings.append(f"nothing is fused below opset {ops.OLDEST_OPSET}; this is {opset}")
        report.why_nothing = f"Its opset is {opset}; convert it to {ops.OLDEST_OPSET} or newer"
        return Refused(Code.VARIANT, f"the model's opset is below {ops.OLDEST_OPSET}")
    if options.everywhere or holds_fused_nodes(model):
        return None
    if hazard := library_hazard(model, FAMILIES.shape_rules):
        report.why_nothing = f"It is left as it is: {hazard}"
        return Refused(Code.RUNTIME, "the library would harm this model in this ONNX Runtime")
    return None


@contextlib.contextmanager
def _overridable(model: ir.Model, names: Collection[str]) -> Iterator[None]:
    """Temporarily lists these weights as graph inputs, so that no site takes them for constants."""
    weights = [value for name, value in model.graph.initializers.items() if name in names]
    added = [value for value in weights if not value.is_graph_input()]
    model.graph.inputs.extend(added)
    try:
        yield
    finally:
        for value in added:
            model.graph.inputs.remove(value)


def _sum_up(report: Report, model: ir.Model, options: Options, work: coverage.Coverage) -> None:
    report.weight_bytes_after = coverage.weight_bytes(model)
    report.multiply_adds = work.total
    report.coverage = work.fused / work.total if work.total else 0.0
    if is_fused := holds_fused_nodes(model):
        is_smaller = report.weight_bytes_after < _WORTHWHILE_SIZE * report.weight_bytes_before
        report.is_worthwhile = work.is_worthwhile or is_smaller
    if report.is_worthwhile:
        report.next_step = REGISTER
    if report.sites:
        report.why_nothing = None
    elif is_fused:
        report.why_nothing = "The model is optimized already"
    elif options.skip and all(place.code == Code.SKIPPED for place in report.left_alone):
        report.why_nothing = "It has no site but of the kinds that were skipped"
    else:
        report.why_nothing = _why_nothing(report)


def _why_nothing(report: Report) -> str:
    if not report.left_alone:
        return f"It has no site of any kind: {', '.join(FAMILIES.kinds)}"
    place = report.left_alone[0]
    if not place.share:
        code = Counter(place.code for place in report.left_alone).most_common(1)[0][0]
        place = next(place for place in report.left_alone if place.code == code)
    return f"Each candidate is left alone, such as a {place.kind}: {place.reason}"


@dataclass
class FuseResult(ir.passes.PassResult):
    report: Report


class FusePass(ir.passes.InPlacePass):
    """The rewrite of `glufuse.optimize`, check included, as an onnx_ir pass.

    The keywords are those of `optimize`. The result has the report as `.report`.
    """

    def __init__(self, **keywords: Unpack[Keywords]) -> None:
        super().__init__()
        self._options = parse_options(**keywords)

    def call(self, model: ir.Model) -> FuseResult:
        existing, function_count = set(model.graph.initializers), len(model.functions)
        require_decoder(model, self._options)
        report = fuse_loaded(model, self._options)
        require_unpadded(report)
        # The caller may overwrite the file that lazy weights would read.
        for name, value in model.graph.initializers.items():
            if name not in existing and value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy(), name=name)
        # The model may have changed with no site fused: a function is inlined for the sake of a
        # site, even if that site then fails its check.
        is_modified = report.has_changed or len(model.functions) != function_count
        return FuseResult(model, is_modified, report)

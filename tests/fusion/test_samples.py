"""Every sample export and trap gives its manifest's sites, and keeps its results."""

import onnx
import onnxruntime as ort
import pytest
from support import ROOT, models, samples

import glufuse
from glufuse import library

SAMPLES = [*samples.listed("models/exports"), *samples.listed("tests/traps")]


@pytest.mark.parametrize(
    "skip",
    [["MLP", "Linear", "Attention", "Conv"], ["MLP"], []],
    ids=lambda skip: "-".join(skip) or "all",
)
@pytest.mark.parametrize(("path", "entry"), SAMPLES)
def test_sample(path, entry, skip, tmp_path):
    first, second, back = (tmp_path / f"{name}.onnx" for name in "abc")
    original = samples.load(path)

    report = glufuse.optimize(path, first, everywhere=True, skip=skip)
    fused = onnx.load(first)
    assert first.read_bytes() == fused.SerializeToString()
    assert len(models.fused_nodes(fused)) == len(report.sites)
    if entry["sites"] is not None:
        if "Linear" in skip:
            assert report.counts == entry["sites"]
        # Each activation is still fused, alone or with its projections.
        activations = sum(
            count for kind, count in report.counts.items() if kind not in ("Linear", "Attention")
        )
        activations += sum(
            models.attributes(n).get("activation") == 1
            for n in models.fused_nodes(fused)
            if n.op_type.startswith("Linear")
        )
        assert activations >= sum(entry["sites"].values())
    assert fused.graph.input == original.graph.input
    for ours, theirs in zip(fused.graph.output, original.graph.output, strict=True):
        assert ours.name == theirs.name
        # A size may be stated where it was only named.
        pairs = zip(*(x.type.tensor_type.shape.dim for x in (ours, theirs)), strict=False)
        for new, old in pairs:
            assert new == old or not old.HasField("dim_value")
    assert fused.metadata_props == original.metadata_props
    before, after = ({(o.domain, o.version) for o in m.opset_import} for m in (original, fused))
    assert after - {("glufuse", 1)} == before
    assert fused.ir_version == max(original.ir_version, 8 if report.sites else 0)

    assert not glufuse.optimize(first, second, everywhere=True, skip=skip).sites
    assert second.read_bytes() == first.read_bytes()

    assert glufuse.restore(first, back) == len(report.sites)
    restored = onnx.load(back)
    assert not models.fused_nodes(restored)
    assert "glufuse" not in {
        entry.domain for entry in (*restored.opset_import, *restored.functions)
    }
    for model in (fused, restored):
        onnx.checker.check_model(model, full_check=True)

    feeds = samples.inputs(entry)
    if not entry.get("ort_runs", True):
        expected = models.reference(original, feeds)
        for model in (fused, restored):
            models.assert_close(models.reference(model, feeds), expected, 5e-2)
        return
    opset = next(entry.version for entry in original.opset_import if entry.domain == "")
    if not library.loads(opset, original.ir_version):
        pytest.skip(f"this ONNX Runtime refuses opset {opset}")
    if "double" in path.name and ort.__version__ < "1.23":
        pytest.skip("this ONNX Runtime fuses a float64 Swish into an op that it cannot run")
    runner = models.reference if "SwiGLU" in models.op_types(original) else models.run
    expected = runner(original, feeds)
    tolerance = 1e-2 if "fp16" in path.name else 1e-5
    for model, plugin in ((fused, True), (fused, False), (restored, False)):
        models.assert_close(models.run(model, feeds, plugin=plugin), expected, tolerance)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("models/exports/*mlp*.onnx")), ids=lambda p: p.name
)
def test_every_mlp_becomes_one_node(path):
    counts = glufuse.optimize(path, None, everywhere=True).counts
    is_other = any(word in path.name for word in ("sigmoid", "conv"))
    assert (counts == {"MLP": 1}) != is_other

"""Tiny models of today's families, as genai's builder writes them, in genai and in our commands."""

import collections
import contextlib
import functools

import numpy as np
import onnx
import pytest
from support import ROOT, contrib, models, module
from support.cli import as_json

import glufuse
from glufuse.compare import bench, timing
from glufuse.compare.pairs import find_pairs
from glufuse.compare.verify import verify
from glufuse.progress import silent

pytestmark = contrib.needs_todays_ops
FOLDER = ROOT / "models/families"
HYBRID = {"Conv": 1, "LinearAttention": 1, "Norm": 1, "Attention": 1}
SITES = {
    "qwen3": {"Attention": 2},
    "phi4-mini": {"Attention": 2},
    "gemma3": {"Attention": 2},
    "gpt-oss": {"Attention": 2, "MoE": 2},
    "lfm2": {"Attention": 1, "Conv": 1},
    "lfm2-moe": {"Attention": 1, "Conv": 1, "MoE": 2},
    "qwen3.5": HYBRID,
    "qwen3.5-moe": HYBRID | {"MoE": 2},
}
# Stock genai cannot rewind a state of a fixed size.
REWINDS = ("qwen3", "phi4-mini", "gemma3", "gpt-oss")
TEXT = np.random.default_rng(0).integers(3, 96, 100, np.int32)


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    @functools.cache
    def optimize(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, glufuse.optimize(FOLDER / name, folder, everywhere=True)

    return optimize


@pytest.mark.parametrize("name", SITES)
def test_everything_is_fused(name, optimized):
    folder, report = optimized(name)
    assert {kind: n for kind, n in report.counts.items() if kind not in ("Linear", "MLP")} == SITES[
        name
    ]
    assert (report.left_alone, report.warnings) == ([], [])
    counts = collections.Counter(
        node.op_type for node in onnx.load(folder / "model.onnx").graph.node
    )
    assert not {"GroupQueryAttention", "QMoE", "MatMulNBits"} & counts.keys()


@pytest.mark.parametrize("name", SITES)
def test_verify_and_bench(name, optimized, monkeypatch):
    (pair,) = find_pairs(FOLDER / name, optimized(name)[0], None, {}, 0)
    verdict = verify(pair, None, None, silent)
    assert (verdict.passed, verdict.warnings) == (True, [])
    assert verdict.predictions.phases["decode"].tokens == 32
    # Other tests measure memory, which takes new processes.
    monkeypatch.setattr(bench, "footprint", lambda *_: None)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-9)
    phases = bench.bench(pair, 1, 0, None, silent).phases
    assert (phases["decode"].cached_tokens, phases["prefill"].tokens) == (64, 128)


@pytest.mark.parametrize(
    ("name", "op", "changes"),
    [
        ("gemma3", "GroupQueryAttention_1", {"local_window_size": 5}),
        ("gpt-oss", "MoE_1", {"k": 1}),
        ("lfm2", "CausalConv_1", {"has_past": 0}),
        ("qwen3.5", "LinearAttention_1", {"has_past": 0}),
    ],
)
def test_verify_sees_a_fault_in_each_kind_of_layer(name, op, changes, optimized, tmp_path):
    model = onnx.load(optimized(name)[0] / "model.onnx")
    for node, edited in zip(
        model.graph.node, models.edited(model, **changes).graph.node, strict=True
    ):
        if node.op_type == op:
            node.CopyFrom(edited)
    onnx.save(model, tmp_path / "broken.onnx")
    assert not as_json("verify", FOLDER / name / "model.onnx", tmp_path / "broken.onnx", status=1)[
        "decode"
    ]["passed"]


def read_in_genai(folder, rewinds):
    """Returns the logits after each piece of one text, which ends far past any window."""
    genai = module("onnxruntime_genai")
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=128)
    generator, logits = genai.Generator(model, parameters), []

    def read(*ends):
        for end in ends:
            generator.append_tokens(TEXT[len(generator.get_sequence(0)) : end])
            logits.append(np.array(generator.get_logits()).ravel())

    if rewinds:
        read(6)
        generator.rewind_to(2)
    read(5, *range(6, 30), 70, 72, *range(73, 100))
    if rewinds:
        # genai refuses to rewind a sliding cache once it has evicted anything.
        with contextlib.suppress(RuntimeError):
            generator.rewind_to(90)
        read(100)
    return np.array(logits)


def without_level_4(source, folder):
    """Rounding to 8 bits would hide small faults."""
    model = onnx.load(source / "model.onnx")
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    (folder / "genai_config.json").write_bytes((source / "genai_config.json").read_bytes())
    return folder


@pytest.mark.parametrize("name", SITES)
def test_genai_gives_the_same_logits(name, tmp_path):
    source, fused = without_level_4(FOLDER / name, tmp_path / "source"), tmp_path / "fused"
    glufuse.optimize(source, fused, everywhere=True)
    glufuse.restore(fused, tmp_path / "restored")
    model = onnx.load(fused / "model.onnx", load_external_data=False)
    del model.functions[:]  # so that it runs only with the library
    onnx.save(model, fused / "model.onnx")
    expected = read_in_genai(source, name in REWINDS)
    for folder in (fused, tmp_path / "restored"):
        models.assert_close([read_in_genai(folder, name in REWINDS)], [expected], 1e-4)

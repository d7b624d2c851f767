"""The full-size models. docs/comparing.md quotes some of the figures that these tests print."""

import fcntl
import os
import pickle

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import cli, language, models, module

import glufuse
from glufuse import files, library
from glufuse.compare.inputs import make_inputs
from glufuse.compare.model_inputs import model_inputs_of

PROMPT = "The most important idea in computer science is"
OPENINGS = ["Once upon a time", "The history of navigation", "To bake bread, first", "In physics,"]
OPENINGS += ["def parse(text):", "Dear colleague,", "The river runs", "A good garden needs"]


def encode(path, text):
    return module("transformers").AutoTokenizer.from_pretrained(path.parent).encode(text)


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    """Gives the result of `make(folder)`, which runs once for all tests and all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def result_of(name, make):
        folder = shared / name
        folder.mkdir(exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "result").exists():
                (folder / "result").write_bytes(pickle.dumps(make(folder)))
        return pickle.loads((folder / "result").read_bytes())

    return result_of


@pytest.fixture(scope="module")
def optimized(exported, once):
    """Gives a model's optimized file and its report."""

    def optimize(name, *skip, precision=None):
        def make(folder):
            path = folder / "fused.onnx"
            return path, glufuse.optimize(exported(name), path, skip=skip, precision=precision)

        return once("-".join(["optimized", name, *skip, precision or "float"]), make)

    return optimize


def sessions(original, fused):
    stock = library.open_session(original, library.session_options(plugin=False))
    return stock, library.open_session(fused, library.session_options(plugin=True, threads=2))


# Besides its MLP and attention, a layer of SmolLM2 has two nodes. Then come embedding and head.
SMOLLM2 = {"MLP": 30, "Attention": 30, "Linear": 2 * 30 + 2}


@pytest.mark.parametrize(
    ("name", "counts", "glu"),
    [
        ("smollm2", SMOLLM2, "SwiGLU"),
        ("smollm2-fp16", SMOLLM2, "SwiGLU"),
        ("smollm2-int4", SMOLLM2, "SwiGLU"),
        ("smollm2-genai", SMOLLM2, "SwiGLU"),
        ("smollm2-genai-int4", SMOLLM2, "SwiGLU"),
        ("smollm2-genai-int8", SMOLLM2, None),
        ("smollm2-genai-mixed", SMOLLM2, None),
        ("flan-t5-encoder", {"MLP": 8, "Attention": 8, "Linear": 16}, "GeGLU"),
        ("modernbert", {"MLP": 22, "Attention": 22, "Linear": 44}, "GeGLU"),
        ("minilm", {"MLP": 6, "Attention": 6, "Linear": 12}, None),
        ("whisper-decoder", {"MLP": 4, "Attention": 8, "Linear": 18}, None),
    ],
)
def test_every_site_fuses_and_verifies(exported, optimized, name, counts, glu):
    path = exported(name)
    if glu:
        assert glufuse.optimize(path, None, skip=["MLP", "Linear", "Attention"]).counts == {
            glu: counts["MLP"]
        }
    fused, report = optimized(name)
    assert (report.counts, report.warnings, report.lossless) == (counts, [], True)
    assert report.coverage > 0.99
    verified = cli.glufuse("verify", path, fused)
    assert verified.returncode == 0, verified.stdout + verified.stderr
    print(name, *verified.stdout.splitlines()[:3], sep="\n")


def test_verify_tells_4_bits_from_8(exported):
    paths = exported("smollm2-genai-int4"), exported("smollm2-genai-int8")
    result = cli.as_json("verify", *paths, status=1)
    print(f"4 bits against 8: {result['top1_agreement']:.1%}, {result['kl_divergence']:.1e}")
    assert not result["prefill"]["passed"] and not result["decode"]["passed"]


@pytest.mark.parametrize("layer", [7, 20])
def test_verify_finds_one_broken_layer_in_4_bits(exported, optimized, layer, tmp_path):
    """Its MLP gives nothing."""
    model = ir.load(optimized("smollm2-genai-int4")[0])
    node = [node for node in model.graph if "MLP" in node.op_type][layer]
    node.attributes["scale_2"] = ir.AttrTensor("scale_2", ir.tensor(np.array(0, np.float32)))
    ir.save(ir.external_data.load_to_model(model), tmp_path / "broken.onnx")
    result = cli.as_json(
        "verify", exported("smollm2-genai-int4"), tmp_path / "broken.onnx", status=1
    )
    print(f"layer {layer} broken: {result['top1_agreement']:.1%}, {result['kl_divergence']:.1e}")
    assert not result["prefill"]["passed"]


def test_bench_binds_genais_cache_as_one_buffer(exported, optimized):
    for path in (exported("smollm2-genai-int4"), optimized("smollm2-genai-int4")[0]):
        assert sum(slot.is_in_place for slot in model_inputs_of(files.load(path).model)) == 2 * 30


@pytest.mark.parametrize(
    ("name", "tolerance", "skip"),
    [
        ("smollm2", 1e-4, []),
        ("smollm2", 1e-4, ["MLP"]),
        ("smollm2-genai", 1e-4, []),
        ("smollm2-fp16", 1e-2, []),
        ("smollm2-fp16", 1e-2, ["MLP"]),
    ],
)
def test_smollm2_generates_the_same(exported, optimized, name, tolerance, skip):
    stock, fused = sessions(exported(name), optimized(name, *skip)[0])
    prompt = encode(exported(name), PROMPT)
    (tokens,) = language.generate(stock, [prompt], 32)
    assert len(set(tokens[len(prompt) :])) > 10
    if "fp16" not in name:
        assert language.generate(fused, [prompt], 32) == [tokens]
    text = tokens * 8  # several tiles of keys
    expected, actual = (language.step(session, [text])[0] for session in (stock, fused))
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"{name}, skip={skip}: logits within {error:.1e} of the largest")
    assert error <= tolerance


@pytest.mark.parametrize("skip", [[], ["MLP"]])
def test_flan_t5_in_float16(exported, optimized, skip):
    """At the end-of-text token, its MLPs give values that float16 cannot hold."""
    path = exported("flan-t5-encoder-fp16")
    fused_path, _ = optimized("flan-t5-encoder-fp16", *skip)
    assert len(models.fused_nodes(onnx.load(fused_path))) >= 8
    stock, fused = sessions(path, fused_path)
    fallback = library.open_session(fused_path, library.session_options(plugin=False))
    tokens = np.array([encode(path, "Translate English to German: The house is wonderful.")])
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    expected = stock.run(None, feeds)[0].astype(float)
    for session in (fused, fallback):
        error = np.abs(session.run(None, feeds)[0] - expected).max() / np.abs(expected).max()
        print(f"flan-t5 in float16, skip={skip}: within {error:.1e} of the largest")
        assert error <= 2e-3


def test_verify_reaches_flan_t5s_largest_values(exported, tmp_path):
    """Rounding each MLP's result to float16 is wrong, but only at special tokens."""
    path = exported("flan-t5-encoder-fp16")
    glufuse.optimize(path, tmp_path / "fused.onnx", skip=["Linear", "Attention"])
    assert cli.glufuse("verify", path, tmp_path / "fused.onnx").returncode == 0
    model = ir.load(tmp_path / "fused.onnx")
    for node in [node for node in model.graph if node.domain == "glufuse"]:
        # ONNX Runtime keeps a pair of Casts that are both the model's own.
        (cast,) = node.outputs[0].consumers()
        narrow = ir.node("Cast", node.outputs, {"to": ir.DataType.FLOAT16})
        wide = ir.node("Cast", narrow.outputs, {"to": ir.DataType.FLOAT})
        negated = ir.node("Neg", wide.outputs)
        back = ir.node("Neg", negated.outputs)
        cast.replace_input_with(0, back.outputs[0])
        model.graph.insert_after(node, [narrow, wide, negated, back])
    ir.save(model, tmp_path / "rounded.onnx")
    assert "DIFFERS" in cli.glufuse("verify", path, tmp_path / "rounded.onnx").stdout


@pytest.fixture(scope="module")
def sampled_text(exported, once):
    """2,000 tokens that the float32 model writes."""
    options = library.session_options(plugin=False, threads=1)
    session = library.open_session(exported("smollm2"), options)
    random = np.random.default_rng(0)

    def sample(logits):
        return np.argmax(logits / 0.8 + random.gumbel(size=logits.shape))

    prompts = [encode(exported("smollm2"), opening)[:3] for opening in OPENINGS]
    return once("text", lambda _: language.generate(session, prompts * 2, 125, sample))


@pytest.mark.parametrize(
    "name", ["smollm2-int4", "smollm2-genai-int4", "smollm2-genai-int8", "smollm2-genai-mixed"]
)
def test_quantized_perplexity(exported, optimized, sampled_text, name):
    pair = sessions(exported(name), optimized(name)[0])
    stock, fused = (language.perplexity(session, sampled_text) for session in pair)
    print(f"{name}: perplexity {stock:.3f} before, {fused:.3f} after")
    assert fused == pytest.approx(stock, rel=0.01)


@pytest.mark.parametrize(
    ("name", "limit"), [("minilm", 1e-3), ("modernbert", 4e-3), ("smollm2-genai", 1e-3)]
)
def test_int16(exported, optimized, name, limit):
    path, (fused_path, _) = exported(name), optimized(name, precision="int16")
    stock, fused = sessions(path, fused_path)
    graph = onnx.load(fused_path, load_external_data=False)
    nodes = [
        node for node in models.fused_nodes(graph) if node.op_type.startswith(("MLP", "Linear"))
    ]
    assert {models.attributes(node)["format"] for node in nodes} == {b"I16"}
    dims = {"seq": 128} if name == "modernbert" else {"sequence_length": 128}
    dims |= {"past_sequence_length": 0} if "genai" in name else {}
    feeds = make_inputs(files.load(path).model, None, dims, 0)
    expected, actual = (session.run(None, feeds)[0] for session in (stock, fused))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"{name} in int16: a relative RMS error of {error:.1e}")
    assert error <= limit
    assert cli.glufuse("verify", path, fused_path).returncode == 0


def test_whispers_merged_decoder_holds_each_weight_once(exported, tmp_path):
    """Both branches of its If read them, and its embedding is its head."""
    path = exported("whisper-decoder").with_name("decoder_model_merged.onnx")
    assert glufuse.optimize(path, tmp_path / "fused.onnx").counts["MLP"] == 2 * 4
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 0.55 * path.stat().st_size
    assert cli.as_json("verify", path, tmp_path / "fused.onnx")["warnings"] == []
    model = ir.load(tmp_path / "fused.onnx")
    (choice,) = (node for node in model.graph if node.op_type == "If")
    node = next(node for node in choice.attributes["else_branch"].value if "MLP" in node.op_type)
    node.attributes["scale_1"] = ir.AttrTensor("scale_1", ir.tensor(np.array(1.1, np.float32)))
    ir.save(model, tmp_path / "broken.onnx")
    assert cli.glufuse("verify", path, tmp_path / "broken.onnx").returncode == 1


@pytest.mark.parametrize(("name", "count"), [("yolov8n", 66), ("efficientnet-b0", 98)])
def test_convolutional_models(exported, name, count, tmp_path):
    paths = exported(name), tmp_path / "fused.onnx"
    assert glufuse.optimize(*paths).counts["Conv"] == count
    original, fused = map(onnx.load, paths)
    assert "Resize" not in models.op_types(fused)
    for shape in [(1, 3, 224, 224), (3, 3, 96, 160)]:
        images = np.random.default_rng(0).standard_normal(shape, np.float32)
        models.assert_same_results(original, fused, {"images": images}, 1e-4)

"""The recipes of docs/deploying.md, with the real clients; and other tools before and after us."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from support import ROOT, cli, models, module, require

import glufuse

EXPORTS = ROOT / "models/exports"
MANIFEST = json.loads((EXPORTS / "manifest.json").read_text())
FLOAT_INPUT = ["gemma_mlp_opset18.legacy", "gpt_oss_mlp.legacy", "diffusers_geglu.dynamo"]
FLOAT_INPUT += ["phi3_mlp.legacy", "timm_swiglu.dynamo", "clip_mlp.legacy", "mbconv_se.dynamo"]


@pytest.fixture
def onnxruntime_root():
    root = os.environ.get("GLUFUSE_TEST_ORT_ROOT")
    require(root, "ONNX Runtime's headers and library under $GLUFUSE_TEST_ORT_ROOT")
    return Path(root), next(Path(root).rglob("onnxruntime_c_api.h")).parent


def test_our_declarations_match_the_official_header(onnxruntime_root):
    includes = [f"-I{ROOT / 'plugin'}", f"-I{onnxruntime_root[1]}"]
    source = ROOT / "plugin/testing/check_abi.cc"
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", *includes, source], check=True)


def test_c_program(onnxruntime_root, tmp_path):
    root, headers = onnxruntime_root
    program, block = tmp_path / "run_model", Block()
    linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lonnxruntime"]
    source = ROOT / "plugin/examples/run_model.c"
    subprocess.run(
        ["cc", "-Wall", "-Werror", f"-I{headers}", source, "-o", program, *linking], check=True
    )
    model = models.fuse(block.model())[0]
    del model.functions[:]
    onnx.save(model, tmp_path / "model.onnx")
    printed = subprocess.check_output(
        [program, tmp_path / "model.onnx", glufuse.library_path(), "x", "y", "2", "24"]
    )
    expected = block.exact(np.ones((2, 24))).ravel()
    models.assert_close([np.array(printed.split(), float)], [expected], 1e-5)


def drop_functions(path):
    """So that the model runs only if the client really loads the library."""
    model = onnx.load(path, load_external_data=False)
    del model.functions[:]
    path.write_bytes(model.SerializeToString())


def generate_with_genai(folder, *, in_every_way):
    """The first logits, and some texts."""
    genai = module("onnxruntime_genai")
    model = genai.Model(str(folder))
    tokenizer = genai.Tokenizer(model)

    def start(*prompts, **options):
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(
            do_sample=False, max_length=40, batch_size=len(prompts), **options
        )
        generator = genai.Generator(model, parameters)
        generator.append_tokens(tokenizer.encode_batch(list(prompts)))
        return generator

    def finish(generator, count=1):
        while not generator.is_done():
            generator.generate_next_token()
        return [tokenizer.decode(generator.get_sequence(index)) for index in range(count)]

    generator = start("The capital of France is")
    logits, texts = np.array(generator.get_logits()), finish(generator)
    if in_every_way:
        generator.rewind_to(3)
        generator.append_tokens(tokenizer.encode(" Italy, and not that of Spain, is"))
        texts += finish(generator)
        texts += finish(
            start("To bake bread, first", "One", "A good garden needs sun, water and"), 3
        )
        texts += finish(start("The river", num_beams=3, past_present_share_buffer=False))
    return logits, texts


def optimized_for_genai(source, folder, **options):
    folder.mkdir(exist_ok=True)
    report = glufuse.optimize(source, folder / "elsewhere", **options)
    assert bool(report.suggestions) != ("logits" in options)
    (folder / "elsewhere").rename(folder / "model")
    drop_functions(folder / "model/model.onnx")
    return folder / "model"


def test_onnxruntime_genai(exported, tmp_path):
    """Also across a rewind, for a batch of unequal prompts, and in a beam search."""
    source = exported("smollm2-genai").parent
    expected, before = generate_with_genai(source, in_every_way=True)
    assert "Paris" in before[0] and before[1].startswith("The capital of Italy")
    # The second model is cut from the first, as a user would who adds the option later.
    for index, options in enumerate([{}, {"logits": "last"}]):
        source = optimized_for_genai(source, tmp_path / str(index), **options)
        actual, after = generate_with_genai(source, in_every_way=True)
        models.assert_close([actual], [expected], 1e-4)
        assert after == before


def test_onnxruntime_genai_in_4_bits(exported, tmp_path):
    """Rounding rows to 8 bits soon tips a close choice the other way, so texts would differ."""
    source = exported("smollm2-genai-int4").parent
    folder = optimized_for_genai(source, tmp_path, logits="last")
    expected, actual = (generate_with_genai(x, in_every_way=False)[0] for x in (source, folder))
    models.assert_close([actual], [expected], 0.1)
    assert cli.as_json("verify", source, folder)["passed"]


OPTIMUM = """
import sys, onnxruntime, transformers
from optimum.onnxruntime import ORTModelForCausalLM
options = onnxruntime.SessionOptions()
for library in sys.argv[2:]:
    options.register_custom_ops_library(library)
model = ORTModelForCausalLM.from_pretrained(sys.argv[1], session_options=options)
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The capital of France is", "One"]
batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
print(tokenizer.batch_decode(model.generate(**batch, max_new_tokens=32, do_sample=False)))
"""


def test_optimum(exported, tmp_path):
    """Optimum needs an older transformers than models/export.py, so it has its own environment."""
    python = os.environ.get("GLUFUSE_TEST_OPTIMUM_PYTHON")
    require(python, "a Python with optimum-onnx in $GLUFUSE_TEST_OPTIMUM_PYTHON")
    shutil.copytree(exported("smollm2-optimum").parent, tmp_path, dirs_exist_ok=True)
    before = subprocess.check_output([python, "-c", OPTIMUM, tmp_path], text=True)
    path = tmp_path / "model.onnx"
    report = glufuse.optimize(tmp_path, tmp_path, logits="last")
    assert report.moved_selections == ["logits"]
    assert report.counts == {"MLP": 30, "Linear": 62, "Attention": 30}
    assert "Optimum's from_pretrained" in report.next_step
    drop_functions(path)
    after = subprocess.check_output(
        [python, "-c", OPTIMUM, tmp_path, glufuse.library_path()], text=True
    )
    assert "Paris" in after
    assert after == before


def slimmed(source, destination):
    module("onnxslim").slim(str(source), str(destination))


def transformer_optimized(source, destination):
    module("torch")
    optimize_model = module("onnxruntime.transformers.optimizer").optimize_model
    optimize_model(str(source), "bert", opt_level=1).save_model_to_file(str(destination))


@pytest.mark.parametrize("tool", [slimmed, transformer_optimized])
@pytest.mark.parametrize(
    "name", [*FLOAT_INPUT, "llama.legacy", "t5_gated_gelu.dynamo", "modernbert_mlp_opset18.dynamo"]
)
def test_models_that_another_optimizer_saw_first(tool, name, tmp_path):
    source, other, fused = (
        EXPORTS / f"{name}.onnx",
        tmp_path / "other.onnx",
        tmp_path / "fused.onnx",
    )
    tool(source, other)
    sites = glufuse.optimize(
        other, None, everywhere=True, skip=["MLP", "Linear", "Attention", "Conv"]
    ).counts
    assert sites == MANIFEST[source.name]["sites"]
    counts = glufuse.optimize(other, fused, everywhere=True).counts
    assert counts == glufuse.optimize(source, None, everywhere=True).counts
    assert cli.glufuse("verify", source, fused).returncode == 0


@pytest.mark.parametrize("skip", [[], ["MLP"]])
@pytest.mark.parametrize("name", [*FLOAT_INPUT, "llama_mlp_fp16.dynamo", "4-bit"])
def test_restored_models_run_in_openvino(name, skip, tmp_path):
    path = tmp_path / "model.onnx"
    original = (
        Block((64, 96, 32), block_size=32).model()
        if name == "4-bit"
        else onnx.load(EXPORTS / f"{name}.onnx")
    )
    onnx.save(original, path)
    assert glufuse.optimize(path, path, everywhere=True, skip=skip).sites
    glufuse.restore(path, path)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled, feeds = (
        module("openvino").Core().compile_model(path, "CPU", settings),
        models.draw(original),
    )
    tolerance = 4e-3 if "fp16" in name else 1e-4
    models.assert_close(compiled(feeds).to_tuple(), models.run(original, feeds), tolerance)

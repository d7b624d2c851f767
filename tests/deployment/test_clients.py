"""The recipes of docs/deploying.md, with the real clients; and other tools before and after us."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import ROOT, cli, models, module, require
from support.blocks import Block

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


@pytest.mark.parametrize("name", ["smollm2-genai", "smollm2-genai-int4"])
def test_onnxruntime_genai(exported, name, tmp_path):
    genai, folder = module("onnxruntime_genai"), tmp_path / "model"

    def generate():
        model = genai.Model(str(folder))
        tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
        parameters.set_search_options(do_sample=False, max_length=40)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(tokenizer.encode("The capital of France is"))
        logits = np.array(generator.get_logits())
        while not generator.is_done():
            generator.generate_next_token()
        return logits, tokenizer.decode(generator.get_sequence(0))

    shutil.copytree(exported(name).parent, folder)
    expected, before = generate()
    assert cli.glufuse("optimize", folder / "model.onnx", folder / "model.onnx").returncode == 0
    assert cli.glufuse("library", "--copy-to", folder).returncode == 0
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["custom_ops_library"] = "libglufuse.so"
    (folder / "genai_config.json").write_text(json.dumps(config))
    drop_functions(folder / "model.onnx")
    actual, after = generate()
    models.assert_close([actual], [expected], 0.1 if "int4" in name else 1e-4)
    if "int4" not in name:  # there, rounding to 8 bits soon tips a close choice the other way
        assert "Paris" in after
        assert after == before


OPTIMUM = """
import sys, onnxruntime, transformers
from optimum.onnxruntime import ORTModelForCausalLM
options = onnxruntime.SessionOptions()
for library in sys.argv[2:]:
    options.register_custom_ops_library(library)
model = ORTModelForCausalLM.from_pretrained(sys.argv[1], session_options=options)
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=32, do_sample=False)[0]))
"""


def test_optimum(tmp_path):
    """Optimum needs an older transformers than models/export.py, so it has its own environment."""
    python = os.environ.get("GLUFUSE_TEST_OPTIMUM_PYTHON")
    require(python, "a Python with optimum-onnx in $GLUFUSE_TEST_OPTIMUM_PYTHON")
    export = ["-m", "optimum.exporters.onnx", "--task", "text-generation-with-past"]
    subprocess.run(
        [python, *export, "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path], check=True
    )
    before = subprocess.check_output([python, "-c", OPTIMUM, tmp_path], text=True)
    path = tmp_path / "model.onnx"
    assert glufuse.optimize(path, path).counts == {"MLP": 30, "Linear": 62}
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
    sites = glufuse.optimize(other, None, everywhere=True, skip=["MLP", "Linear"]).counts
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

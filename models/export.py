"""Export the full-size models that the benchmarks and the end-to-end tests use.

python models/export.py OUT_DIR [NAME ...]

Whisper and smollm2-optimum need a Python with optimum-onnx, in $GLUFUSE_TEST_OPTIMUM_PYTHON.
The OCR models need the `clients` extra.
"""

from __future__ import annotations

import argparse
import gc
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import blocks
import detectors
import genai_families
import torch
import transformers
import vision

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN_T5 = "google/flan-t5-small"
BATCH = torch.export.Dim("batch")
SEQUENCE = torch.export.Dim("seq")


class Decoder(torch.nn.Module):
    """A causal language model whose KV cache is a flat list of tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]
    ) -> tuple[Any, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def save(module: Any, args: Sequence[Any], folder: Path, **options: Any) -> None:
    program = torch.onnx.export(
        module.eval(), tuple(args), opset_version=20, dynamo=True, verbose=False, **options
    )
    program.save(folder / "model.onnx", external_data=True)


def export_smollm2(folder: Path, dtype: Any) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    config = model.config
    parts = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [
        torch.zeros(2, config.num_key_value_heads, 3, config.head_dim, dtype=dtype) for _ in parts
    ]
    tokens, mask = torch.ones(2, 4, dtype=torch.int64), torch.ones(2, 7, dtype=torch.int64)
    cached, total = torch.export.Dim("past_seq"), torch.export.Dim("total_seq")
    save(
        Decoder(model),
        [tokens, mask, tokens + 2, past],
        folder,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{part}" for part in parts],
        output_names=["logits"] + [f"present.{part}" for part in parts],
        dynamic_shapes=(
            {0: BATCH, 1: SEQUENCE},
            {0: BATCH, 1: total},
            {0: BATCH, 1: SEQUENCE},
            [{0: BATCH, 2: cached} for _ in parts],
        ),
    )
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


def export_encoder(folder: Path, loader: Any, name: str, **options: Any) -> None:
    tokens = torch.ones(2, 9, dtype=torch.int64)
    save(
        Encoder(loader.from_pretrained(name, dtype=torch.float32, **options)),
        [tokens + 4, tokens],
        folder,
        input_names=["input_ids", "attention_mask"],
        output_names=["last_hidden_state"],
        dynamic_shapes=({0: BATCH, 1: SEQUENCE}, {0: BATCH, 1: SEQUENCE}),
    )


def export_vision(folder: Path, build: Callable[[], Any], side: int) -> None:
    torch.manual_seed(0)
    model, images = build(), torch.randn(2, 3, side, side)
    vision.calibrate(model, torch.randn(4, 3, side, side))
    sizes = [{0: "batch", 2: "height", 3: "width"}]
    save(model, [images], folder, input_names=["images"], dynamic_shapes=sizes)


def quantize_smollm2(folder: Path) -> None:
    """4-bit weights from ONNX Runtime's own quantizer: blocks of 32, accuracy level 4."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = ensure("smollm2", folder.parent)
    quantizer = MatMulNBitsQuantizer(
        onnx.load(source / "model.onnx"), block_size=32, is_symmetric=True, accuracy_level=4
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "model.onnx"), use_external_data_format=True)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


def convert_flan_t5(folder: Path) -> None:
    """Float16 from ONNX Runtime's own converter."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source = ensure("flan-t5-encoder", folder.parent)
    onnx.save(convert_float_to_float16(onnx.load(source / "model.onnx")), folder / "model.onnx")
    transformers.AutoTokenizer.from_pretrained(FLAN_T5).save_pretrained(folder)


def build_with_genai(folder: Path, precision: str, name: str = SMOLLM2, **options: str) -> None:
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
    places = ["-i", checkpoint, "-o", str(folder), "-c", str(folder / "cache")]
    extra = [f"{key}={value}" for key, value in {"hf_token": "false", **options}.items()]
    subprocess.run([*builder, *places, "-p", precision, "--extra_options", *extra], check=True)


def fetch_minilm(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(published, folder / "model.onnx")


def fetch_piper(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), folder / "model.onnx")


def copy_ocr_model(folder: Path, role: str) -> None:
    """The models of PaddleOCR come with the package rapidocr."""
    files = importlib.metadata.files("rapidocr") or []
    (source,) = (file for file in files if file.suffix == ".onnx" and f"_{role}_" in file.name)
    shutil.copyfile(str(source.locate()), folder / "model.onnx")


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)[0]


def trace(folder: Path, model: Any, axes: dict[int, str], **inputs: Any) -> None:
    """Exports with PyTorch's older exporter, whose graphs ONNX Runtime's optimizer knows best."""
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        dynamic_axes=dict.fromkeys(inputs, axes),
        opset_version=17,
        dynamo=False,
    )


def export_reranker(folder: Path) -> None:
    loader = transformers.AutoModelForSequenceClassification
    model = FirstOutput(loader.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2"))
    mask = torch.tril(torch.ones(2, 9, dtype=torch.int64), 7)
    trace(folder, model, {0: "batch", 1: "tokens"}, input_ids=mask + 4, attention_mask=mask)


def export_wav2vec2(folder: Path) -> None:
    model = FirstOutput(transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"))
    trace(folder, model, {0: "batch", 1: "samples"}, x=torch.randn(2, 16000))


def export_dinov2(folder: Path) -> None:
    model = FirstOutput(transformers.AutoModel.from_pretrained("facebook/dinov2-small"))
    trace(folder, model, {0: "batch"}, x=torch.randn(2, 3, 224, 224))


def export_block(folder: Path, build: Callable[[], Any], *sizes: int) -> None:
    torch.manual_seed(0)
    axes = {0: "batch", 2: "height", 3: "width"} if len(sizes) == 4 else {0: "batch", 1: "frames"}
    trace(folder, build(), axes, x=torch.randn(*sizes))


def apply_transformer_optimizer(folder: Path, name: str, kind: str, heads: int) -> None:
    """Both models that it is used for are 384 wide."""
    from onnxruntime.transformers.optimizer import optimize_model

    source = str(ensure(name, folder.parent) / "model.onnx")
    model = optimize_model(source, kind, heads, 384, opt_level=0)
    model.save_model_to_file(str(folder / "model.onnx"))


def export_with_optimum(folder: Path, name: str, task: str) -> None:
    python = os.environ.get("GLUFUSE_TEST_OPTIMUM_PYTHON", sys.executable)
    # Its validation would only compare PyTorch with ONNX Runtime.
    program = "import sys; from optimum.exporters.onnx import main_export; "
    program += "main_export(*sys.argv[1:], do_validation=False)"
    subprocess.run([python, "-c", program, name, folder, f"{task}-with-past"], check=True)


def export_whisper(folder: Path) -> None:
    """The decoder for the tokens after the first is model.onnx, beside Optimum's other files."""
    export_with_optimum(folder, "openai/whisper-tiny", "automatic-speech-recognition")
    (folder / "decoder_with_past_model.onnx").rename(folder / "model.onnx")


PERCEPTION: dict[str, Callable[[Path], None]] = {
    "minilm-optimized": partial(apply_transformer_optimizer, name="minilm", kind="bert", heads=12),
    "reranker": export_reranker,
    "dinov2": export_dinov2,
    "dinov2-optimized": partial(apply_transformer_optimizer, name="dinov2", kind="vit", heads=6),
    "conformer": lambda folder: export_block(folder, blocks.conformer, 2, 50, 256),
    "wav2vec2": export_wav2vec2,
    "piper": fetch_piper,
    "ocr-detector": partial(copy_ocr_model, role="det"),
    "ocr-recognizer": partial(copy_ocr_model, role="rec"),
    "vae": lambda folder: export_block(folder, blocks.vae_decoder, 2, 4, 8, 8),
}
MODELS: dict[str, Callable[[Path], None]] = {
    "smollm2": partial(export_smollm2, dtype=torch.float32),
    "smollm2-fp16": partial(export_smollm2, dtype=torch.float16),
    "smollm2-int4": quantize_smollm2,
    "smollm2-optimum": partial(export_with_optimum, name=SMOLLM2, task="text-generation"),
    "smollm2-genai": partial(build_with_genai, precision="fp32"),
    "smollm2-genai-int4": partial(build_with_genai, precision="int4"),
    "smollm2-genai-int8": partial(build_with_genai, precision="int8"),
    "smollm2-genai-mixed": partial(build_with_genai, precision="int4", algo_config="k_quant_mixed"),
    "smollm2-360m-genai-int4": partial(
        build_with_genai, precision="int4", name="HuggingFaceTB/SmolLM2-360M-Instruct"
    ),
    "minilm": fetch_minilm,
    "whisper-decoder": export_whisper,
    "flan-t5-encoder": partial(
        export_encoder,
        loader=transformers.T5EncoderModel,
        name=FLAN_T5,
        attn_implementation="eager",  # the default one does not export
    ),
    "flan-t5-encoder-fp16": convert_flan_t5,
    "modernbert": partial(
        export_encoder, loader=transformers.AutoModel, name="answerdotai/ModernBERT-base"
    ),
    "yolov8n": partial(export_vision, build=detectors.V8Nano, side=320),
    "yolox-s": partial(export_vision, build=detectors.XSmall, side=320),
    "resnet-50": partial(export_vision, build=vision.resnet_50, side=224),
    "efficientnet-b0": partial(export_vision, build=vision.efficientnet_b0, side=224),
    **{name: partial(genai_families.build, name=name) for name in genai_families.FAMILIES},
    **PERCEPTION,
}


# No test needs these.
BENCHMARKED = ["smollm2-360m-genai-int4", "yolox-s", "resnet-50", *genai_families.FAMILIES]
BENCHMARKED += PERCEPTION


def ensure(name: str, root: Path) -> Path:
    folder = root / name
    if not (folder / "model.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        MODELS[name](folder)
    return folder


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Exporting makes millions of small objects, which the default would search again and again.
    gc.set_threshold(100_000)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(MODELS)}")
    parser.add_argument("--for-tests", action="store_true", help="only those that the tests need")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"unknown model: {', '.join(sorted(unknown))}")
    for name in arguments.names or MODELS:
        if not (arguments.for_tests and name in BENCHMARKED):
            print(ensure(name, arguments.folder) / "model.onnx")


if __name__ == "__main__":
    main()

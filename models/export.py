"""Export the full-size models that the benchmarks and the end-to-end tests use.

python models/export.py OUT_DIR [NAME ...]

Whisper and smollm2-optimum need a Python with optimum-onnx, in $GLUFUSE_TEST_OPTIMUM_PYTHON.
"""

from __future__ import annotations

import argparse
import gc
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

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
}


# No test needs these.
BENCHMARKED = ["smollm2-360m-genai-int4", "yolox-s", "resnet-50", *genai_families.FAMILIES]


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

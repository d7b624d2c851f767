"""Export tiny seeded transformers, for the ways in which exporters spell attention.

python models/tiny_transformers.py models/attention

Optimum needs a Python with optimum-onnx, in $GLUFUSE_TEST_OPTIMUM_PYTHON.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
import transformers
from export import Decoder, Encoder

_SIZES = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 160, "pad_token_id": 0}
# Scores must differ for a mistake to show.
_SPREAD = {"initializer_range": 0.25}
_GROUPED = {**_SIZES, **_SPREAD, "num_key_value_heads": 2, "head_dim": 8}
_T5 = {"vocab_size": 24, "d_model": 32, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 4}

CONFIGS: dict[str, Any] = {
    "llama": transformers.LlamaConfig(**_GROUPED),
    "gemma2": transformers.Gemma2Config(**_GROUPED, attn_logit_softcapping=2.0),
    "gpt2": transformers.GPT2Config(**_SIZES, **_SPREAD, n_inner=8, bos_token_id=1, eos_token_id=1),
    "bert": transformers.BertConfig(**_SIZES, **_SPREAD),
    "t5": transformers.T5Config(**_T5, decoder_start_token_id=0),
}
# Model, attention, exporter, opset.
TORCH_EXPORTS = [
    *(("llama", a, e, 20) for a in ("eager", "sdpa") for e in ("dynamo", "legacy")),
    *(("bert", a, e, 20) for a in ("eager", "sdpa") for e in ("dynamo", "legacy")),
    ("llama", "sdpa", "dynamo", 23),
    ("gemma2", "eager", "dynamo", 20),
    ("gpt2", "eager", "legacy", 14),
    ("t5", "eager", "dynamo", 20),
]
OPTIMUM_EXPORTS = {
    "llama": (transformers.AutoModelForCausalLM, "text-generation-with-past"),
    "gpt2": (transformers.AutoModelForCausalLM, "text-generation-with-past"),
    "bert": (transformers.AutoModel, "feature-extraction"),
}


def export_with_torch(path: Path, name: str, attention: str, exporter: str, opset: int) -> None:
    torch.manual_seed(0)
    config, tokens = CONFIGS[name], torch.ones(2, 5, dtype=torch.int64)
    axes = {"input_ids": {0: "batch", 1: "seq"}, "attention_mask": {0: "batch", 1: "seq"}}
    if name in ("bert", "t5"):
        loader = transformers.AutoModelForTextEncoding
        module = Encoder(loader.from_config(config, attn_implementation=attention))
        arguments, outputs = [tokens, tokens.clone()], ["last_hidden_state"]
    else:
        loader = transformers.AutoModelForCausalLM
        module = Decoder(loader.from_config(config, attn_implementation=attention))
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        past = [torch.zeros(2, heads, 3, 8) for _ in range(2)]
        arguments = [tokens, torch.ones(2, 8, dtype=torch.int64), tokens + 2, past]
        outputs = ["logits", "present.0.key", "present.0.value"]
        axes |= {"attention_mask": {0: "batch", 1: "total"}, "position_ids": axes["input_ids"]}
        axes |= {f"past_key_values.0.{part}": {0: "batch", 2: "past"} for part in ("key", "value")}
    options: dict[str, Any] = {"dynamic_axes": axes}
    if exporter == "dynamo":
        shapes = list(axes.values())
        options = {"dynamic_shapes": shapes[:3] + ([shapes[3:]] if shapes[3:] else [])}
    torch.onnx.export(
        module.eval(),
        tuple(arguments),
        path,
        input_names=list(axes),
        output_names=outputs,
        opset_version=opset,
        dynamo=exporter == "dynamo",
        external_data=False,
        verbose=False,
        **options,
    )
    _strip(path, path)


def export_with_optimum(folder: Path, name: str) -> None:
    torch.manual_seed(0)
    loader, task = OPTIMUM_EXPORTS[name]
    python = os.environ.get("GLUFUSE_TEST_OPTIMUM_PYTHON", sys.executable)
    with tempfile.TemporaryDirectory() as work:
        loader.from_config(CONFIGS[name]).save_pretrained(f"{work}/in")
        export = ["-m", "optimum.exporters.onnx", "--task", task, "-m", f"{work}/in"]
        subprocess.run([python, *export, f"{work}/out"], check=True)
        _strip(Path(work, "out", "model.onnx"), folder / f"{name}.optimum.onnx")


def _strip(source: Path, target: Path) -> None:
    """Exporters record stack traces, with the paths of the machine."""
    model = ir.load(source)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        node.doc_string = None
    model.graph.metadata_props.clear()
    onnx.save(ir.to_proto(model), target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, attention, exporter, opset in TORCH_EXPORTS:
        path = folder / f"{name}_{attention}_opset{opset}.{exporter}.onnx"
        export_with_torch(path, name, attention, exporter, opset)
    for name in OPTIMUM_EXPORTS:
        export_with_optimum(folder, name)


if __name__ == "__main__":
    main()

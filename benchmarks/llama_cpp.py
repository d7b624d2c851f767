"""SmolLM2-135M in llama.cpp at Q4_0, for context. Needs llama-quantize and llama-bench on PATH."""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import harness
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKS = {"decode": ["-p", "0", "-n", "8", "-d", "64"], "prefill": ["-p", "128", "-n", "0"]}


def write_gguf(path: Path) -> None:
    """Without a tokenizer, which llama-bench does not use."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain, quantized = Path(folder, "plain.gguf"), Path(folder, "q4_0.gguf")
        write_gguf(plain)
        subprocess.run(
            ["llama-quantize", plain, quantized, "Q4_0"], check=True, capture_output=True
        )
        harness.header("llama.cpp, Q4_0", "Time")
        for work, flags in WORKS.items():
            options = ["-t", str(harness.THREADS), "-r", "20", "-o", "json", *flags]
            output = subprocess.check_output(["llama-bench", "-m", quantized, *options])
            (result,) = json.loads(output)
            harness.row(work, harness.duration(result["avg_ns"] / 1e9 / max(result["n_gen"], 1)))


if __name__ == "__main__":
    main()

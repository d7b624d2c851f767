"""Times SmolLM2-135M in llama.cpp. It needs llama-quantize and llama-bench on PATH.

Build those with GGML_NATIVE=ON. llama.cpp runs in a process of its own, so its times are not
interleaved with ours, and on a shared machine they vary by up to twofold. Run this script and
whole_models.py in turn, and compare the best of three. In prefill llama.cpp computes only the last
token's logits, which spares it a fifth of the multiply-adds.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import gguf
import harness
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {
    f"decode after {size:,}": ["-p", "0", "-n", "8", "-d", str(size)] for size in (64, 2000)
}
WORKLOADS |= {f"prefill {size:,}": ["-p", str(size), "-n", "0"] for size in (128, 1024)}


def write_gguf(path: Path) -> None:
    """Writes the model without a tokenizer, which llama-bench does not use."""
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
        # The rotary embedding of llama.cpp pairs neighbouring values, and not the two halves.
        if "q_proj" in name or "k_proj" in name:
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_of(path: Path, flags: list[str]) -> str:
    options = ["-t", str(harness.THREADS), "-r", "8", "-o", "json", *flags]
    (result,) = json.loads(subprocess.check_output(["llama-bench", "-m", path, *options]))
    return harness.duration(statistics.median(result["samples_ns"]) / 1e9 / max(result["n_gen"], 1))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain, stored = Path(folder, "plain.gguf"), Path(folder, "stored.gguf")
        write_gguf(plain)
        harness.header("llama.cpp", *WORKLOADS)
        for storage in ("BF16", "Q4_0"):
            quantize = ["llama-quantize", str(plain), str(stored), storage]
            subprocess.run(quantize, check=True, capture_output=True)
            harness.row(storage, *(time_of(stored, flags) for flags in WORKLOADS.values()))


if __name__ == "__main__":
    main()

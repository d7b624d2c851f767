"""Builds one model of each of today's families with onnxruntime-genai's builder, in 4 bits.

The weights are random. A full model has the widths of a real one, with fewer layers, experts and
tokens. `python models/genai_families.py` rewrites the tiny ones in models/families, for the tests.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

SLIDING, FULL, LINEAR, CONV = "sliding_attention", "full_attention", "linear_attention", "conv"
_SIZE_NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_TINY_SIZES = 96, 64, 64, 2, 1
_TINY = {"head_dim": 32, "max_position_embeddings": 128}
_MXFP4_BLOCK = 32


class Family(NamedTuple):
    model_class: str
    sizes: tuple[int, ...]  # in the order of _SIZE_NAMES
    layers: list[str]
    settings: dict[str, Any]
    tiny: dict[str, Any]  # replaces some of the settings in a tiny model


def _rope(theta: float, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


def _long_rope(pairs: int, positions: int) -> dict[str, Any]:
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1.08**n for n in range(pairs)]}
    kind = dict.fromkeys(("rope_type", "type"), "longrope")
    rope = _rope(
        1e4,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=positions,
        **kind,
        **factors,
    )
    return rope | {"original_max_position_embeddings": positions}


def _multimodal_rope(share: float, *sections: int) -> dict[str, Any]:
    return _rope(
        1e7, partial_rotary_factor=share, mrope_section=list(sections), mrope_interleaved=True
    )


_UNTIED = {"tie_word_embeddings": False}
_HYBRID = _multimodal_rope(0.25, 11, 11, 10)
_TINY_HYBRID = _multimodal_rope(0.5, 3, 3, 2) | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_TINY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    # Qwen3-0.6B
    "qwen3": Family(
        "Qwen3ForCausalLM",
        (21760, 1024, 3072, 16, 8),
        [FULL] * 4,
        {"head_dim": 128, "max_position_embeddings": 40960, **_rope(1e6)},
        {},
    ),
    # Gemma 3 1B
    "gemma3": Family(
        "Gemma3ForCausalLM",
        (40320, 1152, 6912, 4, 1),
        [SLIDING, SLIDING, SLIDING, FULL],
        {"sliding_window": 512, "max_position_embeddings": 32768},
        {"sliding_window": 8},
    ),
    # Phi-4-mini
    "phi4-mini": Family(
        "Phi3ForCausalLM",
        (12544, 3072, 8192, 24, 8),
        [FULL] * 2,
        {"max_position_embeddings": 131072, "sliding_window": 262144, **_long_rope(48, 4096)},
        {"head_dim": 64, "hidden_size": 128, "max_position_embeddings": 256, **_long_rope(24, 160)},
    ),
    # gpt-oss-20b, with 8 of its 32 experts
    "gpt-oss": Family(
        "GptOssForCausalLM",
        (16768, 2880, 2880, 64, 8),
        [SLIDING, FULL],
        {"num_local_experts": 8, **_UNTIED},
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    ),
    # LFM2-8B-A1B, with 16 of its 32 experts
    "lfm2-moe": Family(
        "Lfm2MoeForCausalLM",
        (8192, 2048, 7168, 32, 8),
        [CONV, FULL],
        {"num_dense_layers": 0, "num_experts": 16, **_rope(1e6)},
        _TINY_EXPERTS,
    ),
    # LFM2-350M
    "lfm2": Family(
        "Lfm2ForCausalLM",
        (12288, 1024, 4608, 16, 8),
        [CONV, CONV, FULL],
        {"block_auto_adjust_ff_dim": False},
        {},
    ),
    # Qwen3.5-0.8B
    "qwen3.5": Family(
        "Qwen3_5ForConditionalGeneration",
        (41472, 1024, 3584, 8, 2),
        [LINEAR, LINEAR, LINEAR, FULL],
        {"linear_num_value_heads": 16, **_HYBRID},
        _TINY_HYBRID,
    ),
    # Qwen3.5-35B-A3B, with 64 of its 256 experts
    "qwen3.5-moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        (12416, 2048, 512, 16, 2),
        [LINEAR, FULL],
        {"num_experts": 64, **_HYBRID, **_UNTIED},
        {**_TINY_HYBRID, **_TINY_EXPERTS, "shared_expert_intermediate_size": 32},
    ),
}


def _empty_model(family: Family, *, is_tiny: bool) -> Any:
    layers = family.layers[-2:] if is_tiny else family.layers
    settings: dict[str, Any] = dict(
        zip(_SIZE_NAMES, _TINY_SIZES if is_tiny else family.sizes, strict=True)
    )
    settings |= {
        "num_hidden_layers": len(layers),
        "layer_types": layers,
        "tie_word_embeddings": True,
    }
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **family.settings}
    settings |= _TINY | family.tiny if is_tiny else {}
    model_class = getattr(transformers, family.model_class)
    if "ConditionalGeneration" in family.model_class:
        # The builder leaves out the image encoder, so it may be as small as possible.
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        settings = {
            "text_config": settings,
            "vision_config": vision,
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
    with torch.device("meta"):
        model = model_class(model_class.config_class(**settings))
    model.to(torch.bfloat16).to_empty(device="cpu").tie_weights()
    return model


def _random_state(name: str, model: Any, spread: float) -> dict[str, Any]:
    torch.manual_seed(0)
    state = {}
    for key, tensor in model.state_dict().items():
        if "norm" in key:
            adds_one = name.startswith(("gemma", "qwen3.5")) and "linear_attn" not in key
            tensor.normal_(0 if adds_one else 1, 0.1)
        elif key.endswith(("sinks", "A_log", "dt_bias")):
            tensor.normal_()
        elif tensor.ndim == 3 and "conv" in key:
            tensor.normal_(0, 0.5)
        else:
            tensor.uniform_(-spread, spread)
        if name == "gpt-oss" and tensor.ndim == 3:  # The builder reads these only as MXFP4.
            experts, K, N = tensor.shape
            blocks = experts, N, K // _MXFP4_BLOCK
            state[f"{key}_blocks"] = torch.randint(
                256, (*blocks, _MXFP4_BLOCK // 2), dtype=torch.uint8
            )
            state[f"{key}_scales"] = torch.randint(119, 121, blocks, dtype=torch.uint8)
        state[key] = tensor
    return state


def build(folder: Path, name: str, *, is_tiny: bool = False) -> None:
    from onnxruntime_genai.models import builder

    model = _empty_model(FAMILIES[name], is_tiny=is_tiny)
    with tempfile.TemporaryDirectory() as checkpoint:
        model.save_pretrained(
            checkpoint, state_dict=_random_state(name, model, 0.2 if is_tiny else 0.035)
        )
        del model
        # The builder wants a tokenizer, but the models are only ever given token ids.
        transformers.GPT2Tokenizer(vocab={"a": 0}, merges=[]).save_pretrained(checkpoint)
        places = None, checkpoint, str(folder), "int4", "cpu", f"{checkpoint}/cache"
        options = builder.parse_extra_options(*places, ["hf_token=false"])
        if name == "gemma3":  # The builder expects the rotary settings of transformers 4.
            config = options["hf_details"]["hf_config"]
            config.rope_parameters, config.rope_local_base_freq = _rope(1e6)["rope_parameters"], 1e4
        builder.create_model(*places, **options)
    for path in folder.glob("tokenizer*"):
        path.unlink()


if __name__ == "__main__":
    for family_name in FAMILIES:
        build(Path(__file__).with_name("families") / family_name, family_name, is_tiny=True)

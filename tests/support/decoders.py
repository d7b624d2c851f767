"""Tiny language models, and the folders that hold such."""

import json
from pathlib import Path

import numpy as np
import onnx
import tokenizers
from families.projection.blocks import Block

import glufuse
from glufuse import library
from support import ROOT, models

LLAMA, GPT2 = (ROOT / f"models/attention/{name}.optimum.onnx" for name in ("llama", "gpt2"))
LIBRARY = Path(glufuse.library_path()).name
VOCABULARY = 24
TABLE = np.random.default_rng(0).standard_normal((VOCABULARY, VOCABULARY), "f4")
BLOCK = Block((32, 64, 32))
CONFIG = {
    "model": {
        "decoder": {"session_options": {"log_id": "é", "provider_options": []}},
        "rms": 1e-5,
    },
    "search": {"top_p": 1.0},
}
CONFIG["model"]["decoder"]["filename"] = "model.onnx"


def merged(then_scale=1.0, else_scale=1.0, logits="logits"):
    """As Optimum merges a decoder with a cache and one without. It predicts from one token."""
    signature = f"""(int64[batch,seq] input_ids, T[batch,1,past,24] past_key,
        bool[1] use_cache_branch) => (T[batch,seq,24] {logits}, T[batch,1,total,24] present_key)"""
    body = f"""rows = Gather(table, input_ids) fresh = Unsqueeze(rows, one)
        {logits}, present_key = If<
            then_branch = a () => (T[?,?,?] p, T[?,?,?,?] q) {{
                p = Mul(rows, then_scale) q = Concat<axis=2>(past_key, fresh) }},
            else_branch = b () => (T[?,?,?] r, T[?,?,?,?] s) {{
                r = Mul(rows, else_scale) s = Identity(fresh) }}>(use_cache_branch)"""
    scales = {"then_scale": then_scale, "else_scale": else_scale}
    return models.parse(signature, body, {"table": TABLE, "one": [1], **scales})


def write_tokenizer(folder):
    """Its words are w0, w1, ..."""
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"))


def genai_folder(folder, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        BLOCK.model(), folder / "model.onnx", save_as_external_data=True, location="model.onnx.data"
    )
    text = json.dumps(CONFIG, indent=4) if config is None else config
    (folder / "genai_config.json").write_bytes(text.encode())
    write_tokenizer(folder)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def is_fused(path):
    """It also has to run."""
    session, x = library.open_session(path, library.session_options(plugin=False)), BLOCK.rows(3)
    assert models.error(session.run(None, {"x": x})[0], BLOCK.exact(x)) < 1e-5
    return bool(models.fused_nodes(onnx.load(path, load_external_data=False)))


def config_in(folder):
    return json.loads((folder / "genai_config.json").read_bytes())


def with_options(**options):
    decoder = {"filename": "model.onnx", "session_options": options}
    return json.dumps({"model": {"decoder": decoder}})

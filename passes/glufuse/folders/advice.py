"""The next step that a report recommends, which depends on the program that loads the model."""

from __future__ import annotations

import shlex
from pathlib import Path

import onnx_ir as ir

from glufuse.families import FAMILIES
from glufuse.folders import genai
from glufuse.fusion import last_logits
from glufuse.report import REGISTER, text

GENAI_IS_READY = (
    "load the optimized folder with onnxruntime-genai as before: it holds the library, "
    f"and {genai.CONFIG} names it"
)
# For a model that has replaced its original, although it gains nothing.
RESTORE = "run it without the library, or get the plain model back with `glufuse restore`"
_LOADERS = {
    "modules.json": (
        'SentenceTransformer(FOLDER, backend="onnx", model_kwargs={"session_options": options})'
    ),
    "config.json": "Optimum's from_pretrained(FOLDER, session_options=options)",
}


def for_file(source: Path, destination: Path | None) -> str:
    result = destination or source
    config = genai.config_of(result) or genai.config_of(source)
    if config is None:
        return for_folder(source.parent)
    if config.obstacle:
        return f"keep the original, since this one would be slower: {config.obstacle}"
    if config.names(result) and config.has_library:
        return GENAI_IS_READY
    folder = shlex.quote(str(config.folder))
    if config.links_to_library:
        return (
            f"run `glufuse optimize {folder} NEW_FOLDER`, or download it with `--local-dir`: "
            "onnxruntime-genai refuses a library that is a link out of its folder"
        )
    return (
        f"run `glufuse optimize {folder} {folder}`. Until {genai.CONFIG} names the library as "
        "custom_ops_library, onnxruntime-genai runs an optimized model more slowly than its "
        "original"
    )


def for_folder(folder: Path) -> str:
    for mark, loader in _LOADERS.items():
        if (folder / mark).is_file():
            return f"{REGISTER}, and pass those to {loader}"
    return REGISTER


def for_genai_decoder(model: ir.Model) -> list[str]:
    """Suggests `--logits last` for a decoder that returns the logits of every token."""
    decoder = last_logits.find_decoder(model, FAMILIES)
    if decoder is None or decoder.gives_one_token or last_logits.why_uncuttable(model, decoder):
        return []
    facts = FAMILIES.facts(model)
    saved = f"{text.percent(last_logits.share_saved(facts, FAMILIES, decoder))} of a prompt's "
    saved += "multiply-adds with weights"
    if isinstance(vocabulary := decoder.dims[2], int) and (dtype := facts.dtype(decoder.logits)):
        saved += f", and {text.size(int(vocabulary * dtype.itemsize))} of memory for each token"
    return [f"genai reads only the last token's logits. `--logits last` would save {saved}."]

"""Folders for onnxruntime-genai, whose configuration has to name the library."""

import json
import shutil
from pathlib import Path

import pytest
from support import cli, decoders
from support.decoders import (
    CONFIG,
    LIBRARY,
    config_in,
    contents,
    genai_folder,
    is_fused,
    with_options,
)

import glufuse

CONFIGS = {
    "indented": json.dumps(CONFIG, indent=4),
    "from Windows": "\ufeff"
    + json.dumps(CONFIG, indent="\t", ensure_ascii=False).replace("\n", "\r\n"),
    "compact": json.dumps(CONFIG, separators=(",", ":")),
    "empty options": with_options(),
    "no options": '{"model": {"decoder": {"filename": "./model.onnx", "x": "}{\\""}}}',
}


@pytest.mark.parametrize("text", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_genai_gains_the_library_and_restore_takes_it_away(text, is_in_place, tmp_path):
    source = genai_folder(tmp_path / "in", text)
    before, expected = contents(source), config_in(source)
    out, back = (source, source) if is_in_place else (tmp_path / "out", tmp_path / "back")
    for _ in range(2):
        assert "onnxruntime-genai as before" in glufuse.optimize(source, out).next_step
    expected["model"]["decoder"].setdefault("session_options", {})["custom_ops_library"] = LIBRARY
    assert config_in(out) == expected
    assert (out / LIBRARY).read_bytes() == Path(glufuse.library_path()).read_bytes()
    assert cli.as_json("restore", out, back) == {"restored": 1, "warnings": []}
    assert contents(back).keys() == before.keys()
    assert json.dumps(config_in(back)) == json.dumps(json.loads(text.encode()))


def test_each_part_with_options_of_its_own_gets_the_library(tmp_path):
    config = json.loads(with_options(custom_ops_library=f"/old/{LIBRARY}"))
    config["model"]["encoder"] = {"filename": "e.onnx"}
    config["model"]["decoder"]["pipeline"] = [
        {"head": {"filename": "h.onnx", "session_options": {}}}
    ]
    glufuse.optimize(genai_folder(tmp_path / "sub", json.dumps(config)).parent, tmp_path)
    parts, ours = config_in(tmp_path / "sub")["model"], {"custom_ops_library": LIBRARY}
    assert parts["decoder"]["session_options"] == ours
    assert parts["decoder"]["pipeline"][0]["head"]["session_options"] == ours
    assert parts["encoder"] == {"filename": "e.onnx"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"custom_ops_library": "libother.so"}, "loads only one"),
        ({"provider_options": [{"cuda": {}}]}, "runs it on cuda"),
        ({"session.model_external_initializers_file_folder_path": "x"}, "our data would not be"),
    ],
)
def test_a_model_that_genai_would_run_more_slowly_is_left(options, reason, tmp_path):
    before = contents(genai_folder(tmp_path, with_options(**options)))
    assert reason in str(glufuse.optimize(tmp_path, tmp_path))
    assert contents(tmp_path) == before


def test_a_single_file_in_a_genai_folder_says_what_is_left_to_do(tmp_path):
    path = genai_folder(tmp_path) / "model.onnx"
    printed = cli.glufuse("optimize", path, path).stdout
    assert f"Next: run `glufuse optimize {tmp_path} {tmp_path}`" in printed
    assert config_in(tmp_path) == CONFIG
    assert "Next: run" in str(glufuse.optimize(tmp_path, None))
    assert "genai will not get" in cli.as_json("bench", path, path, "--seconds", "0")["warnings"][0]
    shutil.copy(decoders.LLAMA, tmp_path / "larger.onnx")
    assert "as before" in glufuse.optimize(tmp_path, tmp_path, everywhere=True).next_step
    assert "as before" in glufuse.optimize(path, path).next_step


@pytest.mark.parametrize("name", ["cpu", "CPU", "CPUExecutionProvider"])
def test_each_name_of_the_cpu(name, tmp_path):
    genai_folder(tmp_path, with_options(provider_options=[{name: {}}]))
    assert glufuse.optimize(tmp_path, tmp_path).sites


def test_models_that_are_named_by_other_keys(tmp_path):
    parts = {"decoder": {}, "moonshine": {"encoder_filename": "model.onnx"}}
    glufuse.optimize(genai_folder(tmp_path, json.dumps({"model": parts})), tmp_path)
    assert is_fused(tmp_path / "model.onnx")
    options = config_in(tmp_path)["model"]["decoder"]["session_options"]
    assert options == {"custom_ops_library": LIBRARY}


def test_a_library_that_links_into_the_hubs_cache_is_not_ready(tmp_path):
    blobs, snapshot = genai_folder(tmp_path / "repo/blobs"), tmp_path / "repo/snapshots/abc"
    glufuse.optimize(blobs, blobs)
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert "refuses a library that is a link" in glufuse.optimize(snapshot, None).next_step
    glufuse.optimize(snapshot, tmp_path / "out")
    assert "as before" in glufuse.optimize(tmp_path / "out", None).next_step

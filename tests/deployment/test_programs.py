"""The recipes of docs/programs.md, as they stand there, with the real libraries."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import wave

import numpy as np
import pytest
from support import ROOT, module, require

_, *_SECTIONS = (ROOT / "docs/programs.md").read_text().split("\n## ")
RECIPES = {
    section.splitlines()[0]: dict(re.findall(r"```(sh|python)\n(.*?)```", section, re.DOTALL))
    for section in _SECTIONS
}


def run(name, folder, python=sys.executable, *, with_glufuse=True, options=""):
    """Returns what a recipe prints, with `glufuse run` or with plain Python."""
    (folder / "app.py").write_text(RECIPES[name].get("python", ""))
    start = shlex.quote(python) + (r" -m \g<0>" if with_glufuse else "")
    script = re.sub(r"glufuse run( --unpad)?", start, RECIPES[name]["sh"]).rstrip() + options
    environment = os.environ | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "HF_HOME": module("huggingface_hub.constants").HF_HOME,
        "XDG_CACHE_HOME": str(folder),
    }
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def reports(folder):
    """Those of the models that went through the cache."""
    manifests = (path.read_text() for path in folder.glob("glufuse/*/manifest"))
    return [json.loads(text.partition("\n")[2])["report"] for text in manifests]


@pytest.mark.parametrize("name", ["fastembed", "sentence-transformers"])
def test_embeddings(name, tmp_path):
    python = sys.executable
    if name == "fastembed":
        module("fastembed")
    else:
        python = os.environ.get("GLUFUSE_TEST_OPTIMUM_PYTHON")
        require(python, "a Python with optimum-onnx and glufuse in $GLUFUSE_TEST_OPTIMUM_PYTHON")
    expected, actual = (
        np.array(run(name, tmp_path, python, with_glufuse=flag).split()[-8:], float)
        for flag in (False, True)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-6)
    assert any(report["unpad"] and report["coverage"] == 1 for report in reports(tmp_path))


def test_rapidocr(tmp_path):
    module("rapidocr")
    page = module("PIL.Image").new("RGB", (640, 320), "white")
    font = module("PIL.ImageFont").load_default(28)
    module("PIL.ImageDraw").Draw(page).text((40, 140), "A garden needs sun", "black", font)
    page.save(tmp_path / "page.png")
    assert "garden needs sun" in (printed := run("RapidOCR", tmp_path))
    assert printed == run("RapidOCR", tmp_path, with_glufuse=False)
    assert len(reports(tmp_path)) == 3 and any(report["sites"] for report in reports(tmp_path))


def test_piper(tmp_path):
    module("piper")
    sounds = []
    for flag in (False, True):
        run("Piper", tmp_path, with_glufuse=flag, options=" --noise-scale 0 --noise-w-scale 0")
        with wave.open(str(tmp_path / "garden.wav")) as sound:
            sounds.append(np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768)
    assert len(sounds[0]) > 16_000 and len(reports(tmp_path)) == 1
    np.testing.assert_allclose(*sounds, atol=2e-3)

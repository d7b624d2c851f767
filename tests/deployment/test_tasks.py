"""The commands of docs/tasks.md and of the README, as they stand there."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, module

SECTIONS = (ROOT / "docs/tasks.md").read_text().split("\n## Speed up ")[1:]
PRINTED = {
    "a genai model": ["Perplexity", "Tokens per second", "The capital of France is "],
    "an embedding model": ["input_ids [8, 128]", "Padding: 50%", "(1, 384)"],
    "a detector": ["images [1, 3, 640, 640]", "(1, 84, 8400)"],
}


def test_the_first_commands_of_the_readme(tmp_path):
    """They run here without their virtual environment."""
    install, *commands = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[
        1
    ].splitlines()
    assert "pip install ." in install
    (tmp_path / "models").symlink_to(ROOT / "models")
    script = "\n".join(commands).replace(".venv/bin", sysconfig.get_path("scripts"))
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    assert "Fused: 100%" in printed and "x the speed of A" in printed


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.splitlines()[0])
def test_task(section, exported, tmp_path):
    module("onnxruntime_genai")
    (tmp_path / "models").symlink_to(ROOT / "models")
    (tmp_path / "exported").symlink_to(exported("yolov8n").parents[1])
    path = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    printed = ""
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", section, re.DOTALL):
        command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        printed += subprocess.check_output(
            [*command, code], cwd=tmp_path, env=os.environ | path, text=True
        )
    for words in ["Fused: ", "The models agree.", *PRINTED[section.splitlines()[0]]]:
        assert words in printed

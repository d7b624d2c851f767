import os
import pty
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support import ROOT, cli, models
from support.cli import as_json

import glufuse

LLAMA = ROOT / "models/exports/llama_fp16.dynamo.onnx"


def test_optimize_and_inspect_print_one_report(tmp_path):
    flags = ["--skip", "MLP", "--skip", "Linear", "--workspace-budget", "1536"]
    flags += ["--dim", "seq=9", "--dim", "batch=2", "--everywhere"]
    written = cli.glufuse("optimize", LLAMA, "out.onnx", *flags, cwd=tmp_path)
    assert (written.returncode, written.stderr) == (0, "")
    rows = [line.split() for line in written.stdout.splitlines()]
    assert ["2", "SwiGLU", "SwiGLU", "float16", "128", "1,536", "B"] in rows
    assert "Worst error in 1 check" in written.stdout
    (tmp_path / "out.onnx").unlink()
    assert cli.glufuse("inspect", LLAMA, *flags, cwd=tmp_path).stdout == written.stdout
    assert not any(tmp_path.iterdir())


def test_json_keys():
    report = as_json("inspect", LLAMA, "--everywhere", "--skip", "Linear")
    assert report["counts"] == {"Attention": 2, "MLP": 2}
    assert report["nodes_before"] == len(onnx.load(LLAMA).graph.node) != report["nodes_after"]
    assert report.keys() >= {
        *("target", "sites", "left_alone", "checks", "worst_error"),
        *("rounding_error", "warnings"),
    }
    assert report["sites"][0].keys() >= {
        *("kind", "op", "output", "dtype", "tile", "workspace_bytes", "workspace_min"),
        *("workspace_max", "shared_workspace_bytes", "weights", "note"),
    }


def test_names_from_a_model_stay_plain_text(tmp_path):
    name = "[bold red]x[/] \x1b[2J\nsecond line"
    model = models.parse("(T[3] a) => (T[3] y, T[3] s)", "s = Sigmoid(a) y = Mul(a, s)")
    model.graph.node[0].output[0] = model.graph.node[1].input[1] = model.graph.output[1].name = name
    onnx.save(model, tmp_path / "in.onnx")
    assert (
        r"[bold red]x[/] \x1b[2J\nsecond line"
        in cli.glufuse("inspect", tmp_path / "in.onnx").stdout
    )


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "glufuse", "inspect", LLAMA, "--everywhere"]
    subprocess.run(
        command,
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    assert b"Checking" in os.read(ours, 1 << 16)


def test_workspace():
    arguments = ["workspace", "SwiGLU", "--shape", "512,11008", "--dtype", "float16"]
    plan = as_json(*arguments, "--target", "ascend910b")
    assert (plan["min"], plan["max"]) == (1536, 6 * 2 * 512 * 11008)
    assert plan["tile"] * plan["full_tiles"] + plan["tail"] == 512 * 11008
    assert "full tiles  22016" in cli.glufuse(*arguments).stdout
    assert as_json("workspace", "CumSum", "--shape", "2,16,37")["min"] == 16 * 40 * 8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            ["workspace", "GeGLU", "--shape", "9", "--dtype", "float16", "--workspace-budget", "9"],
            "minimum of 1024",
        ),
        (["workspace", "SwiGLU", "--shape", "9,seq"], "--shape takes sizes"),
        (["inspect", LLAMA, "--dim", "seq"], "--dim takes NAME=SIZE"),
        (["inspect", LLAMA, "--target", "tpu"], "unknown target 'tpu'"),
        (["inspect", LLAMA, "--weights", "int8"], "not 'int8'"),
        (["restore", "missing.onnx", "out.onnx"], "cannot read 'missing.onnx'"),
        (["verify", LLAMA, LLAMA, "--dim", "sq=3"], "no input has a dimension 'sq'"),
    ],
)
def test_errors_are_one_line(arguments, cause):
    cli.assert_error(cli.glufuse(*arguments), cause)


def test_library(tmp_path):
    assert cli.glufuse("library").stdout.strip() == glufuse.library_path()
    copy = Path(as_json("library", "--copy-to", tmp_path / "new")["path"])
    assert list((tmp_path / "new").iterdir()) == [copy]
    assert copy.read_bytes() == Path(glufuse.library_path()).read_bytes()

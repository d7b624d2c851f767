import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import ROOT, cli, gates, models
from support.blocks import Block

import glufuse
from glufuse import GlufuseError, files
from glufuse.runtime import timing
from glufuse.runtime.inputs import make_inputs

LLAMA = ROOT / "models/exports/llama_fp16.dynamo.onnx"


def as_json(*arguments):
    result = cli.glufuse(*arguments, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_optimize_and_inspect_print_one_report(tmp_path):
    flags = ["--skip", "MLP", "--skip", "Linear", "--workspace-budget", "1536"]
    flags += ["--dim", "seq=9", "--dim", "batch=2"]
    written = cli.glufuse("optimize", LLAMA, "out.onnx", *flags, cwd=tmp_path)
    assert (written.returncode, written.stderr) == (0, "")
    assert written.stdout.splitlines()[1].split() == [
        "2",
        "SwiGLU",
        "SwiGLU",
        "float16",
        "128",
        "1,536",
        "B",
    ]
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
        *("rounding_error", "cpu_class", "warnings"),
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
    command = [sys.executable, "-m", "glufuse", "inspect", LLAMA]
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


def test_verify(tmp_path):
    a, b, other = (tmp_path / f"{name}.onnx" for name in ("a", "b", "other"))
    onnx.save(Block().model(), a)
    onnx.save(Block(seed=1).model(), other)
    glufuse.optimize(a, b)
    assert as_json("verify", a, b, "--dim", "N=5")["passed"]
    assert cli.glufuse("verify", a, b, "--dim", "N=1", "--tolerance", "1e-12").returncode == 1
    differing = cli.glufuse("verify", a, other)
    assert differing.returncode == 1
    assert "DIFFERS" in differing.stdout
    # With no bias, only zeros make these two agree: so the user's inputs were the ones used.
    np.savez(tmp_path / "zeros.npz", x=np.zeros((2, 24), np.float32))
    assert as_json("verify", a, other, "--inputs", tmp_path / "zeros.npz")["passed"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"y": np.zeros(3, np.float32)}, "lacks the input 'a'"),
        ({"a": np.zeros(3, np.float32), "c": np.zeros(1)}, "'c', which is no input"),
        ({"a": np.zeros(3)}, "is float64, but the model takes float32"),
        ({"a": np.array([{}], object)}, "cannot read"),
        (None, "not an .npz file"),
    ],
)
def test_bad_user_inputs(arrays, cause, tmp_path):
    path = tmp_path / "inputs.npz"
    path.write_text("1,2,3") if arrays is None else np.savez(path, **arrays)
    model = files.load_bytes(gates.swish_model().SerializeToString(), None).model
    with pytest.raises(GlufuseError, match=cause):
        make_inputs(model, path, {}, 0)


@pytest.mark.parametrize("total", ["total", '"past + seq"', "?"])
def test_seeded_inputs_suit_a_decoder(total):
    signature = f"""(int64[batch,seq] input_ids, int64[batch,{total}] attention_mask,
        int64[batch,seq] position_ids, T[batch,2,past,4] past_key) => (T[] y)"""
    model = models.parse(signature, "y = Gather(table, input_ids)", {"table": np.ones((5, 2), "f")})
    loaded = files.load_bytes(model.SerializeToString(), None).model
    feeds = make_inputs(loaded, None, {"seq": 50, "past": 7}, 0)
    assert feeds["attention_mask"].tolist() == [[1] * 57]
    assert feeds["position_ids"].tolist() == [list(range(7, 57))]
    assert feeds["past_key"].shape == (1, 2, 7, 4)
    assert set(feeds["input_ids"].ravel()) == set(range(5))


def test_bench():
    result = as_json("bench", LLAMA, LLAMA, "--seconds", "0", "--threads", "1")
    assert 0 < result["low"] <= result["speedup"] <= result["high"]
    assert all(
        result[f"{m}_{key}"] > 0
        for m in "ab"
        for key in ("seconds", "load_seconds", "resident_bytes")
    )


@pytest.mark.parametrize(("cost", "within_noise"), [(0.5, False), (0.99, True), (1.2, False)])
def test_timing_on_a_simulated_clock(cost, within_noise, monkeypatch):
    ticks = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(ticks))
    result = timing.compare(lambda: ticks.append(1), lambda: ticks.append(cost), 0)
    assert result.speedup == pytest.approx(1 / cost)
    assert result.within_noise == within_noise

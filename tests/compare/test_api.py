"""`glufuse.verify` and `glufuse.bench` return what the commands print as JSON."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from support import cli, models

import glufuse

BLOCK = Block((32, 64, 32))


@pytest.fixture
def pair(tmp_path):
    onnx.save(BLOCK.model(), tmp_path / "a.onnx")
    onnx.save(models.fuse(BLOCK.model())[0], tmp_path / "b.onnx")
    return tmp_path / "a.onnx", str(tmp_path / "b.onnx")


def test_verify(pair, tmp_path):
    assert glufuse.verify(*pair, dims={"N": 5}, seed=3) == cli.as_json(
        "verify", *pair, "--dim", "N=5", "--seed", 3
    )
    arrays = {"x": np.full((2, 32), np.nan, np.float32)}
    np.savez(tmp_path / "nan.npz", **arrays)
    printed = cli.as_json("verify", *pair, "--inputs", tmp_path / "nan.npz", status=1)
    assert not printed["passed"]
    for inputs in (arrays, tmp_path / "nan.npz"):
        assert glufuse.verify(*pair, inputs=inputs) == printed


def test_bench_in_a_script_without_a_main_guard(pair, tmp_path):
    call = f"glufuse.bench('{pair[0]}', '{pair[1]}', seconds=0, threads=1, dims={{'N': 5}})"
    (tmp_path / "script.py").write_text(f"import glufuse, json; print(json.dumps({call}))")
    found = json.loads(subprocess.check_output([sys.executable, tmp_path / "script.py"]))
    assert found.keys() == cli.as_json("bench", *pair, "--seconds", 0).keys()
    assert found["shapes"] == {"x": [5, 32]} and found["speedup"] > 0 < found["b_resident_bytes"]


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (glufuse.verify, {"seed": -1}, "'seed' is -1"),
        (glufuse.verify, {"inputs": {"z": [1]}}, "holds 'z', which is no input"),
        (glufuse.verify, {"inputs": {"x": np.ones((1, 32))}}, "is float64"),
        (glufuse.bench, {"padding": 0.5}, "needs an attention mask"),
        (glufuse.bench, {"dims": {"N": -2}}, "'N' is -2"),
    ],
)
def test_bad_options(pair, function, options, cause):
    with pytest.raises(glufuse.GlufuseError, match=cause):
        function(*pair, **options)

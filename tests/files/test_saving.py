"""No save loses a model's weights: not another model's, and not when it is cut short."""

import errno
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from support import cli, models
from support.files import assert_runs, names, save, snapshot

import glufuse
from glufuse import GlufuseError
from glufuse.files import locks, references


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("in.onnx_data", "out.onnx_data"),
        ("in.onnx.data", "out.onnx.data"),
        ("w.bin", "out.onnx.data"),
    ],
)
def test_the_data_file_follows_the_inputs_convention(given, written, tmp_path):
    source = save(tmp_path / "from", location=given)
    glufuse.optimize(source, tmp_path / "out.onnx")
    assert names(tmp_path) == ["from", "out.onnx", written]


@pytest.mark.parametrize("data", ["model.onnx_data", "model.onnx.data", "w.bin", "w.next", "sub/w"])
def test_in_place_keeps_both_names(data, tmp_path):
    (tmp_path / data).parent.mkdir(exist_ok=True)
    path = save(tmp_path, "model.onnx", location=data)
    for operation in (glufuse.optimize, glufuse.restore, glufuse.optimize):
        operation(path, path)
        assert snapshot(tmp_path).keys() == {path, tmp_path / data}
        assert_runs(path)
    before = snapshot(tmp_path)
    assert not glufuse.optimize(path, path).warnings
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "options", [{"all_tensors_to_one_file": False}, {"location": "in.onnx.0123456789ab.data"}]
)
def test_in_place_gives_other_data_files_the_usual_name(options, tmp_path):
    path = save(tmp_path, **options)
    glufuse.optimize(path, path)
    assert names(tmp_path) == ["in.onnx", "in.onnx.data"]
    assert_runs(path)


@pytest.mark.parametrize("name", ["v1.onnx", "out.onnx.bak", "v1"])
def test_a_renamed_output_keeps_its_weights(name, tmp_path):
    out = tmp_path / "out.onnx"
    glufuse.optimize(save(tmp_path / "first"), out)
    out.rename(tmp_path / name)
    for _ in range(2):
        report = glufuse.optimize(save(tmp_path / f"next{_}", seed=1), out)
        assert report.warnings == [
            "'out.onnx.data' is in use, so the weights are in 'out.onnx.2.data'"
        ]
        assert_runs(out, seed=1)
        assert_runs(tmp_path / name)


@pytest.mark.parametrize("duplicate", [shutil.copy, os.link])
def test_a_copy_keeps_its_weights(duplicate, tmp_path):
    path, copy = save(tmp_path), tmp_path / "copy.onnx"
    glufuse.optimize(path, path)
    duplicate(path, copy)
    glufuse.restore(path, path)
    assert_runs(copy)
    assert_runs(path)


@pytest.mark.parametrize("name", ["copy.json", "copy.textproto", "copy.onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_copy_in_text_keeps_its_weights(name, tmp_path):
    path = save(tmp_path)
    onnx.save(onnx.load(path, load_external_data=False), tmp_path / name)
    before = (tmp_path / "in.data").read_bytes()
    glufuse.optimize(path, path)
    assert (tmp_path / "in.data").read_bytes() == before


def test_a_copy_that_cannot_be_read_keeps_its_weights(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    path = save(tmp_path)
    shutil.copy(path, tmp_path / "theirs.onnx")
    monkeypatch.setattr(references, "in_any_format", refuse)
    glufuse.optimize(path, path)
    assert_runs(tmp_path / "theirs.onnx")


def test_a_file_of_unknown_use_is_not_changed(tmp_path):
    """A model in another folder may need it. Only the same bytes may take its name."""
    (tmp_path / "to").mkdir()
    source, out = save(tmp_path), tmp_path / "to/out.onnx"
    for _ in range(2):
        assert not glufuse.optimize(source, out).warnings
        out.unlink()
    before = snapshot(out.parent)
    assert "is in use" in glufuse.optimize(source, out, skip=["MLP"]).warnings[0]
    assert snapshot(out.parent).items() > before.items()


def test_a_lock_of_another_program_is_not_waited_for_forever(tmp_path, monkeypatch):
    path = save(tmp_path)
    for name in ("_MAX_READER_SECONDS", "_MAX_WRITER_SECONDS"):
        monkeypatch.setattr(locks, name, 0.05)
    with locks.locked(tmp_path, exclusive=True):
        assert glufuse.optimize(path, None).sites
        with pytest.raises(GlufuseError, match="another program has locked it"):
            glufuse.optimize(path, path)


def test_a_link_to_the_model_follows_it(tmp_path):
    path = save(tmp_path)
    (tmp_path / "latest.onnx").symlink_to(path.name)
    glufuse.optimize(path, path)
    assert names(tmp_path) == ["in.data", "in.onnx", "latest.onnx"]


def test_a_model_under_the_data_files_name_stays(tmp_path):
    source = save(tmp_path, "out.onnx.data")
    glufuse.optimize(source, tmp_path / "out.onnx")
    assert_runs(source)
    assert_runs(tmp_path / "out.onnx")


def test_replacing_an_output_deletes_only_its_own_data(tmp_path):
    source = save(tmp_path / "from")
    out = save(tmp_path, "out.onnx", seed=1, location="old.bin")
    model = onnx.load(out, load_external_data=False)
    onnx.helper.set_model_props(model, {"location": "notes.txt"})
    out.write_bytes(model.SerializeToString())
    (tmp_path / "notes.txt").write_text("mine")
    glufuse.optimize(source, out)
    assert names(tmp_path) == ["from", "notes.txt", "out.onnx", "out.onnx.data"]


@pytest.mark.parametrize("owner", ["in", "other"])
def test_the_output_may_not_name_a_data_file(owner, tmp_path):
    source = save(tmp_path)
    save(tmp_path, "other.onnx", location="other.data")
    before = snapshot(tmp_path)
    with pytest.raises(GlufuseError, match="it holds a model's weights"):
        glufuse.optimize(source, tmp_path / f"{owner}.data")
    assert snapshot(tmp_path) == before


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def test_private_files_stay_private(tmp_path):
    path = save(tmp_path)
    path.chmod(0o640)
    (tmp_path / "in.data").chmod(0o600)
    glufuse.optimize(path, path)
    glufuse.optimize(path, tmp_path / "out.onnx")
    expected = {"in.onnx": 0o640, "in.data": 0o600, "out.onnx": 0o600, "out.onnx.data": 0o600}
    assert modes(tmp_path) == expected


def test_saves_to_one_path_at_once(tmp_path):
    sources = [save(tmp_path / str(seed), seed=seed) for seed in range(4)]
    (tmp_path / "to").mkdir()
    out = tmp_path / "to/out.onnx"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda source: glufuse.optimize(source, out), sources * 5))
    assert names(out.parent) == ["out.onnx", "out.onnx.data"]
    feeds = {"x": np.ones((1, 32), np.float32)}
    actual, *expected = (models.run(onnx.load(path), feeds)[0] for path in (out, *sources))
    assert sum(np.allclose(actual, result, atol=1e-4) for result in expected) == 1


def test_an_input_that_is_replaced_meanwhile_is_an_error(tmp_path):
    path = save(tmp_path)

    def progress(step, done, total):
        if (step, done) == ("Saving", 0):
            glufuse.optimize(path, path)

    with pytest.raises(GlufuseError, match="changed while the model was being read"):
        glufuse.optimize(path, path, progress=progress)
    assert_runs(path)


@pytest.mark.parametrize("failing", [1, 2, 3, 4])
def test_the_model_is_whole_after_each_step(failing, tmp_path, monkeypatch):
    path, replace, calls = save(tmp_path), os.replace, []

    def fail(*arguments):
        calls.append(arguments)
        if len(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        replace(*arguments)

    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(GlufuseError, match="cannot write"):
        glufuse.optimize(path, path)
    assert_runs(path)
    glufuse.optimize(path, path)
    assert_runs(path)
    assert names(tmp_path) == ["in.data", "in.onnx"]


def test_restore_shares_what_was_shared(tmp_path):
    block = Block((24, 72, 24))
    second = "c = MatMul(y, a_weight) d = MatMul(y, other) r = Relu(c) k = Mul(r, d)"
    second += " u = MatMul(k, y_weight) v = MatMul(u, b_weight) z = MatMul(v, other)"
    second = second.replace("MatMul(y, other)", "Gemm<transB=1>(y, other)")
    weights = block.constants | {"other": block.constants["y_weight"] + 1}
    original = models.parse("(T[N,24] x) => (T[N,24] z)", block.body + second, weights)
    onnx.save(original, path := tmp_path / "model.onnx")
    assert glufuse.optimize(path, path, everywhere=True).counts == {"MLP": 2, "Linear": 2}
    glufuse.restore(path, path)
    assert len(onnx.load(path).graph.initializer) == len(weights)
    models.assert_same_results(original, onnx.load(path))


@pytest.fixture
def earlier(tmp_path):
    """An input, and an earlier output that differs from the next."""
    glufuse.optimize(save(tmp_path), tmp_path / "out.onnx", skip=["MLP"])
    return snapshot(tmp_path)


def test_a_full_disk_loses_nothing(earlier, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would leave it cut short

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = cli.glufuse("optimize", "in.onnx", "out.onnx", cwd=tmp_path, preexec_fn=limit)
    cli.assert_error(result, "cannot write 'out.onnx'")
    assert snapshot(tmp_path) == earlier


STOP_AT = """
import os, signal, sys
from glufuse.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
number, name, call = int(sys.argv.pop()), sys.argv.pop(), int(sys.argv.pop())
real, calls = getattr(os, name), []
def stopping(*arguments):
    calls.append(arguments)
    if len(calls) == call:
        os.kill(os.getpid(), number)
    return real(*arguments)
setattr(os, name, stopping)
main()
"""


@pytest.mark.parametrize(
    ("call", "function", "stop"),
    [
        (1, "fsync", signal.SIGINT),
        (2, "fsync", signal.SIGTERM),
        (1, "fsync", signal.SIGKILL),
        (2, "replace", signal.SIGKILL),
        (4, "replace", signal.SIGKILL),
    ],
)
def test_stopping_midway_loses_nothing(call, function, stop, earlier, tmp_path):
    arguments = ["optimize", "in.onnx", "out.onnx", str(call), function, str(int(stop))]
    result = subprocess.run(
        [sys.executable, "-c", STOP_AT, *arguments], cwd=tmp_path, capture_output=True
    )
    assert result.returncode in (-stop, 128 + stop)
    assert b"Traceback" not in result.stderr
    assert stop == signal.SIGKILL or snapshot(tmp_path) == earlier
    assert_runs(tmp_path / "in.onnx")
    assert_runs(tmp_path / "out.onnx")

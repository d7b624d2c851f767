"""InferenceSession's cache_dir."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from families.projection.blocks import Block
from support import models
from support.decoders import BLOCK, genai_folder

import glufuse
from glufuse.session import loading as sessions

X = BLOCK.rows(3)


@pytest.fixture
def path(tmp_path):
    return genai_folder(tmp_path / "model") / "model.onnx"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives a session, and whether it came from the cache."""
    fusions, fuse = [], sessions.fuse_loaded
    monkeypatch.setattr(sessions, "fuse_loaded", lambda *given: fusions.append(1) or fuse(*given))

    def load(source, *arguments, **keywords):
        fusions.clear()
        session = glufuse.InferenceSession(
            source, *arguments, cache_dir=tmp_path / "cache", **keywords
        )
        return session, not fusions

    return load


def error(session, block=BLOCK):
    return models.error(session.run(None, {"x": X})[0], block.exact(X))


@pytest.mark.parametrize("is_bytes", [False, True])
def test_the_second_load_hits_and_has_the_report(load, path, is_bytes):
    source = BLOCK.model().SerializeToString() if is_bytes else path
    (first, first_hit), (second, second_hit) = (
        load(source),
        load(source, options := ort.SessionOptions()),
    )
    assert (first_hit, second_hit) == (False, True)
    assert second.report == first.report and second.report.counts == {"MLP": 1}
    assert options.get_session_config_entry("glufuse.registered") == "1"
    assert error(second) < 1e-5


def test_a_copy_of_the_model_hits_too(load, path, tmp_path):
    load(path)
    assert load(genai_folder(tmp_path / "copy") / "model.onnx")[1]


def test_a_model_with_nothing_to_fuse(load):
    model = models.parse("(T[3] x) => (T[3] y)", "y = Relu(x)").SerializeToString()
    load(model)
    session, hit = load(model)
    assert (hit, session.report.counts) == (True, {})


@pytest.mark.parametrize("changed", ["model.onnx.data", "model.onnx"])
def test_a_change_misses_even_with_the_same_size_and_times(load, path, changed, tmp_path):
    other, new = Block((32, 64, 32), seed=1), tmp_path / "other/model.onnx"
    new.parent.mkdir()
    onnx.save(other.model(), new, save_as_external_data=changed != path.name, location=changed)
    if changed == path.name:
        onnx.save(BLOCK.model(), path)
    load(path)
    before = (file := path.with_name(changed)).stat()
    file.write_bytes(new.with_name(changed).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    session, hit = load(path)
    assert (hit, file.stat().st_size) == (False, before.st_size)
    assert error(session, other) < 1e-5


def test_another_option_or_version_misses(load, path, monkeypatch):
    load(path)
    assert not load(path, precision="int16")[1]
    options = ort.SessionOptions()
    options.add_session_config_entry("mlas.qnbit.force_fp32", "1")
    assert not load(path, options)[1]
    assert load(path)[1]
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99")
    assert not load(path)[1]


def test_a_hit_still_heeds_the_callers_weights(load, tmp_path):
    source = BLOCK.model().SerializeToString()
    load(source)
    weight, options = BLOCK.model().graph.initializer[0], ort.SessionOptions()
    zeros = ort.OrtValue.ortvalue_from_numpy(np.zeros(weight.dims, "f4"))
    options.add_initializer(weight.name, zeros)
    with pytest.warns(UserWarning, match="replace the weight"):
        assert load(source, options)[0].report is None


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 64
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize("files", ["*/model.onnx", "*/*.data", "*/manifest", "digests/*"])
def test_damage_is_mended(load, path, damage, files, tmp_path):
    load(path)
    for file in (found := list((tmp_path / "cache").glob(files))):
        damage(file)
    session, hit = load(path)
    assert found and hit == ("digests" in files)
    assert error(session) < 1e-5
    assert load(path)[1]


def test_a_cache_that_cannot_be_written_only_warns(load, path, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(UserWarning, match="cannot write to its cache"):
        assert load(path)[0].report.counts == {"MLP": 1}


def test_processes_share_it(load, path, tmp_path):
    program = (
        "import glufuse, sys; s = glufuse.InferenceSession(sys.argv[1], cache_dir=sys.argv[2])"
    )
    command = [sys.executable, "-Werror", "-c", f"{program}; assert s.report.sites"]
    processes = [subprocess.Popen([*command, path, tmp_path / "cache"]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert len(list((tmp_path / "cache").iterdir())) == 2  # the digests, and one entry
    assert load(path)[1]


def entries(tmp_path):
    return len(list((tmp_path / "cache").glob("*/model.onnx")))


def test_a_new_version_of_a_file_replaces_its_entries(load, path, tmp_path):
    first = load(path)[0]
    load(path, precision="int16")
    load(Block((32, 64, 32), seed=9).model().SerializeToString())
    assert entries(tmp_path) == 3
    onnx.save(Block((32, 64, 32), seed=1).model(), path)
    load(path)
    assert entries(tmp_path) == 2
    first.set_providers(["CPUExecutionProvider"])
    assert error(first) < 1e-5


def test_the_least_recently_used_entry_makes_room(load, tmp_path, monkeypatch):
    a, b, c = (Block((32, 64, 32), seed=seed).model().SerializeToString() for seed in range(3))
    load(a)
    size = sum(file.stat().st_size for file in (tmp_path / "cache").glob("*/m*"))
    monkeypatch.setenv("GLUFUSE_CACHE_BYTES", str(size * 5 // 2))
    assert [load(source)[1] for source in (b, a, c, a, b)] == [False, True, False, True, False]
    assert entries(tmp_path) == 2
    monkeypatch.setenv("GLUFUSE_CACHE_BYTES", "100")
    with pytest.warns(UserWarning, match="larger than GLUFUSE_CACHE_BYTES"):
        assert load(c)[0].report.sites


def test_an_entry_that_is_dropped_while_it_is_opened(load, path, tmp_path, monkeypatch):
    load(path)
    monkeypatch.setattr(sessions, "_register", lambda caller: shutil.rmtree(tmp_path / "cache"))
    session, hit = load(path)
    assert hit and error(session) < 1e-5

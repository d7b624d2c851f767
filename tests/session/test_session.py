"""glufuse.InferenceSession."""

import json
import os
import tempfile
import weakref
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from families.projection.blocks import Block
from support import ROOT, files, models

import glufuse
from glufuse import GlufuseError, library

BLOCK = Block((32, 64, 32))


def profiled(folder):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return options


def ops_run(session, feeds):
    session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    return [event["args"]["op_name"] for event in events if event["name"].endswith("kernel_time")]


@pytest.mark.parametrize("form", [str, Path, Path.read_bytes])
@pytest.mark.parametrize("is_optimized", [False, True])
def test_takes_what_onnx_runtime_takes(form, is_optimized, tmp_path):
    path, feeds = tmp_path / "model.onnx", {"x": BLOCK.rows(3)}
    onnx.save(models.fuse(BLOCK.model())[0] if is_optimized else BLOCK.model(), path)
    session = glufuse.InferenceSession(
        form(path), profiled(tmp_path), [("CPUExecutionProvider", {})]
    )
    assert isinstance(session, ort.InferenceSession)
    assert ops_run(session, feeds) == ["MLP_1"]
    session.set_providers(["CPUExecutionProvider"])
    models.assert_close(session.run(None, feeds), models.run(BLOCK.model(), feeds), 1e-5)


def test_options_can_be_reused_and_may_already_hold_the_library():
    options, model = library.session_options(plugin=True), BLOCK.model().SerializeToString()
    for _ in range(2):
        assert glufuse.InferenceSession(model, sess_options=options).report.counts == {"MLP": 1}


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="has CUDA")
def test_a_provider_that_is_missing_does_not_keep_it_from_fusing(tmp_path):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    model = BLOCK.model().SerializeToString()
    session = glufuse.InferenceSession(model, profiled(tmp_path), providers)
    assert ops_run(session, {"x": BLOCK.rows(3)}) == ["MLP_1"]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("is_optimized", [False, True])
def test_another_provider_gets_standard_ops(is_optimized, tmp_path, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort.InferenceSession, "get_providers", lambda _: ["CUDAExecutionProvider"])
    model = models.fuse(BLOCK.model())[0] if is_optimized else BLOCK.model()
    session = glufuse.InferenceSession(model.SerializeToString(), profiled(tmp_path))
    assert session.report is None
    assert not any("GLU" in op for op in ops_run(session, {"x": BLOCK.rows(3)}))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_leaves_the_temporary_files():
    options = library.session_options(plugin=False, threads=1)
    session = glufuse.InferenceSession(BLOCK.model().SerializeToString(), options)
    if (child := os.fork()) == 0:
        weakref.finalize._exitfunc()  # as when a child's interpreter exits
        os._exit(0)
    os.waitpid(child, 0)
    session.set_providers(["CPUExecutionProvider"])
    assert session.run(None, {"x": BLOCK.rows(2)})[0].shape == (2, 32)


def test_a_session_needs_no_files_once_it_has_loaded(tmp_path, monkeypatch):
    """So none are left if it is killed, or is a pool's worker and never cleans up."""
    path = files.save(tmp_path / "model")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    session, feeds = glufuse.InferenceSession(path), {"x": BLOCK.rows(3)}
    for _ in range(2):
        assert files.names(tmp_path) == ["model"]
        models.assert_close(session.run(None, feeds), models.run(files.original(), feeds), 1e-5)
        session.set_providers(["CPUExecutionProvider"])


def test_a_model_that_glufuse_refuses_still_runs():
    model = BLOCK.model()
    model.training_info.add()
    with pytest.warns(UserWarning, match="left the model as it is"):
        session = glufuse.InferenceSession(model.SerializeToString())
    assert session.run(None, {"x": BLOCK.rows(2)})[0].shape == (2, 32)


def test_a_model_for_one_class_of_cpu_cannot_be_restored(tmp_path):
    path = ROOT / "tests/frozen/this_cpu/blocks_of_8.onnx"
    with pytest.raises(GlufuseError, match="cannot be undone"):
        glufuse.restore(path, tmp_path / "back.onnx")

"""glufuse.InferenceSession, and fusing among convolutions."""

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from support import ROOT, models, require
from support.blocks import Block
from support.driver import IS_X86

import glufuse
from glufuse import GlufuseError
from glufuse.runtime import layout, library

CONVOLUTIONAL = [ROOT / f"models/exports/{name}.dynamo.onnx" for name in ("yolo_c2f", "mbconv_se")]
BLOCK = Block((32, 64, 32))
blocked_layout = pytest.mark.skipif(not IS_X86, reason="ONNX Runtime blocks channels on x86-64")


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
    assert ops_run(session, feeds) == ["GatedMLP"]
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
    assert ops_run(session, {"x": BLOCK.rows(3)}) == ["GatedMLP"]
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


def test_temporary_files_go_with_the_session(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    session = glufuse.InferenceSession(BLOCK.model().SerializeToString())
    assert any(tmp_path.iterdir())
    del session
    gc.collect()
    assert not any(tmp_path.iterdir())


def test_a_model_that_glufuse_refuses_still_runs():
    model = BLOCK.model()
    model.training_info.add()
    with pytest.warns(UserWarning, match="left the model as it is"):
        session = glufuse.InferenceSession(model.SerializeToString())
    assert session.run(None, {"x": BLOCK.rows(2)})[0].shape == (2, 32)


@pytest.mark.parametrize("path", CONVOLUTIONAL, ids=lambda path: path.stem)
def test_convolutions_are_left_alone_by_default(path):
    report = glufuse.optimize(path, None)
    assert (report.sites, report.cpu_class) == ([], None)
    assert "--this-cpu" in models.reasons(report)


@blocked_layout
@pytest.mark.parametrize("path", CONVOLUTIONAL, ids=lambda path: path.stem)
def test_this_cpu(path, tmp_path):
    out, again = tmp_path / "out.onnx", tmp_path / "again.onnx"
    report = glufuse.optimize(path, out, this_cpu=True)
    assert report.counts == glufuse.optimize(path, None, everywhere=True).counts
    assert f"blocks of {layout.block_size()}" in report.cpu_class
    original, feeds = onnx.load(path), models.draw(onnx.load(path), size=9)
    models.assert_same_results(original, onnx.load(out), feeds)

    def reorders(session):
        return sum(op.startswith("Reorder") for op in ops_run(session, feeds))

    stock = reorders(ort.InferenceSession(path, profiled(tmp_path)))
    # The file's guard reorders four zeros. A session needs no guard.
    assert reorders(glufuse.InferenceSession(out, profiled(tmp_path))) == stock + 1
    session = glufuse.InferenceSession(path, profiled(tmp_path))
    assert session.report.counts == report.counts
    assert reorders(session) == stock

    assert glufuse.optimize(out, again, this_cpu=True).cpu_class == report.cpu_class
    assert onnx.load(again) == onnx.load(out)
    with pytest.raises(GlufuseError, match="cannot be undone"):
        glufuse.restore(out, again)


@blocked_layout
def test_this_cpu_keeps_blocks_and_their_functions(tmp_path):
    block = Block((32, 64, 32))
    block.constants["kernel"] = block.rows(32).reshape(32, 32, 1, 1)
    body = "c = Conv(image, kernel) g = Sigmoid(c) m = Mul(c, g) x = Transpose<perm=[0,2,3,1]>(m)"
    original = models.parse(
        "(T[1,32,5,5] image) => (T[1,5,5,32] y)", body + block.body, block.constants
    )
    onnx.save(original, tmp_path / "in.onnx")
    report = glufuse.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", this_cpu=True)
    assert report.counts == {"MLP": 1, "Swish": 1}
    models.assert_same_results(original, onnx.load(tmp_path / "out.onnx"))


def test_this_cpu_ties_no_model_that_gains_nothing():
    assert (
        glufuse.optimize(ROOT / "models/exports/llama.dynamo.onnx", None, this_cpu=True).cpu_class
        is None
    )


RUN = """
import sys, numpy, onnxruntime
for library in ([], sys.argv[2:]):
    options = onnxruntime.SessionOptions()
    for path in library:
        options.register_custom_ops_library(path)
    try:
        session = onnxruntime.InferenceSession(sys.argv[1], options)
        session.run(None, {"x": numpy.ones((1, 16, 8, 8), "f")})
    except Exception as error:
        print(repr(str(error)))
"""


@blocked_layout
def test_another_class_of_cpu_gets_an_error_with_or_without_the_plugin(tmp_path, monkeypatch):
    emulator = []
    if layout.block_size() == 16:
        require(shutil.which("qemu-x86_64"), "qemu-user")
        emulator = ["qemu-x86_64", "-cpu", "Haswell"]
    else:  # nothing emulates AVX-512, so the file claims it
        monkeypatch.setattr(layout, "block_size", lambda: 16)
    glufuse.optimize(CONVOLUTIONAL[0], tmp_path / "out.onnx", this_cpu=True)
    command = [
        *emulator,
        os.path.realpath(sys.executable),
        "-c",
        RUN,
        tmp_path / "out.onnx",
        glufuse.library_path(),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    errors = subprocess.run(
        command, capture_output=True, text=True, env=environment
    ).stdout.splitlines()
    assert len(errors) == 2
    assert all("this model needs a CPU with channel blocks of 16" in error for error in errors)

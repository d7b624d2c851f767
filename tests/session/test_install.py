"""`glufuse.install` and `glufuse run`, which optimize the sessions of an unchanged program."""

import os
import signal
import stat
import subprocess
import sys
import warnings

import onnx
import onnxruntime as ort
import pytest
from families.projection.blocks import Block
from onnxruntime import InferenceSession as ImportedEarly
from support import cli, models
from unpadding import encoders

import glufuse
from glufuse.session import loading

BLOCK = Block((128, 256, 128))
FEEDS = {"x": BLOCK.rows(3)}


class Subclass(ort.InferenceSession):
    def __init__(self, path, label):
        super().__init__(path, providers=["CPUExecutionProvider"])
        self.label = label


@pytest.fixture
def path(tmp_path):
    onnx.save(BLOCK.model(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def _uninstall(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    yield
    glufuse.uninstall()


@pytest.mark.filterwarnings("error")
def test_every_way_to_make_a_session(path, tmp_path):
    earlier, environment = ort.InferenceSession(path), dict(os.environ)
    for _ in range(2):
        glufuse.install(cache_dir=tmp_path / "cache")
    sessions = [ort.InferenceSession(path_or_bytes=path), ImportedEarly(path.read_bytes())]
    sessions += [Subclass(str(path), "mine"), glufuse.InferenceSession(path)]
    assert isinstance(sessions[0], glufuse.InferenceSession) and type(sessions[2]) is Subclass
    assert isinstance(earlier, ort.InferenceSession)
    for session in sessions:
        assert isinstance(session, ort.InferenceSession) and session.report.counts == {"MLP": 1}
        session.set_providers(["CPUExecutionProvider"])
        models.assert_close(session.run(None, FEEDS), earlier.run(None, FEEDS), 1e-5)
    earlier.set_providers(["CPUExecutionProvider"])
    assert sessions[0]._model_path == str(path)  # Optimum saves a model by copying this file.
    assert len(list((tmp_path / "cache").glob("*/model.onnx"))) == 1

    for _ in range(2):
        glufuse.uninstall()
    assert dict(os.environ) == environment
    assert not hasattr(ort.InferenceSession(path), "report")
    for session in sessions:
        session.set_providers(["CPUExecutionProvider"])
        models.assert_close(session.run(None, FEEDS), earlier.run(None, FEEDS), 1e-5)


def test_a_subclass_keeps_its_own_report(path):
    class Reporting(ort.InferenceSession):
        def report(self):
            return "mine"

    glufuse.install(cache_dir=None)
    session = Reporting(path)
    assert session.report() == "mine" and loading.report_of(session).counts == {"MLP": 1}


@pytest.mark.filterwarnings("error")
def test_our_warning_never_becomes_an_error(capsys):
    glufuse.install(cache_dir=None)
    ort.InferenceSession(models.parse("(T[N] x) => (T[N] y)", "y = Neg(x)").SerializeToString())
    assert "glufuse left a model in memory as it is" in capsys.readouterr().err


def test_unpad_keeps_the_nodes_of_a_model_that_cannot_follow_it():
    model, _ = models.fuse(BLOCK.model(), precision="int16")
    glufuse.install(cache_dir=None, unpad=True)
    session, warning = one_warning(model.SerializeToString())
    assert "cannot skip padding" in warning
    models.assert_close(session.run(None, FEEDS), models.run(model, FEEDS, plugin=True), 0)


def test_run_says_so_if_glufuse_cannot_start(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/onnx_ir.py").write_text("raise ImportError('not the real one')")
    (tmp_path / "app/main.py").write_text("import onnxruntime")
    result = cli.glufuse("run", "app/main.py", cwd=tmp_path)
    assert result.returncode == 0 and "cannot start in this process" in result.stderr


def test_assigning_our_class(path, monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", glufuse.InferenceSession)
    assert ort.InferenceSession(path, ort.SessionOptions()).report.counts == {"MLP": 1}


def one_warning(*arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = ort.InferenceSession(*arguments)
    (warning,) = caught
    assert warning.filename == __file__
    return session, str(warning.message)


@pytest.mark.parametrize("cause", ["unreadable", "nothing to fuse", "our fault", "replaced weight"])
def test_a_model_that_cannot_be_optimized_runs_as_it_is(cause, monkeypatch):
    model, options = BLOCK.model(), ort.SessionOptions()
    if cause == "unreadable":
        model.training_info.add()
    elif cause == "nothing to fuse":
        model = models.parse("(T[N,128] x) => (T[N,128] y)", "y = Tanh(x)")
    elif cause == "our fault":
        monkeypatch.setattr(loading, "fuse_loaded", lambda *_: {}["oops"])
    else:
        weight = model.graph.initializer[0]
        replacement = ort.OrtValue.ortvalue_from_numpy(2 * onnx.numpy_helper.to_array(weight))
        options.add_initializer(weight.name, replacement)
    expected = ort.InferenceSession(model.SerializeToString(), options).run(None, FEEDS)
    glufuse.install(cache_dir=None, logits="last")
    session, warning = one_warning(model.SerializeToString(), options)
    assert warning.startswith("glufuse left a model in memory as it is: ")
    models.assert_close(session.run(None, FEEDS), expected, 0)


def test_a_broken_model_gives_the_error_of_onnx_runtime(tmp_path):
    glufuse.install(cache_dir=None)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="Unable to load"):
        ort.InferenceSession(5)


def test_an_option_applies_to_the_models_that_can_follow_it(path):
    glufuse.install(cache_dir=None, unpad=True, precision="int16")
    assert ort.InferenceSession(encoders.Encoder().model().SerializeToString()).report.unpad
    session, warning = one_warning(path)
    assert "without one of its options: cannot skip padding" in warning
    assert session.report.precision == "int16"


def test_a_bad_option_installs_nothing(path):
    with pytest.raises(glufuse.GlufuseError, match="int8"):
        glufuse.install(precision="int8")
    assert not hasattr(ort.InferenceSession(path), "report")


PROGRAM = """
import multiprocessing, sys

def precision(path):
    from onnxruntime import InferenceSession
    return InferenceSession(path).report.precision

if __name__ == "__main__":
    found = [precision("model.onnx")]
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found += pool.map(precision, ["model.onnx"])
    print(*found, *sys.argv[1:], input(), sys.modules["sitecustomize"].OWNER)
    sys.exit(7)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads XDG_CACHE_HOME")
def test_run_a_script_with_workers(path, tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWNER = 'theirs'")
    paths = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    arguments = ["--precision", "int16", "app.py", "--help", "--", "-m", "a b"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = cli.glufuse("run", *arguments, cwd=tmp_path, env=environment, input="typed\n")
    assert result.stdout == "int16 int16 int16 int16 --help -- -m a b typed theirs\n"
    assert (result.returncode, result.stderr) == (7, "")
    cache = tmp_path / "caches/glufuse"
    assert len(list(cache.glob("*/model.onnx"))) == 1
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_run_a_module_and_stop_it_with_a_signal(tmp_path):
    program = "import sys, time; print(sys.argv[1:], 'numpy' in sys.modules, flush=True)"
    (tmp_path / "app.py").write_text(f"{program}; time.sleep(60)")
    command = [sys.executable, "-m", "glufuse", "run", "-m", "app", "--unpad"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "['--unpad'] False\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_workers_of_a_program_that_installs(path):
    glufuse.install(cache_dir=None)
    program = (
        f"import glufuse, onnxruntime; print(onnxruntime.InferenceSession('{path}').report.counts)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "{'MLP': 1}\n"

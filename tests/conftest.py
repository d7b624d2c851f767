import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gc
import hashlib
import pickle
from pathlib import Path

import hypothesis
import pytest
from support import models
from support.driver import INSTRUCTION_SETS, INTEGER_ONLY, Driver, stop_all

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("GLUFUSE_TEST_EXAMPLES", "60")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.path.parent.name == "plugin" or item.path.name.startswith("test_kernel"):
        item.add_marker(pytest.mark.native)


@pytest.fixture(scope="session", autouse=True)
def _drivers_exit_cleanly():
    yield
    stop_all()


def pytest_collection_finish():
    """Graphs are many small objects, and searching all of them for garbage takes long."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def _fused_models(tmp_path_factory):
    """Returns a folder for them. Runs with the same code and packages may share one."""
    folder = Path(os.environ.get("GLUFUSE_TEST_FUSED") or tmp_path_factory.mktemp("fused"))
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def _fuse_once_for_all_instruction_sets(request, monkeypatch, _fused_models):
    """Fusing a model, with its check, takes far longer than running its kernel."""
    fuse = models.fuse

    def fuse_once(model, **options):
        key = hashlib.sha256(model.SerializeToString() + repr(options).encode()).hexdigest()
        path, unfinished = _fused_models / key, _fused_models / f"{key}.{os.getpid()}"
        if not path.exists():
            unfinished.write_bytes(pickle.dumps(fuse(model, **options)))
            unfinished.replace(path)
        return pickle.loads(path.read_bytes())

    if {"kernel", "integer_kernel"} & set(request.fixturenames):
        monkeypatch.setattr(models, "fuse", fuse_once)


def _driver(name):
    driver = Driver(name)
    if not driver.runs_here:
        pytest.skip(f"this processor lacks {name}")
    return driver


@pytest.fixture(scope="session", params=[s for s in INSTRUCTION_SETS if s not in INTEGER_ONLY])
def kernel(request):
    """Runs a fused node, on each instruction set in turn."""
    return _driver(request.param)


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def integer_kernel(request):
    return _driver(request.param)


@pytest.fixture(scope="session")
def any_kernel():
    return _driver("portable16")

"""A killed process leaves no copy of a model behind for good."""

import os
import signal
import subprocess
import sys

import pytest
from support.files import assert_runs, names, save

import glufuse
from glufuse.files import scratch

KILL_AT = """
import os, signal, sys, glufuse
calls, function, count = [], sys.argv[1], int(sys.argv[2])
real = getattr(os, function)
def killing(*arguments, **keywords):
    calls.append(arguments)
    if len(calls) == count:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments, **keywords)
setattr(os, function, killing)
"""


def run(program, *arguments, **settings):
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], **settings)


@pytest.mark.parametrize("step", [("replace", 2), ("replace", 3), ("replace", 4), ("unlink", 1)])
@pytest.mark.parametrize("operation", [glufuse.optimize, glufuse.restore])
def test_a_rerun_tidies_a_folder(operation, step, tmp_path):
    path = save(tmp_path)
    # Only the first unlink in this folder is that of the interim file.
    program = KILL_AT.replace("    calls.append", "    if 'in.' in str(arguments): calls.append")
    killed = run(program + "glufuse.optimize('.', '.')", *step, cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert any(name.endswith(".next") for name in names(tmp_path))
    operation(tmp_path, tmp_path)
    assert names(tmp_path) == ["in.data", "in.onnx"]
    assert_runs(path)


def test_a_session_that_is_killed_while_it_loads(tmp_path):
    path, temporary = save(tmp_path), tmp_path / "temporary"
    temporary.mkdir()
    program = KILL_AT + "glufuse.InferenceSession(sys.argv[3])"
    environment = os.environ | {"TMPDIR": str(temporary)}
    for _ in range(2):
        assert run(program, "replace", 2, path, env=environment).returncode == -signal.SIGKILL
        assert len(list(temporary.rglob("*.data"))) == 1
    run(program, "replace", 0, path, env=environment, check=True)
    assert not list(temporary.glob(".glufuse*"))


def test_a_folder_that_is_in_use_stays(tmp_path):
    with scratch.folder_in(tmp_path) as folder:
        scratch.remove_abandoned(tmp_path)
        assert folder.is_dir()
    assert not names(tmp_path)

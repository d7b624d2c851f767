"""Running the command line, each time in a process of its own.

Importing glufuse and its dependencies takes longer than most commands. So a server imports
them once, and forks for each command.
"""

import atexit
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path


def glufuse(*arguments, **options):
    """With options for `subprocess.run`, the process starts from nothing, as a user's does."""
    command = [sys.executable, "-m", "glufuse", *map(str, arguments)]
    if options or sys.platform != "linux":
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"{folder}/out", f"{folder}/err"]
        request = [command[3:], outputs, str(Path.cwd()), dict(os.environ)]
        print(json.dumps(request), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        return subprocess.CompletedProcess(command, status, *(Path(x).read_text() for x in outputs))


@functools.cache
def _server():
    pipe = subprocess.PIPE
    server = subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.communicate)
    return server


def _serve():
    import onnx.reference.ops, rich.console, glufuse.cli  # noqa: E401, F401, I001

    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        sys.argv[1:], outputs, folder, environment = json.loads(line)
        for descriptor, path in enumerate([os.devnull, *outputs]):
            os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        runpy.run_module("glufuse", run_name="__main__", alter_sys=True)
        return


def as_json(*arguments, status=0):
    result = glufuse(*arguments, "--json")
    assert (result.returncode, result.stderr) == (status, ""), result.stdout
    return json.loads(result.stdout)


def assert_error(result, cause):
    assert result.returncode == 1
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("glufuse: error: ")
    assert cause in line


if __name__ == "__main__":
    _serve()

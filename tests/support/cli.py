import json
import subprocess
import sys


def glufuse(*arguments, **options):
    command = [sys.executable, "-m", "glufuse", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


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

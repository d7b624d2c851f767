"""The client of plugin/testing/driver.cc, which runs one fused node on one instruction set."""

import fcntl
import functools
import itertools
import json
import os
import platform
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from support import ROOT, models, require

SANITIZE = bool(os.environ.get("GLUFUSE_TEST_SANITIZE"))
ARM = ["neon", "neondot"]
X86 = ["baseline", "avx2", "avx2vnni", "avx512", "avx512vnni"]
IS_X86 = platform.machine() == "x86_64"
# The sanitizers do not run under emulation.
INSTRUCTION_SETS = ["portable16", *(X86 if IS_X86 else []), *([] if SANITIZE and IS_X86 else ARM)]
# These differ from another only in their integer kernels.
INTEGER_ONLY = ["avx2vnni", "avx512vnni", "neondot"]

_CROSS = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
_CROSS += ["-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_EXE_LINKER_FLAGS=-static"]


_started = []


class KernelError(Exception):
    pass


@dataclass
class Times:
    """The seconds that a node spends outside its tasks, and in each task of each parallel step."""

    serial: float
    steps: list


@dataclass
class Result:
    outputs: list
    peak_scratch: int
    largest_block: int
    tasks: list  # of each parallel step
    times: Times | None = None

    @property
    def output(self):
        (only,) = self.outputs
        return only

    @property
    def parallel_steps(self):
        return len(self.tasks)


def _environment():
    environment = {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "ASAN_OPTIONS")}
    return environment | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


def build(name, *flags):
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    configure = ["cmake", "-G", "Ninja", "-S", ROOT / "plugin", "-B", folder, "--fresh"]
    configure += ["-DCMAKE_BUILD_TYPE=Release", "-DGLUFUSE_TESTING=ON", *flags]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        commands = [["cmake", "--build", folder]]
        for command in commands if (folder / "build.ninja").exists() else [configure, *commands]:
            done = subprocess.run(command, env=_environment(), capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder / "driver"


def build_sanitized():
    """Kernels that this processor cannot run are left out, since they take long to compile."""
    features = Path("/proc/cpuinfo").read_text().split()
    flags = ["-DGLUFUSE_SANITIZE=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O0"]
    flags += ["-DGLUFUSE_AVX512=OFF"] * ("avx512vl" not in features)
    flags += ["-DGLUFUSE_HAS_AVXVNNI=OFF"] * ("avx_vnni" not in features)
    # Clang instruments this code in a third of GCC's time.
    flags += [f"-DCMAKE_CXX_COMPILER={os.environ.get('GLUFUSE_TEST_CLANG', 'clang++')}"]
    return build("sanitized", *flags)


def build_for_arm():
    return build("aarch64", *_CROSS)


def _build_for_this_machine():
    return build_sanitized() if SANITIZE else build("native")


@functools.cache
def describe():
    """The library's ops, pools, activations, formats and constants."""
    command = [_build_for_this_machine(), "--describe"]
    return json.loads(subprocess.check_output(command, env=_environment()))


@functools.cache
def _process(emulated):
    if emulated:
        tools = shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")
        require(tools, "g++-aarch64-linux-gnu and qemu-user")
        command = ["qemu-aarch64", "-cpu", "max", build_for_arm()]
    else:
        command = [_build_for_this_machine()]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=_environment())
    _started.append(process)
    return process, process.stdout.readline().decode().split()


def stop_all():
    """A sanitized driver reports its leaks as it exits."""
    for process in _started:
        process.communicate()
        assert process.returncode == 0


class Driver:
    def __init__(self, instruction_set):
        self.name = instruction_set
        self._process, available = _process(IS_X86 and instruction_set in ARM)
        self.runs_here = instruction_set in available

    def __repr__(self):
        return self.name

    def __call__(self, model, *arrays):
        return self.run(model, *arrays).output

    def run(self, model, *arrays, threads=1):
        """Run the model's one fused node. `arrays` are those inputs that are not stored."""
        (node,) = models.fused_nodes(model) or models.reorders(model)
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        given = iter(arrays)
        inputs = [
            numpy_helper.to_array(stored[name]) if name in stored else next(given)
            for name in node.input
        ]
        return self.run_node(node, inputs, threads=threads)

    def run_node(self, node, inputs, *, threads=1, timed_runs=0):
        records = [f"int host_timed_runs {timed_runs}\n".encode()] if timed_runs else []
        for name, value in models.attributes(node).items():
            if isinstance(value, int):
                records.append(f"int {name} {value}\n".encode())
            elif isinstance(value, float):
                records.append(f"real {name} {value}\n".encode())
            elif isinstance(value, bytes):
                records.append(f"string {name} {len(value)}\n".encode() + value)
            elif isinstance(value, list):
                records.append(f"ints {name} {len(value)} {' '.join(map(str, value))}\n".encode())
            elif isinstance(value, np.ndarray):
                numbers = " ".join(map(repr, value.ravel().tolist()))
                records.append(f"tensor {name} {_code(value)} {value.size} {numbers}\n".encode())
        for array in inputs:
            sizes = " ".join(map(str, (array.ndim, *array.shape)))
            records.append(f"input {_code(array)} {sizes}\n".encode() + array.tobytes())
        header = f"{node.op_type} {self.name} {threads} {len(records)}\n"
        self._process.stdin.write(header.encode() + b"".join(records))
        self._process.stdin.flush()
        status, _, rest = self._process.stdout.readline().decode().partition(" ")
        assert status, "the driver crashed"
        if status == "error":
            raise KernelError(rest.strip())
        peak, largest, count, *tasks = map(int, rest.split())
        result = Result([self._read_output() for _ in range(count)], peak, largest, tasks)
        if timed_runs:
            seconds = map(float, self._process.stdout.readline().split())
            result.times = Times(next(seconds), [list(itertools.islice(seconds, n)) for n in tasks])
        return result

    def _read_output(self):
        code, _, *shape = map(int, self._process.stdout.readline().split())
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        data = self._process.stdout.read(int(np.prod(shape)) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)


def _code(array):
    return onnx.helper.np_dtype_to_tensor_dtype(array.dtype)

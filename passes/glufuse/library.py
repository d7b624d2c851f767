"""Finding the native library, and making ONNX Runtime sessions for our own use."""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from glufuse.errors import GlufuseError
from glufuse.files import copying
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array

LIBRARY_NAMES = {
    "linux": "libglufuse.so",
    "win32": "libglufuse.dll",
    "darwin": "libglufuse.dylib",
}
FATAL_ONLY = 4
# Every ONNX Runtime that we support loads this IR version.
SAFE_IR_VERSION = 10
# A program may assign another class to this name later.
ORT_SESSION: Any = ort.InferenceSession


class StockSession(ORT_SESSION):  # type: ignore[misc]
    """ONNX Runtime's session as it is before `glufuse.install` replaces its methods."""

    __init__ = ORT_SESSION.__init__
    set_providers = ORT_SESSION.set_providers


def library_path() -> str:
    """The custom-op library, for `SessionOptions.register_custom_ops_library`."""
    name = LIBRARY_NAMES.get(sys.platform, LIBRARY_NAMES["linux"])
    library = importlib.resources.files("glufuse") / name
    if not library.is_file():
        raise GlufuseError("the native library is missing; install glufuse with pip to build it")
    return str(library)


def copy_library(folder: Path) -> Path:
    library = Path(library_path())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        copying.copy(library, folder / library.name)
    except OSError as error:
        raise GlufuseError(f"cannot copy to '{folder}': {error.strerror}") from error
    return folder / library.name


def instruction_set() -> str:
    """Returns the name of the instruction set that the kernels use in this process."""
    ask = ctypes.CDLL(library_path()).GlufuseInstructionSet
    ask.restype = ctypes.c_char_p
    if not (name := ask()):
        raise GlufuseError("GLUFUSE_ISA names an instruction set that this processor lacks")
    return str(name.decode())


def threads_used(threads: int = 0) -> int:
    """Returns how many threads a session gets if it asks for these, which only a profile tells."""
    options = session_options(plugin=False, threads=threads)
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = open_session(_relu(ops.OLDEST_OPSET, SAFE_IR_VERSION), options)
        session.run(None, {"x": np.zeros(1, np.float32)})
        profile = Path(session.end_profiling()).read_bytes()
    # Each thread of the pool has a record. Those that have not started yet share one key, so a
    # JSON parser would keep only one of them.
    return 1 + profile.count(b'"num_run"')


def session_options(*, plugin: bool, threads: int = 0, op_names: Iterable[str] = ()) -> Any:
    """With `op_names`, the library registers only those ops, and a session starts far sooner."""
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY  # errors are raised as well as logged
    options.intra_op_num_threads = threads
    # Two live sessions otherwise steal each other's cores by spinning.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if plugin:
        options.add_session_config_entry("glufuse.ops", " ".join(sorted(set(op_names))))
        options.register_custom_ops_library(library_path())
    return options


def has_providers(options: Any) -> bool:
    """Whether providers were added to these SessionOptions. Older versions cannot add any."""
    return bool(getattr(options, "has_providers", bool)())


def open_session(model: Path | bytes, options: Any, **keywords: Any) -> Any:
    """Opens a session with options from `session_options`."""
    try:
        return open_as_given(model, options, **keywords)
    except RuntimeError as error:
        # Once a program has made a global thread pool, no session may have its own.
        if "use_per_session_threads must be false" not in str(error):
            raise
    options.use_per_session_threads, options.intra_op_num_threads = False, 0
    return open_as_given(model, options, **keywords)


def open_as_given(model: Path | bytes, options: Any, **keywords: Any) -> Any:
    source = model if isinstance(model, bytes) else str(model)
    providers = None if has_providers(options) else ["CPUExecutionProvider"]
    return StockSession(source, options, providers, enable_fallback=0, **keywords)


def ort_value(array: Array) -> Any:
    if array.dtype != ops.BFLOAT16.numpy():
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    bits = np.ascontiguousarray(array.view(np.uint16)).reshape(array.shape)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(ops.BFLOAT16))


def run(session: Any, feeds: Mapping[str, Array]) -> list[Any]:
    """Like `session.run`, but it also takes bfloat16 inputs."""

    def convert(array: Array) -> Any:
        return ort_value(array) if array.dtype == ops.BFLOAT16.numpy() else array

    return list(session.run(None, {name: convert(array) for name, array in feeds.items()}))


def _relu(opset: int, ir_version: int) -> bytes:
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
        "probe (float[1] x) => (float[1] y) { y = Relu(x) }"
    )
    return model.SerializeToString()


@functools.cache
def loads(opset: int, ir_version: int = SAFE_IR_VERSION) -> bool:
    """Whether the installed ONNX Runtime loads a model of this opset and IR version."""
    try:
        open_session(_relu(opset, ir_version), session_options(plugin=False, threads=1))
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True


def loadable_opset(opset: int) -> int:
    """The newest opset up to this one that the installed ONNX Runtime loads."""
    newest = min(opset, onnx.defs.onnx_opset_version())
    return next(
        (older for older in range(newest, ops.OLDEST_OPSET, -1) if loads(older)), ops.OLDEST_OPSET
    )


@functools.cache
def library_narrows_float16() -> bool:
    """Whether loading any custom-op library makes a float16 model overflow sooner.

    Up to 1.22, ONNX Runtime then no longer widens a node with a float16 kernel, such as Reshape.
    """
    model = onnx.parser.parse_model(
        f'<ir_version: {SAFE_IR_VERSION}, opset_import: ["": 13]>'
        "probe (float16[1] x) => (float16[1] y)"
        "{ large = Mul(x, x) moved = Transpose(large) y = Sqrt(moved) }"
    )

    def overflows(plugin: bool) -> bool:
        options = session_options(plugin=plugin, threads=1)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = open_session(model.SerializeToString(), options)
        return bool(np.isinf(session.run(None, {"x": np.array([1000], np.float16)})).any())

    return overflows(True) and not overflows(False)


@functools.cache
def pads_gathered_zero_points() -> bool:
    """Whether GatherBlockQuantized starts each row's 4-bit zero points in a new byte.

    MatMulNBits does. Older versions of the lookup do not, which shows if their number is odd.
    """
    model = onnx.parser.parse_model(
        f'<ir_version: {SAFE_IR_VERSION}, opset_import: ["": 13, "{ops.MICROSOFT}": 1]>'
        "probe (int64[1] i) => (float[1, 16] y)"
        "<float[2, 1] scales = {1, 1}, uint8[2, 1] zeros = {0, 5}>"
        f"{{ y = {ops.MICROSOFT}.GatherBlockQuantized<block_size=16>(codes, i, scales, zeros) }}"
    )
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.zeros((2, 8), np.uint8), "codes")
    )
    try:
        session = open_session(model.SerializeToString(), session_options(plugin=False, threads=1))
        return bool((session.run(None, {"i": np.array([1], np.int64)})[0] == -5).all())
    except Exception:  # ONNX Runtime's errors share no base class
        return False


def windows_exclude_the_query() -> bool:
    """Whether the installed GroupQueryAttention leaves a query's own key out of its window size.

    The query then sees that key besides those of its local window.
    """
    return tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24)


@functools.cache
def ops_with(attribute: str) -> frozenset[str]:
    """Names the ops that have this attribute in the installed ONNX Runtime."""
    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return frozenset(schema.name for schema in schemas if attribute in schema.attributes)


@functools.cache
def has_cpu_kernel(op_type: str) -> bool:
    """Whether the installed ONNX Runtime can run one of its own ops."""
    kernels = ort.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    wanted = ops.MICROSOFT, op_type, "CPUExecutionProvider"
    return any((kernel.domain, kernel.op_name, kernel.provider) == wanted for kernel in kernels)


def load_warnings(model: ir.Model) -> list[str]:
    opset, runtime = model.opset_imports[""], f"ONNX Runtime {ort.__version__}"
    if not loads(opset):
        return [f"{runtime} refuses opset {opset}; the check ran at opset {loadable_opset(opset)}"]
    if not loads(opset, model.ir_version):
        return [f"{runtime} refuses IR version {model.ir_version}, which the model keeps"]
    return []

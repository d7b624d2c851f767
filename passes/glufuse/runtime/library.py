"""Finding the native library, and making ONNX Runtime sessions for our own use."""

from __future__ import annotations

import functools
import importlib.resources
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from glufuse import ops
from glufuse.errors import GlufuseError
from glufuse.shapes.known import Array

FATAL_ONLY = 4
# Loadable by every ONNX Runtime that we support.
SAFE_IR_VERSION = 10


def library_path() -> str:
    """The custom-op library, for `SessionOptions.register_custom_ops_library`."""
    library = importlib.resources.files("glufuse") / "libglufuse.so"
    if not library.is_file():
        raise GlufuseError("the native library is missing; install glufuse with pip to build it")
    return str(library)


def session_options(*, plugin: bool, threads: int = 0) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY  # errors are raised as well as logged
    options.intra_op_num_threads = threads
    # Two live sessions otherwise steal each other's cores by spinning.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if plugin:
        options.register_custom_ops_library(library_path())
    return options


def has_providers(options: Any) -> bool:
    """Older versions have no way to put any in the options."""
    return bool(getattr(options, "has_providers", bool)())


def open_session(model: Path | bytes, options: Any, **keywords: Any) -> Any:
    source = model if isinstance(model, bytes) else str(model)
    providers = None if has_providers(options) else ["CPUExecutionProvider"]
    return ort.InferenceSession(source, options, providers, enable_fallback=0, **keywords)


def run(session: Any, feeds: Mapping[str, Array]) -> list[Any]:
    """Like `session.run`, but it also takes bfloat16 inputs."""

    def convert(array: Array) -> Any:
        if array.dtype != ops.BFLOAT16.numpy():
            return array
        bits = np.ascontiguousarray(array.view(np.uint16)).reshape(array.shape)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(ops.BFLOAT16))

    return list(session.run(None, {name: convert(array) for name, array in feeds.items()}))


@functools.cache
def loads(opset: int, ir_version: int = SAFE_IR_VERSION) -> bool:
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
        "probe (float[1] x) => (float[1] y) { y = Relu(x) }"
    )
    try:
        open_session(model.SerializeToString(), session_options(plugin=False, threads=1))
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


def windows_exclude_the_query() -> bool:
    """Whether GroupQueryAttention sees a query's own key besides those of its local window."""
    return tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24)


def load_warnings(model: ir.Model) -> list[str]:
    opset, runtime = model.opset_imports[""], f"ONNX Runtime {ort.__version__}"
    if not loads(opset):
        return [f"{runtime} refuses opset {opset}; the check ran at opset {loadable_opset(opset)}"]
    if not loads(opset, model.ir_version):
        return [f"{runtime} refuses IR version {model.ir_version}, which the model keeps"]
    return []

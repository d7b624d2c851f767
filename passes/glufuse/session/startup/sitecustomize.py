"""Imports glufuse once a process has imported onnxruntime, which installs it there.

`glufuse.install` puts this folder on PYTHONPATH, so every Python that starts later runs this file,
whatever its version or environment. One that never imports onnxruntime imports nothing more.
"""

from __future__ import annotations

import importlib
import os
import sys


class _AfterOnnxRuntime:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "onnxruntime" or "GLUFUSE_INSTALL" not in os.environ:
            return None
        others = (
            finder for finder in sys.meta_path if type(finder).__name__ != type(self).__name__
        )
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_install(module: object) -> None:
            execute(module)  # type: ignore[arg-type]
            try:
                importlib.import_module("glufuse")
            except Exception as error:
                # A child process may belong to an environment without glufuse.
                if not isinstance(error, ModuleNotFoundError) or error.name != "glufuse":
                    print(f"glufuse cannot start in this process: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _AfterOnnxRuntime())  # type: ignore[arg-type]

# This file hides any sitecustomize that the environment has, which must still run.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError as error:
    sys.modules[__name__] = _this
    if error.name != __name__:
        raise

"""ONNX Runtime's own layout pass for this CPU, with its result read back as a model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from glufuse import files, ops
from glufuse.errors import GlufuseError, first_line
from glufuse.runtime import library


def lay_out(model: ir.Model, folder: Path) -> ir.Model | None:
    """None if ONNX Runtime blocks no convolution here. The result's weights lie in `folder`."""
    plain = folder / "plain.onnx"
    files.save(model, plain, external=True)
    options = library.session_options(plugin=True, threads=1)
    options.optimized_model_filepath = str(folder / "blocked.onnx")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "blocked.data"
    )
    options.add_session_config_entry("session.disable_prepacking", "1")
    return read_layout(model, plain, options)


def read_layout(
    model: ir.Model, plain: Path, options: Any, disabled_optimizers: Iterable[str] | None = None
) -> ir.Model | None:
    """`plain` is the saved model, and the options name the file for the result."""
    try:
        library.open_session(plain, options, disabled_optimizers=disabled_optimizers)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise GlufuseError(f"ONNX Runtime cannot lay the model out: {first_line(error)}") from error
    result = files.load(Path(options.optimized_model_filepath)).model
    nodes = list(result.graph.all_nodes())
    if not any((node.domain, node.op_type) == (ops.BLOCKED_LAYOUT, "Conv") for node in nodes):
        return None
    # It drops the functions of the nodes that it has kernels for.
    result.functions.update({n: f for n, f in model.functions.items() if n[0] == ops.DOMAIN})
    # It imports every domain that it knows, which an older release would refuse.
    for domain in set(result.opset_imports) - set(model.opset_imports) - {n.domain for n in nodes}:
        del result.opset_imports[domain]
    return result


def block_size() -> int:
    """How many channels make a block on this CPU."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13, "{ops.BLOCKED_LAYOUT}": 1]>'
        "probe (float[1,4,1,1] x) => (float[1,?,1,1] y)"
        f"{{ y = {ops.BLOCKED_LAYOUT}.ReorderInput(x) }}"
    )
    session = library.open_session(
        model.SerializeToString(), library.session_options(plugin=False, threads=1)
    )
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])

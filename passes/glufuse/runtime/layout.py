"""ONNX Runtime's own layout pass for this CPU, with its result read back as a model."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from glufuse import files, ops
from glufuse.errors import GlufuseError, first_line
from glufuse.runtime import library


def lay_out(model: ir.Model, folder: Path) -> ir.Model | None:
    """None if ONNX Runtime blocks no convolution here. The result's weights lie in `folder`."""
    plain, blocked = folder / "plain.onnx", folder / "blocked.onnx"
    files.save(model, plain, external=True)
    options = library.session_options(plugin=True, threads=1)
    options.optimized_model_filepath = str(blocked)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "blocked.data"
    )
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        library.open_session(plain, options)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise GlufuseError(f"ONNX Runtime cannot lay the model out: {first_line(error)}") from error
    result = files.load(blocked).model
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

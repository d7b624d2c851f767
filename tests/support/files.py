"""A small model with a data file."""

import numpy as np
import onnx
from families.projection.blocks import Block
from onnx import helper, numpy_helper

from glufuse import library
from support import models

# About the smallest that is fused by default.
BLOCK = Block((32, 64, 32))


def original(seed=0):
    """A block, and weights that no fusion touches: an initializer and a Constant."""
    random = np.random.default_rng(seed)
    outer, last = random.standard_normal((2, 32, 32)).astype(np.float32)
    body = BLOCK.body + "w = Sub(outer, last) z = MatMul(y, w)"
    model = models.parse("(T[N,32] x) => (T[N,32] z)", body, BLOCK.constants | {"outer": outer})
    constant = helper.make_node(
        "Constant", [], ["last"], value=numpy_helper.from_array(last, "last")
    )
    model.graph.node.insert(0, constant)
    return model


def save(folder, name="in.onnx", seed=0, **options):
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"location": "in.data", "convert_attribute": True, **options}
    onnx.save(original(seed), folder / name, save_as_external_data=True, **settings)
    return folder / name


def assert_runs(path, seed=0):
    onnx.checker.check_model(path)
    feeds = {"x": BLOCK.rows(3)}
    session = library.open_session(path, library.session_options(plugin=True))
    models.assert_close(session.run(["z"], feeds), models.run(original(seed), feeds), 1e-5)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())

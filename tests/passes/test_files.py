"""Files as users have them: external data, caches, broken files and failing disks."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import ROOT, cli, gates, models
from support.blocks import Block

import glufuse
from glufuse import GlufuseError
from glufuse.files import writing
from glufuse.runtime import library

BLOCK = Block((24, 72, 24))
SAMPLE = ROOT / "models/exports/llama.dynamo.onnx"


def original():
    """A block, and weights that no fusion touches: an initializer and a Constant."""
    random = np.random.default_rng(0)
    outer, last = random.standard_normal((2, 24, 24)).astype(np.float32)
    body = BLOCK.body + "p = MatMul(y, outer) z = MatMul(p, last)"
    model = models.parse("(T[N,24] x) => (T[N,24] z)", body, BLOCK.constants | {"outer": outer})
    constant = helper.make_node(
        "Constant", [], ["last"], value=numpy_helper.from_array(last, "last")
    )
    model.graph.node.insert(0, constant)
    return model


def save(folder, name="in.onnx", **options):
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"location": "in.data", "convert_attribute": True, **options}
    onnx.save(original(), folder / name, save_as_external_data=True, **settings)
    return folder / name


def assert_runs(path):
    onnx.checker.check_model(path)
    feeds = {"x": BLOCK.rows(3)}
    session = library.open_session(path, library.session_options(plugin=True))
    models.assert_close(session.run(None, feeds), models.run(original(), feeds), 1e-5)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_goes_with_the_output(one_file, tmp_path, monkeypatch):
    source = save(tmp_path / "mes modèles", "entrée [1].onnx", all_tensors_to_one_file=one_file)
    (tmp_path / "out é").mkdir()
    monkeypatch.chdir(source.parent)
    glufuse.optimize(source.name, "../out é/sortie [1].onnx")
    for path in source.parent.iterdir():
        path.unlink()
    assert len(list((tmp_path / "out é").iterdir())) == 2
    assert_runs(tmp_path / "out é/sortie [1].onnx")


def test_inline_weights_stay_inline(tmp_path):
    onnx.save(original(), tmp_path / "in.onnx")
    glufuse.optimize(tmp_path / "in.onnx", tmp_path / "in.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]
    assert_runs(tmp_path / "in.onnx")


def test_inline_weights_move_out_before_protobufs_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MOST_INLINE_BYTES", 10_000)
    onnx.save(original(), tmp_path / "in.onnx")
    glufuse.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 10_000
    assert_runs(tmp_path / "out.onnx")


def test_output_onto_the_input_and_again(tmp_path):
    path = save(tmp_path)
    assert "in.data' is no longer used" in glufuse.optimize(path, path, skip=["MLP"]).warnings[0]
    (tmp_path / "in.data").unlink()
    glufuse.restore(path, path)
    glufuse.optimize(path, path)
    before = snapshot(tmp_path)
    assert len(before) == 2
    glufuse.optimize(path, path)
    assert snapshot(tmp_path) == before
    assert_runs(path)


def test_a_renamed_input_keeps_its_data(tmp_path):
    out, renamed = tmp_path / "out.onnx", tmp_path / "kept.onnx"
    glufuse.optimize(save(tmp_path), out)
    out.rename(renamed)
    glufuse.restore(renamed, out)
    assert_runs(renamed)


def test_hugging_face_cache(tmp_path):
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshots/abc/onnx"
    save(blobs)
    folder.mkdir(parents=True)
    for name, blob in (("in.onnx", "1f"), ("in.data", "2e")):
        (blobs / name).rename(blobs / blob)
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    before = snapshot(blobs)
    for destination in (tmp_path / "out.onnx", folder / "in.onnx"):
        glufuse.optimize(folder / "in.onnx", destination)
        assert_runs(destination)
    assert snapshot(blobs) == before


def relocated(folder, location):
    path = save(folder / "model")
    (folder / "model/in.data").rename(folder / "secret")
    model = onnx.load(path, load_external_data=False)
    for tensor in (*model.graph.initializer, model.graph.node[0].attribute[0].t):
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../secret", "absolute", "link"])
def test_data_outside_the_folder(location, tmp_path):
    path = relocated(tmp_path, str(tmp_path / "secret") if location == "absolute" else location)
    path.with_name("link").symlink_to("../secret")
    cli.assert_error(
        cli.glufuse("inspect", path.name, cwd=path.parent), "leaves the model's folder"
    )


def test_missing_and_short_data(tmp_path):
    path, data = save(tmp_path), tmp_path / "in.data"
    for content, cause in (
        (data.read_bytes()[:-1], "is too short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ):
        data.write_bytes(content)
        with pytest.raises(GlufuseError, match=f"'in.data' .*{cause}"):
            glufuse.optimize(path, None)
    data.unlink()
    with pytest.raises(GlufuseError, match="'in\\.data' is missing"):
        glufuse.optimize(path, None)


def nested(depth):
    """Built as bytes, since protobuf will not build a message as deep as some of these."""

    def field(number, content):
        return writing._field(number, len(content)) + content

    graph = helper.make_graph([], "innermost", [], []).SerializeToString()
    for _ in range(depth):
        branch = onnx.AttributeProto(name="then_branch", type="GRAPH").SerializeToString()
        graph = field(
            1, onnx.NodeProto(op_type="If").SerializeToString() + field(5, branch + field(6, graph))
        )
    header = onnx.ModelProto(ir_version=9, opset_import=[helper.make_opsetid("", 18)])
    return header.SerializeToString() + field(7, graph)


def calling(bodies):
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    functions = "".join(f"{header} f{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    return models.parse(
        "(T[1] x) => (T[1] y)", "y = local.f0(x)", functions=functions
    ).SerializeToString()


def checkpoint(folder):
    with zipfile.ZipFile(folder / "saved", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return (folder / "saved").read_bytes()


def ort_format(folder):
    options = library.session_options(plugin=False)
    options.optimized_model_filepath = str(folder / "saved.ort")
    library.open_session(SAMPLE, options)
    return (folder / "saved.ort").read_bytes()


def text(body):
    return models.parse("(T[1] x) => (T[1] y)", body).SerializeToString()


def short_tensor(_):
    model = original()
    model.graph.initializer[0].raw_data = b"1234"
    return model.SerializeToString()


def sparse(_):
    model = gates.swish_model()
    model.graph.sparse_initializer.add()
    return model.SerializeToString()


BROKEN = {
    "is empty": lambda _: b"",
    "cut short": lambda _: SAMPLE.read_bytes()[:20_000],
    "not an ONNX model": lambda _: b"<!DOCTYPE html><title>404</title>",
    "Git LFS pointer": lambda _: (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    ),
    "zip archive, such as a PyTorch checkpoint": checkpoint,
    "pickle, such as a PyTorch checkpoint": lambda _: pickle.dumps({"weight": [1.0]}, 2),
    ".ort format": ort_format,
    "has a cycle": lambda _: text("a = Add(x, y) y = Neg(a)"),
    "a cycle": lambda _: text("y = Add(x, y)"),
    "'ghost', which nothing defines": lambda _: text("y = Add(x, ghost)"),
    "is recursive": lambda _: calling(["y = local.f1(x)", "y = local.f0(x)"]),
    "nested more than 30": lambda _: nested(32),
    "more than 30 levels": lambda _: nested(5000),
    "30 levels deep": lambda _: calling(
        [*(f"y = local.f{n + 1}(x)" for n in range(3000)), "y = Neg(x)"]
    ),
    "expand to more than": lambda _: calling(
        [*(f"t = local.f{n + 1}(x) y = local.f{n + 1}(t)" for n in range(25)), "y = Neg(x)"]
    ),
    "sparse initializers": sparse,
    "'a_weight' does not hold": short_tensor,
}


@pytest.mark.parametrize("cause", BROKEN)
def test_broken_files(cause, tmp_path):
    (tmp_path / "in.onnx").write_bytes(BROKEN[cause](tmp_path))
    with pytest.raises(GlufuseError) as raised:
        glufuse.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert cause in str(raised.value)
    assert not (tmp_path / "out.onnx").exists()


def test_damaged_bytes_give_a_model_or_one_line(tmp_path):
    random, errors = np.random.default_rng(0), 0
    sources = [*ROOT.glob("models/exports/*.legacy.onnx"), *ROOT.glob("tests/frozen/SwiGLU*.onnx")]
    for source in [path for path in sorted(sources) if path.stat().st_size < 20_000] * 12:
        model = onnx.load(source)
        nodes = model.graph.node if not model.functions else model.functions[-1].node
        for node in (nodes[int(index)] for index in random.integers(0, len(nodes), 2)):
            data = bytearray(node.SerializeToString())
            data[random.integers(len(data))] = random.integers(128)
            try:
                node.CopyFrom(onnx.NodeProto.FromString(bytes(data)))
            except Exception:
                node.input[:] = node.input[:-1]
        (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
        try:
            for operation in (glufuse.optimize, glufuse.restore):
                operation(tmp_path / "in.onnx", tmp_path / "out.onnx")
        except GlufuseError:
            errors += 1
    assert errors


def test_the_deepest_allowed_nesting_works(tmp_path):
    bodies = [*(f"y = local.f{n + 1}(x)" for n in range(29)), "s = Sigmoid(x) y = Mul(x, s)"]
    (tmp_path / "in.onnx").write_bytes(calling(bodies))
    assert glufuse.optimize(tmp_path / "in.onnx", None).counts == {"Swish": 1}


def test_unsorted_nodes(tmp_path):
    (tmp_path / "in.onnx").write_bytes(text("y = Mul(x, s) s = Sigmoid(x)"))
    assert glufuse.optimize(tmp_path / "in.onnx", None).counts == {"Swish": 1}


@pytest.mark.parametrize(
    ("source", "destination", "cause"),
    [
        ("none.onnx", "out.onnx", "cannot read .*No such file"),
        (".", "out.onnx", "cannot read .*Is a directory"),
        (SAMPLE, "none/out.onnx", "its folder does not exist"),
        (SAMPLE, ".", "it is a folder"),
        (SAMPLE, os.devnull, "not a regular file"),
    ],
)
def test_bad_paths(source, destination, cause, tmp_path):
    with pytest.raises(GlufuseError, match=cause):
        glufuse.optimize(tmp_path / source, tmp_path / destination)


@pytest.fixture
def earlier(tmp_path):
    """An input, and an earlier output that differs from the next."""
    glufuse.optimize(save(tmp_path), tmp_path / "out.onnx", skip=["MLP"])
    return snapshot(tmp_path)


def test_a_full_disk_loses_nothing(earlier, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = cli.glufuse("optimize", "in.onnx", "out.onnx", cwd=tmp_path, preexec_fn=limit)
    cli.assert_error(result, "cannot write 'out.onnx'")
    assert snapshot(tmp_path) == earlier


STOP_AT = """
import os, sys
from glufuse.cli import main
number, name, call = int(sys.argv.pop()), sys.argv.pop(), int(sys.argv.pop())
real, calls = getattr(os, name), []
def stopping(*arguments):
    calls.append(arguments)
    if len(calls) == call:
        os.kill(os.getpid(), number)
    return real(*arguments)
setattr(os, name, stopping)
main()
"""


@pytest.mark.parametrize(
    ("call", "function", "stop"),
    [
        (1, "fsync", signal.SIGINT),
        (2, "fsync", signal.SIGTERM),
        (1, "fsync", signal.SIGKILL),
        (2, "replace", signal.SIGKILL),
    ],
)
def test_stopping_midway_loses_nothing(call, function, stop, earlier, tmp_path):
    arguments = ["optimize", "in.onnx", "out.onnx", str(call), function, str(int(stop))]
    result = subprocess.run(
        [sys.executable, "-c", STOP_AT, *arguments], cwd=tmp_path, capture_output=True
    )
    assert result.returncode in (-stop, 128 + stop)
    assert b"Traceback" not in result.stderr
    now = snapshot(tmp_path)
    assert now.items() >= earlier.items() if stop == signal.SIGKILL else now == earlier

"""Files as users have them: external data, caches and broken files."""

import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from families.activation import gates
from onnx import helper, numpy_helper
from support import ROOT, cli, models
from support.files import assert_runs, names, original, save, snapshot

import glufuse
from glufuse import GlufuseError, library
from glufuse.files import writing

SAMPLE = ROOT / "models/exports/llama.dynamo.onnx"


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
    monkeypatch.setattr(writing, "_MAX_INLINE_BYTES", 10_000)
    onnx.save(original(), tmp_path / "in.onnx")
    glufuse.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 10_000
    assert_runs(tmp_path / "out.onnx")


@pytest.mark.parametrize("shared", [[], ["in.data"], ["in.onnx", "in.data"]], ids=str)
def test_hugging_face_cache(shared, tmp_path):
    """A newer cache links some of a repository's blobs on to those that all repositories share."""
    blobs, folder = tmp_path / "hub/repo/blobs", tmp_path / "hub/repo/snapshots/abc/onnx"
    save(blobs)
    folder.mkdir(parents=True)
    for name, blob in (("in.onnx", "1f"), ("in.data", "2e")):
        place = tmp_path / "hub/blobs" / blob / blob if name in shared else blobs / blob
        place.parent.mkdir(parents=True, exist_ok=True)
        (blobs / name).rename(place)
        if name in shared:
            (blobs / blob).symlink_to(f"../../blobs/{blob}/{blob}")
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    before = snapshot(blobs)
    for destination in (tmp_path / "out.onnx", folder / "in.onnx"):
        glufuse.optimize(folder / "in.onnx", destination)
        assert_runs(destination)
    assert snapshot(blobs) == before
    assert names(folder) == ["in.data", "in.onnx"]


def test_a_blob_that_leads_out_of_the_cache(tmp_path):
    path = save(tmp_path / "hub/repo/snapshots/abc")
    (tmp_path / "hub/repo/blobs").mkdir()
    path.with_name("in.data").rename(tmp_path / "secret")
    (tmp_path / "hub/repo/blobs/2e").symlink_to(tmp_path / "secret")
    path.with_name("in.data").symlink_to("../../blobs/2e")
    with pytest.raises(GlufuseError, match="leaves the model's folder"):
        glufuse.optimize(path, None)


def test_external_tensors_of_length_zero(tmp_path):
    """One is empty. For the other, ONNX Runtime takes the length from the shape."""
    path = save(tmp_path)
    model = onnx.load(path, load_external_data=False)
    first = model.graph.initializer[0]
    next(entry for entry in first.external_data if entry.key == "length").value = "0"
    empty = model.graph.initializer.add()
    empty.CopyFrom(first)
    empty.name, empty.dims[0] = "empty", 0
    model.graph.output.append(helper.make_tensor_value_info("empty", 1, empty.dims))
    path.write_bytes(model.SerializeToString())
    assert glufuse.optimize(path, path).counts == {"MLP": 1}
    assert_runs(path)


@pytest.mark.parametrize("external", [False, True])
def test_a_sparse_constant_is_kept(external, tmp_path):
    values = numpy_helper.from_array(np.float32([5, 7]), "values")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1, 20])), [32])
    model = original()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["few"], sparse_value=sparse))
    model.graph.node[-1].output[0] = "dense"
    model.graph.node.append(helper.make_node("Add", ["dense", "few"], ["z"]))
    feeds = models.draw(model)
    expected, path = models.run(model, feeds), tmp_path / "in.onnx"
    onnx.save(model, path, save_as_external_data=external)
    assert glufuse.optimize(path, path).counts == {"MLP": 1}
    for plugin in (True, False):
        result = onnx.load(path)
        assert result.graph.node[0].attribute == model.graph.node[0].attribute
        models.assert_close(models.run(result, feeds, plugin=plugin), expected, 1e-5)
        glufuse.restore(path, path)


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


@pytest.mark.parametrize("place", ["default", "list"])
def test_external_data_that_a_save_would_lose_is_refused(place, tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(4))
    tensor = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=[1])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="w.bin")
    model = onnx.load_from_string(calling(["y = Neg(x)"]))
    if place == "default":
        model.functions[0].attribute_proto.append(onnx.helper.make_attribute("t", tensor))
    else:
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("t", [tensor]))
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(GlufuseError, match="external data in a function's default or a list"):
        glufuse.optimize(tmp_path / "in.onnx", tmp_path / "in.onnx")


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
        (".", "out.onnx", r"holds no \.onnx file"),
        (SAMPLE, "none/out.onnx", "its folder does not exist"),
        (SAMPLE, ".", "it is a folder"),
        (SAMPLE, os.devnull, "not a regular file"),
    ],
)
def test_bad_paths(source, destination, cause, tmp_path):
    with pytest.raises(GlufuseError, match=cause):
        glufuse.optimize(tmp_path / source, tmp_path / destination)

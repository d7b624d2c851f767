"""Optimizing and restoring whole folders."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
from families.projection.blocks import Block
from support import cli, decoders, models
from support.decoders import (
    BLOCK,
    LIBRARY,
    config_in,
    contents,
    genai_folder,
    is_fused,
    with_options,
)

import glufuse
from glufuse import GlufuseError


@pytest.fixture
def source(tmp_path):
    """As sentence-transformers lays one out."""
    folder = tmp_path / "in"
    for name in ("onnx", "1_Pooling", ".git"):
        (folder / name).mkdir(parents=True)
    for name in ("modules.json", "1_Pooling/config.json", ".git/HEAD", ".gitattributes"):
        (folder / name).write_text(name)
    onnx.save(BLOCK.model(), folder / "onnx/inline.onnx")
    external = {"save_as_external_data": True, "location": "model.onnx_data"}
    onnx.save(BLOCK.model(), folder / "onnx/model.onnx", **external)
    onnx.save(models.parse("(T[3] x) => (T[3] y)", "y = Relu(x)"), folder / "plain.onnx")
    return folder


@pytest.mark.parametrize("out", ["in", "out", "new/deep/out", "in/inside"])
def test_every_model_is_optimized_and_the_rest_carried_over(source, out, tmp_path):
    before, out = contents(source), tmp_path / out
    report = glufuse.optimize(source, out)
    after = contents(out)
    assert after.keys() == before.keys() - ({".git/HEAD"} if out != source else set())
    assert all(after[name] == before[name] for name in after if "onnx" not in name)
    assert is_fused(out / "onnx/model.onnx") and is_fused(out / "onnx/inline.onnx")
    assert list(report.models) == ["onnx/inline.onnx", "onnx/model.onnx", "plain.onnx"]
    assert (report.counts, report.coverage) == ({"MLP": 2}, 1)
    assert "SentenceTransformer" in report.next_step
    glufuse.optimize(source, out)
    assert contents(out) == after
    assert glufuse.restore(out, out) == 2
    assert not is_fused(out / "onnx/model.onnx")


def test_inspect_writes_nothing(tmp_path):
    before = contents(genai_folder(tmp_path))
    assert cli.as_json("inspect", tmp_path)["models"]["model.onnx"]["counts"] == {"MLP": 1}
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_hub_snapshot_leaves_its_blobs_alone(is_in_place, tmp_path):
    blobs, snapshot = genai_folder(tmp_path / "repo/blobs"), tmp_path / "repo/snapshots/abc"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    before, out = contents(blobs), snapshot if is_in_place else tmp_path / "out"
    glufuse.optimize(snapshot, out)
    assert contents(blobs) == before
    assert is_fused(out / "model.onnx")
    assert (out / "tokenizer.json").is_symlink() == is_in_place


def test_other_links_stay_links(source, tmp_path):
    (tmp_path / "private").write_text("secret")
    (source / "notes").symlink_to("../private")
    (source / "latest").symlink_to("onnx")
    (source / "shared").symlink_to(genai_folder(tmp_path / "store"))
    (warning,) = glufuse.optimize(source, tmp_path / "deep/out").warnings
    assert "'shared' is a link" in warning
    assert (tmp_path / "deep/out/notes").readlink() == tmp_path / "private"
    assert (tmp_path / "deep/out/latest").readlink() == Path("onnx")


@pytest.mark.parametrize("name", ["notes.txt", "other.onnx", "onnx/weights.bin", "modules.json"])
def test_an_output_with_unrelated_files_is_refused(source, name, tmp_path):
    (tmp_path / "out/onnx").mkdir(parents=True)
    (tmp_path / "out" / name).write_text("mine")
    cli.assert_error(cli.glufuse("optimize", source, tmp_path / "out"), f"holds '{name}'")
    assert contents(tmp_path / "out") == {name: b"mine"}


def test_an_earlier_result_follows_its_source(source, tmp_path):
    glufuse.optimize(source, tmp_path / "out")
    (source / "modules.json").write_text("changed")
    (warning,) = glufuse.optimize(source, tmp_path / "out").warnings
    assert "modules.json' is replaced" in warning
    assert (tmp_path / "out/modules.json").read_text() == "changed"


def test_restore_updates_nothing_since_it_cannot_warn(source, tmp_path):
    glufuse.optimize(source, tmp_path / "out")
    (source / "modules.json").write_text("changed")
    with pytest.raises(GlufuseError, match=r"'modules\.json', which differs"):
        glufuse.restore(source, tmp_path / "out")


def plain(body, stored="", opset=17, function="b = Relu(a)", default=1.0, labels=""):
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["ai.onnx": {opset}, "local": 1],
         metadata_props: ["labels": "{labels}"]>
        main (float[2, 2] x, bool c) => (float[2, 2] y) {stored} {{ {body} }}
        <domain: "local", opset_import: ["": {opset}]>
        F <s: float = {default}, t: float = 3.0> (a) => (b) {{ {function} }}""")


LEAKY = "b = LeakyRelu<alpha: float = @{}>(a)".format
AFFINE = """a = Constant<value=float {{{}}}>() b = Constant<value=float {{{}}}>()
    m = Mul(x, a) y = Add(m, b)""".format
BRANCHES = """y = If(c) <then_branch = one () => (float[2, 2] r) {{ r = {}(x) }},
    else_branch = other () => (float[2, 2] r) {{ r = {}(x) }}>""".format
NEAR_COPIES = {
    "attribute": [plain(f"y = LeakyRelu<alpha={alpha}>(x)") for alpha in (0.1, 0.5)],
    "wiring": [plain(f"n = Abs(x) y = Sub({order})") for order in ("x, n", "n, x")],
    "constants": [plain(AFFINE(2.0, 5.0)), plain(AFFINE(5.0, 2.0))],
    "shape": [plain("y = Add(x, w)", f"<float[{s}] w = {{1, 5}}>") for s in ("2, 1", "1, 2")],
    "opset": [plain("y = Softmax(x)", opset=opset) for opset in (11, 13)],
    "labels": [plain('y, "" = Dropout(x)', labels=labels) for labels in ("cat", "dog")],
    "branches": [plain(BRANCHES("Abs", "Neg")), plain(BRANCHES("Neg", "Abs"))],
    "function": [plain("y = local.F(x)", function=f"b = {op}(a)") for op in ("Relu", "Tanh")],
    "reference": [plain("y = local.F(x)", function=LEAKY(name)) for name in "st"],
    "default": [plain("y = local.F(x)", function=LEAKY("s"), default=s) for s in (1.0, 2.0)],
}


@pytest.mark.parametrize("pair", NEAR_COPIES.values(), ids=NEAR_COPIES)
def test_a_plain_model_is_replaced_only_by_its_copy(pair, source, tmp_path):
    onnx.save(pair[0], source / "plain.onnx")
    for _ in range(2):
        glufuse.optimize(source, tmp_path / "out")
    onnx.save(pair[1], tmp_path / "out/plain.onnx")
    with pytest.raises(GlufuseError, match=r"'plain\.onnx', which differs"):
        glufuse.optimize(source, tmp_path / "out")


def test_a_folder_that_is_marked_as_a_cache_is_not_written_into(source, tmp_path):
    (tmp_path / "out/onnx").mkdir(parents=True)
    for name in ("CACHEDIR.TAG", "inline.onnx"):
        (tmp_path / "out/onnx" / name).write_text("mine")
    with pytest.raises(GlufuseError, match="'onnx', which has a cache"):
        glufuse.optimize(source, tmp_path / "out")


def test_a_malformed_model_in_both_folders_is_a_short_error(tmp_path):
    model = plain("y = local.F(x)")
    untyped = onnx.TensorProto(data_type=99, dims=[1])
    model.functions[0].attribute_proto.append(onnx.helper.make_attribute("u", untyped))
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "model.onnx")
    cli.assert_error(cli.glufuse("optimize", tmp_path / "in", tmp_path / "out"), "malformed")


@pytest.mark.parametrize("other", ["float", "seq(float[3])"])
def test_another_kind_of_input_is_another_interface(other, tmp_path):
    for name, kind in (("in", "float[3]"), ("out", other)):
        (tmp_path / name).mkdir()
        model = models.parse(f"({kind} x) => ({kind} y)", "y = Identity(x)")
        onnx.save(model, tmp_path / name / "model.onnx")
    with pytest.raises(GlufuseError, match="differs from the one in"):
        glufuse.optimize(tmp_path / "in", tmp_path / "out")


def test_a_result_may_state_types_that_its_source_lacks(tmp_path):
    model = BLOCK.model()
    model.graph.output[0].ClearField("type")
    (tmp_path / "in").mkdir()
    onnx.save(model, tmp_path / "in/model.onnx")
    for _ in range(2):
        assert glufuse.optimize(tmp_path / "in", tmp_path / "out").sites


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize("operation", [glufuse.optimize, glufuse.restore])
def test_a_result_never_replaces_its_original(operation, is_restored, source, tmp_path):
    glufuse.optimize(source, tmp_path / "out", precision="int16", everywhere=True)
    for folder in (source, tmp_path / "out"):  # which makes neither a result of the other
        onnx.save(models.fuse(BLOCK.model())[0], folder / "fused.onnx")
    if is_restored:
        glufuse.restore(tmp_path / "out", tmp_path / "out")
    before = contents(source)
    with pytest.raises(GlufuseError, match=r"\.onnx', which differs"):
        operation(tmp_path / "out", source)
    assert contents(source) == before


def test_an_edit_to_the_result_is_not_undone(source, tmp_path):
    glufuse.optimize(source, tmp_path / "out")
    (tmp_path / "out/.DS_Store").write_text("litter")
    (tmp_path / "out/modules.json").write_text("tuned")
    with pytest.raises(GlufuseError, match=r"'modules\.json', which differs"):
        glufuse.optimize(source, tmp_path / "out")


@pytest.mark.parametrize(
    "other",
    [Block((32, 64, 32), seed=1).model(), models.fuse(Block().model())[0]],
    ids=["weights", "sizes"],
)
def test_another_model_of_the_same_name_is_refused(other, source, tmp_path):
    (tmp_path / "out/onnx").mkdir(parents=True)
    onnx.save(other, tmp_path / "out/onnx/inline.onnx")
    with pytest.raises(GlufuseError, match=r"inline\.onnx', which differs"):
        glufuse.optimize(source, tmp_path / "out")


def test_a_changed_configuration_arrives_with_the_library_in_it(tmp_path):
    glufuse.optimize(genai_folder(tmp_path / "in"), tmp_path / "out")
    (tmp_path / "in/genai_config.json").write_text(with_options(log_id="new"))

    def interrupt(step, done, total):
        if step.startswith("Loading"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        glufuse.optimize(tmp_path / "in", tmp_path / "out", progress=interrupt)
    options = config_in(tmp_path / "out")["model"]["decoder"]["session_options"]
    assert options == {"custom_ops_library": LIBRARY, "log_id": "new"}


def test_a_configuration_that_gains_another_library_keeps_it(tmp_path):
    glufuse.optimize(genai_folder(tmp_path / "in"), tmp_path / "out")
    (tmp_path / "in/genai_config.json").write_text(with_options(custom_ops_library="mine.so"))
    assert not glufuse.optimize(tmp_path / "in", tmp_path / "out").sites
    assert config_in(tmp_path / "out") == config_in(tmp_path / "in")


@pytest.mark.parametrize("cache", ["in/kept", "in/onnx", "in"])
def test_a_sessions_cache_is_no_part_of_the_folder(cache, source, tmp_path):
    glufuse.optimize(source, tmp_path / "before")
    glufuse.InferenceSession(source / "onnx/model.onnx", cache_dir=tmp_path / cache)
    glufuse.optimize(source, tmp_path / "after")
    assert contents(tmp_path / "after") == contents(tmp_path / "before")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("z.onnx", "version https://git-lfs", "z.onnx' is a Git LFS pointer"),
        ("onnx/model.onnx_data", "", "onnx/model.onnx: the data file"),
        ("genai_config.json", "{", "is not JSON"),
        ("genai_config.json", "[]", "has no model.decoder"),
    ],
)
@pytest.mark.parametrize("out", ["in", "out"])
def test_a_bad_file_stops_it_before_anything_is_written(source, name, content, cause, out):
    (source / name).write_text(content)
    before = contents(source.parent)
    cli.assert_error(cli.glufuse("optimize", source, source.parent / out), cause)
    assert contents(source.parent) == before


def test_a_folder_needs_models_and_a_folder_to_go_to(source, tmp_path):
    with pytest.raises(GlufuseError, match=r"holds no \.onnx file"):
        glufuse.optimize(source / "1_Pooling", None)
    with pytest.raises(GlufuseError, match="it is a file"):
        glufuse.optimize(source, source / "modules.json")


@pytest.mark.parametrize("out", ["in", "empty", "new"])
@pytest.mark.parametrize("operation", [glufuse.optimize, glufuse.restore])
def test_a_kill_at_any_rename_leaves_usable_models(operation, out, tmp_path, monkeypatch):
    """Each copy is the disk as a kill would leave it. Running again then finishes the work."""
    live, copies, replace = tmp_path / "live", [], os.replace
    genai_folder(live / "in")
    (live / "empty").mkdir()
    if operation is glufuse.restore:
        glufuse.optimize(live / "in", live / "in")

    def copy_and_replace(*paths):
        copies.append(shutil.copytree(live, tmp_path / str(len(copies))))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        operation(live / "in", live / out)
    assert len(copies) > 3
    for copy in copies:
        for folder in (copy / "in", copy / out):
            if (folder / "model.onnx").exists():
                named = "custom_ops_library" in str(config_in(folder))
                assert is_fused(folder / "model.onnx") <= named <= (folder / LIBRARY).exists()
        operation(copy / "in", copy / out)
        assert is_fused(copy / out / "model.onnx") == (operation is glufuse.optimize)
        assert config_in(copy / out) == config_in(live / out)


def test_bench_and_verify_take_a_result_inside_its_source(tmp_path):
    shutil.copy(decoders.LLAMA, tmp_path)
    glufuse.optimize(tmp_path, tmp_path / "fast", everywhere=True)
    assert len(cli.as_json("verify", tmp_path, tmp_path / "fast")["models"]) == 1

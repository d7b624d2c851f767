"""No reader of a data file ever sees other bytes under the name that it knew."""

import json
import os
import shutil

import onnx
import pytest
from google.protobuf import json_format
from support import models
from support.files import assert_runs, names, save, snapshot

import glufuse
from glufuse import GlufuseError
from glufuse.files import references

DATA = "in.onnx.data"


def add_reader(model, path):
    """Another model that reads the first one's data file."""
    proto = onnx.load(model, load_external_data=False)
    constants = (attribute.t for node in proto.graph.node for attribute in node.attribute)
    for tensor in (*proto.graph.initializer, *constants):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = os.path.relpath(model.parent / entry.value, path.parent)
    path.write_bytes(proto.SerializeToString())
    return path


def add_config(folder, **decoder):
    """Its shared initializer is the weight `a_weight`."""
    tensor = onnx.load(folder / "in.onnx", load_external_data=False).graph.initializer[0]
    place = {entry.key: entry.value for entry in tensor.external_data}
    shared = {"name": tensor.name, "data_file": place.pop("location"), **place}
    decoder |= {"filename": "in.onnx", "shared_initializers": [shared]}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
    return tensor.name


@pytest.mark.parametrize("reader", ["a/top.onnx", "top.bin", "a/b/in.onnx.bak"])
@pytest.mark.parametrize("target", ["a/b/in.onnx", "a/b", "a"])
@pytest.mark.parametrize("operation", [glufuse.optimize, glufuse.restore])
def test_in_place_with_a_reader_beside_or_above(operation, target, reader, tmp_path):
    path = save(tmp_path / "a/b", location=DATA)
    if operation is glufuse.restore:
        glufuse.optimize(path, path)
    reader = add_reader(path, tmp_path / reader)
    operation(tmp_path / target, tmp_path / target)
    assert_runs(path)
    assert_runs(reader)
    assert bool(models.fused_nodes(onnx.load(path))) == (operation is glufuse.optimize)


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_name_is_not_reused_after_its_file_is_gone(is_folder, tmp_path):
    add_reader(save(tmp_path / "out", location=DATA), tmp_path / "top.onnx")
    shutil.rmtree(tmp_path / "out")
    source = save(tmp_path / "in", location=DATA)
    if is_folder:
        glufuse.optimize(source.parent, tmp_path / "out")
    else:
        (tmp_path / "out").mkdir()
        glufuse.optimize(source, tmp_path / "out/in.onnx")
    assert names(tmp_path / "out") == ["in.onnx", "in.onnx.2.data"]


@pytest.mark.parametrize("comes_later", [False, True])
def test_a_backup_is_carried_over_with_its_data(comes_later, tmp_path, monkeypatch):
    source, out, replace = save(tmp_path / "in", location=DATA), tmp_path / "out", os.replace
    if comes_later:  # the result's own weights then have that name
        glufuse.optimize(source.parent, out)
    shutil.copy(source, source.with_name("in.onnx.bak"))

    def replace_and_check(*paths):
        replace(*paths)
        if (out / "in.onnx").exists():
            assert_runs(out / "in.onnx")

    monkeypatch.setattr(os, "replace", replace_and_check)
    for _ in range(2):
        glufuse.optimize(source.parent, out)
        assert_runs(out / "in.onnx.bak")
        assert names(out) == ["in.onnx", "in.onnx.2.data", "in.onnx.bak", DATA]


def test_not_even_force_replaces_what_another_model_reads(tmp_path):
    source = save(tmp_path / "in", location=DATA)
    shutil.copy(source, source.with_name("in.onnx.bak"))
    save(tmp_path / "out", "theirs.onnx", seed=1, location=DATA)
    before = snapshot(tmp_path)
    with pytest.raises(GlufuseError, match=r"theirs\.onnx' reads its weights there"):
        glufuse.optimize(source.parent, tmp_path / "out", force=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("target", ["in/in.onnx", "in", "out"])
def test_genai_keeps_its_shared_initializers(target, tmp_path):
    path = save(tmp_path / "in", location=DATA)
    name, before = add_config(path.parent), path.with_name(DATA).read_bytes()
    source = path if target.endswith("onnx") else path.parent
    assert glufuse.optimize(source, tmp_path / target, everywhere=True).sites
    result = tmp_path / target.removesuffix("/in.onnx")
    assert (result / DATA).read_bytes() == before
    graph = onnx.load(result / "in.onnx").graph
    assert name in {tensor.name for tensor in graph.initializer} - {x.name for x in graph.input}
    assert_runs(result / "in.onnx")


def test_genai_cannot_share_a_weight_that_is_packed(tmp_path):
    path = save(tmp_path, location=DATA)
    name = add_config(tmp_path)
    (tmp_path / "genai_config.json").rename(tmp_path / "aside")
    glufuse.optimize(path, path)
    (tmp_path / "aside").rename(tmp_path / "genai_config.json")
    with pytest.raises(GlufuseError, match=f"shared_initializers cannot replace '{name}'"):
        glufuse.optimize(tmp_path, tmp_path)


def test_a_model_that_is_left_as_it_is_keeps_its_bytes(tmp_path):
    source = save(tmp_path / "in", location="weights.bin").parent
    add_config(source, session_options={"provider_options": [{"cuda": {}}]})
    for _ in range(2):
        glufuse.optimize(source, tmp_path / "out")
        copied = {source / path.name: data for path, data in snapshot(tmp_path / "out").items()}
        assert copied == snapshot(source)


def test_a_file_that_only_looks_like_our_leftover_stays(tmp_path):
    path = save(tmp_path, location=DATA)
    path.with_name(f"{DATA}.next").write_text("the next release")
    for _ in range(2):
        glufuse.optimize(tmp_path, tmp_path)
    assert names(tmp_path) == ["in.onnx", DATA, f"{DATA}.next"]


def test_a_name_that_no_file_can_have_is_passed_over(tmp_path):
    (tmp_path / "places.json").write_text(r'{"graph": {"location": "Paris \ud83d"}}')
    path = save(tmp_path / "model")
    assert glufuse.optimize(path, path).sites


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt", "newer json", "long config"])
def test_a_reader_in_any_text_format_is_found(form, start, tmp_path):
    model = onnx.load(save(tmp_path, location=DATA), load_external_data=False)
    shared = {"decoder": {"pad": "x" * 99_999, "shared_initializers": [{"data_file": DATA}]}}
    text = {
        "json": json_format.MessageToJson(model),
        "newer json": json.dumps({**json_format.MessageToDict(model), "unknown": 1}),
        "textproto": f"{model}unknown: 1",
        "onnxtxt": onnx.printer.to_text(model),
        "long config": json.dumps({"model": shared}),
    }[form]
    (tmp_path / "reader").write_text(start + text, "utf-8")
    assert references.in_any_format(tmp_path / "reader") == {DATA}

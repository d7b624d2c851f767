"""An optimized model in OUT is replaced only if it can be made again from IN."""

import shutil

import onnx
import pytest
from support import cli, models
from support.files import BLOCK, assert_runs, save, snapshot

import glufuse
from glufuse import GlufuseError


def optimize_in_place(folder, seed):
    path = save(folder, seed=seed)
    glufuse.optimize(folder, folder)
    return path


def optimize_from_elsewhere(folder, seed):
    source = save(folder.with_name("gone"), seed=seed).parent
    glufuse.optimize(source, folder)
    shutil.rmtree(source)
    return folder / "in.onnx"


@pytest.mark.parametrize("make", [optimize_in_place, optimize_from_elsewhere])
@pytest.mark.parametrize("command", ["optimize", "restore"])
def test_another_fine_tune_is_replaced_only_by_force(command, make, tmp_path):
    path, other = make(tmp_path / "mine", 0), save(tmp_path / "other", seed=1).parent
    if command == "restore":
        glufuse.optimize(other, other)
    before = snapshot(path.parent)
    cli.assert_error(cli.glufuse(command, other, path.parent), "differs in its weights")
    assert snapshot(path.parent) == before
    assert cli.glufuse(command, other, path.parent, "--force").returncode == 0
    assert_runs(path, seed=1)


@pytest.mark.parametrize("make", [optimize_in_place, optimize_from_elsewhere])
def test_the_same_weights_may_come_from_anywhere(make, tmp_path):
    path = make(tmp_path / "mine", 0)
    assert glufuse.optimize(save(tmp_path / "copy").parent, path.parent, skip=["MLP"]).sites
    assert_runs(path)


def test_retraining_and_running_again(tmp_path):
    for seed in range(3):
        shutil.rmtree(tmp_path / "private-name", ignore_errors=True)
        glufuse.optimize(save(tmp_path / "private-name", seed=seed).parent, tmp_path / "out")
        assert_runs(tmp_path / "out/in.onnx", seed)
    assert not any(b"private-name" in data for data in snapshot(tmp_path / "out").values())


def test_two_results_of_one_place_do_not_replace_each_other(tmp_path):
    first, second = (optimize_from_elsewhere(tmp_path / str(seed), seed) for seed in range(2))
    with pytest.raises(GlufuseError, match="differs in its weights"):
        glufuse.optimize(second.parent, first.parent)


def test_force_keeps_the_files_that_it_need_not_replace(tmp_path):
    theirs = save(tmp_path / "out", "theirs.onnx", seed=1, location="in.onnx.data")
    glufuse.optimize(save(tmp_path / "in").parent, theirs.parent, force=True)
    assert_runs(theirs, seed=1)
    assert_runs(theirs.with_name("in.onnx"))


def test_another_adapter_beside_the_same_weights_is_kept(tmp_path):
    for name in ("mine", "other"):
        save(tmp_path / name).with_name("tuned.onnx_adapter").write_text(name)
    glufuse.optimize(tmp_path / "mine", tmp_path / "mine")
    with pytest.raises(GlufuseError, match=r"tuned\.onnx_adapter', which differs"):
        glufuse.optimize(tmp_path / "other", tmp_path / "mine")


@pytest.mark.parametrize(
    "heads",
    [
        ("z = LeakyRelu<alpha=0.1>(y)", "z = LeakyRelu<alpha=0.2>(y)"),
        ("z = Gather<axis=1>(y, first)", "z = Gather<axis=1>(y, second)"),
    ],
)
def test_without_a_record_all_of_the_model_is_compared(heads, tmp_path):
    constants = BLOCK.constants | {"first": [0], "second": [1]}
    mine, other = (
        models.parse("(T[N,32] x) => (T[N,?] z)", f"{BLOCK.body} {head}", constants)
        for head in heads
    )
    for name, model in (("mine", models.fuse(mine)[0]), ("other", other), ("same", mine)):
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "model.onnx")
    with pytest.raises(GlufuseError, match="differs in its weights"):
        glufuse.optimize(tmp_path / "other", tmp_path / "mine")
    assert glufuse.optimize(tmp_path / "same", tmp_path / "mine").sites


def test_retraining_a_model_in_which_nothing_is_fused(tmp_path):
    def save_head(folder, bias):
        head = models.parse("(T[N,32] x) => (T[N,32] y)", "y = Add(x, b)", {"b": float(bias)})
        onnx.save(head, folder / "head.onnx")

    source, out = save(tmp_path / "in").parent, tmp_path / "out"
    for bias in range(3):
        save_head(source, bias)
        glufuse.optimize(source, out)
        assert (out / "head.onnx").read_bytes() == (source / "head.onnx").read_bytes()
    save_head(out, 7)
    with pytest.raises(GlufuseError, match=r"head\.onnx', which differs"):
        glufuse.optimize(source, out)

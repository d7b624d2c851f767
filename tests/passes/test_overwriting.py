"""An optimized model in OUT is replaced only if it can be made again from IN."""

import shutil

import pytest
from support import cli
from support.files import assert_runs, save, snapshot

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
    assert glufuse.optimize(save(tmp_path / "copy").parent, path.parent).sites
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

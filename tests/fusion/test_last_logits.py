"""`logits="last"` gives the logits of each sequence's last real token, and says so."""

import numpy as np
import onnx
import pytest
from support import ROOT, cli, decoders, models

import glufuse
from glufuse import files
from glufuse.compare.inputs import Inputs

NAMES = ["llama.optimum", "gpt2.optimum"]
# For each sequence, which of its five new tokens are real.
MASKS = {
    "full": [[1, 1, 1, 1, 1]] * 3,
    "right": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]],
    "left": [[1, 1, 1, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0, 0, 1]],
    "holes": [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1]],
}


def last_real(logits, mask):
    positions = [np.flatnonzero(row)[-1] for row in mask]
    return logits[np.arange(len(logits)), positions, None]


def small_decoder(mask="int64[B,total]", opset=20, extra="", between="h = Identity(e)"):
    signature = f"(int64[B,S] input_ids, {mask} attention_mask{extra}) => (T[B,S,24] logits)"
    body = f"e = Gather(table, input_ids) {between} logits = MatMul(h, head)"
    constants = {"table": decoders.TABLE, "head": decoders.TABLE + 1}
    return models.parse(signature, body, constants, opset=opset)


@pytest.mark.parametrize("past", [0, 3])
@pytest.mark.parametrize("name", NAMES)
def test_padded_batches(name, past, tmp_path):
    path = ROOT / f"models/attention/{name}.onnx"
    original, inputs = onnx.load(path), Inputs(files.load(path).model, {}, 0)
    cut, report = models.fuse(original, logits="last")
    assert report.logits == "last" and report.moved_selections == ["logits"]
    assert models.session(cut, plugin=True).get_outputs()[0].shape[1] == 1
    with pytest.warns(UserWarning, match="the logits stay cut"):
        restored = models.restored(cut, tmp_path)
    for mask in MASKS.values():
        given = {"attention_mask": np.pad(mask, [(0, 0), (past, 0)], constant_values=1)}
        given["input_ids"] = np.random.default_rng(0).integers(0, 16, (3, 5))
        feeds = inputs.make(given, past=past)
        logits, *caches = models.run(original, feeds)
        for model, plugin in ((cut, True), (cut, False), (restored, False)):
            actual = models.run(model, feeds, plugin=plugin)
            models.assert_close(actual, [last_real(logits, mask), *caches], 1e-5)


@pytest.mark.parametrize("dtype", ["int32", "bool", "float"])
@pytest.mark.parametrize("opset", [12, 20])
def test_masks_of_any_type(dtype, opset):
    original = small_decoder(f"{dtype}[B,total]", opset)
    mask = np.array(MASKS["holes"], "f" if dtype == "float" else dtype)
    feeds = {"input_ids": np.arange(15).reshape(3, 5), "attention_mask": mask}
    expected = last_real(models.run(original, feeds)[0], mask)
    cut = models.fuse(original, logits="last")[0]
    models.assert_close(models.run(cut, feeds, plugin=True), [expected], 1e-5)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("inputs", ["e, e, e", 'packed, "", ""'])
def test_the_mask_of_group_query_attention_may_have_unused_room(inputs, is_fused):
    between = f"""count = ReduceSum<keepdims=0>(attention_mask, one) k = Sub(count, one)
        last = Cast<to=6>(k) n = ReduceMax<keepdims=0>(count) total = Cast<to=6>(n)
        packed = Concat<axis=2>(e, e, e)
        h, keys, values = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>
            ({inputs}, past, past, last, total)"""
    original = small_decoder("int64[B,9]", extra=", T[B,1,9,24] past", between=between)
    original.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "one"))
    feeds = {"input_ids": np.array([[3, 4, 5]]), "past": np.ones((1, 1, 9, 24), "f")}
    feeds["attention_mask"] = np.array([[1] * 7 + [0] * 2])
    source = models.fuse(original)[0] if is_fused else original
    if is_fused:
        assert "GroupQueryAttention" in "".join(models.fused_types(source))
    cut = models.fuse(source, logits="last")[0]
    expected = models.run(original, feeds)[0][:, -1:]
    models.assert_close(models.run(cut, feeds, plugin=True), [expected], 1e-5)


def test_both_branches_of_a_merged_decoder_are_cut():
    original = decoders.merged(2.0, 3.0)
    cut = models.fuse(original, logits="last")[0]
    assert [node.op_type for node in cut.graph.node][-1] == "If"
    for uses_cache in (False, True):
        feeds = {"input_ids": np.array([[1, 2, 3]]), "past_key": np.zeros((1, 1, 2, 24), "f")}
        feeds["use_cache_branch"] = np.array([uses_cache])
        logits, cache = models.run(original, feeds)
        models.assert_close(models.run(cut, feeds), [logits[:, -1:], cache], 0)


def test_an_optimized_model_can_be_cut_and_is_cut_only_once():
    fused = models.fuse(onnx.load(decoders.LLAMA))[0]
    cut, report = models.fuse(fused, logits="last")
    assert report.moved_selections and "register" in report.next_step
    again, report = models.fuse(cut, logits="last")
    assert again == cut and report.logits == "last" and not report.has_changed


def token_classifier():
    model = small_decoder()
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.ones((24, 3), "f"), "head"))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 3
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (decoders.BLOCK.model(), "only a decoder"),
        (token_classifier(), "only a decoder"),
        (small_decoder(opset=11), "its opset is 11"),
        (small_decoder("float[B,1,S,total]"), "is not [batch, tokens]"),
        (small_decoder("int64[B,64]"), "has a fixed length"),
        (small_decoder(extra=", T[B,1,64,8] past_key"), "has a fixed length"),
        (small_decoder(extra=", int64 logits_to_keep"), "an input that chooses them"),
    ],
)
def test_what_cannot_be_cut_is_an_error(model, cause, tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(model, path := tmp_path / "in/model.onnx")
    for source in (path, path.parent):
        cli.assert_error(
            cli.glufuse("optimize", source, tmp_path / "out", "--logits", "last"), cause
        )
        assert not (tmp_path / "out").exists()
    with pytest.raises(glufuse.GlufuseError, match=cause.replace("[", r"\[")):
        glufuse.InferenceSession(path, logits="last")


def test_there_is_no_other_choice():
    with pytest.raises(glufuse.GlufuseError, match="is 'last', not 'first'"):
        glufuse.FusePass(logits="first")


def test_a_session_and_its_cache(tmp_path):
    onnx.save(small_decoder(), path := tmp_path / "model.onnx")
    feeds = {"input_ids": np.ones((3, 5), int), "attention_mask": np.array(MASKS["right"])}
    for logits, length in ((None, 5), ("last", 1), ("last", 1), (None, 5)):
        session = glufuse.InferenceSession(path, logits=logits, cache_dir=tmp_path / "cache")
        assert session.run(None, feeds)[0].shape == (3, length, 24)


def test_the_commands(tmp_path):
    cut, back = tmp_path / "cut.onnx", tmp_path / "back.onnx"
    printed = cli.glufuse(
        "optimize", decoders.LLAMA, cut, "--logits", "last", "--everywhere"
    ).stdout
    assert "Logits: only those of each sequence's last real token" in printed
    for pair in ((decoders.LLAMA, cut), (cut, decoders.LLAMA)):
        verdict = cli.as_json("verify", *pair)
        assert verdict["prefill"]["tokens"] > 20 and verdict["decode"]["tokens"] > 1
    assert cli.as_json("bench", decoders.LLAMA, cut, "--seconds", "0")["prefill"]["tokens"] > 1
    assert "the logits stay cut" in cli.glufuse("restore", cut, back).stdout
    assert cli.as_json("verify", decoders.LLAMA, back)["passed"]


def test_verify_finds_a_cut_that_ignores_padding(tmp_path):
    model = onnx.load(decoders.LLAMA)
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "all"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["all", "last"], ["logits"], axis=1))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, tmp_path / "cut.onnx")
    assert (
        "DIFFERS with padding"
        in cli.glufuse("verify", decoders.LLAMA, tmp_path / "cut.onnx").stdout
    )


def test_a_genai_folder_is_told_what_the_flag_saves(tmp_path):
    folder = decoders.genai_folder(tmp_path / "in")
    assert not glufuse.optimize(folder, None).suggestions
    onnx.save(
        small_decoder(between="g = MatMul(e, head) h = Softmax<axis=1>(g)"), folder / "model.onnx"
    )
    for source in (folder, folder / "model.onnx"):
        saved = "`--logits last` would save 50% of a prompt's multiply-adds with weights, and 96 B"
        assert saved in str(glufuse.optimize(source, None))
        assert not glufuse.optimize(source, None, logits="last").suggestions


def test_a_cut_model_never_replaces_the_whole_one(tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    whole.mkdir()
    onnx.save(small_decoder(), whole / "model.onnx")
    glufuse.optimize(whole, whole, everywhere=True)
    glufuse.optimize(whole, cut, logits="last")
    before = decoders.contents(whole)
    for command in ("optimize", "restore"):
        cli.assert_error(cli.glufuse(command, cut, whole), "an option has changed")
    assert decoders.contents(whole) == before

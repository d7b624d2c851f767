"""`glufuse verify`, and the inputs that it makes up."""

import shutil

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from support import cli, decoders, models
from support.cli import as_json

import glufuse
from glufuse import GlufuseError, files
from glufuse.compare.inputs import make_inputs


def test_verify(tmp_path):
    a, b, other = (tmp_path / f"{name}.onnx" for name in ("a", "b", "other"))
    onnx.save(Block().model(), a)
    onnx.save(Block(seed=1).model(), other)
    glufuse.optimize(a, b)
    assert as_json("verify", a, b, "--dim", "N=5")["passed"]
    assert cli.glufuse("verify", a, b, "--dim", "N=1", "--tolerance", "1e-12").returncode == 1
    differing = cli.glufuse("verify", a, other)
    assert differing.returncode == 1
    assert "DIFFERS" in differing.stdout
    # With no bias, only zeros make these two agree: so the user's inputs were the ones used.
    np.savez(tmp_path / "zeros.npz", x=np.zeros((2, 24), np.float32))
    assert as_json("verify", a, other, "--inputs", tmp_path / "zeros.npz")["passed"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"y": np.zeros(3, np.float32)}, "lacks the input 'a'"),
        ({"a": np.zeros(3, np.float32), "c": np.zeros(1)}, "'c', which is no input"),
        ({"a": np.zeros((3, 1), np.float32)}, "has 2 axes"),
        ({"a": np.zeros(3)}, "is float64, but the model takes float32"),
        ({"a": np.array([{}], object)}, "cannot read"),
        (None, "not an .npz file"),
    ],
)
def test_bad_user_inputs(arrays, cause, tmp_path):
    path = tmp_path / "inputs.npz"
    path.write_text("1,2,3") if arrays is None else np.savez(path, **arrays)
    model = files.load_bytes(
        models.parse("(T[3] a) => (T[3] b)", "b = Relu(a)").SerializeToString(), None
    ).model
    with pytest.raises(GlufuseError, match=cause):
        make_inputs(model, path, {}, 0)


@pytest.mark.parametrize("total", ["total", '"past + seq"', "?"])
def test_seeded_inputs_suit_a_decoder(total):
    signature = f"""(int64[batch,seq] input_ids, int64[batch,{total}] attention_mask,
        int64[batch,seq] position_ids, T[batch,2,past,4] past_key) => (T[] y)"""
    model = models.parse(signature, "y = Gather(table, input_ids)", {"table": np.ones((5, 2), "f")})
    loaded = files.load_bytes(model.SerializeToString(), None).model
    feeds = make_inputs(loaded, None, {"seq": 50, "past": 7}, 0)
    assert feeds["attention_mask"].tolist() == [[1] * 57]
    assert feeds["position_ids"].tolist() == [list(range(7, 57))]
    assert feeds["past_key"].shape == (1, 2, 7, 4)
    assert set(feeds["input_ids"].ravel()) == set(range(5))


@pytest.mark.parametrize(
    ("given", "past"),
    [
        ({"input_ids": (3, 5)}, 0),
        ({"attention_mask": (3, 5)}, 0),
        ({"input_ids": (3, 5), "attention_mask": (3, 12)}, 7),
        ({"input_ids": (3, 5), "past_key_values.0.key": (3, 2, 9, 8)}, 9),
    ],
)
def test_the_other_inputs_fit_those_that_are_given(given, past, tmp_path):
    arrays = {
        name: np.ones(shape, "f4" if "key" in name else "i8") for name, shape in given.items()
    }
    np.savez(tmp_path / "some.npz", **arrays)
    feeds = make_inputs(files.load(decoders.LLAMA).model, tmp_path / "some.npz", {}, 0)
    assert all(np.array_equal(feeds[name], array) for name, array in arrays.items())
    assert feeds["attention_mask"].shape == (3, past + 5)
    assert feeds["position_ids"].tolist() == [list(range(past, past + 5))] * 3
    assert feeds["past_key_values.0.value"].shape == (3, 2, past, 8)
    result = as_json("verify", decoders.LLAMA, decoders.LLAMA, "--inputs", tmp_path / "some.npz")
    assert result["warnings"] == []


def test_a_mask_spans_the_tokens_and_a_cache_of_fixed_length(tmp_path):
    inputs = "int64[1,S] input_ids, int64[1,L] attention_mask, T[1,2,64,8] past_key"
    model = models.parse(f"({inputs}) => (T[1,2,64,8] y)", "y = Neg(past_key)")
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "mask.npz", attention_mask=np.ones((1, 80), "i8"))
    feeds = make_inputs(files.load(tmp_path / "model.onnx").model, tmp_path / "mask.npz", {}, 0)
    assert feeds["input_ids"].shape == (1, 16)


@pytest.mark.parametrize("fill", ["Sqrt(negative)", "Div(negative, zero)"])
def test_outputs_with_no_finite_value_fail(fill, tmp_path):
    body = f"e = Exp(x) negative = Neg(e) y = {fill}"
    onnx.save(models.parse("(T[4] x) => (T[4] y)", body, {"zero": 0.0}), tmp_path / "a.onnx")
    result = cli.glufuse("verify", tmp_path / "a.onnx", tmp_path / "a.onnx")
    assert (result.returncode, "no finite value" in result.stdout) == (1, True)


@pytest.mark.parametrize("path", [decoders.LLAMA, decoders.GPT2], ids=["llama", "gpt2"])
def test_an_optimized_decoder_predicts_the_same(path, tmp_path):
    glufuse.optimize(path, tmp_path / "fused.onnx", everywhere=True)
    result = as_json("verify", path, tmp_path / "fused.onnx")
    assert (result["top1_agreement"], result["warnings"]) == (1, [])
    assert result["kl_divergence"] < 1e-9
    assert min(result[phase]["tokens"] for phase in ("prefill", "decode")) >= 8
    assert "a_perplexity" not in result


@pytest.mark.parametrize("broken", ["then", "else"])
@pytest.mark.parametrize("logits", ["logits", "scores"])
def test_both_branches_of_a_merged_decoder_run(broken, logits, tmp_path):
    """With another name for its logits, it is not known for a language model."""
    a, b = tmp_path / "a.onnx", tmp_path / "b.onnx"
    onnx.save(decoders.merged(logits=logits), a)
    onnx.save(decoders.merged(logits=logits, **{f"{broken}_scale": 1.5}), b)
    skipped = ["no predictions are compared: the model has no output 'logits' for its tokens"]
    assert as_json("verify", a, a)["warnings"] == ([] if logits == "logits" else skipped)
    result = as_json("verify", a, b, status=1)
    if logits == "logits":
        assert result["decode"]["passed"] == (broken == "else")
        assert result["prefill"]["passed"] == (broken == "then")


@pytest.mark.parametrize(
    ("logit_scale", "cache_scale", "failing"),
    [(1.01, 1.2, None), (1.2, 1.0, "prefill"), (1.0, 0.5, "present_key")],
)
def test_a_quantized_decoder(logit_scale, cache_scale, failing, tmp_path):
    signature = "(int64[N,S] input_ids) => (T[N,S,24] logits, T[N,S,24] present_key)"
    body = """rows = Gather(table, input_ids) codes, step, zero = DynamicQuantizeLinear(rows)
        x = DequantizeLinear(codes, step, zero) logits = Mul(x, a) present_key = Mul(x, b)"""
    paths = tmp_path / "a.onnx", tmp_path / "b.onnx"
    for path, (a, b) in zip(paths, [(1.0, 1.0), (logit_scale, cache_scale)], strict=True):
        onnx.save(models.parse(signature, body, {"table": decoders.TABLE, "a": a, "b": b}), path)
    result = as_json("verify", *paths, status=int(failing is not None))
    verdicts = {output["name"]: output["passed"] for output in result["outputs"]}
    verdicts["prefill"] = result["prefill"]["passed"]
    assert [name for name, passed in verdicts.items() if not passed] == list(
        filter(None, [failing])
    )


def test_both_branches_of_any_if_run(tmp_path):
    for name, op in (("a", "Neg"), ("b", "Abs")):
        body = f"""y = If<then_branch = t () => (T[4] p) {{ p = Exp(x) }},
            else_branch = e () => (T[4] q) {{ q = {op}(x) }}>(flag)"""
        onnx.save(models.parse("(T[4] x, bool flag) => (T[4] y)", body), tmp_path / f"{name}.onnx")
    result = cli.glufuse("verify", tmp_path / "a.onnx", tmp_path / "b.onnx")
    assert (result.returncode, "DIFFERS with flag false" in result.stdout) == (1, True)


def test_measures_on_a_text_against_float64(tmp_path):
    """This decoder's logits depend on the last token alone."""
    tokens = np.random.default_rng(0).integers(0, decoders.VOCABULARY, 300)
    (text := tmp_path / "text.txt").write_text("\r\n".join(f"w{n}" for n in tokens), "utf-8-sig")
    decoders.write_tokenizer(tmp_path)
    onnx.save(decoders.merged(), tmp_path / "a.onnx")
    onnx.save(decoders.merged(then_scale=0.5, else_scale=0.5), tmp_path / "b.onnx")
    result = as_json("verify", tmp_path / "a.onnx", tmp_path / "b.onnx", "--text", text, status=1)
    a, b = (np.exp(decoders.TABLE[tokens].astype(float) * scale) for scale in (1, 0.5))
    a, b = (x / x.sum(1, keepdims=True) for x in (a, b))
    assert result["top1_agreement"] == 1
    assert result["kl_divergence"] == pytest.approx((a * np.log(a / b)).sum(1).mean())
    for key, chances in (("a_perplexity", a), ("b_perplexity", b)):
        expected = np.exp(-np.log(chances[np.arange(299), tokens[1:]]).mean())
        assert result[key] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"w1", "too short"),
        (b"", "too short"),
        ("w1 w2".encode("utf-16"), "not UTF-8"),
        (None, "cannot read"),
    ],
)
def test_bad_text(content, cause, tmp_path):
    decoders.write_tokenizer(tmp_path)
    path = shutil.copy(decoders.LLAMA, tmp_path)
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    cli.assert_error(cli.glufuse("verify", path, path, "--text", tmp_path / "text.txt"), cause)


def test_text_needs_a_language_model_and_a_tokenizer(tmp_path):
    (text := tmp_path / "text.txt").write_text("w1 w2")
    onnx.save(Block().model(), block := tmp_path / "block.onnx")
    cli.assert_error(cli.glufuse("verify", block, block, "--text", text), "needs a language model")
    result = cli.glufuse("verify", decoders.LLAMA, decoders.LLAMA, "--text", text)
    cli.assert_error(result, "needs a tokenizer.json")


def test_folders_pair_their_models_by_name(tmp_path):
    a, b, names = tmp_path / "a", tmp_path / "b", ["decoder.onnx", "sub/block.onnx"]
    (a / "sub").mkdir(parents=True)
    shutil.copy(decoders.LLAMA, a / names[0])
    onnx.save(Block().model(), a / names[1])
    glufuse.optimize(a, b, everywhere=True)
    result = as_json("verify", a, b, "--dim", "N=3")
    assert (list(result["models"]), result["top1_agreement"]) == (names, 1)
    assert list(as_json("verify", a / names[0], b)["models"]) == names[:1]
    onnx.save(Block(seed=1).model(), b / names[1])
    result = cli.glufuse("verify", a, b)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, f"These differ: {names[1]}")
    (b / names[1]).unlink()
    cli.assert_error(cli.glufuse("verify", a, b), f"has the model '{names[1]}'")

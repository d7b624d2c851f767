"""`verify` passes equivalent models that magnify rounding, and still fails broken ones."""

import json

import numpy as np
import onnx
import pytest
from support import cli, decoders, models
from support.cli import as_json

from glufuse.compare import bench, timing
from glufuse.compare.pairs import find_pairs
from glufuse.progress import silent

ONE_STEP = 1 + 2.0**-23


def save(folder, signature, body, **constants):
    """Saves two models. A constant that is a pair differs between them."""
    for index, name in enumerate("ab"):
        own = {key: x[index] if isinstance(x, tuple) else x for key, x in constants.items()}
        onnx.save(models.parse(signature, body, own), folder / f"{name}.onnx")
    return folder / "a.onnx", folder / "b.onnx"


@pytest.mark.parametrize("source", ["x", "ids"])
@pytest.mark.parametrize(
    ("gain", "factor", "status", "last_line"),
    [
        (4e3, ONE_STEP, 0, "The models agree."),
        (4e3, 1 + 1e-5, 1, "1 of 1 outputs differ."),
        (1.0, 1.001, 1, "1 of 1 outputs differ."),
        (1e8, ONE_STEP, 0, "There is nothing to judge the models by."),
    ],
)
def test_a_model_that_magnifies_its_inputs(source, gain, factor, status, last_line, tmp_path):
    signature = "(T[N,24] x) => (T[N,24] y)" if source == "x" else "(int64[N] ids) => (T[N,24] y)"
    body = "x = Gather(table, ids) " * (source == "ids")
    body += "moved = Mul(x, factor) phase = Mul(moved, gain) y = Sin(phase)"
    paths = save(tmp_path, signature, body, factor=(1.0, factor), gain=gain, table=decoders.TABLE)
    result = cli.glufuse("verify", *paths, "--dim", "N=40")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (status, last_line)
    assert ("cannot be judged" in result.stdout) == ("nothing" in last_line)
    assert cli.glufuse("verify", *paths, "--tolerance", "1e-4").returncode == 1


def test_sensitive_values_do_not_excuse_the_others_of_their_output(tmp_path):
    body = "moved = Mul(x, factor) phase = Mul(moved, gain) y = Sin(phase)"
    gain = np.float32([1e8, 1])
    for sign, status in ((1, 0), (-1, 1)):
        factor = np.float32([1, 1]), np.float32([ONE_STEP, sign])
        paths = save(tmp_path, "(T[99,2] x) => (T[99,2] y)", body, factor=factor, gain=gain)
        as_json("verify", *paths, status=status)


@pytest.mark.parametrize(("tip", "status"), [(ONE_STEP, 0), (-1.0, 1)])
def test_labels_may_differ_only_as_rarely_as_ties_tip(tip, status, tmp_path):
    x = np.random.default_rng(0).uniform(1.1, 1.4, (2000, 2)).astype(np.float32)
    x[:40, 1] = x[:40, 0]
    np.savez(tmp_path / "x.npz", x=x)
    factor = np.float32([1, 1]), np.float32([1, tip])
    body = "moved = Mul(x, factor) y = ArgMax<axis=1, keepdims=0>(moved)"
    paths = save(tmp_path, "(T[N,2] x) => (int64[N] y)", body, factor=factor)
    (found,) = as_json("verify", *paths, "--inputs", tmp_path / "x.npz", status=status)["outputs"]
    assert (found["error"], found["is_judged"]) == (1, True)


def test_a_small_fault_in_a_float16_model(tmp_path):
    for name, factor in (("a", 1.0), ("b", 1.02)):
        body = "phase = Mul(x, gain) wave = Sin(phase) y = Mul(wave, factor)"
        model = models.parse(
            "(T[99] x) => (T[99] y)", body, {"gain": 4.0, "factor": factor}, dtype="float16"
        )
        onnx.save(model, tmp_path / f"{name}.onnx")
    as_json("verify", tmp_path / "a.onnx", tmp_path / "b.onnx", status=1)


def test_chaotic_predictions_are_not_called_right(tmp_path):
    body = """x = Gather(table, input_ids) phase = Mul(x, gain) wave = Sin(phase)
        logits = Mul(wave, factor)"""
    signature = "(int64[N,S] input_ids) => (T[N,S,24] logits)"
    paths = save(tmp_path, signature, body, table=decoders.TABLE, gain=1e8, factor=(3.0, 0.0))
    verdict = json.loads(cli.glufuse("verify", *paths, "--json").stdout)
    assert not (verdict["prefill"]["passed"] and verdict["prefill"]["is_judged"])


def test_a_fault_shows_beside_an_output_that_cannot_be_judged(tmp_path):
    body = "moved = Mul(x, factor) phase = Mul(moved, gain) y = Sin(phase) z = Mul(x, wrong)"
    paths = save(
        tmp_path,
        "(T[9] x) => (T[9] y, T[9] z)",
        body,
        factor=(1.0, ONE_STEP),
        gain=1e8,
        wrong=(1.0, 1.001),
    )
    y, z = as_json("verify", *paths, status=1)["outputs"]
    assert (y["is_judged"], z["is_judged"], z["passed"]) == (False, True, False)


@pytest.mark.parametrize("name", ["decoder_model", "decoder_with_past_model"])
@pytest.mark.parametrize("has_encoder", [True, False])
def test_a_decoder_is_fed_by_its_folders_encoder(name, has_encoder, tmp_path):
    """The two decoders agree only on positive states, which are all that the encoder gives."""
    states, cache = "encoder_hidden_states", "past_key_values.0.encoder.key"
    source = states if name == "decoder_model" else cache
    for folder, op in ((tmp_path / "a", "Abs"), (tmp_path / "b", "Relu")):
        folder.mkdir()
        graphs = {
            "encoder_model": (
                "(int64[N,S] input_ids) => (T[N,S,24] h)",
                "x = Gather(table, input_ids) h = Exp(x)",
            ),
            "decoder_model": (
                f'(T[N,S,24] {states}) => (T[N,S,24] "present.0.encoder.key")',
                f'"present.0.encoder.key" = {op}({states})',
            ),
            name: (f'(T[N,77,24] "{source}") => (T[N,77,24] y)', f'y = {op}("{source}")'),
        }
        for stem, graph in graphs.items():
            if has_encoder or stem != "encoder_model":
                onnx.save(models.parse(*graph, {"table": decoders.TABLE}), folder / f"{stem}.onnx")
    paths = (tmp_path / side / f"{name}.onnx" for side in "ab")
    warnings = as_json("verify", *paths, status=int(not has_encoder))["warnings"]
    assert ["results are random" in warning for warning in warnings] == [True] * (not has_encoder)


@pytest.mark.parametrize(("step", "status"), [(40.3, 0), (25.0, 1)])
def test_the_codes_of_an_int8_cache_may_differ_a_little(step, status, tmp_path):
    signature = """(int64[N,S] input_ids, int8[N,1,P,24] past_key)
        => (T[N,S,24] logits, int8[N,1,Q,24] present_key)"""
    body = """logits = Gather(table, input_ids) scaled = Mul(logits, step)
        codes = Cast<to=3>(scaled) fresh = Unsqueeze(codes, one)
        present_key = Concat<axis=2>(past_key, fresh)"""
    paths = save(
        tmp_path, signature, body, table=np.clip(decoders.TABLE, -3, 3), one=[1], step=(40.0, step)
    )
    assert as_json("verify", *paths, status=status)["outputs"][1]["error"] > 0


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("T[N,S,24] inputs_embeds, T[N,1,P,24] past_key", "token ids"),
        ("int64[N,8] input_ids, T[N,1,P,24] past_key", "a fixed number of tokens"),
        ("int64[N,S] input_ids, T[N,1,9,24] past_key", "has a fixed length"),
        ("int64[N,S] input_ids, T[N,1,P,24] past_key, T[N,1,P,24] mems", "the present of 'mems'"),
    ],
)
def test_a_decoder_that_cannot_be_driven_is_not_skipped_in_silence(
    inputs, cause, tmp_path, monkeypatch
):
    body = "present_key = Neg(past_key) logits = Squeeze(past_key, one)"
    paths = save(
        tmp_path, f"({inputs}) => (T[?,?,24] logits, T[?,1,?,24] present_key)", body, one=[1]
    )
    monkeypatch.setattr(bench, "footprint", lambda *_: None)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-9)
    (pair,) = find_pairs(*paths, None, {}, 0)
    for (warning,) in (
        as_json("verify", *paths)["warnings"],
        bench.bench(pair, 1, 0, None, silent).warnings,
    ):
        assert cause in warning

"""`verify` passes equivalent models that magnify rounding, and still fails broken ones."""

import numpy as np
import onnx
import pytest
from support import cli, decoders, models
from support.cli import as_json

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
            name: (f'(T[N,S,24] "{source}") => (T[N,S,24] y)', f'y = {op}("{source}")'),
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
def test_a_decoder_that_cannot_be_driven_is_not_skipped_in_silence(inputs, cause, tmp_path):
    body = "present_key = Neg(past_key) logits = Squeeze(past_key, one)"
    paths = save(
        tmp_path, f"({inputs}) => (T[?,?,24] logits, T[?,1,?,24] present_key)", body, one=[1]
    )
    for command in (["verify"], ["bench", "--seconds", "0"]):
        (warning,) = as_json(*command, *paths)["warnings"]
        assert cause in warning

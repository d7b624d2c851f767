"""`unpad` keeps the results of real tokens, gives zeros for padding, or refuses with a reason."""

import numpy as np
import onnx
import pytest
from support import ROOT, cli, models
from unpadding import encoders
from unpadding.encoders import Encoder

import glufuse
from glufuse import GlufuseError

POOLED = ["masked mean in the tokens' type", "last real token by elements"]
POOLED += ["masked mean", "masked mean of unit vectors", "masked max", "weighted by a product"]
POOLED += ["first token", "last position", "last real token"]


def assert_unpadded(original, unpadded, *, token_axis=1, inputs=encoders.feeds, tolerance=2e-5):
    """With the library and without. The pooled result of an empty text may be NaN originally."""
    before = models.runner(original, plugin=False)
    after = [models.runner(unpadded, plugin=plugin) for plugin in (True, False)]
    for name, mask in encoders.masks().items():
        (expected,) = before(inputs(mask))
        if token_axis:
            np.moveaxis(expected, token_axis, 1)[mask == 0] = 0
        is_defined = ~np.isnan(expected)
        assert is_defined[mask.any(1)].all(), name
        for run in after:
            (actual,) = run(inputs(mask))
            models.assert_close([actual[is_defined]], [expected[is_defined]], tolerance)
            assert not token_axis or not np.moveaxis(actual, token_axis, 1)[mask == 0].any()


def skipped_rows(model, feeds):
    """For each projection, the tokens that got zeros. A bias rules that out for computed ones."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    del model.graph.output[:]
    for node in models.fused_nodes(model):
        if node.op_type.startswith(("Linear", "MLP")):
            model.graph.output.add(name=node.output[0]).type.tensor_type.elem_type = 1
    results = models.run(model, feeds, plugin=True)
    return [~x.any(-1) for x in results if x.shape[:2] == feeds["attention_mask"].shape]


def unpad(encoder):
    original = encoder.model()
    model, report = models.fuse(original, unpad=True)
    assert report.unpad and not report.warnings and report.counts["Attention"] == 2
    onnx.checker.check_model(model, full_check=True)
    return original, model


@pytest.mark.parametrize("mask", ["lowest", "-10,000", "boolean", "causal", "with a bias"])
@pytest.mark.parametrize("normalizes_first", [False, True])
def test_every_kind_of_mask(mask, normalizes_first):
    original, model = unpad(Encoder(mask, normalizes_first=normalizes_first))
    assert_unpadded(original, model)
    for padding in encoders.masks().values():
        skipped = skipped_rows(model, encoders.feeds(padding))
        assert len(skipped) == 6 and (np.array(skipped) == (padding == 0)).all()


@pytest.mark.parametrize("heads", ["rotated", "of unit length"])
def test_stock_nodes_between_the_fused_ones(heads):
    assert_unpadded(*unpad(Encoder(heads=heads)))


@pytest.mark.parametrize(
    ("mask", "padding", "whole"),
    [("lengths", "right", []), ("lengths", "left", [1, 2, 3]), ("others only", "right", [1, 2, 3])],
)
def test_a_sequence_whose_real_tokens_may_see_padding_is_computed_whole(mask, padding, whole):
    original, model = unpad(Encoder(second_mask=mask))
    assert_unpadded(original, model)
    expected = encoders.masks()[padding] == 0
    expected[whole] = False
    assert (skipped_rows(model, encoders.feeds(encoders.masks()[padding]))[0] == expected).all()


@pytest.mark.parametrize(
    ("tail", "axis"),
    [
        ("normalized tokens", 1),
        ("masked unit tokens", 1),
        ("short integers", 1),
        ("labels", 1),
        ("channels first", 2),
    ],
)
def test_outputs_of_tokens_get_zeros(tail, axis):
    assert_unpadded(*unpad(Encoder(tail=tail)), token_axis=axis)


@pytest.mark.parametrize("tail", POOLED)
def test_pooled_outputs_stay_as_they_were(tail):
    original, model = unpad(Encoder(tail=tail))
    assert_unpadded(original, model, token_axis=None)
    padding = encoders.masks()["left" if tail == "last position" else "right"]
    assert (skipped_rows(model, encoders.feeds(padding))[0] == (padding == 0)).all()


@pytest.mark.parametrize(
    ("encoder", "reason"),
    [
        (Encoder(tail="plain mean"), "ReduceMean at .* reduces the tokens without the mask"),
        (Encoder(tail="mean under another mask"), "ReduceSum at .* without the mask"),
        (Encoder(tail="convolution"), "Conv.* at .* may mix tokens outside attention"),
        (Encoder(tail="softmax over tokens"), "Softmax at .* may mix"),
        (Encoder(tail="running sum"), "CumSum at .* may mix"),
        (Encoder(tail="regrouped"), "Reshape at .* may mix"),
        (Encoder(tail="all but the first"), "Slice at .* may mix"),
        (Encoder(tail="second text"), "Slice at .* may mix"),
        (Encoder(tail="pairs"), "MatMul at .* may mix"),
        (Encoder(second_mask="none"), "does not take the mask 'attention_mask'"),
        (Encoder("none"), "no fused attention"),
        (Encoder("inverted"), "a zero in 'attention_mask' is not known to hide"),
        (Encoder("weak"), "a zero in 'attention_mask' is not known to hide"),
    ],
)
def test_refusals(encoder, reason):
    with pytest.raises(GlufuseError, match=f"cannot skip padding: .*{reason}"):
        models.fuse(encoder.model(), unpad=True)
    assert not models.fuse(encoder.model())[1].suggestions


def with_longer_mask(call, **constants):
    """Returns an encoder that reads its mask only through this call of an op."""
    model = Encoder().model()
    for node in model.graph.node:
        node.input[:] = ["own_mask" if x == "attention_mask" else x for x in node.input]
    first = models.parse("(int64[B,S] attention_mask) => ()", f"own_mask = {call}", constants)
    model.graph.node.insert(0, first.graph.node[0])
    model.graph.initializer.extend(first.graph.initializer)
    del model.graph.value_info[:]
    return model


def test_a_mask_that_is_padded_to_the_tokens_length_is_refused():
    model = with_longer_mask(
        "Pad(attention_mask, counts, real)", counts=[0, 1, 0, 0], real=np.int64(1)
    )
    with pytest.raises(GlufuseError, match=r"Pad at .* another length than the mask"):
        models.fuse(model, unpad=True)


def test_nothing_is_skipped_if_the_mask_turns_out_to_have_another_length():
    bounds = {"start": [0], "stop": [1000], "axis": [1], "step": [2]}
    original = with_longer_mask("Slice(attention_mask, start, stop, axis, step)", **bounds)
    model, _ = models.fuse(original, unpad=True)
    feeds = encoders.feeds(encoders.masks()["right"])
    feeds["attention_mask"] = feeds["attention_mask"].repeat(2, axis=1)
    models.assert_same_results(original, model, feeds, 2e-5)


def test_a_query_that_is_not_the_tokens_does_not_stop_the_pass():
    text = """first = Gather<axis=1>(x, nought) flat = MatMul(first, w) q = Reshape(flat, one_query)
        kv = Reshape(memory, heads)
        k = Transpose<perm=[0,2,3,1]>(kv) v = Transpose<perm=[0,2,1,3]>(kv)
        s = MatMul(q, k) row = Unsqueeze(attention_mask, axes) seen = Cast<to=9>(row)
        m = Where(seen, zero, low) t = Add(s, m) p = Softmax(t) y = MatMul(p, v)"""
    constants = {"nought": np.int64(0), "w": np.eye(64, dtype="f"), "one_query": [0, 2, 1, 32]}
    constants |= {"heads": [0, 0, 2, 32], "axes": [1, 2], "zero": 0.0, "low": -1e4}
    inputs = "T[B,Q,64] x, T[B,S,64] memory, int64[B,S] attention_mask"
    model = models.parse(f"({inputs}) => (T[B,2,1,32] y)", text, constants)
    _, report = models.fuse(model, skip=["Linear"])
    assert report.counts == {"Attention": 1} and not report.suggestions
    with pytest.raises(GlufuseError, match="not the same tokens"):
        models.fuse(model, unpad=True)


@pytest.mark.parametrize(
    "name",
    [
        "bert.optimum",
        "bert_eager_opset20.legacy",
        "bert_sdpa_opset20.dynamo",
        "bert_sdpa_opset20.legacy",
        "t5_eager_opset20.dynamo",
    ],
)
def test_exported_encoders(name):
    original = onnx.load(ROOT / f"models/attention/{name}.onnx")

    def inputs(mask):
        feeds = {"input_ids": encoders.feeds(mask)["input_ids"] % 24, "attention_mask": mask}
        return feeds | ({"token_type_ids": 0 * mask} if "optimum" in name else {})

    assert_unpadded(original, models.fuse(original, unpad=True)[0], inputs=inputs)


def test_a_decoder_with_a_cache_is_refused():
    with pytest.raises(GlufuseError, match="no fused attention without a cache"):
        models.fuse(onnx.load(ROOT / "models/attention/llama.optimum.onnx"), unpad=True)


def test_optimizing_again_and_restoring(tmp_path):
    original = Encoder(heads="of unit length").model()
    fused, report = models.fuse(original)
    assert "--unpad" in str(report) and not report.unpad
    model, report = models.fuse(fused, unpad=True)
    assert "--unpad" not in str(report) and "Padding: no work" in str(report)
    again, report = models.fuse(model, unpad=True)
    assert report.unpad and not report.has_changed and again == model
    with pytest.warns(UserWarning, match="stay zeros"):
        restored = models.restored(model, tmp_path)
    for each in (model, restored, models.fuse(restored, unpad=True)[0]):
        assert_unpadded(original, each)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpad")
    onnx.save(Encoder().model(), folder / "a.onnx")
    onnx.save(Encoder(tail="plain mean").model(), folder / "mean.onnx")
    arguments = "optimize", folder / "a.onnx", folder / "b.onnx", "--everywhere", "--unpad"
    assert cli.as_json(*arguments)["unpad"]
    return folder


def test_the_command_refuses_and_writes_nothing(folder, tmp_path):
    result = cli.glufuse("optimize", folder / "mean.onnx", tmp_path / "out.onnx", "--unpad")
    cli.assert_error(result, "without the mask")
    assert not list(tmp_path.iterdir())


def test_a_folder_needs_one_model_that_can(folder, tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "mean.onnx").write_bytes((folder / "mean.onnx").read_bytes())
    with pytest.raises(GlufuseError, match=r"mean\.onnx.*without the mask"):
        glufuse.optimize(source, tmp_path / "out", unpad=True)
    assert not (tmp_path / "out").exists()
    (source / "a.onnx").write_bytes((folder / "a.onnx").read_bytes())
    report = glufuse.optimize(source, tmp_path / "out", unpad=True)
    assert [own.unpad for own in report.models.values()] == [True, False]
    assert report.unpad and "mean.onnx: cannot skip padding" in report.warnings[0]


def test_a_session(folder, tmp_path):
    feeds = encoders.feeds(encoders.masks()["right"])
    for unpads in (False, True, True):
        session = glufuse.InferenceSession(folder / "a.onnx", unpad=unpads, cache_dir=tmp_path)
        assert session.run(None, feeds)[0][feeds["attention_mask"] == 0].any() != unpads
        with pytest.raises(GlufuseError, match="without the mask"):
            glufuse.InferenceSession(folder / "mean.onnx", unpad=True, cache_dir=tmp_path)


def test_verify_compares_the_real_tokens_of_padded_batches(folder, tmp_path):
    for pair in ("ab", "ba"):
        assert glufuse.verify(*(folder / f"{name}.onnx" for name in pair))["passed"]
    # These two agree unless the padding is on the left or in holes.
    onnx.save(Encoder("lengths").model(), tmp_path / "lengths.onnx")
    found = glufuse.verify(tmp_path / "lengths.onnx", folder / "b.onnx")
    assert not found["passed"] and found["outputs"][0]["note"].startswith("with ")


def test_bench_times_a_padded_batch(folder):
    a, b = folder / "a.onnx", folder / "b.onnx"
    found = glufuse.bench(a, b, seconds=0)
    assert found["padding"] == pytest.approx(0.5, abs=0.03)
    assert found["shapes"]["attention_mask"] == [8, 16]
    printed = cli.glufuse("bench", a, a, "--seconds", 0, "--padding", 0.75, "--dim", "S=40").stdout
    assert "Padding: 75% of the tokens." in printed
    cli.assert_error(cli.glufuse("bench", a, b, "--padding", 1), "from 0 to below 1")

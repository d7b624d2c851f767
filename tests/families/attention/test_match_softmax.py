"""Tests which forms of attention around a Softmax are fused, and which are left alone."""

import numpy as np
import onnx
import pytest
from families.attention import attention
from families.attention.attention import LOWEST, Spelled
from support import ROOT, models

import glufuse
from glufuse import files, library
from glufuse.compare.inputs import make_inputs

EXPORTS = sorted(ROOT.glob("models/attention/*.onnx"))


def assert_same_everywhere(original, fused, feeds, folder, tolerance=1e-5):
    models.assert_same_results(original, fused, feeds, tolerance)
    restored = models.restored(fused, folder)
    onnx.checker.check_model(restored, full_check=True)
    assert not {"If", "glufuse"} & {
        *models.op_types(restored),
        *(n.domain for n in restored.graph.node),
    }
    models.assert_close(models.run(restored, feeds), models.run(original, feeds), tolerance)


def export_feeds(path, tokens, past):
    """Returns inputs whose first batch entry is left-padded, so some of its queries see no key."""
    model = files.load(path).model
    dims = {model.graph.inputs[0].shape[0].value: 2, model.graph.inputs[0].shape[1].value: tokens}
    for value in model.graph.inputs:
        if value.name.startswith("past"):
            dims[value.shape[2].value] = past
    feeds = make_inputs(model, None, dims, 0)
    feeds["attention_mask"][0, : feeds["attention_mask"].shape[1] * 2 // 3] = 0
    return feeds


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_exports(path, tmp_path):
    original = onnx.load(path)
    if not library.loads(original.opset_import[0].version, original.ir_version):
        pytest.skip("this ONNX Runtime refuses its opset")
    fused, report = models.fuse(original, everywhere=False, skip=["MLP", "Linear"])
    assert (report.counts["Attention"], report.warnings) == (1, [])
    node = next(node for node in models.fused_nodes(fused) if "Attention" in node.op_type)
    has_cache = len(original.graph.output) > 1
    assert models.attributes(node)["has_cache"] == has_cache
    assert list(node.output[1:]) == [output.name for output in original.graph.output[1:]]
    settings = models.attributes(node)
    assert settings["value_axes"] == [0, 2, 1, 3]
    assert settings["repeats"] in ((2, 0) if "llama" in path.name or "gemma" in path.name else (1,))
    readers = [other for other in fused.graph.node if set(other.input) & set(node.output[1:])]
    assert not readers
    for tokens, past in ((1, 0), (1, 70), (70, 0), (9, 5)):
        assert_same_everywhere(original, fused, export_feeds(path, tokens, past), tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"masks": ("bias", "mask"), "by_position": True},
        {"masks": ("bias", "keep"), "fill": -1e4, "softcap": 2},
        {"masks": ("keep", "mask"), "guard": True, "cached": True, "repeats": 2},
    ],
    ids=str,
)
def test_kernel_fallback_and_restore(settings, dtype, tmp_path):
    description = Spelled(**settings, dtype=dtype)
    fused, feeds = attention.fused(description), description.feeds(5, 70)
    assert set(models.op_types(fused)) <= {*models.fused_types(fused), "Cast", "Sum"}
    if "keep" in feeds:
        feeds["keep"][:, :, 1] = False
    tolerance = max(models.TOLERANCE[dtype], 1e-3 * ("fill" in settings))
    assert_same_everywhere(description.model(), fused, feeds, tmp_path, tolerance)


def core(
    before="", scores="s = Identity(t)", after="y = MatMul(p, v)", inputs="", outputs="", **options
):
    shapes = options.pop("shapes", ("T[B,2,S,8]", "T[B,2,L,8]", "T[B,2,L,8]"))
    signature = "({} q, {} k, {} v{}) => ({} y{})".format(
        *shapes, inputs, options.pop("y", "T[?,?,?,?]"), outputs
    )
    before = before or "kt = Transpose<perm=[0,1,3,2]>(k)"
    softmax = options.pop("softmax", "Softmax<axis=-1>")
    constants = options.pop("constants", {})
    body = f"{before} t = MatMul(q, kt) {scores} p = {softmax}(s) {after}"
    return models.parse(signature, body, constants, **options)


FUSED = {
    "opset 11": core(opset=11, softmax="Softmax<axis=3>"),
    "rank 3": core("kt = Transpose<perm=[0,2,1]>(k)", shapes=["T[B,S,8]"] * 3, y="T[?,?,?]"),
    "rank 2": core("kt = Transpose(k)", shapes=["T[S,8]"] * 3, y="T[?,?]"),
    "keys held transposed": core(
        "kt = Identity(k)", shapes=["T[B,2,S,8]", "T[B,2,8,L]", "T[B,2,L,8]"]
    ),
    "one head for all": core(shapes=["T[B,4,S,8]", "T[1,1,L,8]", "T[1,1,L,5]"]),
    "a mask of one row": core(scores="s = Add(m, t)", inputs=", T[L] m"),
    "a constant mask": core(scores="s = Add(t, m)", constants={"m": np.float32([0, LOWEST, 1])}),
    "a negative scale": core(scores="s = Div(t, c)", constants={"c": -2.0}),
    "masked_fill": core(
        scores="a = Shape(t) e = Expand(m, a) s = Where(e, c, t)",
        inputs=", bool[B,1,1,L] m",
        constants={"c": LOWEST},
    ),
    "a softmax in float32": core(
        scores="s = Cast<to=1>(t)", after="h = Cast<to=10>(p) y = MatMul(h, v)", dtype="float16"
    ),
    "transposed keys that are measured": core(
        "kt = Transpose<perm=[0,1,3,2]>(k) z = Shape<start=-2>(kt)", outputs=", int64[2] z"
    ),
    "a measured result": core(
        after="a = MatMul(p, v) z = Shape(a) y = Transpose<perm=[0,2,1,3]>(a)",
        outputs=", int64[4] z",
    ),
    "a Reshape that only looks like a Transpose": core(
        "kt = Reshape(k, c)", shapes=["T[1,2,3,8]"] * 3, constants={"c": [1, 2, 8, 3]}
    ),
    "heads that are tiled, not repeated": core(
        """a = Unsqueeze(k, one) b = Expand(a, copies) c = Reshape(b, all)
        kt = Transpose<perm=[0,1,3,2]>(c)""",
        after="d = Unsqueeze(v, one) e = Expand(d, copies) f = Reshape(e, all) y = MatMul(p, f)",
        shapes=["T[1,4,S,8]", "T[1,2,L,8]", "T[1,2,L,8]"],
        constants={"one": [1], "copies": [2, 1, 1, 1], "all": [1, 4, -1, 8]},
    ),
    "a batch that only an Expand gives": core(
        "a = Shape(m) b = Expand(k, a) kt = Transpose<perm=[0,1,3,2]>(b)",
        shapes=["T[1,2,S,8]", "T[K,2,L,8]", "T[1,2,L,8]"],
        inputs=", T[B,1,1,1] m",
    ),
    "a lone key that an Expand copies": core(
        "a = Shape(v) b = Expand(k, a) kt = Transpose<perm=[0,1,3,2]>(b)",
        shapes=["T[1,2,S,8]", "T[1,2,1,8]", "T[1,2,L,8]"],
    ),
    "a lone value that an Expand copies": core(
        after="a = Shape(k) b = Expand(v, a) y = MatMul(p, b)",
        shapes=["T[1,2,S,8]", "T[1,2,L,8]", "T[1,2,1,8]"],
    ),
    "a mask of zeros that broadcasts": core(
        scores="s = Add(t, m)",
        shapes=["T[1,2,S,8]"] * 3,
        constants={"m": np.zeros((3, 1, 1, 1), np.float32)},
    ),
    "a cache that is read before": core(
        """pk = Concat<axis=2>(k, k) pv = Concat<axis=2>(v, v) z = Neg(pk)
        kt = Transpose<perm=[0,1,3,2]>(pk)""",
        scores="r = ReduceMax<keepdims=0>(z) s = Add(t, r)",
        after="y = MatMul(p, pv)",
    ),
    "a cache that is read after": core(
        "pk = Concat<axis=2>(k, k) pv = Concat<axis=2>(v, v) kt = Transpose<perm=[0,1,3,2]>(pk)",
        after="y = MatMul(p, pv) z = Neg(pk)",
        outputs=", T[?,?,?,?] z",
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_spellings(name, tmp_path):
    original = FUSED[name]
    fused, report = models.fuse(original)
    assert (report.counts, report.warnings) == ({"Attention": 1}, [])
    assert ("CachedAttention" in models.op_types(fused)) == (name == "a cache that is read after")
    feeds = models.draw(original, scale=1)
    if "only an Expand" in name:
        feeds["k"] = feeds["k"][:1]
    assert_same_everywhere(original, fused, feeds, tmp_path, 4e-3 if "float32" in name else 1e-5)


@pytest.mark.parametrize(
    ("model", "code", "reason"),
    [
        (core(outputs=", T[?,?,?,?] p"), "read_elsewhere", "its Softmax is read elsewhere"),
        (core(outputs=", T[?,?,?,?] t"), "read_elsewhere", "its MatMul is read elsewhere"),
        (
            core(scores="a = Neg(t) b = Abs(t) s = Identity(t)", outputs=", T[?,?,?,?] a"),
            "read_elsewhere",
            "its MatMul is read elsewhere",
        ),
        (core(scores="s = Add(t, t)"), "read_elsewhere", "also its mask"),
        (core(after="d = Dropout(p) y = MatMul(d, v)"), "variant", "Dropout"),
        (
            core(
                """c = Concat<axis=2>(k, k) d = Concat<axis=2>(v, v)
                kt = Transpose<perm=[0,1,3,2]>(c)""",
                after="y = MatMul(p, d)",
                outputs=", T[?,?,?,?] c",
                dtype="float16",
            ),
            "type",
            "also another of its inputs",
        ),
        (core(softmax="Softmax<axis=2>"), "near_miss", "along the keys"),
        (core(softmax="Softmax", opset=11), "near_miss", "along the keys"),
        (core(scores="s = Mul(t, c)", inputs=", T[1] c"), "not_constant", "its scale"),
        (
            core(scores="a = Add(t, m) s = Mul(a, c)", inputs=", T[L] m", constants={"c": -2.0}),
            "near_miss",
            "scaled by a negative number",
        ),
        (core(scores="s = Where(m, t, f)", inputs=", bool[L] m, T[L] f"), "not_constant", "hidden"),
        (core(scores="s = Add(t, m)", inputs=", T[2,1,1,1,L] m"), "shape", "more axes"),
        (core(shapes=["T[B,2,S,D]"] * 3), "shape", "head_dim"),
        (core(shapes=["T[B,2,S,100000]"] * 3), "shape", "too deep"),
        (core(shapes=["T[B,2,S,8]", "T[B,2,L,8]", "T[2,L,8]"]), "shape", "differ in rank"),
        (core(dtype="bfloat16"), "type", "bfloat16"),
        (core(scores="h = Cast<to=10>(t) s = Cast<to=1>(h)"), "type", "rounds"),
    ],
)
def test_left_alone(model, code, reason):
    fused, report = models.fuse(model)
    (near,) = report.left_alone
    assert (near.kind, near.code, report.warnings) == ("Attention", code, [])
    assert reason in near.reason
    assert models.op_types(fused) == models.op_types(model)


@pytest.mark.parametrize("join", ["Identity({})", "Concat<axis=2>(past, {})"])
def test_a_transpose_between_two_goes_to_one(join, tmp_path):
    original = core(
        f"c = {join.format('k')} d = {join.format('v')} kt = Transpose<perm=[0,1,3,2]>(c)",
        after="""a = MatMul(p, d) b = Transpose<perm=[0,2,1,3]>(a) e = Transpose<perm=[0,2,1,3]>(b)
        f = Transpose<perm=[0,1,3,2]>(other) g = MatMul(e, f)
        h = Softmax(g) y = MatMul(h, other)""",
        inputs=", T[B,2,P,8] past, T[B,2,M,8] other",
        outputs=", T[?,?,?,?] c, T[?,?,?,?] d",
    )
    fused, report = models.fuse(original)
    assert (report.counts, report.warnings) == ({"Attention": 2}, [])
    assert not {"MatMul", "Softmax", "Transpose"} & set(models.op_types(fused))
    assert_same_everywhere(original, fused, models.draw(original, scale=1), tmp_path)


def test_repeated_heads_of_no_keys(tmp_path):
    description = Spelled(repeats=2)
    original = description.model()
    for node in original.graph.node:
        if node.op_type == "Reshape":
            node.attribute.append(onnx.helper.make_attribute("allowzero", 1))
    fused, _ = models.fuse(original)
    assert models.attributes(models.fused_nodes(fused)[0])["repeats"] == 2
    assert_same_everywhere(original, fused, description.feeds(3, 0), tmp_path)


def test_a_softmax_before_a_projection_is_only_listed():
    model = core(after="y = MatMul(p, w)", constants={"w": np.ones((3, 8), np.float32)})
    report = models.fuse(model)[1]
    assert report.counts == {"Linear": 1}
    assert [(near.kind, near.code) for near in report.left_alone] == [("Attention", "variant")]


def test_options():
    assert not models.fuse(core(), skip="Attention")[1].sites
    minimum = glufuse.tiling.workspace_bounds("Attention", [1, 8, 8], "float32").min
    assert models.fuse(core(), workspace_budget=minimum)[1].sites[0].workspace_bytes == minimum
    assert models.fuse(core(), workspace_budget=minimum - 1)[1].left_alone[0].code == "budget"
    transposed = FUSED["keys held transposed"]
    assert models.fuse(transposed, everywhere=False)[1].left_alone[0].code == "no_gain"


def test_float16_scores_may_pass_its_range():
    description = Spelled(dtype="float16", cached=True)
    feeds = description.feeds(5, 9)
    feeds |= {name: feeds[name] * np.float16(300) for name in ("q", "k", "past_k")}
    models.assert_same_results(description.model(), attention.fused(description), feeds, 4e-3)

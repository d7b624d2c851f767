"""A selection of rows moves up through the nodes that treat rows alone, and through no others."""

import numpy as np
import onnx
import pytest
from support import ROOT, cli, models

import glufuse

WIDTH, END = 16, 2**63 - 1
RANDOM = np.random.default_rng(0)
CONSTANTS = {name: RANDOM.standard_normal((WIDTH, WIDTH), "f") / 4 for name in ("w", "u", "d")}
CONSTANTS |= {"gain": RANDOM.uniform(1, 2, WIDTH).astype("f")}
CONSTANTS |= {"wide_gain": RANDOM.uniform(1, 2, (1, 1, WIDTH)).astype("f")}
CONSTANTS |= {"zero": 0, "minus_one": -1, "zeros": [0], "ones": [1], "twos": [2], "threes": [3]}
CONSTANTS |= {"last": [-1], "end": [END], "pair": [2, 0]}
# The end of an encoder's layer, from the attention's result `x` and the residual `r` to `h`.
LAYER = """p = MatMul(x, w) s = Add(p, r) n = LayerNormalization<axis=2>(s, gain) a = MatMul(n, u)
    b = Relu(a) c = MatMul(b, d) t = Add(c, n) h = Mul(t, wide_gain) """
SELECTIONS = {
    "first": ("y = Gather<axis=1>(h, zero)", 1),
    "last": ("y = Gather<axis=-2>(h, minus_one)", 1),
    "two positions": ("y = Gather<axis=1>(h, pair)", 2),
    "a slice": ("y = Slice(h, ones, threes, ones)", 2),
    "the last slice": ("y = Slice(h, last, end, ones)", 1),
    "a slice at run time": ("k = Neg(count) y = Slice(h, k, end, ones)", 2),
    "one for each sequence": ("y = GatherND<batch_dims=1>(h, positions)", 1),
    "by batch and position": ("y = GatherND(h, pairs)", 1),
}
FEEDS = {"count": np.array([2]), "positions": np.array([[4], [0], [-2]])}
FEEDS |= {"pairs": np.array([[0, 4], [1, 0], [2, 3]])}
UNFUSED = {"skip": ["Linear", "MLP"]}


def model_of(body, residual="B,S,16", outputs="T[] y", **settings):
    inputs = f"T[B,S,16] x, T[{residual}] r, int64[1] count, int64[B,1] positions, int64[B,2] pairs"
    constants = {name: value for name, value in CONSTANTS.items() if name in body}
    if "dtype" in settings:
        for name in constants.keys() & {"w", "u", "d", "gain", "wide_gain"}:
            constants[name] = constants[name].astype(settings["dtype"])
    return models.parse(f"({inputs}) => ({outputs})", body, constants, **settings)


def feeds_with(residual=(3, 5, WIDTH), dtype="f"):
    x, r = (RANDOM.standard_normal(shape).astype(dtype) for shape in ((3, 5, WIDTH), residual))
    return {"x": x, "r": r, **FEEDS}


def rows_of_products(model, feeds):
    """Runs the model, and returns how many rows each product computes."""
    shown = onnx.ModelProto.FromString(model.SerializeToString())
    del shown.graph.output[:]
    for node in shown.graph.node:
        if node.op_type == "MatMul" or "matrices" in models.attributes(node):
            shown.graph.output.add(name=node.output[0])
    return [result.size // result.shape[-1] for result in models.run(shown, feeds, plugin=True)]


def assert_same(original, moved, feeds, tolerance=1e-5):
    expected = models.run(original, feeds)
    for plugin in (False, True):
        models.assert_close(models.run(moved, feeds, plugin=plugin), expected, tolerance)


@pytest.mark.parametrize("options", [{}, UNFUSED], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", SELECTIONS)
def test_only_the_rows_that_are_read_are_computed(name, options, tmp_path):
    text, kept = SELECTIONS[name]
    original, feeds = model_of(LAYER + text), feeds_with()
    moved, report = models.fuse(original, **options)
    assert report.moved_selections == ["y"] and report.has_changed
    assert "Only the rows that are read are computed, for y." in str(report)
    assert rows_of_products(moved, feeds) == [3 * kept] * (3 if options else 2)
    assert_same(original, moved, feeds)
    assert_same(original, models.restored(moved, tmp_path), feeds)
    again, report = models.fuse(moved, **options)
    assert again.graph.node == moved.graph.node and not report.has_changed


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("C,L,16", (3, 1, 16)),
        ("C,L,16", (1, 5, 16)),
        ("5,16", (5, 16)),
        ("B,1,16", (3, 1, 16)),
        ("B,S,1", (3, 5, 1)),
    ],
)
def test_a_residual_may_broadcast(name, declared, shape):
    original = model_of(LAYER + SELECTIONS[name][0], declared)
    moved, report = models.fuse(original)
    # That one is known to keep few rows only if the batch has its indices' name.
    assert report.moved_selections or name == "by batch and position"
    assert_same(original, moved, feeds_with(shape))
    if declared == "C,L,16":
        assert_same(original, moved, feeds_with() | {"x": feeds_with(shape)["r"]})


@pytest.mark.parametrize(
    "between",
    [
        "h = Softmax<axis=1>(p)",
        "h = CumSum(p, minus_two)",
        "h = LayerNormalization<axis=1>(p, gain)",
        "m = ReduceMean(p, ones) h = Sub(p, m)",
        "k = Transpose<perm=[0,2,1]>(x) h = MatMul(p, k)",
        "q, scale, point = DynamicQuantizeLinear(p) h = Cast<to=1>(q)",
        "k = Shape(p) f = Cast<to=1>(k) g = ReduceSum(f) h = Mul(p, g)",
    ],
)
def test_it_stops_where_rows_mix(between):
    body = f"minus_two = Constant<value_int=-2>() p = MatMul(x, w) {between} e = Neg(h) "
    original = model_of(body + "y = Gather<axis=1>(e, zero)")
    moved, report = models.fuse(original)
    assert not report.moved_selections
    assert rows_of_products(moved, feeds_with())[0] == 15


@pytest.mark.parametrize(
    ("shown", "rows"), [("h", [15, 15]), ("t", [15, 15]), ("n", [15, 3]), ("s", [15, 3])]
)
def test_it_stops_where_another_reader_needs_all_the_rows(shown, rows):
    body = LAYER + SELECTIONS["first"][0]
    for original in (
        model_of(body, outputs=f"T[] y, T[] {shown}"),
        model_of(f"{body} z = ReduceMax({shown}, ones)", outputs="T[] y, T[] z"),
    ):
        moved, feeds = models.fuse(original)[0], feeds_with()
        assert rows_of_products(moved, feeds) == rows
        assert_same(original, moved, feeds)


@pytest.mark.parametrize(
    "text",
    [
        "y = Gather<axis=2>(h, zeros)",
        "y = Slice(h, zeros, ones, twos)",
        "y = Slice(h, ones, end, ones)",
        "k = Squeeze(positions, ones) y = Gather<axis=1>(h, k)",
        "k = Concat<axis=0>(zeros, zeros) y = Gather<axis=0>(h, k)",
    ],
    ids=["a column", "a slice of columns", "all but one row", "any number of rows", "repeats"],
)
def test_other_selections_stay(text):
    assert not models.fuse(model_of(LAYER + text))[1].moved_selections


def test_it_can_be_skipped():
    model = model_of(LAYER + SELECTIONS["first"][0])
    assert not models.fuse(model, skip=["Selection"])[1].moved_selections


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize("norm", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_skip_input_keeps_a_shape_that_its_op_takes(norm, name):
    body = f"p = MatMul(x, w) h = com.microsoft.{norm}(p, r, gain) {SELECTIONS[name][0]}"
    original = model_of(body, "1,S,16")
    moved, report = models.fuse(original, **UNFUSED)
    assert report.moved_selections
    assert_same(original, moved, feeds_with((1, 5, WIDTH)))


def test_a_selection_in_a_subgraph_moves_only_within_it():
    body = """h = MatMul(x, w) k = Greater(count, zeros) y = If<
        then_branch = a () => (T[?,?] e) { e = Gather<axis=1>(h, zero) },
        else_branch = b () => (T[?,?] g) { f = MatMul(x, u) g = Gather<axis=1>(f, zero) }>(k)"""
    original = model_of(body)
    moved, report = models.fuse(original)
    assert report.moved_selections == ["g"]
    for count in (0, 1):
        assert_same(original, moved, feeds_with() | {"count": np.array([count])})


def test_one_selection_follows_another():
    original = model_of(LAYER + "g = Slice(h, zeros, twos, zeros) y = Gather<axis=1>(g, pair)")
    moved, feeds = models.fuse(original)[0], feeds_with()
    assert rows_of_products(moved, feeds) == [4, 4]
    assert_same(original, moved, feeds)


@pytest.mark.parametrize("opset", [11, 13])
def test_old_opsets(opset):
    body = "p = MatMul(x, w) s = Add(p, r) m = ReduceMean<axes=[2]>(s) h = Sub(s, m) "
    original = model_of(
        body + "one = Constant<value=int64{1}>() y = Gather<axis=1>(h, one)", opset=opset
    )
    moved, feeds = models.fuse(original)[0], feeds_with()
    assert rows_of_products(moved, feeds) == [3]
    assert_same(original, moved, feeds)


def test_a_float16_value_is_not_rounded_for_its_sake():
    """ONNX Runtime holds `big` in float32, where it does not overflow."""
    body = "k = Constant<value=float16{30720}>() big = Mul(x, k) p = MatMul(big, w) q = Div(p, k) "
    original = model_of(body + "h = MatMul(q, u) y = Gather<axis=1>(h, zero)", dtype="float16")
    feeds = feeds_with(dtype="float16")
    feeds["x"] *= 4
    assert np.isfinite(models.run(original, feeds)[0]).all()
    for options in ({}, UNFUSED):
        assert_same(original, models.fuse(original, **options)[0], feeds, 4e-3)


def test_by_default_only_where_it_pays():
    def is_moved(N, selection="Gather<axis=1>(h, zero)"):
        constants = {"w": np.ones((WIDTH, N), "f"), "zero": 0, "k": [1], "end": [9]}
        body = f"h = MatMul(x, w) y = {selection}"
        model = models.parse("(T[B,S,16] x) => (T[] y)", body, constants)
        return bool(models.fuse(model, everywhere=False)[1].moved_selections)

    assert is_moved(256) and not is_moved(8)
    # This one may keep nearly all the rows, and would then only add a copy.
    assert is_moved(512, "Slice(h, k, end, k)") and not is_moved(256, "Slice(h, k, end, k)")


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/attention/bert*")), ids=lambda p: p.stem)
def test_a_classifier_on_a_real_export(path, tmp_path):
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "first"))
    hidden = model.graph.output[0].name
    model.graph.node.append(onnx.helper.make_node("Gather", [hidden, "first"], ["y"], axis=1))
    del model.graph.output[:]
    model.graph.output.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "in.onnx")
    report = glufuse.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", everywhere=True)
    assert report.moved_selections == ["y"]
    assert cli.as_json("verify", tmp_path / "in.onnx", tmp_path / "out.onnx")["passed"]
    nodes = list(onnx.load(tmp_path / "out.onnx").graph.node)
    last_selection = max(index for index, node in enumerate(nodes) if node.op_type == "Gather")
    later = [node.op_type.partition("_")[0] for node in nodes[last_selection:]]
    assert {"Linear", "MLP"} <= set(later) and "Attention" not in later


def test_a_folder_with_nothing_fused_gets_the_moved_model_and_can_be_rewritten(tmp_path):
    (tmp_path / "in").mkdir()
    original = model_of(LAYER + SELECTIONS["first"][0])
    onnx.save(original, tmp_path / "in/model.onnx")
    for _ in range(2):
        report = glufuse.optimize(tmp_path / "in", tmp_path / "out", everywhere=True, **UNFUSED)
        assert "does not need the library" in report.next_step
        assert rows_of_products(onnx.load(tmp_path / "out/model.onnx"), feeds_with()) == [3] * 3
    # What `restore` writes may be someone's only original.
    glufuse.restore(tmp_path / "out", tmp_path / "back")
    original.graph.initializer[0].raw_data = CONSTANTS["u"].tobytes()
    onnx.save(original, tmp_path / "in/model.onnx")
    with pytest.raises(glufuse.GlufuseError, match="differs"):
        glufuse.optimize(tmp_path / "in", tmp_path / "back", everywhere=True, **UNFUSED)

"""Sites in subgraphs and in local functions."""

import numpy as np
import onnx
import pytest
from families.projection.blocks import Block
from support import models

from glufuse import GlufuseError

GLU = "s = Sigmoid(g) t = Mul(g, s) o = Mul(t, v)"


def function(name, signature, body, opset=20):
    imports = f'["": {opset}, "local": 1]'
    return f' <domain: "local", opset_import: {imports}> {name} {signature} {{ {body} }}'


def test_if_branches_share_one_copy_of_the_weights():
    block = Block()
    branch = f"() => (T[N,40] y) {{ {block.body} }}"
    body = f"z = If(c) <then_branch = p {branch}, else_branch = q {branch}>"
    original = models.parse("(T[N,24] x, bool c) => (T[N,40] z)", body, block.constants)
    model, report = models.fuse(original)
    assert report.counts == {"MLP": 2}
    assert len(model.graph.initializer) == 4
    for choice in (True, False):
        models.assert_same_results(original, model, {"x": block.rows(3), "c": np.array(choice)})


def test_scan_body_without_declared_shapes():
    body = f"""y = Scan(a, b) <num_scan_inputs = 2,
        body = step (T[] g, T[] v) => (T[] o) {{ {GLU} }}>"""
    original = models.parse("(T[N,5] a, T[N,5] b) => (T[N,5] y)", body)
    model, report = models.fuse(original)
    assert report.counts == {"SwiGLU": 1}
    models.assert_same_results(original, model)


def test_a_carried_value_that_grows_is_not_taken_for_static():
    body = """y = Loop(n, go, x) <body = step (int64 i, bool c, T[] w) => (bool d, T[] out) {
        d = Identity(c) g, v = Split<axis=0, num_outputs=2>(w) r = Relu(g) o = Mul(r, v)
        out = Concat<axis=0>(w, o, o) }>"""
    original = models.parse("(T[4] x) => (T[?] y)", body, {"n": np.int64(3), "go": np.array(True)})
    models.assert_same_results(original, models.fuse(original)[0])


def test_work_is_not_moved_into_a_loop():
    body = """s = Sigmoid(a) y = Loop(n, go, a) <body = step (int64 i, bool c, T[3] w)
        => (bool d, T[3] out) { d = Identity(c) t = Mul(a, s) out = Add(t, w) }>"""
    original = models.parse("(T[3] a) => (T[3] y)", body, {"n": np.int64(3), "go": np.array(True)})
    assert models.reasons(models.fuse(original)[1]) == "Swish: its Sigmoid is outside the subgraph"


def test_only_the_functions_that_a_site_needs_are_inlined():
    functions = function(
        "Act",
        "<k> (x) => (y)",
        "c = Constant<value_float: float = @k>() z = Mul(x, c) y = Sigmoid(z)",
    )
    functions += function("Gate", "<k> (x) => (y)", "s = local.Act<k: float = @k>(x) y = Mul(x, s)")
    functions += function("Other", "(x) => (y)", "y = Abs(x)")
    body = "p = local.Gate<k=1.5>(a) q = local.Other(b) r = Mul(p, q) y = local.Gate<k=0.5>(r)"
    original = models.parse("(T[N,9] a, T[N,9] b) => (T[N,9] y)", body, functions=functions)
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["Other", "SwiGLU", "Swish"]
    assert [f.name for f in model.functions if f.domain == "local"] == ["Other"]
    assert [float(models.attributes(n)["alpha"]) for n in models.fused_nodes(model)] == [1.5, 0.5]
    models.assert_same_results(original, model)


def test_inlined_names_do_not_clash_with_those_in_subgraphs():
    branch = "() => (T[3] o) { s = Neg(p) t = Abs(s) o = Add(t, p) }"
    body = f"p = local.Act(a) y = If(c) <then_branch = u {branch}, else_branch = v {branch}>"
    functions = function("Act", "(x) => (y)", "s = Neg(x) t = Sigmoid(s) y = Mul(s, t)")
    original = models.parse("(T[3] a, bool c) => (T[3] y)", body, functions=functions)
    model, report = models.fuse(original)
    assert report.counts == {"Swish": 1}
    models.assert_same_results(original, model)


def test_a_function_that_returns_its_input_and_one_value_twice():
    functions = function("Act", "(x) => (y, x, y)", "s = Sigmoid(x) y = Mul(x, s)")
    signature = "(T[3] a) => (T[3] p, T[3] q, T[3] r)"
    original = models.parse(signature, "p, q, r = local.Act(a)", functions=functions)
    model, report = models.fuse(original)
    assert report.counts == {"Swish": 1}
    feeds = models.draw(original)
    swish = feeds["a"] / (1 + np.exp(-feeds["a"]))
    models.assert_close(models.run(model, feeds, plugin=True), [swish, feeds["a"], swish], 1e-6)


def test_the_pass_refuses_a_function_that_calls_itself():
    functions = function("Act", "(x) => (y)", "y = local.Act(x)")
    with pytest.raises(GlufuseError, match="cycle"):
        models.fuse(models.parse("(T[3] a) => (T[3] y)", "y = local.Act(a)", functions=functions))


def test_a_near_miss_in_a_function_is_reported_and_the_function_stays():
    functions = function("Act", "(x) => (y, s)", "s = Sigmoid(x) y = Mul(x, s)")
    original = models.parse(
        "(T[3] a) => (T[3] y, T[3] s)", "y, s = local.Act(a)", functions=functions
    )
    model, report = models.fuse(original)
    assert models.op_types(model) == ["Act"]
    assert "read elsewhere" in models.reasons(report)


def test_a_function_of_another_opset_is_not_searched():
    functions = function("Act", "(x) => (y)", "s = Sigmoid(x) y = Mul(x, s)", opset=13)
    report = models.fuse(
        models.parse("(T[3] a) => (T[3] y)", "y = local.Act(a)", functions=functions)
    )[1]
    assert not report.sites
    assert "'Act' has another opset" in report.warnings[0]


@pytest.mark.parametrize("packed", [False, True])
def test_a_block_after_an_unknown_op(packed):
    block = Block(packed=packed)
    original = models.parse(
        "(T[N,24] p) => (T[N,40] y)", "x = local.Mystery(p)" + block.body, block.constants
    )
    model = models.fuse(original)[0]
    assert models.op_types(model) == ["Mystery", "GatedMLP"]
    onnx.checker.check_model(model)


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize(
    ("site", "dtype"),
    [
        ("{0}s = Sigmoid({1}) {0} = Mul({0}s, {1})", 1),
        ("{0}i = Cast<to=7>({1}) {0} = Gather(table, {0}i)", 16),
    ],
    ids=["Swish", "Embedding"],
)
def test_a_branch_calls_the_function_whose_result_it_reads_through_a_cast(site, dtype, optimized):
    """ONNX Runtime gives a function's inner values the same names in every graph."""
    x, constants = np.float32([1, 0, 2]), {"table": np.float32([[1], [2], [0]])}
    inner = f"n = Cast<to=7>(c) w = Cast<to=1>(n) {site.format('p', 'w')} {site.format('q', 'p')}"
    branches = [f"{name}_branch = g () => (float[] q) {{ {inner} }}" for name in ("then", "else")]
    body = f"{site.format('t', 'x')} c = Cast<to={dtype}>(t) y = If<{', '.join(branches)}>(go)"
    original = models.parse("(T[N] x, bool go) => (T[] y)", body, constants)
    model, report = models.fuse(original)
    assert len(report.sites) == 5
    feeds = {"x": x, "go": np.array(True)}
    actual = models.run(model, feeds, optimized=optimized)
    models.assert_close(actual, models.run(original, feeds), 1e-6)


def test_a_constant_site_that_gives_an_output_is_restored(tmp_path):
    constants = {"a": np.float32([1, -2, 3])}
    original = models.parse("() => (T[3] y)", "s = Sigmoid(a) y = Mul(a, s)", constants)
    back = models.restored(models.fuse(original)[0], tmp_path)
    models.assert_close(models.run(back, {}), models.run(original, {}), 1e-6)


@pytest.mark.parametrize("plugin", [False, True])
def test_a_branch_reads_a_pair_of_casts_through_an_identity(plugin):
    inner = "g () => (T[] o) { s = Sigmoid(v) o = Mul(v, s) }"
    body = "w = Cast<to=1>(x) n = Cast<to=10>(w) v = Identity(n)"
    body += f" y = If<then_branch = {inner}, else_branch = {inner}>(go)"
    original = models.parse("(T[N] x, bool go) => (T[] y)", body, dtype="float16")
    model, report = models.fuse(original)
    assert len(report.sites) == 2
    feeds = {"x": np.float16([1, -2, 3]), "go": np.array(True)}
    actual = models.run(model, feeds, plugin=plugin, optimized=False)
    models.assert_close(actual, models.run(original, feeds, optimized=False), 2e-3)


@pytest.mark.parametrize("where", ["after an output", "in a function"])
def test_a_scan_keeps_the_rank_that_it_infers(where):
    scan = "y = Scan(o) <num_scan_inputs = 1, body = step (T[] r) => (T[] n) { n = Neg(r) }>"
    if where == "after an output":
        original = models.parse("(T[?,5] g, T[?,5] v) => (T[] o, T[] y)", f"{GLU} {scan}")
    else:
        declared = scan.replace("y = Scan(o)", "g = Scan(x)").replace("T[]", "T[5]")
        body = f"{declared} v = Neg(g) {GLU} y = local.Each(o)"
        original = models.parse(
            "(T[?,5] x) => (T[] y)",
            body,
            functions=function("Each", "(o) => (y)", scan),
        )
    model, feeds = models.fuse(original)[0], models.draw(original)
    models.assert_close(models.run(model, feeds, plugin=True), models.run(original, feeds), 1e-6)


@pytest.mark.parametrize(
    ("condition", "count"),
    [("Identity(yes)", 1), ("Greater(size, zero)", 1), ("Identity(given)", 2)],
)
@pytest.mark.parametrize("site", ["Conv({0}, w)", "MatMul({0}, w)"])
def test_a_subgraph_within_a_branch_that_the_runtime_inlines(site, condition, count):
    """Without the library, the inner site would read the values of the outer one's fallback."""
    shape = "T[2,8,8]"
    inner = f"""If(given) <then_branch = c () => ({shape} r) {{ r = {site.format("x")} }},
        else_branch = d () => ({shape} s) {{ s = Neg(q) }}>"""
    outer = f"q = {site.replace('w', 'v').format('z')} i = {inner}"
    body = f"""size = Size(x) first = {condition} z = Abs(x) y = If(first) <
        then_branch = a () => ({shape} i) {{ {outer} }},
        else_branch = b () => ({shape} n) {{ n = Neg(x) }}>"""
    random, sides = np.random.default_rng(0), (8, 8, 1) if "Conv" in site else (8, 8)
    constants = {name: random.standard_normal(sides, "f4") for name in "vw"}
    constants |= {"yes": np.array(True), "zero": np.int64(0)}
    original = models.parse(f"({shape} x, bool given) => ({shape} y)", body, constants)
    fused, report = models.fuse(original)
    feeds = {"x": random.standard_normal((2, 8, 8), "f4"), "given": np.array(True)}
    models.assert_same_results(original, fused, feeds)
    assert len(report.sites) == count
    assert ("may inline an If" in models.reasons(report)) == (count == 1)


def test_a_branch_that_holds_another_if_which_the_runtime_inlines():
    """ONNX Runtime inlines the inner one first, and may then fail on nodes added after it."""
    shape = "T[2,8,8]"
    inner = f"""If(yes) <then_branch = c () => ({shape} r) {{ r = Softmax(x) }},
        else_branch = d () => ({shape} s) {{ s = Neg(x) }}>"""
    body = f"""y = If(yes) <then_branch = a () => ({shape} o) {{ i = {inner} o = Conv(i, w) }},
        else_branch = b () => ({shape} n) {{ n = Neg(x) }}>"""
    constants = {"w": np.random.default_rng(0).standard_normal((8, 8, 1), "f4")}
    original = models.parse(f"({shape} x) => ({shape} y)", body, constants | {"yes": np.True_})
    fused, report = models.fuse(original)
    models.assert_same_results(original, fused)
    assert not report.sites and "may inline an If" in models.reasons(report)


@pytest.mark.parametrize(
    ("twin", "count"),
    [
        ("t = Sigmoid(z)", 1),
        ("u = Sigmoid(z) t = Identity(u)", 1),
        ("t = Identity(sp)", 1),
        ("t = Tanh(z)", 2),
    ],
)
def test_a_branch_reads_a_value_that_a_fallback_computes_too(twin, count):
    """Without the library, the branch would read the Sigmoid of its own Swish instead."""
    branch = "sr = Sigmoid(x) r = Mul(x, sr) e = Add(r, t) o = Add(e, p)"
    body = f"""z = Abs(x) sp = Sigmoid(z) p = Mul(z, sp) {twin} y = If(given) <
        then_branch = a () => (T[N] o) {{ {branch} }},
        else_branch = b () => (T[N] n) {{ n = Neg(x) }}>"""
    original = models.parse("(T[N] x, bool given) => (T[N] y)", body)
    fused, report = models.fuse(original)
    feeds = {"x": np.float32([1, -2, -3]), "given": np.array(True)}
    models.assert_same_results(original, fused, feeds)
    assert len(report.sites) == count
    assert models.fuse(fused)[0].SerializeToString() == fused.SerializeToString()

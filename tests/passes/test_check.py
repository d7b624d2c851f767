"""The check before saving must catch a wrong rule, a wrong packing and a wrong sum."""

import dataclasses

import numpy as np
import onnx
import pytest
from support import gates, models
from support.blocks import Block
from support.reductions import scan_model

import glufuse
from glufuse import GlufuseError, ops
from glufuse.match import cumsum
from glufuse.match import gates as rules
from glufuse.rewrite import packing


def assert_refused(model, folder):
    onnx.save(model, folder / "in.onnx")
    with pytest.raises(GlufuseError, match="differs from the original"):
        glufuse.optimize(folder / "in.onnx", folder / "out.onnx", everywhere=True)
    assert [path.name for path in folder.iterdir()] == ["in.onnx"]


def test_erf_taken_for_tanh(monkeypatch, tmp_path):
    monkeypatch.setitem(rules.ACTIVATION_OPS, "Gelu", rules._plain(ops.TANH_GEGLU))
    assert_refused(gates.glu_model("GeGLU"), tmp_path)


@pytest.mark.parametrize("dtype", models.FLOATS)
def test_a_scan_in_the_wrong_direction(dtype, monkeypatch, tmp_path):
    def backwards(facts, node, make=cumsum._make_site):
        site = make(facts, node)
        return dataclasses.replace(site, attributes={**site.attributes, "reverse": 1})

    monkeypatch.setattr(cumsum, "_make_site", backwards)
    assert_refused(scan_model([4, 99], 1, dtype), tmp_path)


@pytest.mark.parametrize("block", [Block(), Block(block_size=32, level=4)], ids=["dense", "4-bit"])
def test_weights_packed_wrongly(block, monkeypatch, tmp_path):
    for name in ("_dense", "_words"):
        right = getattr(packing, name)
        monkeypatch.setattr(packing, name, lambda p, right=right: np.roll(right(p), 1, axis=0))
    assert_refused(block.model(), tmp_path)


def chain(step, count, constants):
    body = " ".join(step.replace("#", str(n)).replace("NEXT", f"x{n + 1}") for n in range(count))
    return models.parse(f"(T[N,8] x0) => (T[N,8] x{count})", body, constants)


def test_identical_sites_share_a_check():
    step = "z# = Mul(x#, k#) s# = Sigmoid(z#) NEXT = Mul(x#, s#)"
    report = models.fuse(chain(step, 6, {f"k{n}": 1.0 + n % 2 for n in range(6)}))[1]
    assert (len(report.sites), report.checks) == (6, 2)


def test_each_block_is_checked_with_its_own_weights():
    step = "a# = MatMul(x#, g#) b# = MatMul(x#, u#) r# = Relu(a#)"
    step += " h# = Mul(r#, b#) NEXT = MatMul(h#, d#)"
    random = np.random.default_rng(0)
    weights = {f"{w}{n}": random.random((8, 8), np.float32) for w in "gud" for n in range(3)}
    assert models.fuse(chain(step, 3, weights))[1].checks == 3


def test_weights_that_overflow_float16_on_the_probe_are_no_mismatch():
    block = Block(dtype="float16")
    for weight in block.constants.values():
        weight *= 300
    assert models.fuse(block.model())[1].counts == {"MLP": 1}

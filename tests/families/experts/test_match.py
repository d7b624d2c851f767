"""Fuses MoE and QMoE, and compares every form of the result with ONNX Runtime's own ops."""

from dataclasses import replace

import numpy as np
import pytest
from families.experts.experts import FLOAT, QUANTIZED, Mixture
from onnx import TensorProto, helper
from support import breaks, contrib, models

from glufuse.families.experts import stack, strips

pytestmark = contrib.needs_todays_ops
HALVES = [replace(mixture, dtype="float16") for mixture in (FLOAT[0], QUANTIZED[0])]


@pytest.mark.parametrize("mixture", [*FLOAT, *QUANTIZED, *HALVES], ids=repr)
def test_against_onnx_runtimes_own(mixture, tmp_path):
    tolerance = 3e-2 if mixture.rounds else models.TOLERANCE[mixture.dtype]
    contrib.assert_every_form_agrees(mixture.model(), mixture.feeds(21), tmp_path, tolerance)


@pytest.mark.parametrize("mixture", [*FLOAT[:3], *QUANTIZED], ids=repr)
@pytest.mark.parametrize("tokens", [1, 60])
def test_it_is_as_accurate_as_onnx_runtime(mixture, tokens):
    runs = (
        models.runner(mixture.model(), plugin=False),
        models.runner(models.fuse(mixture.model())[0], plugin=True),
    )
    squares = np.zeros(2)
    for seed in range(60 // tokens):
        feeds = mixture.feeds(tokens, seed)
        squares += [((run(feeds)[0] - mixture.exact(feeds)) ** 2).sum() for run in runs]
    stock, ours = np.sqrt(squares)
    assert ours < 2 * stock


@pytest.mark.parametrize("bits", [0, 4])
def test_near_ties_and_extreme_logits_choose_the_same_experts(bits):
    """A float MoE ranks probabilities, so logits that differ by less than those do are ties."""
    mixture, random = Mixture(experts=9, k=3, bits=bits, normalizes=1), np.random.default_rng(0)
    feeds = mixture.feeds(3000)
    steps = random.integers(-2, 3, (3000, 9)) * 2.0 ** random.integers(-30, -18, (3000, 1))
    feeds["logits"] = (feeds["logits"] * random.choice([0, 0.01, 1], (3000, 1)) + steps).astype(
        np.float32
    )
    feeds["logits"][:300, 2:] = random.choice([-1e4, -np.inf, -200, 30], (300, 7))
    models.assert_same_results(mixture.model(), models.fuse(mixture.model())[0], feeds)


@pytest.mark.parametrize(
    ("exact_in", "stored"),
    [
        ("bfloat16", TensorProto.BFLOAT16),
        ("float16", TensorProto.FLOAT16),
        ("float32", TensorProto.FLOAT),
    ],
)
def test_float_weights_take_16_bits_only_if_that_loses_nothing(exact_in, stored):
    fused = models.fuse(Mixture(exact_in=exact_in).model())[0]
    assert {tensor.data_type for tensor in fused.graph.initializer if tensor.dims} == {stored}


@pytest.mark.parametrize("block_size", [0, 32])
def test_accuracy_level_4_rounds_the_rows(block_size):
    mixture = Mixture(bits=4, block_size=block_size)
    fused, report = models.fuse(mixture.model(), accuracy_level=4)
    feeds = mixture.feeds(9)
    assert (
        1e-4 < models.error(models.run(fused, feeds, plugin=True)[0], mixture.exact(feeds)) < 3e-2
    )
    assert "8 bits" in str(report)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"novel": 1}, "QMoE's novel"),
        ({"use_sparse_mixer": 1}, "QMoE's use_sparse_mixer"),
        ({"swiglu_fusion": 2}, "QMoE's swiglu_fusion"),
        ({"expert_weight_bits": 2}, "QMoE's expert_weight_bits"),
        ({"expert_weight_bits": 8}, "does not fit its experts"),
        ({"block_size": 64}, "does not fit its experts"),
        ({"k": 6}, "chooses 6 of 5 experts"),
        ({"swiglu_limit": -1.0}, "not positive"),
        ({"activation_alpha": float("nan")}, "not finite"),
    ],
)
def test_what_is_left_alone(changes, reason):
    contrib.assert_left_alone(
        contrib.with_attributes(Mixture(bits=4, block_size=32).model(), **changes), reason
    )


def test_weights_that_are_inputs_are_left_alone():
    model = Mixture().model()
    tensor = model.graph.initializer.pop()
    model.graph.input.append(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    )
    contrib.assert_left_alone(model, "MoE: ")


@pytest.mark.parametrize("expert", [None, 0, 3, 6])
def test_a_large_layer_is_checked_a_few_experts_at_a_time(expert, monkeypatch):
    """The check sees a fault in any one expert."""
    monkeypatch.setattr(strips, "_STRIP_WEIGHTS", 1)

    def confuse(matrices):
        matrices[expert] = matrices[1]
        return matrices

    if expert is not None:
        breaks.after(stack.QuantizedStack, "_of_each_expert", confuse)(monkeypatch)
    fused, _ = models.fuse(Mixture(experts=7, bits=4, block_size=32).model())
    assert bool(models.fused_nodes(fused)) == (expert is None)


def test_narrow_experts_do_not_pay():
    contrib.assert_left_alone(Mixture(64, 32).model(), "too narrow", everywhere=False)
    assert models.fuse(Mixture(64, 64).model(), everywhere=False)[1].counts == {"MoE": 1}

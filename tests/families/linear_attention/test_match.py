"""Fuses LinearAttention, and compares every form of the result with ONNX Runtime's own op."""

import pytest
from families.linear_attention.recurrences import VARIANTS, Recurrence
from onnx import TensorProto, helper
from support import contrib, models

pytestmark = contrib.needs_todays_ops


@pytest.mark.parametrize("variant", VARIANTS, ids=repr)
@pytest.mark.parametrize("tokens", [1, 37])
def test_against_onnx_runtimes_own(variant, tokens, tmp_path):
    model, feeds = variant.model(), variant.feeds(tokens)
    if not variant.has_past:
        model.graph.node[-1].output[1] = model.graph.output[1].name = "state"
    fused = contrib.assert_every_form_agrees(model, feeds, tmp_path)
    assert models.op_types(fused) == ["LinearAttention"]


def test_float16(tmp_path):
    variant = Recurrence(dtype="float16")
    contrib.assert_every_form_agrees(variant.model(), variant.feeds(20), tmp_path, 4e-3)


def test_a_gate_that_has_another_reader_stays(tmp_path):
    variant = Recurrence(has_gate_node=True)
    model = variant.model()
    model.graph.output.append(
        helper.make_tensor_value_info("gated_beta", TensorProto.FLOAT, [None] * 3)
    )
    fused = contrib.assert_every_form_agrees(model, variant.feeds(5), tmp_path)
    assert models.op_types(fused) == ["LinearAttentionGate", "LinearAttention"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"novel": 1}, "LinearAttention's novel"),
        ({"update_rule": "other"}, "LinearAttention's update_rule"),
        ({"update_rule": "gated"}, "input 5"),
        ({"state_window": 2}, "LinearAttention's state_window"),
        ({"q_num_heads": 3}, "do not fit together"),
        ({"kv_num_heads": 0}, "do not fit together"),
    ],
)
def test_what_is_left_alone(changes, reason):
    contrib.assert_left_alone(contrib.with_attributes(Recurrence().model(), **changes), reason)


def test_a_budget_that_holds_no_chunk():
    contrib.assert_left_alone(Recurrence().model(), "needs a workspace", workspace_budget=4096)


def test_where_it_pays():
    contrib.assert_left_alone(Recurrence(8, 64).model(), "too small", everywhere=False)
    contrib.assert_left_alone(
        Recurrence(decays_by_key=True).model(), "for each value", everywhere=False
    )
    assert models.fuse(Recurrence().model(), everywhere=False)[1].counts == {"LinearAttention": 1}

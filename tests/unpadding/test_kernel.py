"""The kernels' mask of kept tokens, against float64 on each instruction set."""

import numpy as np
import pytest
from families.attention import attention
from families.attention.attention import Spelled
from families.projection.projections import Layer
from support import models
from support.driver import KernelError

LAYERS = {
    "three": Layer(136, (64, 31, 70), norm="layer", biased=True),
    "one": Layer(40, (96,), residual=True, biased=True, output_norm=True),
    "MLP": Layer(40, (1100,), "GELU", 33, residual=True, biased=True, output_norm=True),
    "4-bit": Layer(256, (64,), residual=True, biased=True, block_size=32),
}


def taking_kept(model):
    model = models.edited(model, takes_kept=1)
    models.fused_nodes(model)[0].input.append("kept")
    return model


def patterns(rows):
    index = np.arange(rows)
    return [index < 0, index >= 0, index == rows // 2, index % 2 == 0, index % 50 < 17, index > 3]


@pytest.mark.parametrize("name", LAYERS)
def test_projections_compute_only_the_kept_rows(kernel, name):
    layer = LAYERS[name]
    model = taking_kept(models.fuse(layer.model())[0])
    stated = models.attributes(model.graph.node[0])
    for rows in (0, 1, 13, 97, 530):
        operands = layer.operands(rows)
        expected = layer.exact(*operands)
        for kept in patterns(rows):
            poisoned = [np.where(kept[:, None], x, np.nan) for x in operands]
            result = kernel.run(model, *poisoned, kept.astype("f"), threads=3)
            for actual, wanted in zip(result.outputs, expected, strict=True):
                assert models.error(actual, wanted * kept[:, None]) < 2e-6
                assert not actual[~kept].any()
            allowed = 3 * stated["workspace_bytes"] + stated["shared_workspace_bytes"]
            assert result.peak_scratch <= allowed


def test_a_scalar_keeps_all_rows_and_another_size_is_an_error(any_kernel):
    layer = LAYERS["one"]
    model, operands = taking_kept(models.fuse(layer.model())[0]), layer.operands(5)
    assert models.error(any_kernel(model, *operands, np.float32(1)), *layer.exact(*operands)) < 2e-6
    with pytest.raises(KernelError, match="but there are 5 rows"):
        any_kernel(model, *operands, np.ones(4, "f"))


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize(("head_dim", "repeats"), [(24, 1), (64, 1), (16, 3)])
def test_attention_computes_only_each_span(kernel, head_dim, repeats, by_position):
    description = Spelled(head_dim, head_dim, ("mask",), repeats=repeats, by_position=by_position)
    model = taking_kept(attention.fused(description))
    for length in (1, 7, 64, 150):
        spans = [(0, length), (0, 0), (0, length // 3), (length // 2, length), (1, length - 1)]
        kept = np.array([[first <= n < end for n in range(length)] for first, end in spans])
        feeds = description.feeds(length, length, batch=len(spans))
        # Without the mask of kept tokens, this would let the padding be seen.
        hidden = np.where(kept[:, None, None], feeds["mask"], -np.inf)
        expected = description.exact(feeds | {"mask": hidden})[0]
        actual = kernel.run(model, *feeds.values(), kept.astype("f"), threads=3).output
        actual, expected = (np.moveaxis(x, 1 if by_position else 2, 1) for x in (actual, expected))
        assert models.error(actual[kept], expected[kept]) < 3e-6
        assert not actual[~kept].any()


def test_attention_refuses_a_mask_of_other_tokens(any_kernel):
    model = taking_kept(attention.fused(Spelled()))
    with pytest.raises(KernelError, match="kept"):
        any_kernel(model, *Spelled().feeds(4, 4).values(), np.ones((1, 8), "f"))
    with pytest.raises(KernelError, match="only self-attention"):
        any_kernel(model, *Spelled().feeds(4, 5).values(), np.ones((2, 4), "f"))

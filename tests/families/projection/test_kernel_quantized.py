"""Products of 4- and 8-bit weights, against float64."""

import numpy as np
import pytest
from families.activation import gates
from families.projection.blocks import Block
from families.projection.projections import Layer, layers, needs_eight_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.edges import BUDGETS, QUANTIZED, ROWS, SIZES, STORAGE

# ONNX Runtime merges equal scales of 8 columns or fewer, which changes a product's accuracy.
WIDE = SIZES.filter(lambda size: size > 8)


def fused(weights, **options):
    model = models.fuse(weights.model(), **options)[0]
    (node,) = models.fused_nodes(model)
    assert b"Q" in models.attributes(node)["format"]
    assert not {"MatMul", "MatMulNBits", "DequantizeLinear"} & set(models.op_types(model))
    return model


def limit(model):
    return 3e-2 if models.attributes(models.fused_nodes(model)[0])["accuracy_level"] == 4 else 1e-5


@needs_eight_bits
@settings(max_examples=40)
@given(data=st.data(), storage=QUANTIZED, rows=st.sampled_from(ROWS), budget=BUDGETS)
def test_layers_of_odd_sizes(integer_kernel, data, storage, rows, budget):
    plain = {}
    # After a DequantizeLinear, an Add can change the accuracy level of one of the products.
    if "dequantized" in storage:
        plain = {"biased": st.just(False), "residual": st.just(False), "sizes": WIDE}
    layer = data.draw(layers(**{name: st.just(x) for name, x in storage.items()}, **plain))
    model, operands = fused(layer, workspace_budget=budget), layer.operands(rows)
    outputs = integer_kernel.run(model, *operands, threads=3).outputs
    for actual, exact in zip(outputs, layer.exact(*operands), strict=True):
        assert models.error(actual, exact) < limit(model)


@needs_eight_bits
@settings(max_examples=25)
@given(
    storage=QUANTIZED,
    form=st.fixed_dictionaries(
        {
            "sizes": st.tuples(SIZES, WIDE, WIDE),
            "gate": st.sampled_from(list(gates.SPELLINGS)),
            "dtype": st.sampled_from(["float32", "float16"]),
            "exact_in": st.sampled_from(STORAGE),
            "packed": st.booleans(),
        }
    ),
    rows=st.sampled_from(ROWS),
    budget=BUDGETS,
)
def test_gated_mlps_of_odd_sizes(integer_kernel, storage, form, rows, budget):
    block = Block(**form, **storage, biased="dequantized" not in storage)
    model, x = fused(block, workspace_budget=budget), block.rows(rows).astype(np.float32)
    actual = integer_kernel.run(model, x, threads=3).output
    assert models.error(actual, block.exact(x)) < limit(model)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=needs_eight_bits)])
def test_products_are_exact_at_the_extremes(integer_kernel, bits, zero_points, block_size, level):
    """The largest codes times the largest inputs, of either sign, would saturate a narrow sum."""
    storage = {"bits": bits, "block_size": block_size, "zero_points": zero_points, "level": level}
    layer, top = Layer(256, (4,), **storage), 2**bits - 1
    layer.constants["a_weight"][...] = np.uint8([0xFF, 0xFF, 0, 0])[:, None, None]
    layer.constants["a_scales"][...] = 1
    zeros = np.array([0, top, 0, top]) if zero_points else 2 ** (bits - 1)
    if zero_points:
        layer.constants["a_zeros"][...] = np.uint8([0, 0xFF, 0, 0xFF])[:, None]
    model = fused(layer)
    for rows in range(1, 14):
        signs = np.resize([127.0, -127.0], (rows, 1))
        actual = integer_kernel(model, np.repeat(signs, 256, 1).astype(np.float32))
        np.testing.assert_array_equal(actual, 256 * signs * (np.array([top, top, 0, 0]) - zeros))


@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=needs_eight_bits)])
def test_rows_that_8_bits_hold_lose_nothing(integer_kernel, bits, zero_points, block_size):
    """Each group has a scale of its own, so any misplaced code or scale shows."""
    storage = {"bits": bits, "block_size": block_size, "zero_points": zero_points, "level": 4}
    layer, random = Layer(304, (45,), **storage), np.random.default_rng(0)
    model = fused(layer)
    for rows in (1, 7, 29):
        steps = random.integers(-127, 128, (rows, 320 // block_size, block_size))
        steps[..., 0] = 127
        x = steps * 2.0 ** random.integers(-3, 3, (*steps.shape[:2], 1))
        x = x.reshape(rows, -1)[:, :304].astype(np.float32)
        assert models.error(integer_kernel(model, x), *layer.exact(x)) < 2e-6


STORAGES = {
    "4-bit": {"block_size": 32},
    "blocks of 16": {"block_size": 16},
    "blocks of 256, zero points": {"block_size": 256, "zero_points": True},
    "float zero points": {"block_size": 64, "zero_points": "float"},
    "float16": {"block_size": 128, "dtype": "float16"},
    "mixed": {"block_size": 32, "bits": (4, 4, 8), "zero_points": True},
}
DEQUANTIZED = {
    "int4": {"dequantized": "signed", "block_size": 32},
    "int4, transposed": {"dequantized": "signed", "block_size": 32, "transposed": True},
    "uint4, blocks of 16": {"dequantized": "unsigned", "block_size": 16, "zero_points": True},
    "int8 per channel": {"dequantized": "signed", "bits": 8},
    "uint8": {"dequantized": "unsigned", "bits": 8, "block_size": 64, "zero_points": True},
}
CASES = {f"{name}, level {n}": {**s, "level": n} for name, s in STORAGES.items() for n in (0, 4)}


@pytest.mark.parametrize(
    "storage",
    [
        pytest.param(storage, id=name, marks=[needs_eight_bits] * ("mixed" in name))
        for name, storage in (CASES | DEQUANTIZED).items()
    ],
)
def test_the_error_is_no_worse_than_stock(storage):
    block = Block((576, 1536, 576), **storage)
    sessions = (
        models.session(fused(block), plugin=True),
        models.session(block.model(), plugin=False),
    )
    for rows in (1, 3, 40):
        batches = [block.rows(rows, seed) for seed in range(8)]
        expected = block.exact(np.concatenate(batches))
        ours, stock = (
            np.linalg.norm(np.concatenate([s.run(None, {"x": x})[0] for x in batches]) - expected)
            for s in sessions
        )
        # In float32 only the order of the additions differs.
        assert ours <= max(1.1 * stock, 1e-6 * np.linalg.norm(expected))

"""A few float32 rows times quantized weights, which are multiplied as integer digits."""

import itertools

import numpy as np
import pytest
from families.projection.blocks import Block
from families.projection.projections import Layer, needs_eight_bits
from support import models

# The most rows that are digits, for 4- and for 8-bit weights.
MAX_ROWS = {"baseline": (2, 2), "neon": (1, 1), "avx2": (3, 1), "avx512": (3, 1)}
STORAGES = {
    "4-bit": {"block_size": 32},
    "blocks of 16": {"block_size": 16},
    "zero points": {"block_size": 128, "zero_points": True},
    "float zero points": {"block_size": 32, "zero_points": "float"},
    "8-bit": {"block_size": 32, "bits": 8},
    "8-bit, zero points": {"block_size": 16, "bits": 8, "zero_points": True},
    "int4": {"dequantized": "signed", "block_size": 32, "transposed": True},
    "uint8 per channel": {
        "dequantized": "unsigned",
        "bits": 8,
        "zero_points": True,
        "transposed": True,
    },
}
every_storage = pytest.mark.parametrize(
    "storage",
    [
        pytest.param(storage, id=name, marks=[needs_eight_bits] * ("8-bit" in name))
        for name, storage in STORAGES.items()
    ],
)


def fused(weights, **options):
    model = models.fuse(weights.model(), **options)[0]
    (node,) = models.fused_nodes(model)
    assert models.attributes(node)["accuracy_level"] == 0
    return model


@every_storage
def test_a_few_rows_are_digits_and_more_are_not(integer_kernel, storage):
    """Only digits round a small value to a multiple of their step, which is 1 here."""
    layer = Layer(256, (9,), **storage)
    limit = MAX_ROWS.get(integer_kernel.name, (4, 4))[layer.bits == 8]
    x = np.zeros((1, 256), np.float32)
    x[0, 120] = 1000.25
    layer.constants["a_scales"][...] = 1
    layer.constants["a_weight"][...] = 0x11 if layer.bits == 4 and not layer.dequantized else 1
    if layer.zero_points:
        layer.constants["a_zeros"][...] = 0
    # These cancel exactly, since all the weights are equal, and come before the small value.
    x[0, 0:128:16], x[0, 4:128:16] = 0x7F0000, -0x7F0000
    for rows in range(1, 6):
        actual = integer_kernel(fused(layer), np.repeat(x, rows, 0))
        weight = 1 if layer.zero_points or layer.dequantized else 1 - 2 ** (layer.bits - 1)
        assert (actual == weight * (1000 if rows <= limit else 1000.25)).all(), rows


@every_storage
@pytest.mark.parametrize("depth", [256, 264, 304, 383, 640])
def test_at_the_edges_of_groups_and_chunks(integer_kernel, storage, depth):
    layer = Layer(depth, (45,), norm="op", residual="dequantized" not in storage, **storage)
    model = fused(layer)
    for rows in range(1, 6):
        operands = layer.operands(rows)
        actual = integer_kernel.run(model, *operands, threads=3).output
        assert models.error(actual, *layer.exact(*operands)) < 1e-6


@needs_eight_bits
def test_an_mlp_gives_the_same_bits_under_any_plan(integer_kernel):
    block = Block((288, 2200, 40), block_size=(32, 16, 64), bits=(4, 8, 4), zero_points=True)
    for rows in (1, 3):
        x, results = block.rows(rows), set()
        for budget, threads in ((None, 1), (None, 5), (256, 2)):
            actual = integer_kernel.run(fused(block, workspace_budget=budget), x, threads=threads)
            results.add(actual.output.tobytes())
            assert models.error(actual.output, block.exact(x)) < 1e-6
        assert len(results) == 1


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=needs_eight_bits)])
def test_no_sum_overflows(integer_kernel, bits, zero_points):
    """The extreme codes meet the largest integer, and then the most negative lower digits."""
    layer = Layer(512, (4,), bits=bits, block_size=32, zero_points=zero_points)
    top = 2**bits - 1
    layer.constants["a_weight"][...] = np.uint8([0xFF, 0xFF, 0, 0])[:, None, None]
    layer.constants["a_scales"][...] = 1
    if zero_points:
        layer.constants["a_zeros"][...] = np.uint8([0, 0xFF, 0, 0xFF])[:, None]
    weights = np.array([top, top, 0, 0]) - (
        np.array([0, top, 0, top]) if zero_points else top // 2 + 1
    )
    for sign, other in itertools.product((1, -1), (0x7F0000, 0x7E7F80, 0x7E7F7F)):
        x = np.full((1, 512), sign * other, np.float32)
        x[0, ::32] = sign * 0x7F0000
        actual = integer_kernel(fused(layer), x)
        np.testing.assert_allclose(actual[0], x.astype(float).sum() * weights, rtol=2e-6)


@every_storage
def test_values_that_are_not_finite(integer_kernel, storage):
    layer = Layer(288, (64,), **storage)
    model, mark = fused(layer), np.uint32(0x7F800001).view(np.float32)
    for place, values in itertools.product(
        (0, 31, 286), ([np.inf], [-np.inf], [np.inf, -np.inf], [np.nan], [mark])
    ):
        (x,) = layer.operands(1)
        x[0, place : place + len(values)] = values
        with np.errstate(invalid="ignore"):
            expected = (x.astype(float)[0, :, None] * layer.matrices["a"]).sum(0)
        np.testing.assert_array_equal(integer_kernel(model, x)[0], expected)


@pytest.mark.parametrize("size", [1e-36, 1e-26, 1e-23, 1e23, 1e26, 1e36, 0])
def test_rows_of_any_size(integer_kernel, size):
    layer = Layer(256, (40,), block_size=32)
    x = layer.operands(1)[0] * np.float32(size)
    (expected,) = layer.exact(x)
    assert np.abs(integer_kernel(fused(layer), x) - expected).max() <= 1e-6 * np.abs(expected).max()


def comparer(layer):
    """Returns a function that divides our error by stock's, for rows that run one at a time."""
    pair = models.session(fused(layer), plugin=True), models.session(layer.model(), plugin=False)

    def error_ratio(x):
        errors = []
        for session in pair:
            actual = np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
            errors.append(np.linalg.norm(actual - layer.exact(x)[0]))
        return errors[0] / errors[1]

    return error_ratio


def spoiled(x, kind, random):
    """Returns a row with one kind of outliers."""
    size, count = kind
    is_last = count < 0
    places = len(x) - 1 - random.choice(128 if is_last else len(x), abs(count), replace=False)
    x[places] = size * random.choice([-1, 1], len(places))
    return x


# The size and the number of the outliers. A negative number puts them in the last chunk, where
# they cost a float32 sum the least.
OUTLIERS = [(0, 0), *itertools.product((12, 40, 150, 1e3, 1e6), (1, 20, -1, -9))]


@pytest.mark.parametrize("depth", [256, 2048])
@pytest.mark.parametrize("name", ["4-bit", "zero points", "int4"])
def test_the_accuracy_is_within_twice_that_of_stock(name, depth):
    layer, random = Layer(depth, (64,), **STORAGES[name]), np.random.default_rng(0)
    error_ratio, ratios = comparer(layer), []
    for kind in OUTLIERS:
        x = np.float32([spoiled(random.standard_normal(depth), kind, random) for _ in range(16)])
        ratios.append(error_ratio(x))
    print(f"The error is at most {max(ratios):.2f} times that of stock.")
    assert max(ratios) <= 2, np.round(ratios, 2)


def with_zero_weights(depth, are_kept):
    """Returns a 4-bit layer whose weights are zero wherever `are_kept`, of shape [K, N], is not."""
    layer = Layer(depth, (are_kept.shape[1],), block_size=32)
    packed = layer.constants["a_weight"]
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
    codes = np.where(are_kept.T, codes, 8).astype(np.uint8)
    packed[...] = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(packed.shape)
    layer.matrices["a"] *= are_kept
    return layer


@pytest.mark.parametrize("depth", [256, 512, 1024])
@pytest.mark.parametrize("every", [8, 32, 128])
@pytest.mark.parametrize("kept", [0, 0.05, 0.4])
def test_the_accuracy_where_outliers_meet_few_weights(depth, every, kept):
    random = np.random.default_rng(0)
    are_kept = np.ones((depth, 96), bool)
    are_kept[::every] = random.random(are_kept[::every].shape) < kept
    error_ratio, ratios = comparer(with_zero_weights(depth, are_kept)), []
    for size in (3, 5, 6, 8, 12, 20, 100, 1e6):
        x = random.standard_normal((8, depth)).astype(np.float32)
        x[:, ::every] = size * random.uniform(0.9, 1.1, x[:, ::every].shape)
        ratios.append(error_ratio(x))
    print(f"The error is at most {max(ratios):.2f} times that of stock.")
    assert max(ratios) <= 2, np.round(ratios, 2)


@pytest.mark.parametrize("terms", [1, 8, 64, 150, 240])
def test_the_accuracy_with_sparse_weights(terms):
    random = np.random.default_rng(0)
    layer = with_zero_weights(1024, random.random((1024, 64)) < terms / 1024)
    assert comparer(layer)(random.standard_normal((16, 1024)).astype(np.float32)) <= 2


@pytest.mark.parametrize("size", [100, 1e6])
@pytest.mark.parametrize(("every", "kept"), [(2, 1), (7, 1), (8, 0.3), (16, 1), (32, 1), (128, 1)])
def test_outliers_without_weights_hide_no_other_value(integer_kernel, size, every, kept):
    """Only the share `kept` of the other values is not zero, as after a ReLU."""
    layer = Layer(256, (40,), dequantized="signed", bits=8, transposed=True)
    layer.constants["a_weight"][:, ::every] = 0
    layer.matrices["a"][::every] = 0
    (x,) = layer.operands(1)
    x *= np.random.default_rng(0).random(x.shape) < kept
    x[0, ::every] = size
    assert models.error(integer_kernel(fused(layer), x), *layer.exact(x)) < 1e-6

"""A wide matrix in a data file is read, checked and written a strip of columns at a time."""

import itertools
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from families.projection.projections import Layer, embedding_model
from support import models
from support.breaks import after

import glufuse
from glufuse.check.runners import Runners
from glufuse.families.projection import site
from glufuse.weights import store
from glufuse.weights import stored as stored_weights
from glufuse.weights.dense import Dense
from glufuse.weights.matrix import Matrix
from glufuse.weights.store import Store

STRIP, WIDTH, DEPTH = 64, 3 * 64 + 9, 24
HEADS = ["transposed", "gemm", "genai", "copied"]
LOOKUPS = {"i": np.array([0, STRIP - 1, STRIP, WIDTH - 1, -WIDTH])}


@pytest.fixture
def narrow_strips(monkeypatch):
    monkeypatch.setattr(stored_weights, "_STRIP_WEIGHTS", 0)
    monkeypatch.setattr(stored_weights, "_MIN_STRIP_COLUMNS", STRIP)


def save(model, folder):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "in.onnx", save_as_external_data=True, size_threshold=100)
    return folder / "in.onnx"


def from_a_file(model, folder, **options):
    report = glufuse.optimize(save(model, folder), folder / "out.onnx", everywhere=True, **options)
    return onnx.load(folder / "out.onnx"), report


def stored(model):
    return {tensor.name: tensor.raw_data for tensor in model.graph.initializer}


def as_from_memory(original, folder, **options):
    """Asserts that fusing from a file equals fusing in memory, where strips are never used."""
    model, report = from_a_file(original, folder, **options)
    whole, expected = models.fuse(original, **options)
    assert report.sites == expected.sites
    assert report.sites
    assert not report.warnings
    assert stored(model) == stored(whole)
    assert (report.rounding_error or 0) == pytest.approx(expected.rounding_error or 0, rel=0.01)
    return model, report


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(
    ("form", "dtype"),
    [("alone", "float32"), *itertools.product(HEADS, ["float32", "float16"])],
)
def test_a_table_and_its_head(form, dtype, tmp_path):
    original = embedding_model(form, WIDTH, DEPTH, exact_in="float16", dtype=dtype)
    model, _ = as_from_memory(original, tmp_path)
    models.assert_same_results(original, model, LOOKUPS, models.TOLERANCE[dtype])


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(
    "layer",
    [
        Layer(DEPTH, (WIDTH,), "GELU", norm="formula", residual=True, biased=True),
        Layer(WIDTH, (WIDTH,), norm="op", biased=True),
        Layer(DEPTH, (WIDTH, 70, 8), biased=True),
        Layer(DEPTH, (WIDTH,), "ReLU", down=2 * STRIP),
    ],
    ids=["epilogues", "square", "three", "MLP"],
)
def test_projections(layer, tmp_path):
    model, _ = as_from_memory(layer.model(), tmp_path)
    models.assert_same_results(layer.model(), model)


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(
    "model",
    [
        Layer(DEPTH, (WIDTH,), "GELU", norm="formula", residual=True, biased=True).model(),
        embedding_model("alone", WIDTH, DEPTH),
    ],
    ids=["epilogues", "embedding"],
)
def test_a_site_passes_strip_by_strip(model, tmp_path, monkeypatch):
    widths, right = [], Runners.kernel

    def kernel(runners, replacement, *inputs):
        widths.append(replacement.attributes["N_0"])
        return right(runners, replacement, *inputs)

    monkeypatch.setattr(Runners, "kernel", kernel)
    assert from_a_file(model, tmp_path)[1].sites
    assert set(widths) == {STRIP, WIDTH % STRIP}


@pytest.mark.usefixtures("narrow_strips")
def test_errors_are_shares_of_the_whole_sites_largest_result(tmp_path):
    layer = Layer(DEPTH, (WIDTH,))
    layer.constants["a_weight"][:, STRIP : 2 * STRIP] *= np.float32(1e-6)
    _, report = as_from_memory(layer.model(), tmp_path, weights="float16")
    assert 5e-5 < report.rounding_error < 1e-3


@pytest.mark.usefixtures("narrow_strips")
def test_a_strip_of_masked_columns_is_no_obstacle(tmp_path):
    layer = Layer(DEPTH, (WIDTH,), biased=True)
    layer.constants["a_bias"][3 * STRIP :] = np.finfo(np.float32).min
    as_from_memory(layer.model(), tmp_path)


def lengthen_a_bias(vector):
    return ir.tensor(np.tile(vector.numpy(), 2)) if vector.size == WIDTH else vector


def reverse_the_panels(monkeypatch):
    def multiply(matrix, op, x, parts, index, right=Dense.multiply):
        backwards = (op.integers([bound]) for bound in (-1, -WIDTH, 0, -1))
        return right(matrix, op, x, [op.Slice(parts[0], *backwards)], index)

    monkeypatch.setattr(Dense, "multiply", multiply)


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(
    "break_it",
    [
        after(site, "matrix_attributes", lambda made: made | {"N_0": WIDTH - 1}),
        after(stored_weights.Weight, "strips", lambda strips: strips[:-1] or strips),
        after(stored_weights.Weight, "strips", lambda strips: [*strips[1::-1], *strips[2:]]),
        after(Store, "vector", lambda vector: ir.tensor(np.roll(vector.numpy(), STRIP))),
        after(Store, "vector", lengthen_a_bias),
        reverse_the_panels,
    ],
    ids=["width", "a lost strip", "swapped strips", "bias", "a long bias", "fallback"],
)
def test_the_check_finds_what_only_the_whole_gets_wrong(break_it, tmp_path, monkeypatch):
    break_it(monkeypatch)
    _, report = from_a_file(Layer(DEPTH, (WIDTH,), biased=True).model(), tmp_path)
    assert not report.sites
    assert "is left alone" in report.warnings[0]


@pytest.mark.usefixtures("narrow_strips")
def test_the_check_finds_a_tables_swapped_strips(tmp_path, monkeypatch):
    after(stored_weights.Weight, "strips", lambda strips: [*strips[1::-1], *strips[2:]])(
        monkeypatch
    )
    _, report = from_a_file(embedding_model("alone", WIDTH, DEPTH), tmp_path)
    assert not report.sites
    assert "differs from the exact result" in report.warnings[0]


@pytest.mark.usefixtures("narrow_strips")
def test_the_check_finds_a_wrong_strip_that_the_whole_tables_samples_miss(tmp_path, monkeypatch):
    original = embedding_model("alone", 100 * STRIP, DEPTH)
    (table,) = map(onnx.numpy_helper.to_array, original.graph.initializer)
    for lost in (10, 11, 12):

        def lose(made, first=table[lost * STRIP]):
            array = made.numpy()
            return ir.tensor(np.zeros_like(array)) if (array[0] == first).all() else made

        folder = tmp_path / str(lost)
        folder.mkdir()
        with monkeypatch.context() as patch:
            after(store, "_lazy", lose)(patch)
            _, report = from_a_file(original, folder)
        assert not report.sites
        assert "differs from the exact result" in report.warnings[0]


@pytest.mark.usefixtures("narrow_strips")
def test_a_table_that_differs_only_in_its_last_strip_is_not_tied(tmp_path):
    changed = np.zeros((DEPTH, WIDTH))
    changed[-1, -1] = 1
    model, _ = as_from_memory(embedding_model("copied", WIDTH, DEPTH, changed=changed), tmp_path)
    assert models.fused_types(model)[0] == "Embedding"


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize("column", [0, STRIP + 1, WIDTH - 1])
def test_the_check_finds_one_wrong_weight_in_any_strip(column, tmp_path, monkeypatch):
    layer = Layer(DEPTH, (WIDTH,))
    marked, right = layer.constants["a_weight"][3, column], Matrix._panels

    def panels(matrix, read, *layout):
        return right(matrix, lambda: np.where(read() == marked, marked + 1, read()), *layout)

    monkeypatch.setattr(Matrix, "_panels", panels)
    _, report = from_a_file(layer.model(), tmp_path)
    assert not report.sites
    assert "differs from the exact result" in report.warnings[0]


@pytest.mark.parametrize("form", ["genai", "gemm", "copied"])
def test_memory_never_holds_a_whole_head(form, tmp_path):
    count, depth = 65536, 384
    path = save(embedding_model(form, count, depth), tmp_path)
    tracemalloc.start()
    try:
        report = glufuse.optimize(path, tmp_path / "out.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert {site.op for site in report.sites} == {"Embedding_1", "Linear_1"}
    assert report.weight_bytes_after < 0.6 * report.weight_bytes_before
    assert peak < count * depth * 4 / 2

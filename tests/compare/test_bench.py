"""`glufuse bench`. No test here depends on a time."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
from families.projection.blocks import Block
from support import ROOT, cli, decoders
from support.cli import as_json
from support.driver import IS_X86

from glufuse import files, library
from glufuse.compare import model_inputs, timing

LLAMA = ROOT / "models/exports/llama_fp16.dynamo.onnx"
QUICKLY = ("--seconds", "0", "--threads", "1")


def test_bench():
    result = as_json("bench", LLAMA, LLAMA, "--seconds", "0", "--threads", "1")
    assert 0 < result["low"] <= result["speedup"] <= result["high"]
    assert all(
        result[f"{m}_{key}"] > 0
        for m in "ab"
        for key in ("seconds", "load_seconds", "resident_bytes")
    )


@pytest.mark.parametrize(("cost", "within_noise"), [(0.5, False), (0.99, True), (1.2, False)])
def test_timing_on_a_simulated_clock(cost, within_noise, monkeypatch):
    ticks = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(ticks))
    result = timing.compare(lambda: ticks.append(1), lambda: ticks.append(cost), 0)
    assert result.speedup == pytest.approx(1 / cost)
    assert result.within_noise == within_noise


def test_it_says_what_it_ran():
    name = "baseline" if IS_X86 else "neon"
    forced = os.environ | {"GLUFUSE_ISA": name}
    printed = cli.glufuse("bench", LLAMA, LLAMA, *QUICKLY, "--dim", "seq=5", env=forced).stdout
    assert "Shapes: x [1, 5]" in printed
    assert f"Threads: 1. Instruction set: {name}." in printed


def test_the_default_number_of_threads():
    before = set(Path("/proc/self/task").iterdir())
    session = library.open_session(LLAMA, library.session_options(plugin=False))
    started = set(Path("/proc/self/task").iterdir()) - before
    del session
    assert library.threads_used() == 1 + len(started)


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_threads_that_have_not_started_yet_are_counted(threads):
    assert library.threads_used(threads) == threads


def test_a_folders_decoder_in_tokens_per_second(tmp_path):
    shutil.copy(decoders.LLAMA, tmp_path / "decoder.onnx")
    onnx.save(Block().model(), tmp_path / "block.onnx")
    sizes = ["--dim", "sequence_length=20", "--dim", "past_sequence_length=9"]
    result = as_json("bench", tmp_path, tmp_path, *QUICKLY, *sizes)
    assert (result["model"], "decode" in result["models"]["block.onnx"]) == ("decoder.onnx", False)
    for phase, tokens, past in (("decode", 1, 9), ("prefill", 20, 0)):
        own = result[phase]
        assert own["shapes"]["attention_mask"] == [1, past + tokens]
        assert own["shapes"]["past_key_values.0.key"] == [1, 2, past, 8]
        for side in "ab":
            assert own[f"{side}_tokens_per_second"] == pytest.approx(
                tokens / own[f"{side}_seconds"]
            )
        assert own["speedup"] > 0


def test_a_cache_that_concat_extends_has_two_buffers():
    caches = [
        slot
        for slot in model_inputs.model_inputs_of(files.load(decoders.LLAMA).model)
        if slot.present
    ]
    assert [slot.is_in_place for slot in caches] == [False, False]

"""Tests when a region's first Reorder wakes the thread pool, by ONNX Runtime's own profile."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import models

from glufuse import library


def chain(*channels, sides="?,?"):
    """Returns a fused network of 3x3 convolutions between these numbers of channels."""
    weights, body = {}, ""
    for n in range(len(channels) - 1):
        weights[f"w{n}"] = np.ones((channels[n + 1], channels[n], 3, 3), "f4")
        body += f"x{n + 1} = Conv<pads=[1,1,1,1]>(x{n}, w{n}) "
    signature = f"(T[1,{channels[0]},{sides}] x0) => (T[1,{channels[-1]},?,?] x{len(weights)})"
    return models.fuse(models.parse(signature, body, weights))[0]


class Profiled:
    def __init__(self, model, folder):
        options = library.session_options(plugin=True, threads=2)
        options.enable_profiling, options.profile_file_prefix = True, str(folder / f"{id(self)}")
        self.session = library.open_session(model.SerializeToString(), options)
        self.channels, self.runs = self.session.get_inputs()[0].shape[1], 0

    def run(self, side):
        self.session.run(None, {"x0": np.ones((1, self.channels, side, side), "f4")})
        self.runs += 1

    def threads(self):
        """Returns a word for each run, with a T for each node that used the pool."""
        marks = []
        for event in json.loads(Path(self.session.end_profiling()).read_text()):
            if event["name"].endswith("kernel_time"):
                steps = event["args"]["thread_scheduling_stats"]["main_thread"]["block_size"]
                marks.append("T" if steps else "-")
        return ["".join(run) for run in np.split(np.array(marks), self.runs)]


CASES = {
    "a later layer needs threads": ((4, 4, 128, 128), [2, 2, 2], ["---T-", "T--T-", "T--T-"]),
    "the second layer does": ((4, 128, 128), [2, 2], ["--T-", "T-T-"]),
    "the first layer does": ((128, 128, 4, 128, 128), [2, 2], ["-T--T-"] * 2),
    "no layer does": ((4, 4, 4), [2, 2], ["----"] * 2),
    "the image shrinks": ((4, 4, 128, 128), [2, 1, 1], ["---T-", "T----", "-----"]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_wakes_the_pool_only_if_the_last_run_needed_it_late(name, tmp_path):
    channels, sides, expected = CASES[name]
    network = Profiled(chain(*channels), tmp_path)
    for side in sides:
        network.run(side)
    assert network.threads() == expected


def test_an_image_that_is_known_to_have_one_pixel_wakes_it_too(tmp_path):
    network = Profiled(chain(4, 4, 512, 512, sides="1,1"), tmp_path)
    network.run(1)
    network.run(1)
    assert network.threads() == ["---T-", "T--T-"]


def test_another_session_does_not_mislead_it(tmp_path):
    """The other session has no Reorder, and only its second fused node uses threads."""
    other = models.parse(
        "(T[1,4,?,?] x0) => (T[1,4,?,?] y)",
        "s = Sigmoid(x0) a = Mul(x0, s) b = Tile(a, copies) t = Sigmoid(b) y = Mul(b, t)",
        {"copies": np.array([1, 1, 100, 100])},
    )
    tiny, late = Profiled(chain(4, 4, 4), tmp_path), Profiled(models.fuse(other)[0], tmp_path)
    for network in (tiny, late, tiny, late):
        network.run(2)
    assert tiny.threads() == ["----"] * 2
    assert [run[0] + run[-1] for run in late.threads()] == ["-T"] * 2

"""The test host's times, and the simulation of many workers that reads them."""

import pytest
import workers
from support import driver, models


def test_each_task_goes_to_the_first_free_worker():
    node = driver.Times(serial=1, steps=[[4, 1, 1, 1], [2, 2, 2]])
    assert [workers.seconds_on(count, [node, node]) for count in (1, 2, 4)] == [28, 18, 14]


@pytest.mark.parametrize("phase", [workers.Phase(1, 2000, 2), workers.Phase(40, 0, 1)])
def test_the_host_times_every_task(phase):
    layer = workers.Layer(256, 512, 8, 8, 32)
    times = workers.time_tasks(models.fuse(workers.build(layer, 4))[0], layer, phase)
    assert len(times) == 4 and all(node.serial > 0 for node in times)
    steps = [tasks for node in times for tasks in node.steps]
    assert steps and all(seconds > 0 for tasks in steps for seconds in tasks)
    if phase.cached:
        assert list(map(len, times[1].steps)) == [64]

"""Runs each frozen model through its kernels, in a Python for another system. Prints the count."""

from glufuse import library
from support import frozen, models

for path in frozen.PATHS:
    print(path.stem, flush=True)
    model, feeds, expected = frozen.load(path)
    actual = models.run(model, feeds, plugin=True)
    tolerance = frozen.tolerance(path, expected)
    models.assert_close(actual, [expected, *frozen.later_results(path)], tolerance)
print(len(frozen.PATHS), "ran on", library.instruction_set())

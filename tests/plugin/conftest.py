import pytest
from support.driver import INSTRUCTION_SETS, INTEGER_ONLY, Driver, stop_all


@pytest.fixture(scope="session", autouse=True)
def _drivers_exit_cleanly():
    yield
    stop_all()


def _driver(name):
    driver = Driver(name)
    if not driver.runs_here:
        pytest.skip(f"this processor lacks {name}")
    return driver


@pytest.fixture(scope="session", params=[s for s in INSTRUCTION_SETS if s not in INTEGER_ONLY])
def kernel(request):
    """Runs a fused node, on each instruction set in turn."""
    return _driver(request.param)


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def integer_kernel(request):
    return _driver(request.param)


@pytest.fixture(scope="session")
def any_kernel():
    return _driver("portable16")

import importlib.util
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def require(condition, what):
    """Skip a test whose tools are missing. CI has them all, so there it fails."""
    if not condition:
        (pytest.fail if os.environ.get("GLUFUSE_TEST_ALL") else pytest.skip)(f"needs {what}")


def module(name):
    require(importlib.util.find_spec(name), name)
    return importlib.import_module(name)

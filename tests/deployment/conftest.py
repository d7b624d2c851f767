import os
from pathlib import Path

import pytest
from support import require


@pytest.fixture(scope="session")
def exported():
    """Finds a model that `python models/export.py $GLUFUSE_TEST_MODELS` has made."""

    def find(name):
        path = Path(os.environ.get("GLUFUSE_TEST_MODELS", "models/full"), name, "model.onnx")
        require(path.exists(), f"the exported {name} in $GLUFUSE_TEST_MODELS")
        return path

    return find

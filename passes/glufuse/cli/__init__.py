"""The command line: a thin shell over the API."""

from __future__ import annotations

import logging
import signal
import sys

from glufuse.cli.commands import app
from glufuse.errors import GlufuseError


def main() -> None:
    # Exiting by an exception lets half-written files be removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # onnx_ir logs what it finds wrong with a model, ahead of our own error about it.
    logging.disable(logging.WARNING)
    try:
        app(prog_name="glufuse")
    except GlufuseError as error:
        sys.exit(f"glufuse: error: {error}")
    except MemoryError:
        sys.exit("glufuse: error: out of memory")

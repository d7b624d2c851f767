"""The command line: a thin shell over the API."""

from __future__ import annotations

import io
import logging
import signal
import sys

from glufuse.cli.commands import app
from glufuse.errors import GlufuseError, plain


def main() -> None:
    # Exiting by an exception lets half-written files be removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # onnx_ir logs what it finds wrong with a model, ahead of our own error about it.
    logging.disable(logging.WARNING)
    # A name from a model need not fit the encoding of a pipe, as on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="glufuse")
    except GlufuseError as error:
        sys.exit(f"glufuse: error: {error}")
    except PermissionError as error:
        sys.exit(f"glufuse: error: {plain(str(error))}")
    except MemoryError:
        sys.exit("glufuse: error: out of memory")

"""Hands this process over to another program."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from typing import NoReturn


def become(command: list[str]) -> NoReturn:
    """The program gets this process's streams and signals, and gives its exit status."""
    if sys.platform == "win32":
        # Windows cannot replace a process. Its console sends Ctrl+C to the program too.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)

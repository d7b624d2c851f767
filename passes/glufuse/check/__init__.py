"""Checks each site numerically before the pass replaces it."""

from glufuse.check.checker import Checker, Verdict

__all__ = ["Checker", "Verdict"]

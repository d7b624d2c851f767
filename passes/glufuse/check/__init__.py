"""The check of each site before it is replaced."""

from glufuse.check.checker import Checker, Verdict

__all__ = ["Checker", "Verdict"]

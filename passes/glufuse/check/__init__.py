"""The check of each site before it is replaced."""

from glufuse.check.checker import Checker

__all__ = ["Checker"]

"""Make ONNX models faster on CPUs, with fused kernels for ONNX Runtime."""

from glufuse import tiling
from glufuse.api import optimize, restore
from glufuse.errors import GlufuseError
from glufuse.fuse import FusePass
from glufuse.library import library_path
from glufuse.report import Report
from glufuse.session.inference_session import InferenceSession

__all__ = [
    "FusePass",
    "GlufuseError",
    "InferenceSession",
    "Report",
    "library_path",
    "optimize",
    "restore",
    "tiling",
]

"""Make ONNX models faster on CPUs, with fused kernels for ONNX Runtime."""

from glufuse import tiling
from glufuse.api import optimize, restore
from glufuse.compare.api import bench, verify
from glufuse.errors import GlufuseError
from glufuse.fuse import FusePass
from glufuse.library import library_path
from glufuse.report import Report
from glufuse.session.inference_session import InferenceSession
from glufuse.session.installing import install, install_if_inherited, uninstall

__all__ = [
    "FusePass",
    "GlufuseError",
    "InferenceSession",
    "Report",
    "bench",
    "install",
    "library_path",
    "optimize",
    "restore",
    "tiling",
    "uninstall",
    "verify",
]

install_if_inherited()

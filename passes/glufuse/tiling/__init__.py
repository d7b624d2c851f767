"""The workspace model: the reference's bounds, and a planner. It is pure arithmetic."""

from glufuse.tiling.bounds import Bounds, LiveBuffers, live_buffers, workspace_bounds
from glufuse.tiling.planner import Plan, plan

__all__ = ["Bounds", "LiveBuffers", "Plan", "live_buffers", "plan", "workspace_bounds"]

"""Fuses connected regions of 2-D convolutions and pools, and runs them channels-last (NHWC)."""

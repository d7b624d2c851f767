"""Regions of 2-D convolutions and pools, which hold their images with the channels last."""

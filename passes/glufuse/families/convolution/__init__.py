"""Fuses connected regions of convolutions, pools and group norms, and runs them channels-last."""

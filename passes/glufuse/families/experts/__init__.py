"""Mixtures of experts: ONNX Runtime's MoE and QMoE."""

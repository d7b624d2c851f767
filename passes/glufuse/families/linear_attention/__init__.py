"""Linear attention, whose state has a fixed size: ONNX Runtime's LinearAttention with its gates."""

"""Everything that runs a model in ONNX Runtime."""

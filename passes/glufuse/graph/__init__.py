"""Reading and editing ONNX graphs: proved facts, shapes, inlining and function bodies."""

"""ONNX files: their graphs, their families, and int8."""

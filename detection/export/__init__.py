"""Writing a network as ONNX, and checking what was written."""

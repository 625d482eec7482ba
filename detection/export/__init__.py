"""Writing a network as ONNX or as Darknet files, and checking what was written."""

"""Making the engine's graph from an ONNX model."""

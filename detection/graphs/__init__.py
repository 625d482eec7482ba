"""Reading, inspecting and rewriting ONNX graphs that others have made."""

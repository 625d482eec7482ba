"""The CPU engine: C++ kernels, and the planner that maps a network or an ONNX file onto them."""

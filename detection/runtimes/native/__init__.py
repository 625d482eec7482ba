"""The CPU engine: C++ kernels, and the planner that maps a traced network onto them."""

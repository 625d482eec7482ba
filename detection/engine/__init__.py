"""The CPU engine: a graph of operations, the passes over it, its plans and its kernels."""

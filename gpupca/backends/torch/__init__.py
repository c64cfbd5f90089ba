"""PyTorch, for tensors on a GPU that CuPy cannot serve."""

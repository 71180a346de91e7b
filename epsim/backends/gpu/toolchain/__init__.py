"""Finds a CUDA compiler and the vendors' wheels, and compiles the kernels. None of this needs a GPU."""

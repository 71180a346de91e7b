"""The compute model: the FLOPs and bytes of a model's kernels, their times on a GPU, and the memory that they need."""

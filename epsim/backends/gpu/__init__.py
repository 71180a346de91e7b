"""The GPU backend, which launches and watches someone's dispatch and combine kernels, and reports what they did.

Importing this package needs no GPU, compiler or torch. Only the rank processes import torch.
"""

from epsim.backends.gpu.machine import Machine, detect
from epsim.backends.gpu.run_trials import run_all

__all__ = ["Machine", "detect", "run_all"]

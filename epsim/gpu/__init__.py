"""Builds, launches and watches epsim's own kernels on real GPUs.

Importing this needs no GPU, compiler or torch. Only the rank processes import torch.
"""

from epsim.gpu.backend import run
from epsim.gpu.machine import Machine, detect

__all__ = ["Machine", "detect", "run"]

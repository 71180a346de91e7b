"""What the GPU backend must know to run epsim's kernels in a library's place."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GpuSupport:
    pass

"""The file that `epsim calibrate --backend gpu` writes: the times of micro-benchmarks on one GPU."""

from typing import Any, Literal

from epsim.formats.validation import FormatVersion, PositiveFloat, PositiveInt, StrictModel

MemoryAccess = Literal["copy", "read", "write"]
SUM_BYTES = 2**26
"""The size of all the terms of a timed sum together."""


class Sharing(StrictModel):
    """The costs that grow with the number of ranks on a GPU, since MPS starts their kernels one after another."""

    launch_us: PositiveFloat
    """The time from the ranks' common start to the end of a kernel that does nothing."""
    rendezvous_us: PositiveFloat
    """The same time for a kernel in which every block waits for a signal from every rank."""
    signal_us: PositiveFloat
    """The time for a fence and a store to a peer, until the peer sees the store."""


class GpuCalibration(StrictModel):
    """The times of the slowest rank, with all ranks on one GPU."""

    format: FormatVersion = 1
    machine: dict[str, Any]
    sharing: dict[PositiveInt, Sharing]
    """The keys are numbers of ranks."""
    sizes_bytes: tuple[PositiveInt, ...]
    num_sms: tuple[PositiveInt, ...]
    stream_us: dict[MemoryAccess, tuple[tuple[PositiveFloat, ...], ...]]
    """The time of a kernel that is repeated over the same bytes, indexed as `num_sms` x `sizes_bytes`."""
    sum_us: dict[PositiveInt, PositiveFloat]
    """The time to add `SUM_BYTES` of BF16 on the fewest SMs. The keys are numbers of terms."""

    def gbytes_s(self, kind: MemoryAccess) -> dict[int, float]:
        """Returns the rate at the largest size for each number of SMs. A copy's reads and writes both count."""
        moved_bytes = self.sizes_bytes[-1] * (2 if kind == "copy" else 1)
        return {sms: moved_bytes / row[-1] / 1e3 for sms, row in zip(self.num_sms, self.stream_us[kind], strict=True)}

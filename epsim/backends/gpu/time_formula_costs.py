"""The costs that the time formula uses, interpolated between a GPU's micro-benchmarks."""

import numpy as np

from epsim.formats.gpu_calibration import SUM_BYTES, GpuCalibration, MemoryAccess

_SMALLEST_SIZE_BYTES = 2**22  # Below this size, a micro-benchmark's time is mostly latency.


class GpuCosts:
    """The costs with `num_ranks` on the GPU. The size of the working set decides how much the L2 cache serves."""

    def __init__(self, calibration: GpuCalibration, *, num_ranks: int, working_set_bytes: float) -> None:
        ranks, sharing = zip(*sorted(calibration.sharing.items()), strict=True)
        self.launch_us, self.rendezvous_us, self.signal_us = (
            float(np.interp(num_ranks, ranks, [getattr(costs, name) for costs in sharing]))
            for name in ("launch_us", "rendezvous_us", "signal_us")
        )
        self.latency_us = calibration.stream_us["read"][-1][0]
        """The time of one memory access that the next one depends on."""
        self._calibration, self._working_set_bytes = calibration, working_set_bytes

    def sm_us(self, read_bytes: float, written_bytes: float) -> float:
        """Returns the time on one SM, when no other SM uses the memory."""
        return self._access_us(read_bytes, written_bytes, row=0) * self._calibration.num_sms[0]

    def memory_us(self, read_bytes: float, written_bytes: float) -> float:
        """Returns the time on all SMs together."""
        return self._access_us(read_bytes, written_bytes, row=-1)

    def sum_us(self, result_bytes: float, num_terms: int) -> float:
        """Returns the time of a sum on one SM. More terms than were measured take several passes."""
        terms, times_us = np.array(sorted(self._calibration.sum_us.items())).T
        us_per_byte = times_us * self._calibration.num_sms[0] * terms / SUM_BYTES
        passes, rest = divmod(num_terms - 1, terms[-1])
        return float(passes * us_per_byte[-1] + np.interp(rest + 1, terms, us_per_byte)) * result_bytes

    def _access_us(self, read_bytes: float, written_bytes: float, *, row: int) -> float:
        copied = min(read_bytes, written_bytes)
        sizes: dict[MemoryAccess, float] = {
            "copy": copied,
            "read": read_bytes - copied,
            "write": written_bytes - copied,
        }
        return sum(size * self._us_per_byte(kind, row) for kind, size in sizes.items())

    def _us_per_byte(self, kind: MemoryAccess, row: int) -> float:
        sizes, table = self._calibration.sizes_bytes, self._calibration.stream_us[kind]
        size = np.clip(self._working_set_bytes / (2 if kind == "copy" else 1), _SMALLEST_SIZE_BYTES, sizes[-1])
        return float((np.interp(size, sizes, table[row]) - table[-1][0]) / size)

"""The rank's GPU, and the few things that the harness queues on its current stream."""

from collections.abc import Callable
from functools import cached_property

import torch

from epsim._util.errors import UnavailableError

_SAMPLE_CYCLES = 2_000_000


class GpuStream:
    def __init__(self, gpu_idx: int) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that matches the driver."
            )
        self.device = torch.device("cuda", gpu_idx)
        try:
            torch.cuda.set_device(self.device)
        except RuntimeError as error:
            raise UnavailableError(f"A rank cannot use GPU {gpu_idx}. {str(error).splitlines()[0]}") from error
        # A site's own MPS daemon may give this process fewer SMs than the GPU has.
        self.num_sms: int = torch.cuda.get_device_properties(self.device).multi_processor_count

    @property
    def handle(self) -> int:
        return torch.cuda.current_stream().cuda_stream

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def hold(self, time_s: float) -> None:
        """Keeps the stream busy for about that long."""
        if time_s:
            torch.cuda._sleep(round(time_s * self._cycles_per_s))

    def time_us(self, queue_work: Callable[[], object]) -> float:
        """Returns the time between two CUDA events around the work."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        queue_work()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end)

    @cached_property
    def _cycles_per_s(self) -> float:
        torch.cuda._sleep(_SAMPLE_CYCLES)  # The sample is queued while this one runs, so it includes no launch.
        return 1e6 * _SAMPLE_CYCLES / self.time_us(lambda: torch.cuda._sleep(_SAMPLE_CYCLES))

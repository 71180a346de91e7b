"""Times calls by the GPU's own clock. CUDA events would add a cost that grows with the number of MPS clients."""

from collections.abc import Callable, Mapping

import torch

from epsim.backends.gpu.rank.kernel_abi import NUM_TIMESTAMPS
from epsim.backends.gpu.rank.process_group import ProcessGroup
from epsim.backends.gpu.rank_messages import CallTimes

# This is ample for Python to queue one call. All calls are queued before the first runs, so no time includes Python.
_QUEUE_ONE_CALL_S = 0.0005

TimedCall = Callable[[int], None]
"""A function that queues a call, whose kernel stores its timestamps at the given address."""


def time_calls(
    group: ProcessGroup,
    calls: Mapping[str, TimedCall],
    *,
    num_warmups: int,
    num_repeats: int,
    delays_s: Mapping[str, float] | None = None,
) -> dict[str, CallTimes]:
    """Makes the calls in order, repeatedly, and returns their times by name.

    Each call starts after a barrier of all ranks, and then after this rank's delay in `delays_s`.
    """
    # Each call has the time of the barrier's release, the end of this rank's delay, and the kernel's own timestamps.
    size = (num_warmups + num_repeats, len(calls), 2 + NUM_TIMESTAMPS)
    timestamps = torch.zeros(size, dtype=torch.int64, device=group.device)
    group.device_barrier(hold_s=len(timestamps) * len(calls) * _QUEUE_ONE_CALL_S)
    for rows in timestamps:
        for row, (name, call) in zip(rows, calls.items(), strict=True):
            group.device_barrier(released_ns=row.data_ptr())
            if delays_s and delays_s[name]:
                group.delay_stream(delays_s[name], ended_ns=row.data_ptr() + row.itemsize)
            call(row.data_ptr() + 2 * row.itemsize)
    group.synchronize()
    return {name: _to_times(rows) for name, rows in zip(calls, timestamps[num_warmups:].cpu().unbind(1), strict=True)}


def _to_times(timestamps: torch.Tensor) -> CallTimes:
    """Converts [repeat][timestamp] to times. A timestamp that was never stored counts as the barrier's release."""
    _, late_us, start_us, sent_us, end_us = (timestamps - timestamps[:, :1]).clamp(min=0).double().T / 1e3
    return CallTimes(
        call_us=end_us.tolist(),
        kernel_us=(end_us - start_us).tolist(),
        send_us=(sent_us - start_us).tolist(),
        late_us=late_us.tolist(),
    )

"""Times calls by the GPU's own clock. CUDA events would add their own cost, which grows with the MPS clients."""

from collections.abc import Callable, Mapping

import torch

from epsim.backends.gpu.rank.kernel_abi import NUM_STAMPS
from epsim.backends.gpu.rank.process_group import ProcessGroup
from epsim.backends.gpu.rank_messages import Times

# Ample for Python to queue one call. All are queued before the first runs, so no time includes Python.
_QUEUEING_S = 0.0005

Timed = Callable[[int], None]
"""Queues a call that stores its stamps at the given address."""


def time_calls(
    group: ProcessGroup,
    calls: Mapping[str, Timed],
    *,
    num_warmups: int,
    num_repeats: int,
    delays_s: Mapping[str, float] | None = None,
) -> dict[str, Times]:
    """Makes the calls in turn, over and over, each from a barrier of all ranks and after this rank's delay."""
    # For each call: when the barrier released this rank, when its delay ended, then the kernel's own stamps.
    size = (num_warmups + num_repeats, len(calls), 2 + NUM_STAMPS)
    stamps = torch.zeros(size, dtype=torch.int64, device=group.device)
    group.barrier(hold_s=len(stamps) * len(calls) * _QUEUEING_S)
    for rows in stamps:
        for row, (name, call) in zip(rows, calls.items(), strict=True):
            group.barrier(released_ns=row.data_ptr())
            if delays_s and delays_s[name]:
                group.pause(delays_s[name], ended_ns=row.data_ptr() + row.itemsize)
            call(row.data_ptr() + 2 * row.itemsize)
    group.synchronize()
    return {name: _times(rows) for name, rows in zip(calls, stamps[num_warmups:].cpu().unbind(1), strict=True)}


def _times(stamps: torch.Tensor) -> Times:
    """A stamp that was never stored counts as the moment of release."""
    _, late_us, start_us, sent_us, end_us = (stamps - stamps[:, :1]).clamp(min=0).double().T / 1e3
    return Times(
        call_us=end_us.tolist(),
        kernel_us=(end_us - start_us).tolist(),
        send_us=(sent_us - start_us).tolist(),
        late_us=late_us.tolist(),
    )

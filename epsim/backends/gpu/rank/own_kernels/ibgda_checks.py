"""The checks of NVSHMEM's IBGDA state that epsim's kernels make in the library's place."""

from collections.abc import Iterator

import torch

from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank.own_kernels.process_group import ProcessGroup, TrialStoppedError
from epsim.backends.gpu.rank_messages import Abort, OwnKernelSettings

_UNSET_QP_COUNTS = (0, 0xFFFFFFFF)
"""What `num_rc_per_pe` holds if IBGDA did not start. It depends on NVSHMEM's version."""


def check_ibgda(
    group: ProcessGroup, own: OwnKernelSettings, *, has_remote_peers: bool, local_experts: int
) -> Iterator[str]:
    """Yields a note on each check, and raises `TrialStoppedError` at the first that fails."""
    if own.needs_ibgda:
        num_qps, cpu_rings_doorbell = _read_state(group)
        if num_qps in _UNSET_QP_COUNTS:
            message = (
                f"IBGDA did not start (num_rc_per_pe is {num_qps:#x}), so NVSHMEM fell back to its CPU proxy. The "
                "library posts to IBGDA's QPs itself, and would fail here. Set stack.env.NVSHMEM_DEBUG=INFO to see why"
            )
            raise TrialStoppedError(abort=Abort(step="no-ibgda", message=message))
        yield f"IBGDA reaches other hosts, and the {'CPU' if cpu_rings_doorbell else 'GPU'} rings the doorbell"
    if not (check := own.qp_check) or (check.only_with_rdma and not has_remote_peers):
        return
    if check.num_emulated_qps is None:
        num_qps, _ = _read_state(group)
        note = f"a kernel read NVSHMEM's num_rc_per_pe as {num_qps:#x}"
    else:
        num_qps = check.num_emulated_qps
        note = f"no real NIC started IBGDA, so num_rc_per_pe is taken as the {num_qps} asked for"
    if num_qps < local_experts:
        raise TrialStoppedError(abort=Abort(step="qp-check", message=f"{note}, for {local_experts} local experts"))
    yield note


def _read_state(group: ProcessGroup) -> tuple[int, int]:
    """Returns `num_rc_per_pe` and `use_async_postsend`, as a kernel sees them."""
    words = torch.full((2,), -1, dtype=torch.int64, device=group.device)
    group.launch("read_ibgda_state", kernel_abi.IbgdaStateArgs(words.data_ptr()))
    num_qps, use_async_postsend = words.tolist()
    return num_qps, use_async_postsend

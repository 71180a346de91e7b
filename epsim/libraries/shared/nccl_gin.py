"""NCCL's GPU-initiated networking (GIN) on its GDAKI backend: when it rings the doorbell, and what a flush does.

This follows `gin_gdaki.h` in the wheels 2.30.4 to 2.32.7, and `gin_host_gdaki.cc` at 02dc723.
"""

from packaging.version import Version

from epsim._util.arrays import Ints
from epsim.job.job import AnyJob
from epsim.protocol import Get, Program, QueuePairs

_CPU_HANDLERS = (1, 17)
"""The values of `NCCL_GIN_GDAKI_NIC_HANDLER` with which the CPU rings the doorbell."""
_DUMP_BYTES = 0
"""A DUMP reads one byte of local memory, and nothing crosses the wire."""


def honours_aggregation(job: AnyJob) -> bool:
    """Returns whether a request can be posted without ringing the doorbell.

    Only GPU threads can defer the doorbell. The CPU handlers publish every request.
    """
    return job.stack.env_int("NCCL_GIN_GDAKI_NIC_HANDLER", default=0) not in _CPU_HANDLERS


def use_mcst(job: AnyJob, *, orders_rdma_writes: bool) -> bool:
    """Returns whether the platform needs a DUMP request before the payload of a completed read is visible."""
    hosts, stack = job.topology.hosts, job.stack
    data_direct = hosts.data_direct and stack.env_flag("NCCL_IB_DATA_DIRECT", default=True)
    return stack.env_flag("NCCL_GDAKI_FORCE_MCST") or not orders_rdma_writes or data_direct


def flush_async(job: AnyJob, qps: QueuePairs, peers: Ints, contexts: Ints) -> Program:
    """Runs NCCL's `flushAsync` on QPs with new gets. It rings the doorbell only as a side effect of posting a DUMP."""
    dumps_only_where_needed = job.stack.nccl >= Version("2.32")
    if use_mcst(job, orders_rdma_writes=job.topology.gpu.orders_rdma_writes) or not dumps_only_where_needed:
        yield Get(qps, peers, _DUMP_BYTES, qp=contexts, ring=True)

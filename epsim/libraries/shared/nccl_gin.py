"""NCCL's GPU-initiated networking (GIN): which backend a job gets, who posts, and when the doorbell is rung.

The choice of backend follows `plugin/gin.cc` and `transport/net_ib/gin.cc` at 5067397, and aws-ofi-nccl's
`doc/gin-getting-started.md` at 2daf7d3. The doorbell follows `gin_gdaki.h` in the wheels 2.30.4 to 2.32.7, and
`gin_host_gdaki.cc` at 02dc723.
"""

from typing import Literal, TypedDict

from packaging.version import Version

from epsim._util.arrays import Ints
from epsim.job.job import AnyJob
from epsim.job.time_model_constants import Constant
from epsim.libraries.rule import JobT
from epsim.libraries.shared import connectivity
from epsim.protocol import Get, Ordering, Program, Proxy, QueuePairs

Backend = Literal["gdaki", "proxy", "efa-gda"]
"""The GPU posts to the NIC itself with `gdaki` and `efa-gda`. With `proxy` it hands each request to a CPU thread."""

GIN_TYPES: dict[Backend, int] = {"proxy": 2, "gdaki": 3, "efa-gda": 5}
"""The value of `NCCL_GIN_TYPE` that selects each backend."""
NCCL_FOR_EFA = Version("2.31.2")
"""The oldest NCCL with which GIN is known to run on EFA."""
ENV_VARIABLES = ("NCCL_GIN_ENABLE", "NCCL_GIN_PROXY_NTHREADS", "NCCL_GIN_TYPE", "NCCL_IB_DISABLE")
"""The environment variables that `backend` and `transport` read."""

PROXY_COMMAND_US = Constant(
    "nccl-gin.proxy.command_us", "Time that a GIN proxy thread spends on one request", "us", 0.5, (0.1, 3)
)
PROXY_LATENCY_US = Constant(
    "nccl-gin.proxy.latency_us", "Time that passing through GIN's proxies adds to a message", "us", 15, (3, 100)
)

_PROXY_QUEUE_SIZE = 256
"""The requests that each context can have in flight: `NCCL_NET_MAX_REQUESTS` times a NIC's 8 grouped receives."""
_CPU_HANDLERS = (1, 17)
"""The values of `NCCL_GIN_GDAKI_NIC_HANDLER` with which the CPU rings the doorbell."""
_DUMP_BYTES = 0
"""A DUMP reads one byte of local memory, and nothing crosses the wire."""


class Transport(TypedDict):
    """The arguments that tell `world.queue_pairs` or a `Stage` how requests reach the NIC."""

    proxy: Proxy | None
    ordering: Ordering


def needs_plugin(job: AnyJob) -> bool:
    """Returns whether GIN comes from aws-ofi-nccl, since NCCL's own backends need ordered queue pairs."""
    return job.topology.network.rdma and not job.topology.network.ordered_delivery


def available_backends(job: AnyJob) -> list[Backend]:
    """Returns the backends that the cluster and the NCCL version allow, starting with the default one."""
    network, stack = job.topology.network, job.stack
    if not (network.rdma and connectivity.has_gpudirect_nics(job) and stack.env_flag("NCCL_GIN_ENABLE", default=True)):
        return []
    if needs_plugin(job):
        if stack.nccl < NCCL_FOR_EFA:
            return []
        return ["proxy", "efa-gda"] if network.gpu_can_post else ["proxy"]
    if stack.env_flag("NCCL_IB_DISABLE") or not network.atomics:  # NCCL's own proxy signals by atomics too.
        return []
    return ["gdaki", "proxy"] if network.supports_ibgda else ["proxy"]


def backend(job: AnyJob) -> Backend | None:
    """Returns the backend that the job gets, or None if it has no GIN. NCCL does not fall back from a stated type."""
    available = available_backends(job)
    if job.stack.env.get("NCCL_GIN_TYPE", "") not in ("", "-1"):
        available = [name for name in available if GIN_TYPES[name] == job.stack.env_int("NCCL_GIN_TYPE", default=0)]
    return available[0] if available else None


def transport(job: AnyJob, *, num_contexts: int = 1) -> Transport:
    """Returns the proxy, if the backend has one, and what keeps a signal behind the puts on its context.

    On EFA the receiver's proxy holds a signal back until the puts have come. With EFA-GDA nothing does.
    """
    if backend(job) != "proxy":
        return Transport(proxy=None, ordering="network")
    command_us, receiver_counts = job.constant(PROXY_COMMAND_US), needs_plugin(job)
    proxy = Proxy(
        threads=max(min(job.stack.env_int("NCCL_GIN_PROXY_NTHREADS", default=1), num_contexts), 1),
        fifo_depth=_PROXY_QUEUE_SIZE * max(num_contexts, 1),
        command_us=command_us,
        latency_us=job.constant(PROXY_LATENCY_US),
    )
    return Transport(proxy=proxy, ordering="receiver" if receiver_counts else "network")


def with_efa_plugin(job: JobT) -> JobT:
    """Uses all of a GPU's NICs, as aws-ofi-nccl does, and an NCCL that has GIN on EFA unless the scenario names one."""
    return job.fill_nccl(NCCL_FOR_EFA).using_paths(stripes_over_nics=True)


def honours_aggregation(job: AnyJob) -> bool:
    """Returns whether a request can be posted without ringing the doorbell.

    Only GPU threads can defer the doorbell. The proxy and GDAKI's CPU handlers publish every request.
    """
    return backend(job) != "proxy" and job.stack.env_int("NCCL_GIN_GDAKI_NIC_HANDLER", default=0) not in _CPU_HANDLERS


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

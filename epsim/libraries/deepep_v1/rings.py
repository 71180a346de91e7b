"""The main kernels of normal mode, as pipelines of credit rings (`intranode.cu`, `internode.cu`, `pcie.cu`).

A channel is two SMs. Within a node one sends and the other receives. Across nodes one forwards, and the other is
both ends of the journey: it stages tokens for RDMA and takes those that were forwarded to it.
"""

from dataclasses import replace

from epsim.job.constants import per_phase
from epsim.libraries.deepep_v1.buffers import wire_token_bytes
from epsim.libraries.deepep_v1.config import chunks
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.shared.kernel_timing import copy_us
from epsim.libraries.shared.rail_routes import direct, rails
from epsim.protocol import Buffer, Heads, Limit, Pipeline, Stage, Tails, Work

_KERNEL = "deepep-v1.intranode.{}."
SM_RATE = per_phase(_KERNEL + "sm_gbytes_s", "An SM copies or sums tokens", "GB/s", (60, 60), (20, 150), by_family=True)
SCAN_US = per_phase(_KERNEL + "scan_us", "A channel's turn on a token", "us", (0.2, 0.2), (0.01, 1), by_family=True)
COPY_US = per_phase(_KERNEL + "copy_us", "One copy of a token, less its bytes", "us", (0.05, 0.02), (0.002, 0.3))
RDMA_SM_RATE = per_phase(
    "deepep-v1.internode.{}.sm_gbytes_s", "An SM copies or sums tokens", "GB/s", (35, 25), (15, 80)
)


def pipeline(job: V1Job, phase: str, node_ranks: int, tails: Tails, heads: Heads | None) -> Pipeline:
    if 1 < node_ranks < job.workload.ep:
        routes, stages = rails(job.routing, node_ranks), _internode(job, phase, node_ranks)
    else:
        routes, stages = direct(job.routing), [_direct(job, phase, via_nic=node_ranks == 1)]
    in_order = job.features.atomic_signals or job.topology.hosts.network_routing != "adaptive"
    stages = [replace(stage, heads=heads, in_order=in_order) if stage.via_nic else stage for stage in stages]
    cargo = routes.dispatched(Buffer(phase)) if phase == "dispatch" else routes.combined(Buffer(phase))
    return Pipeline(phase, stages, channels=job.options.num_sms // 2, cargo=cargo, tails=tails)


def forwarder_warps(num_nodes: int) -> int:
    """Combine's warps for each destination node."""
    return max(24 // num_nodes, 1)


def _direct(job: V1Job, phase: str, *, via_nic: bool) -> Stage:
    legs, config, token_bytes = direct(job.routing).scale_out_legs, chunks(job, phase), wire_token_bytes(job, phase)
    sm_gbytes_s, shape = job.constant(SM_RATE[phase]), job.workload
    scans_per_copy = shape.ep * shape.tokens / legs.tokens.sum()
    # Combine also writes each token's sum.
    scan_us = job.constant(SCAN_US[phase]) + (copy_us(token_bytes, sm_gbytes_s) if phase == "combine" else 0.0)
    overhead_us = job.constant(COPY_US[phase]) + scans_per_copy * scan_us
    work_bytes, gbytes_s = token_bytes + overhead_us * sm_gbytes_s * 1e3, job.options.num_sms // 2 * sm_gbytes_s
    return Stage(
        legs if phase == "dispatch" else legs.reversed(),
        token_bytes,
        chunk=config.rdma_send if via_nic else config.nvl_send,
        capacity=config.rdma_recv if via_nic else config.nvl_recv,
        via_nic=via_nic,
        sender=Work(Limit("SMs sending", gbytes_s), work_bytes),
        receiver=Work(Limit("SMs receiving", gbytes_s), work_bytes),
    )


def _internode(job: V1Job, phase: str, node_ranks: int) -> list[Stage]:
    routes, config, token_bytes = rails(job.routing, node_ranks), chunks(job, phase), wire_token_bytes(job, phase)
    gbytes_s = job.options.num_sms // 2 * job.constant(RDMA_SM_RATE[phase])
    ends = Work(Limit("SMs sending and receiving", gbytes_s), token_bytes)
    forwarder = Work(Limit("SMs forwarding", gbytes_s), token_bytes)
    if phase == "dispatch":
        return [
            Stage(
                routes.scale_out_legs,
                token_bytes,
                chunk=config.rdma_send,
                capacity=config.rdma_recv,
                via_nic=True,
                sender=ends,
            ),
            Stage(
                routes.scale_up_legs,
                token_bytes,
                chunk=config.nvl_send,
                capacity=config.nvl_recv,
                sender=forwarder,
                receiver=ends,
            ),
        ]
    # Each node has its own part of the NVLink ring, so that a slow one cannot block the others.
    part = config.nvl_recv * node_ranks // job.workload.ep
    return [
        Stage(routes.scale_up_legs.reversed(), token_bytes, chunk=config.nvl_send, capacity=part, sender=ends),
        Stage(
            routes.scale_out_legs.reversed(),
            token_bytes,
            chunk=config.rdma_send,
            capacity=config.rdma_recv,
            via_nic=True,
            sender=forwarder,
            receiver=ends,
            workers=forwarder_warps(job.workload.ep // node_ranks),
        ),
    ]

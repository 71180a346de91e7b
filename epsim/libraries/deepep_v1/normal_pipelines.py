"""The main kernels of normal mode, as pipelines of ring buffers with credits.

They follow `intranode.cu`, `internode.cu` and `pcie.cu`. A channel is two SMs. Within a node, one sends and the other
receives. Across nodes, one forwards, while the other both stages tokens for RDMA and receives forwarded tokens.
"""

from dataclasses import replace

from epsim.job.time_model_constants import Constant, per_phase
from epsim.job.workload.token_copies import TokenCopies
from epsim.libraries.deepep_v1 import normal_intranode_work as intranode
from epsim.libraries.deepep_v1.buffer_sizes import message_bytes
from epsim.libraries.deepep_v1.kernel_config import chunk_config, num_channels
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.transport import NicTransport
from epsim.libraries.shared.rail_routes import direct_routes, forwarded_routes
from epsim.libraries.shared.token_areas import TokenArea
from epsim.protocol import Buffer, Heads, Limit, Pipeline, Stage, Tails, Work

RDMA_SM_RATE = per_phase(
    "deepep-v1.internode.{}.sm_gbytes_s",
    "Rate at which one SM copies or sums tokens",
    "GB/s",
    (35, 25),
    (15, 80),
)
SM_RATE_MULTIPLE = Constant(
    "deepep-v1.internode.sm_rate_multiple",
    "Multiple of a Hopper SM's rate that an SM of another family reaches",
    "share",
    1,
    (0.2, 3),
    by_family=True,
    family_initials={"cdna": 0.6},
)


def build_pipeline(
    job: V1Job,
    phase: str,
    copies: TokenCopies,
    ranks_per_node: int,
    tails: Tails,
    heads: Heads | None,
    nics: NicTransport,
) -> Pipeline:
    """Returns the pipeline of one phase. It has two stages if tokens are forwarded, and one otherwise."""
    if 1 < ranks_per_node < job.workload.ep:
        routes, stages = forwarded_routes(job.routing, ranks_per_node), _internode_stages(job, phase, ranks_per_node)
    else:
        routes, stages = direct_routes(job.routing), [_direct_stage(job, phase, via_nic=ranks_per_node == 1)]
    stages = [nics.nic_stage(replace(stage, heads=heads), phase) if stage.via_nic else stage for stage in stages]
    output = TokenArea(Buffer(phase))  # The slots that peers write to are those of the rings.
    cargo = routes.dispatch_payload(output, copies) if phase == "dispatch" else routes.combine_payload(output, copies)
    return Pipeline(phase, stages, channels=num_channels(job), cargo=cargo, tails=tails)


def forwarder_warps(num_nodes: int) -> int:
    """Returns the number of forwarder warps that combine has per destination node."""
    return max(24 // num_nodes, 1)


def _direct_stage(job: V1Job, phase: str, *, via_nic: bool) -> Stage:
    """Returns the single stage of the intranode kernels, or with `via_nic` that of the PCIe path."""
    legs, config, token_bytes = (
        direct_routes(job.routing).scale_out_legs,
        chunk_config(job, phase),
        message_bytes(job, phase),
    )
    legs = legs if phase == "dispatch" else legs.reversed()
    if via_nic:
        # No measurement shows the SMs of the PCIe kernels as the limit, so they get the intranode kernels' rate.
        gbytes_s = num_channels(job) * job.constant(intranode.SM_RATE[phase])
        sender, receiver = (Work(Limit(name, gbytes_s), token_bytes) for name in ("SMs sending", "SMs receiving"))
    else:
        receiver_work = intranode.dispatch_receiver_work if phase == "dispatch" else intranode.combine_receiver_work
        sender, receiver = intranode.sender_work(job, phase, legs), receiver_work(job, legs)
    return Stage(
        legs,
        token_bytes,
        chunk=config.rdma_send if via_nic else config.nvl_send,
        capacity=config.rdma_recv if via_nic else config.nvl_recv,
        via_nic=via_nic,
        sender=sender,
        receiver=receiver,
    )


def _internode_stages(job: V1Job, phase: str, ranks_per_node: int) -> list[Stage]:
    """Returns the RDMA stage and the NVLink stage, in the order in which this phase's tokens pass through them."""
    routes = forwarded_routes(job.routing, ranks_per_node)
    config, token_bytes = chunk_config(job, phase), message_bytes(job, phase)
    gbytes_s = num_channels(job) * job.constant(RDMA_SM_RATE[phase])
    if job.topology.gpu.family != "hopper":
        gbytes_s *= job.constant(SM_RATE_MULTIPLE)
    endpoint = Work(Limit("SMs sending and receiving", gbytes_s), token_bytes)
    forwarder = Work(Limit("SMs forwarding", gbytes_s), token_bytes)
    if phase == "dispatch":
        return [
            Stage(
                routes.scale_out_legs,
                token_bytes,
                chunk=config.rdma_send,
                capacity=config.rdma_recv,
                via_nic=True,
                sender=endpoint,
            ),
            Stage(
                routes.scale_up_legs,
                token_bytes,
                chunk=config.nvl_send,
                capacity=config.nvl_recv,
                sender=forwarder,
                receiver=endpoint,
            ),
        ]
    # Each node has its own share of the NVLink ring buffer, so that a slow node cannot block the others.
    slots_per_node = config.nvl_recv * ranks_per_node // job.workload.ep
    return [
        Stage(
            routes.scale_up_legs.reversed(),
            token_bytes,
            chunk=config.nvl_send,
            capacity=slots_per_node,
            sender=endpoint,
        ),
        Stage(
            routes.scale_out_legs.reversed(),
            token_bytes,
            chunk=config.rdma_send,
            capacity=config.rdma_recv,
            via_nic=True,
            sender=forwarder,
            receiver=endpoint,
            workers=forwarder_warps(job.workload.ep // ranks_per_node),
        ),
    ]

"""The rules of a plain NCCL all-to-all. There are few, since NCCL itself runs nearly anywhere."""

from epsim.libraries.nccl.buffer_sizes import buffer_bytes
from epsim.libraries.nccl.options_and_features import NcclJob
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, gpu_rules, nvlink_rules, workload_rules

rules = Rules[NcclJob]("Communicator and calls", source="the caller, which gives every rank the same number of experts")

rules.add_shared(nvlink_rules.check_nccl_has_imex_channel)


@rules.add(
    "tcp-not-modelled",
    verbatim,
    "",
    fix="Give every rank an RDMA NIC on one network, or keep to GPUs with peer access.",
    source="a limit of epsim, not of NCCL",
)
def check_every_peer_is_reachable(job: NcclJob) -> str | None:
    """Every peer is mapped by P2P or reachable by RDMA."""
    mapped = connectivity.nccl_visible_groups(job, job.topology.peer_domain)
    if job.stack.env_flag("NCCL_IB_DISABLE") and (pair := connectivity.first_split_pair(mapped, job.workload.ep)):
        peer: int | None = pair[1]
    else:
        peer = connectivity.first_unreachable_rank(job, mapped)
    if peer is None:
        return None
    return (
        f"neither P2P nor RDMA joins ranks 0 and {peer}. NCCL would still run, in a way that epsim does not model: it"
        " would fall back to TCP or shared memory, which is far slower, or reach another rail over NVLink (PXN)"
    )


rules.add_shared(workload_rules.check_ep_divides_experts)
rules.add_shared(gpu_rules.make_memory_rule(buffer_bytes, lambda job: job.workload.tokens * job.workload.topk))

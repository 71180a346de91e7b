"""What a plain all-to-all needs. NCCL itself runs nearly anywhere."""

from epsim.libraries.nccl.buffers import buffer_bytes
from epsim.libraries.nccl.settings import NcclJob
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules, nvlink_domains

rules = Rules[NcclJob]("Communicator and calls", source="the caller, which gives every rank as many experts")

rules.adopt(common_rules.nccl_has_imex)


@rules.add(
    "tcp-not-modelled",
    verbatim,
    "",
    fix="Give every rank an RDMA NIC on one network, or keep to GPUs with peer access.",
    source="a limit of epsim, not of NCCL",
)
def _(job: NcclJob) -> str | None:
    """Every peer is mapped by P2P or reachable by RDMA."""
    mapped = nvlink_domains.as_nccl_sees(job, job.topology.peer_domain)
    if job.stack.switch("NCCL_IB_DISABLE") and (pair := nvlink_domains.first_split(mapped, job.workload.ep)):
        peer: int | None = pair[1]
    else:
        peer = nvlink_domains.first_off_network(job, mapped)
    if peer is None:
        return None
    return (
        f"neither P2P nor RDMA joins ranks 0 and {peer}. NCCL would still run, in a way that epsim does not model: it"
        " would fall back to TCP or shared memory, which is far slower, or reach another rail over NVLink (PXN)"
    )


rules.adopt(common_rules.experts_divide)
rules.adopt(common_rules.fits_gpu(buffer_bytes, lambda job: job.workload.tokens * job.workload.topk))

"""Checks in the PCIe path of the hybrid-ep branch, which sends everything through the NIC."""

from epsim.libraries.deepep_v1.config import num_channels, path
from epsim.libraries.deepep_v1.rules import internode
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rule import Rules
from epsim.libraries.shared.deepep_errors import device, host

_SOURCE = "DeepEP 94a9f8f, csrc/kernels/pcie.cu"
rules = Rules[V1Job]("Normal mode: the PCIe path", source=_SOURCE, applies=lambda job: path(job) == "pcie")

rules.adopt(internode.rdma_rings_fit, host, source=_SOURCE, inferred=True)
rules.adopt(internode.offsets_fit_int32, host, source=_SOURCE)


@rules.add("unsupported-ranks", host, 'false and "Unsupported ranks"', fix="Use 2, 4, 8 or 16 ranks.")
def _(job: V1Job) -> str | None:
    """`ep` is 2, 4, 8 or 16."""
    return None if job.workload.ep in (2, 4, 8, 16) else f"the PCIe path has no kernel for {job.workload.ep} ranks"


@rules.add("too-few-qps", device, "num_rc_per_pe >= num_channels", fix="Set num_qps_per_rank to half of num_sms.")
def _(job: V1Job) -> str | None:
    """There is a QP for each channel."""
    qps, channels = job.options.num_qps_per_rank, num_channels(job)
    return f"{qps} QPs for {channels} channels, which need one each" if qps < channels else None


@rules.add(
    "token-reaches-too-many-ranks",
    device,
    "num_topk_ranks <= kNumTopkRanks",
    fix="Limit each token's experts to 8 ranks (workload.groups and topk_groups).",
)
def _(job: V1Job) -> str | None:
    """No token goes to more than 8 ranks. This depends on the routing."""
    return internode.beyond_eight_peers(job, 1, "ranks")

"""The checks in normal mode's PCIe path, which is on DeepEP's hybrid-ep branch and sends everything through the NIC."""

from epsim.libraries.deepep_v1.kernel_config import kernel_path, num_channels
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.rules import normal_internode
from epsim.libraries.deepep_v1.rules.normal_arguments import add_dispatch_launch_rules
from epsim.libraries.rule import Rules
from epsim.libraries.shared.deepep_errors import device_assert, host_assert

_SOURCE = "DeepEP 94a9f8f, csrc/kernels/pcie.cu"
rules = Rules[V1Job]("Normal mode: the PCIe path", source=_SOURCE, applies=lambda job: kernel_path(job) == "pcie")


rules.add_shared(normal_internode.check_rdma_rings_fit_mapped_heap, source=_SOURCE)
rules.add_shared(normal_internode.check_rdma_rings_fit_buffer, source=_SOURCE, inferred=True)
rules.add_shared(normal_internode.check_offsets_fit_int32, host_assert, source=_SOURCE)


@rules.add("unsupported-ranks", host_assert, 'false and "Unsupported ranks"', fix="Use 2, 4, 8 or 16 ranks.")
def check_ep_is_2_4_8_or_16(job: V1Job) -> str | None:
    """`ep` is 2, 4, 8 or 16."""
    return None if job.workload.ep in (2, 4, 8, 16) else f"the PCIe path has no kernel for {job.workload.ep} ranks"


add_dispatch_launch_rules(rules)


@rules.add(
    "too-few-qps",
    device_assert,
    "ibgda_get_state()->num_rc_per_pe >= num_channels",
    fix="Set num_qps_per_rank to half of num_sms.",
)
def check_qps_cover_channels(job: V1Job) -> str | None:
    """There is at least one QP per channel, so `num_qps_per_rank` is at least half of `num_sms`."""
    qps, channels = job.options.num_qps_per_rank, num_channels(job)
    return f"{qps} QPs for {channels} channels, which need one each" if qps < channels else None


@rules.add(
    "token-reaches-too-many-ranks",
    device_assert,
    "num_topk_ranks <= kNumTopkRanks",
    fix="Limit each token's experts to 8 ranks (workload.groups and topk_groups).",
)
def check_token_reaches_at_most_8_ranks(job: V1Job) -> str | None:
    """No token goes to more than 8 ranks. This depends on the routing."""
    return normal_internode.too_many_peers_problem(job, 1, "ranks")

"""DeepEP's check that PCIe GPUs have NVLink, and the GPUs that it misses."""

from epsim.libraries.deepep_v1.kernel_config import kernel_path
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import nvlink_rules
from epsim.libraries.shared.deepep_errors import python_assert

rules = Rules[V1Job](
    "The check for NVLink, which the PCIe path skips",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
    applies=lambda job: kernel_path(job) != "pcie",
)

rules.add_shared(nvlink_rules.check_pcie_gpus_are_at_most_2, python_assert)
rules.add_shared(nvlink_rules.check_pcie_pair_is_bridged, python_assert)


@rules.add(
    "nvlink-check-skipped",
    verbatim,
    "",
    fix="Use nccl. On Hopper, you can instead send through the NIC by setting allow_nvlink_for_normal_mode or"
    " allow_nvlink_for_low_latency_mode to false.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py; issues 7 and 307",
    severity="warning",
)
def check_peers_have_nvlink(job: V1Job) -> str | None:
    """Ranks of a host that write to each other's memory have NVLink.

    DeepEP checks only GPUs with `PCIE` in the name.
    """
    name = job.topology.gpu.name
    by_nic = kernel_path(job) == "low_latency" and not job.options.allow_nvlink_for_low_latency_mode
    if job.topology.has_full_nvlink or "PCIE" in name or by_nic:
        return None
    return (
        f'DeepEP does not notice that NVLink is missing, since "{name}" has no "PCIE" in it. Its kernels count on'
        " NVLink's ordering and atomics, which PCIe peers may lack"
    )

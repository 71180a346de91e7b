"""Rules about NVLink bridges, NVLink domains and IMEX channels that several libraries share."""

from collections.abc import Callable

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.job import AnyJob
from epsim.libraries.rule import JobT, Rule, Rules, join_numbers, shared_rules, verbatim
from epsim.libraries.shared import connectivity

_shared = shared_rules()


@_shared.add(
    "pcie-gpu-limit",
    verbatim,
    "PCIe GPUs only have pairwise NVLink connections",
    fix="Use two ranks on a bridged pair, or nccl.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
)
def check_pcie_gpus_are_at_most_2(job: AnyJob) -> str | None:
    """`ep` is at most 2 if the GPU's name has `PCIE` in it."""
    name, ep = job.topology.gpu.name, job.workload.ep
    return f"{ep} ranks on the {name}, whose NVLink bridges join only pairs" if "PCIE" in name and ep > 2 else None


@_shared.add(
    "pcie-pair-without-nvlink",
    verbatim,
    "GPU 0 and GPU 1 are not connected via NVLink",
    fix="Choose two GPUs that a bridge joins, or use nccl.",
    source="DeepEP dd758ca, deep_ep/utils/envs.py",
)
def check_pcie_pair_is_bridged(job: AnyJob) -> str | None:
    """If `ep` is 2 and the GPU's name has `PCIE` in it, an NVLink bridge joins the two GPUs."""
    topology = job.topology
    unbridged = "PCIE" in topology.gpu.name and job.workload.ep == 2 and np.ptp(topology.nvlink_domain)
    return f"no NVLink bridge joins the two {topology.gpu.name}" if unbridged else None


IMEX_FIX = "Create an IMEX channel (/dev/nvidia-caps-imex-channels/channel0) and pass it into the container"


@_shared.add(
    "mnnvl-without-imex",
    verbatim,
    "is available but not working on this system",
    fix=f"{IMEX_FIX}, or set NCCL_MNNVL_ENABLE=0 to cross hosts by RDMA.",
    source="NCCL 2.30.7, src/mnnvl.cc",
)
def check_nccl_has_imex_channel(job: AnyJob) -> str | None:
    """There is an IMEX channel where NVLink spans hosts, unless `NCCL_MNNVL_ENABLE=0`."""
    return missing_imex_problem(job) if job.stack.env_flag("NCCL_MNNVL_ENABLE", default=True) else None


def missing_imex_problem(job: AnyJob) -> str | None:
    """Returns a message if NVLink spans hosts and the process has no IMEX channel to use it."""
    missing = job.topology.nvlink_spans_nodes and not job.topology.hosts.imex_channel
    return "NVLink between hosts needs fabric handles, and this process has no IMEX channel" if missing else None


def fabric_handle_problem(job: AnyJob) -> str | None:
    """Returns why `cuMemCreate` refuses a fabric handle, or None if it does not."""
    if job.topology.hosts.imex_channel:
        return None
    return (
        f"the {job.topology.gpu.name} may report fabric handles as supported, but using one also takes an IMEX"
        " channel, and this process has none"
    )


def make_equal_domains_rule(get_domains: Callable[[JobT], Ints]) -> Rule[JobT]:
    """Returns the rule that all NVLink domains are the same size. `get_domains` gives each rank's domain id."""

    @Rules[JobT]("", source="").add(
        "unequal-domains", verbatim, "", fix="Choose an ep that fits in one NVLink domain, or fills each that it uses."
    )
    def check_domains_have_equal_size(job: JobT) -> str | None:
        """Every NVLink domain holds the same number of consecutive ranks."""
        sizes = set(connectivity.group_sizes(get_domains(job)))
        return f"the ranks make NVLink domains of {join_numbers(sorted(sizes), 'and')}" if len(sizes) > 1 else None

    return check_domains_have_equal_size

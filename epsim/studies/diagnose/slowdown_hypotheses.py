"""The usual causes of a slow benchmark, each as changes to its scenario that can be simulated."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from epsim.job.job import AnyJob

_ECMP_SEEDS = range(4)


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    """One possible cause of slowness, in several strengths."""

    id: str
    variants: dict[str, dict[str, Any]]
    """Maps the description of each variant to the scenario keys that simulate it."""
    check: str
    fix: str
    is_stated_by_log: bool = False
    """Whether the log states it. The others are then simulated on top of it, and must fit better by more than noise."""
    is_sized_from_log: bool = False
    """Whether its strength was taken from the log's times. Matching a single time is then no evidence for it."""


def slowdown_hypotheses(
    job: AnyJob, *, delay_us: float, reduced_sms: int | None, is_gpu_assumed: bool
) -> Iterator[Hypothesis]:
    """Yields the hypotheses that apply to the job. The more common ones come first, which settles ties.

    `delay_us` is how late one rank would have to be to explain the times. `reduced_sms` is the number of SMs that the
    benchmark used, if that is fewer than usual.
    """
    topology = job.topology
    if reduced_sms:
        yield Hypothesis(
            id="too-few-sms",
            is_stated_by_log=True,
            variants={f"it ran on {reduced_sms} SMs, which cannot move the data as fast as the links": {}},
            check="Run it again with more SMs. The bandwidth should rise in proportion.",
            fix="Raise num_sms, unless the SMs are needed for overlapped compute.",
        )
    if topology.nvlink_domain_size < topology.num_ranks and any(topology.nics):
        yield from (_shared_nic(job), _lower_link_rate(job), _ecmp_collisions(job))
    elif topology.has_full_nvlink and topology.num_ranks > 1 and not topology.gpu.mesh_links:
        yield _slow_nvlink(job)
    if delay_us > 0:
        yield Hypothesis(
            id="late-rank",
            is_sized_from_log=True,
            variants={
                f"one rank starts its dispatch about {delay_us:,.0f} us late, and the others wait for it": {
                    "fault": [{"kind": "delay_rank", "rank": 0, "time_us": delay_us}]
                }
            },
            check="The late rank has the shortest dispatch or notify time, since it waits for no other rank.",
            fix="Find what delays that rank's launch: CPU affinity, a throttled GPU, or uneven work before the call.",
        )
    if is_gpu_assumed and topology.gpu.sm_version == 90:
        yield Hypothesis(
            id="other-gpu",
            variants={
                f"the GPUs are {gpu.upper()}, and not as assumed": {"cluster.gpu": gpu} for gpu in ("h800", "h20")
            },
            check="`nvidia-smi -L` names the GPU.",
            fix="Give --topology, or --set cluster.gpu.",
        )


def fallback_hypotheses(job: AnyJob) -> Iterator[Hypothesis]:
    """Yields the slower paths that NCCL takes without an error. An expert-parallel library would not start instead."""
    topology = job.topology
    if topology.nvlink_domain_size < topology.num_ranks and topology.network.rdma and any(topology.nics):
        yield Hypothesis(
            id="tcp-fallback",
            variants={
                "NCCL sends over TCP on the fast NICs": {"cluster.network": "tcp"},
                "NCCL sends over TCP on the host's Ethernet port": {"cluster.nics_per_node": 0},
            },
            check="With NCCL_DEBUG=INFO, NCCL prints `Using network Socket`.",
            fix="Give the job /dev/infiniband and rdma-core, or the network's NCCL plugin, and unset NCCL_IB_DISABLE.",
        )
        yield Hypothesis(
            id="no-gpudirect-rdma",
            variants={"the NICs' traffic is staged in host memory": {"cluster.gpudirect_rdma": False}},
            check="With NCCL_DEBUG=INFO, the lines `via NET/` do not end in `GDRDMA`.",
            fix="Load nvidia_peermem, or enable DMA-BUF.",
        )
    elif topology.has_full_nvlink:
        yield Hypothesis(
            id="no-peer-access",
            variants={"the GPUs exchange data through host memory": {"stack.env.NCCL_P2P_DISABLE": "1"}},
            check="With NCCL_DEBUG=INFO, the channels are `via SHM` and not `via P2P`.",
            fix="Unset NCCL_P2P_DISABLE, and let each process see all of its node's GPUs.",
        )


def _slow_nvlink(job: AnyJob) -> Hypothesis:
    links = [f"{job.topology.gpus[0]} NVLink {direction}" for direction in ("in", "out")]
    return Hypothesis(
        id="slow-nvlink",
        variants={
            f"a GPU's NVLink has 1/{factor:g} of its rate": {
                "fault": [{"kind": "slow_link", "link": link, "factor": factor} for link in links]
            }
            for factor in (1.5, 2, 3, 4, 8)
        },
        check="`nvidia-smi nvlink -s` lists an inactive link, or nvbandwidth is low for one GPU.",
        fix="Reset that GPU or restart the fabric manager; if the links stay down, replace the board.",
    )


def _num_nics_in_use(job: AnyJob) -> int:
    """A rank that stripes its traffic over several NICs has them as one device of the graph."""
    return sum(job.topology.graph.nodes[nic].get("count", 1) for nic in set(job.topology.nics) if nic)


def _shared_nic(job: AnyJob) -> Hypothesis:
    nics_per_node = _num_nics_in_use(job) // job.topology.num_nodes
    counts = [count for divisor in (2, 4, 8) if (count := nics_per_node // divisor)]
    return Hypothesis(
        id="shared-nic",
        variants={
            f"a node's GPUs share {count} of its {nics_per_node} NICs": {"cluster.nics_per_node": count}
            for count in counts
        },
        check="During a run, port_xmit_data under /sys/class/infiniband grows on only some NICs.",
        fix="Make every NIC visible to the library, and have each process use the one nearest to its GPU.",
    )


def _lower_link_rate(job: AnyJob) -> Hypothesis:
    topology = job.topology
    gbit = topology.gbit_per_gpu * topology.num_ranks / _num_nics_in_use(job)
    all_links = {
        f"the links carry {gbit / factor:g} Gb/s, and not {gbit:g}": {"cluster.nic_gbit": gbit / factor}
        for factor in (2, 4, 8, 16)
    }
    one_link = {
        f"one NIC's link carries {gbit / factor:g} Gb/s, and not {gbit:g}": {
            "fault": [{"kind": "slow_link", "link": next(filter(None, topology.nics)), "factor": factor}]
        }
        for factor in (2, 4)
    }
    return Hypothesis(
        id="lower-link-rate",
        variants=all_links | one_link,
        check="`ibstat` shows each port's rate, and `lspci -vv` shows a narrowed PCIe link. ib_write_bw is slow too.",
        fix="Reseat or replace the cable, or set the port's speed; with bonded ports, check that both are up.",
    )


def _ecmp_collisions(job: AnyJob) -> Hypothesis:
    # Traffic that stays under one leaf is never hashed, and a scenario seldom says how its nodes are cabled.
    cablings: dict[str, dict[str, Any]] = {"": {}}
    if not job.stated.cluster.nodes_per_leaf and job.topology.num_nodes >= 4:
        cablings[", two leaves per rail"] = {"cluster.nodes_per_leaf": job.topology.num_nodes // 2}
    return Hypothesis(
        id="ecmp-collisions",
        variants={
            f"ECMP hashes several flows onto one uplink (seed {seed}{cabling})": keys
            | {"cluster.network_routing": "ecmp", "cluster.ecmp_seed": seed}
            for cabling, keys in cablings.items()
            for seed in _ECMP_SEEDS
        },
        check="The time changes from run to run, while ib_write_bw between any one pair is at full rate.",
        fix="Use adaptive or static routing, or vary the QPs' UDP source ports.",
    )

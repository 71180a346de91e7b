"""The usual reasons for a slow benchmark, each as changes to the scenario that can be simulated."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from epsim.job.job import AnyJob

_ECMP_SEEDS = range(4)


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    id: str
    variants: dict[str, dict[str, Any]]
    """What each would mean, and its settings."""
    check: str
    fix: str
    is_logged: bool = False
    """The log states it, so the others are simulated on top of it, and must fit better by more than noise."""
    is_tuned: bool = False
    """Its size was taken from the log, so it fits one figure for nothing."""


def hypotheses(job: AnyJob, *, excess_us: float, fewer_sms: int | None, is_assumed: bool) -> Iterator[Hypothesis]:
    """The commoner first, which settles ties. `excess_us` is the most by which a call is slow."""
    topology = job.topology
    if fewer_sms:
        yield Hypothesis(
            id="too-few-sms",
            is_logged=True,
            variants={f"it ran on {fewer_sms} SMs, which cannot move the data as fast as the links": {}},
            check="Run it again with more SMs; the bandwidth rises in proportion.",
            fix="Raise num_sms, unless the SMs are wanted for overlapped compute.",
        )
    if topology.nvlink_domain_size < topology.num_ranks and any(topology.nics):
        yield from _on_the_network(job)
    elif topology.has_full_nvlink and topology.num_ranks > 1:
        yield Hypothesis(
            id="slow-nvlink",
            variants={
                f"a GPU's NVLink has 1/{factor:g} of its rate": {
                    "fault": [
                        {"kind": "slow_link", "link": f"{topology.gpus[0]} NVLink {way}", "factor": factor}
                        for way in ("in", "out")
                    ]
                }
                for factor in (1.5, 2, 3, 4, 8)
            },
            check="`nvidia-smi nvlink -s` lists an inactive link, or nvbandwidth is low for one GPU.",
            fix="Reset that GPU or restart the fabric manager; if the links stay down, replace the board.",
        )
    if excess_us > 0:
        yield Hypothesis(
            id="late-rank",
            is_tuned=True,
            variants={
                f"one rank starts its dispatch about {excess_us:,.0f} us late, and the others wait for it": {
                    "fault": [{"kind": "delay_rank", "rank": 0, "time_us": excess_us}]
                }
            },
            check="The late rank has the shortest dispatch or notify time, since it waits for nobody.",
            fix="Find what delays that rank's launch: CPU affinity, a throttled GPU, or uneven work before the call.",
        )
    if is_assumed and topology.gpu.sm_version == 90:
        yield Hypothesis(
            id="other-gpu",
            variants={
                f"the GPUs are {gpu.upper()}, and not as assumed": {"cluster.gpu": gpu} for gpu in ("h800", "h20")
            },
            check="`nvidia-smi -L` names the GPU.",
            fix="Give --topology, or --set cluster.gpu.",
        )


def _on_the_network(job: AnyJob) -> Iterator[Hypothesis]:
    topology = job.topology
    nics = len(set(topology.nics)) // topology.num_nodes
    gbit = topology.gbit_per_gpu * topology.num_ranks / len(set(topology.nics))
    counts = [count for count in (nics // 2, nics // 4, nics // 8) if count]
    yield Hypothesis(
        id="shared-nic",
        variants={
            f"a node's GPUs share {count} of its {nics} NICs": {"cluster.nics_per_node": count} for count in counts
        },
        check="During a run, port_xmit_data under /sys/class/infiniband grows on only some NICs.",
        fix="Give each process its own NVSHMEM_HCA_LIST, and unset NVSHMEM_ENABLE_NIC_PE_MAPPING.",
    )
    every = {
        f"the links carry {gbit / f:g} Gb/s, and not {gbit:g}": {"cluster.nic_gbit": gbit / f} for f in (2, 4, 8, 16)
    }
    one = {
        f"one NIC's link carries {gbit / f:g} Gb/s, and not {gbit:g}": {
            "fault": [{"kind": "slow_link", "link": next(filter(None, topology.nics)), "factor": f}]
        }
        for f in (2, 4)
    }
    yield Hypothesis(
        id="lower-link-rate",
        variants=every | one,
        check="`ibstat` shows each port's rate, and `lspci -vv` a narrowed PCIe link; ib_write_bw is as slow.",
        fix="Reseat or replace the cable, or set the port's speed; with bonded ports, check that both are up.",
    )
    # Traffic that stays under one leaf is never hashed, and a scenario seldom says how its nodes are cabled.
    leaves: list[dict[str, Any]] = [{}]
    if not job.stated.cluster.nodes_per_leaf and topology.num_nodes >= 4:
        leaves.append({"cluster.nodes_per_leaf": topology.num_nodes // 2})
    yield Hypothesis(
        id="ecmp-collisions",
        variants={
            f"ECMP hashes several flows onto one uplink (seed {seed}{', two leaves a rail' * bool(leaf)})": leaf
            | {"cluster.network_routing": "ecmp", "cluster.ecmp_seed": seed}
            for leaf in leaves
            for seed in _ECMP_SEEDS
        },
        check="The figure changes from run to run, while ib_write_bw between any one pair is at full rate.",
        fix="Use adaptive or static routing, or vary the QPs' UDP source ports.",
    )

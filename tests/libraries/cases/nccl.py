"""What the tests that hold for every library need to know about nccl."""

from tests.libraries.rule_boundaries import EXPERTS_DIVIDE, NEEDS_IMEX, OWN_GPUS, PROVIDER_IS_KNOWN, boundary, cluster
from tests.libraries.small_jobs import PAIRED_CALLS
from tests.libraries.token_counts import ProgramCase, per_selection


def through_pxn(job, phase):
    """A token for another node first goes over NVLink to the GPU on its receiver's rail."""
    for source, target, by_nic in per_selection(job, phase):
        relay = source // 8 * 8 + target % 8 if by_nic else source
        yield source, relay, False
        yield relay, target, by_nic


def _case(formula=per_selection, hops=1, **keys):
    # A message of up to 16 KiB is doubled by the LL protocol's flags, and a rank sends or relays `ep` of them per hop.
    return ProgramCase({"mode": "normal", **keys}, formula, extra_call_bytes=lambda shape: hops * shape.ep * 2**14)


PROGRAMS = {
    "nccl": _case(env={"NCCL_PXN_DISABLE": "1"}),
    "nccl-pxn": _case(through_pxn, hops=2),
    "nccl-efa": _case(through_pxn, hops=2, topology="aws-p5en"),
    "nccl-shared-memory": _case(topology="l40s-pcie"),
    "nccl-tcp": _case(topology="h100-no-nic"),
    "nccl-amd": _case(topology="mi300x-roce"),
}

# A proxy rings every doorbell, so two nodes add no mutant. `test_nccl.py` explores them.
SMALL_JOBS = {
    "nccl": PAIRED_CALLS | {"ep": 4, "tokens": 8},
    "nccl-cached": {"calls": ["dispatch"] * 2, "ep": 4, "tokens": 8, "cached_handle": True},
}

EQUIVALENT = {
    ("nccl",): {
        "dispatch: barrier all_to_all #1": "the last call's second barrier followed every read of the counts",
        "dispatch: barrier all_to_all #2": "the count exchange before it follows every read of the last call",
    },
    ("nccl-cached",): {},
}

UNCONNECTED_RAILS = cluster(nodes=2, without=["spine"])
TRANSPORT_BOUNDARIES = [
    NEEDS_IMEX,
    boundary("mnnvl-without-imex", "NCCL_MNNVL_ENABLE", 0, 2, topology="nvl72", imex_channel=False),
    boundary("mnnvl-without-imex", "NCCL_P2P_DISABLE", 1, 0, topology="nvl72", imex_channel=False),
    boundary("tcp-fallback", "ep", 8, 16, nics_per_node=0),
    boundary("tcp-fallback", "NCCL_NET", "IB", "Socket", ep=16),
    boundary("tcp-fallback", "topology", "aws-p5en", "h100-ib", ep=16, NCCL_IB_DISABLE=1),
    boundary("tcp-not-modelled", "ep", 8, 16, NCCL_IB_DISABLE=1),
    boundary("shared-memory-fallback", "ep", 4, 8, topology="l20-pcie", nics_per_node=0),
    boundary("shared-memory-fallback", "NCCL_P2P_LEVEL", "PHB", "PXB", topology="l40s-pcie", ep=4),
    boundary("shared-memory-fallback", "NCCL_P2P_DISABLE", 0, 1),
    boundary("shared-memory-fallback", "sees_pcie_switches", True, False, topology="l20-pcie", ep=4),
    boundary(
        "shared-memory-fallback",
        "p2p_between_two_gpus",
        True,
        False,
        topology="l20-pcie",
        gpus_per_node=2,
        ep=2,
        nics_per_node=0,
    ),
    boundary("network-within-node", "NCCL_SHM_DISABLE", 0, 1, topology="l40s-pcie"),
    boundary("network-within-node", "NCCL_NET_DISABLE_INTRA", 1, 0, topology="l20-pcie"),
    boundary("network-within-node", "nic_gbit", 100, 200, topology="l20-pcie"),
    boundary("staged-through-host", "ep", 8, 16, gpudirect_rdma=False),
    boundary("staged-through-host", "NCCL_NET_GDR_LEVEL", "PIX", "LOC", ep=16),
    boundary("staged-through-host", "NCCL_NET_GDR_LEVEL", "PHB", "PXB", ep=16, sees_pcie_switches=False),
    boundary("staged-through-host", "NCCL_NET_GDR_LEVEL", "SYS", "PHB", ep=16, nics_per_node=1),
    boundary("tcp-fallback", "rdma_core_provider", "60.0", "39.0", rdma_core="60.0", ep=16),
    PROVIDER_IS_KNOWN,
    *OWN_GPUS,
]
_GRACE_OVER_NICS = {"topology": "nvl72", "NCCL_MNNVL_ENABLE": 0}
KNOWN_BUG_BOUNDARIES = [
    boundary("proxy-hang-at-scale", "torch", "2.11.0", "2.10.0", ep=64),
    boundary("proxy-hang-at-scale", "ep", 56, 64, nccl="2.28.7"),
    boundary("proxy-hang-on-arm", "nccl", "2.28.7", "2.28.9", **_GRACE_OVER_NICS),
    boundary("proxy-hang-on-arm", "version", "2.29.3", "2.29.2", **_GRACE_OVER_NICS),
    boundary("proxy-hang-on-arm", "topology", "b200-ib", "nvl72", ep=16, nccl="2.29.2", NCCL_MNNVL_ENABLE=0),
    boundary(
        "hang-without-gpudirect",
        "nccl",
        "2.29.2",
        "2.28.9",
        topology="gb300-nvl72",
        gpudirect_rdma=False,
        NCCL_MNNVL_ENABLE=0,
    ),
]

BOUNDARIES = {
    ("Transports",): TRANSPORT_BOUNDARIES,
    ("Calls",): [
        boundary("no-route-to-peer", "NCCL_PXN_DISABLE", 0, 1, topology=UNCONNECTED_RAILS, ep=16),
        EXPERTS_DIVIDE,
        # A token takes 25 rows of 14336 bytes: its own, and 8 each as sent, received and sorted.
        boundary("out-of-gpu-memory", "tokens", 239674, 239675),
    ],
    ("Known bugs",): [
        *KNOWN_BUG_BOUNDARIES,
        boundary("wide-all-to-all-hang", "ep", 80, 81, topology="nvl72", nccl="2.26.2"),
        boundary("wide-all-to-all-hang", "nccl", "2.26.5", "2.26.3", topology="nvl72", ep=128),
    ],
}

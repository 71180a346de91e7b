"""The support matrix agrees with full simulations, and with what each preset's hardware allows."""

import pytest

from epsim import libraries
from epsim.report.support_matrix import RUNS, build_support_matrix
from tests.helpers import fatal, run

PRESETS = ("h100-ib", "nvl72", "a100-ib", "l20-pcie", "h100-no-nic", "aws-p5", "mi355x-roce")
"""One preset of each kind of hardware."""
NO_SM90 = dict.fromkeys(("a100-ib", "l20-pcie"), ("needs-sm90",) * 2)
NVIDIA_ONLY = {"mi355x-roce": ("wrong-vendor",) * 2}
V1 = NVIDIA_ONLY | {"h100-no-nic": (RUNS, "peer-needs-rdma"), "aws-p5": (RUNS, "nic-lacks-ibgda")}
GIN = NVIDIA_ONLY | NO_SM90 | {"h100-no-nic": (RUNS, "gin-unavailable")}
ONE_DOMAIN = "needs-one-nvlink-domain"

# By library, or by library and mode, these are the answers at EP8 and EP16 wherever one of them is not "runs".
FAILURES = {
    ("deepep-v1", "normal"): V1
    | {"a100-ib": (RUNS, "caller-refuses-internode"), "l20-pcie": ("peer-atomic-lost", "caller-refuses-internode")},
    ("deepep-v1", "low_latency"): V1 | dict.fromkeys(NO_SM90, ("needs-nvshmem",) * 2),
    "deepep-v2": GIN,
    ("deepep-v2", "engram"): GIN | {"h100-no-nic": ("gin-unavailable",) * 2},
    "hybrid-ep": V1 | NO_SM90 | {"aws-p5": (RUNS, "needs-connectx")},
    "mori": dict.fromkeys(PRESETS[:-1], ("wrong-vendor",) * 2),
    "nccl": {},
    "nccl-agrs": {},
    "nccl-ep": GIN,
    "pplx": NVIDIA_ONLY | NO_SM90 | {"h100-no-nic": ("no-rdma-nic",) * 2},
    "trtllm": NVIDIA_ONLY
    | dict.fromkeys(("h100-ib", "a100-ib", "h100-no-nic", "aws-p5"), (RUNS, ONE_DOMAIN))
    | {"l20-pcie": (ONE_DOMAIN,) * 2},
    ("uccl-ep", "low_latency"): {"h100-no-nic": (RUNS, "peer-needs-rdma")},
    ("uccl-ep", "normal"): {
        "h100-no-nic": (RUNS, "peer-needs-rdma"),
        "nvl72": ("ipc-handle-across-hosts",) * 2,
        "l20-pcie": ("peer-atomic-lost",) * 2,
    },
}


@pytest.mark.parametrize("library", libraries.names())
def test_defaults_fail_only_for_what_the_hardware_cannot_do(library):
    for mode, by_topology in build_support_matrix(libraries.find(library), PRESETS).items():
        failures = FAILURES[library, mode] if (library, mode) in FAILURES else FAILURES[library]
        for topology, by_ep in by_topology.items():
            results = (run(library=library, mode=mode, topology=topology, ep=ep, tokens=1) for ep in by_ep)
            simulated = tuple([*fatal(result), RUNS][0] for result in results)
            assert tuple(by_ep.values()) == simulated == failures.get(topology, (RUNS, RUNS)), (mode, topology)

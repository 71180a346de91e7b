"""The support matrix agrees with full simulations, and with what each preset's hardware allows."""

import pytest

from epsim import libraries
from epsim.report.support_matrix import build_support_matrix
from tests.helpers import fatal, run

V2_AND_HYBRID_EP = ("deepep-v2", "hybrid-ep")


def expected_answer(library, mode, topology, ep):
    """Returns "runs", or the finding with which the hardware rules out a job that has default settings."""
    if library == "trtllm":
        in_one_domain = topology == "nvl72" or (ep == 8 and topology != "l20-pcie")
        return "runs" if in_one_domain else "needs-one-nvlink-domain"
    if topology in ("a100-ib", "l20-pcie") and library != "nccl":
        if library in V2_AND_HYBRID_EP:
            return "needs-sm90"
        if mode == "low_latency":
            return "needs-nvshmem"
        return "caller-refuses-internode" if ep > 8 else "peer-atomic-lost" if topology == "l20-pcie" else "runs"
    if topology == "h100-no-nic" and (ep > 8 or mode == "engram"):
        return {"deepep-v2": "gin-unavailable", "nccl": "tcp-not-modelled"}.get(library, "peer-needs-rdma")
    return "runs"


@pytest.mark.parametrize("library", libraries.names())
def test_defaults_fail_only_for_what_the_hardware_cannot_do(library):
    for mode, by_topology in build_support_matrix(libraries.find(library)).items():
        for topology, by_ep in by_topology.items():
            for ep, in_matrix in by_ep.items():
                simulated = [*fatal(run(library=library, mode=mode, topology=topology, ep=ep, tokens=1)), "runs"][0]
                assert in_matrix == simulated == expected_answer(library, mode, topology, ep), (mode, topology, ep)

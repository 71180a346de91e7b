"""The settings of pplx-garden that no measurement covers."""

from collections.abc import Iterator

from epsim.libraries.pplx.defaults import largest_node_size
from epsim.libraries.pplx.nic_sharing import nics_in_use, uses_libfabric
from epsim.libraries.pplx.options_and_features import BENCHMARK_PRIVATE_TOKENS, PplxJob


def why_extrapolated(job: PplxJob) -> Iterator[str]:
    options, topology = job.options, job.topology
    if options.max_private_tokens != BENCHMARK_PRIVATE_TOKENS:
        yield f"pplx was measured only by its benchmark, whose max_private_tokens is {BENCHMARK_PRIVATE_TOKENS}"
    if options.node_size != largest_node_size(job) or options.node_size < min(8, job.workload.ep):
        yield f"pplx was measured only with groups of 8 ranks on NVLink, and node_size is {options.node_size}"
    if not uses_libfabric(job) and (nics_in_use(job) > 1 or not topology.network.mlx5_queues):
        yield "apart from EFA, pplx was measured only with one ConnectX NIC per GPU"

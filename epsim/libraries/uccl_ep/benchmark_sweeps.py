"""The chunk sizes with which UCCL-EP's benchmarks report their times."""

from epsim.libraries.benchmark_format import BenchmarkFormat
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.deepep_v1.normal_intranode_work import tuned_chunk_options


def _tuned_options(mode: str, ep: int, tokens: int, num_sms: int) -> dict[str, object]:
    """Returns an estimate of the best of a sweep. `test_internode.py` sweeps the chunks in RDMA rings of 512 tokens."""
    if mode != "normal" or ep <= RANKS_PER_NODE:
        return tuned_chunk_options(mode, ep, tokens, num_sms)
    return {"num_max_rdma_chunked_recv_tokens": 512, "num_max_rdma_chunked_send_tokens": 12}


# The scripts print the same lines as DeepEP V1's, and a log of them is read as V1's.
BENCHMARK_FORMAT = BenchmarkFormat(keywords=(), results={}, result_start="", tuned_options=_tuned_options)

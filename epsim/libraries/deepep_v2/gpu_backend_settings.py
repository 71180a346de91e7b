"""How epsim's kernels run in the place of DeepEP V2 on a GPU."""

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.deepep_v2 import engram_fetch
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.gpu_backend_settings import FetchPattern, GpuBackendSettings, Startup
from epsim.libraries.shared import nccl_gin


def _why_unsupported(job: V2Job) -> str | None:
    if job.features.ring_last_sequence_number:
        return "only the simulator follows ring_last_sequence_number, a fix that was not merged"
    return None


def _fetch_pattern(job: V2Job, orders_rdma_writes: bool) -> FetchPattern:
    peers = engram_fetch.peers_by_request(job)
    return FetchPattern(
        peers=peers,
        num_contexts=min(engram_fetch.num_contexts(job), ceil_div(peers.shape[1], engram_fetch.WARPS_PER_BLOCK)),
        gets_per_doorbell=engram_fetch.GETS_PER_DOORBELL,
        gets_per_block=engram_fetch.WARPS_PER_BLOCK,
        ring_last_get=job.features.ring_last_get,
        use_mcst=nccl_gin.use_mcst(job, orders_rdma_writes=orders_rdma_writes),
        nic_handler=job.stack.env_int("NCCL_GIN_GDAKI_NIC_HANDLER", default=0),
        doorbell_fix=engram_fetch.FIXES["doorbell-not-rung"],
    )


GPU_BACKEND_SETTINGS = GpuBackendSettings(
    startup=lambda job: Startup(nvshmem=None, fabric_handle="tried"),
    why_unsupported=_why_unsupported,
    fetch_pattern=_fetch_pattern,
)

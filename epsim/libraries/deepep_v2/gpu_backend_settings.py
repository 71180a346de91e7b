"""How DeepEP V2's own Engram kernels run on a GPU, and how epsim's kernels run in the place of DeepEP V2."""

from epsim.libraries.deepep_v2 import engram_batches, engram_fetch
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.gpu_backend_settings import FetchPattern, GpuBackendSettings, Startup
from epsim.libraries.installed_fetch import HeaderWheel, InstalledFetch
from epsim.libraries.shared import nccl_gin

_WHEEL_2_1 = HeaderWheel(
    name="deepep",
    title="DeepEP",
    version="2.1.0",
    requirement="sgl-deep-ep==0.1.2.post1",
    python_version="3.12",
    platform="manylinux_2_28_x86_64",
    packages=("deep_ep",),
    header="deep_ep/impls/engram_fetch.cuh",
)
_WHEEL_2_5 = HeaderWheel(
    name="deepep",
    title="DeepEP",
    version="2.5.0",
    requirement="sgl-deep-ep-v25==0.1.0rc0",
    python_version="3.12",
    platform="manylinux_2_28_x86_64",
    packages=("deep_ep_v25", "deep_ep"),
    header="deep_ep/impls/engram/engram_fetch.cuh",
)


def _why_unsupported(job: V2Job) -> str | None:
    if job.features.ring_last_sequence_number:
        return "only the simulator follows ring_last_sequence_number, a fix that was not merged"
    return None


def _fetch_pattern(job: V2Job, orders_rdma_writes: bool) -> FetchPattern:
    batches = "it does not post in batches, as ring_last_batch does" if job.features.ring_last_batch else None
    return FetchPattern(
        peers=engram_fetch.peers_by_request(job).astype(int),
        ranks_per_peer=engram_fetch.ranks_per_peer(job),
        num_contexts=engram_fetch.num_active_contexts(job),
        qp_depth=engram_fetch.qp_depth(job),
        gets_per_doorbell=engram_fetch.GETS_PER_DOORBELL,
        gets_per_block=engram_fetch.WARPS_PER_BLOCK,
        ring_last_get=job.features.ring_last_get,
        why_unsupported=batches,
        installed=_installed_fetch(job),
        use_mcst=nccl_gin.use_mcst(job, orders_rdma_writes=orders_rdma_writes),
        nic_handler=job.stack.env_int("NCCL_GIN_GDAKI_NIC_HANDLER", default=0),
        doorbell_fix=engram_fetch.FIXES["doorbell-not-rung"],
    )


def _installed_fetch(job: V2Job) -> InstalledFetch:
    shape, ranks_per_peer = job.workload, engram_fetch.ranks_per_peer(job)
    is_2_5 = str(job.stack.version) == _WHEEL_2_5.version
    macros = {
        "NUM_QPS": engram_fetch.num_contexts(job),
        "ENTRY_BYTES": shape.hidden_bytes,
        "ENTRIES_PER_TOKEN": shape.entries_per_token,
        "NUM_PEERS": shape.ep // ranks_per_peer,
        "RANKS_PER_PEER": ranks_per_peer,
    }
    if is_2_5:
        macros |= {
            "NUM_SMS": job.topology.num_sms,
            "POSTING_WARPS_PER_SM": engram_batches.posting_warps_per_sm(job),
            "MAX_TOKENS": shape.max_tokens,
            "FLUSH_DEPTH": engram_batches.flush_depth(job),
        }
    else:
        macros["HYBRID_MODE"] = int(job.options.allow_hybrid_mode)
    built_in = {"ring_last_get": False, "ring_last_batch": is_2_5}
    differences = (
        f"they {'have' if is_built_in else 'lack'} features.{name}, and the scenario sets it to "
        f"{str(not is_built_in).lower()}"
        for name, is_built_in in built_in.items()
        if getattr(job.features, name) != is_built_in
    )
    return InstalledFetch(
        wheel=_WHEEL_2_5 if is_2_5 else _WHEEL_2_1,
        source="deepep_2_5.cu" if is_2_5 else "deepep_2_1.cu",
        macros=macros,
        # In 2.1, each other warp of the block can take its slot between one warp's sequence number and its slot.
        max_slot_shift=0 if is_2_5 else engram_fetch.WARPS_PER_BLOCK - 1,
        why_unsupported=next(differences, None),
    )


GPU_BACKEND_SETTINGS = GpuBackendSettings(
    startup=lambda job: Startup(nvshmem=None, fabric_handle="tried"),
    why_unsupported=_why_unsupported,
    fetch_pattern=_fetch_pattern,
    header_wheels=(_WHEEL_2_1, _WHEEL_2_5),
)

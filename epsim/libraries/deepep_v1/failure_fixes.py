"""The fixes that DeepEP V1 offers for the hangs and corruptions that the engine reports."""

from epsim.libraries.deepep_v1.kernel_config import chunk_config, kernel_path
from epsim.libraries.deepep_v1.normal_intranode_work import SUMMING_WARPS
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.shared import nvshmem

_FIXES = {
    "qp-miswired": "From 3.5.19, NVSHMEM fills its QP table in a different order from the one in which DeepEP reads it."
    " Use NVSHMEM 3.4.5, or apply DeepEP PR 696 (stack.features.follows_qp_table_layout).",
    "peer-atomic-lost": 'DeepEP\'s normal kernels need NVLink. Use a plain NCCL all-to-all (library = "nccl").',
    "ring-overrun": "Use DeepEP b65b22e or later, which drains its QPs before a reset"
    " (stack.features.drains_before_reset).",
    "peer-died": "Restart the group. In low-latency mode on 2.1.0, you can set enable_shrink and read the mask.",
    "send-queue-overrun": "Set NVSHMEM_QP_DEPTH to at least 2 x (max_tokens + 1).",
}


def fixes_by_finding(job: V1Job) -> dict[str, str]:
    """Returns the fix for each finding id. Some fixes apply only to jobs with the setting that causes the failure."""
    fixes = dict(_FIXES)
    if nvshmem.cpu_rings_doorbell(job) and not job.features.publishes_to_cpu_handler:
        fixes["doorbell-not-rung"] = (
            "DeepEP advances a counter that NVSHMEM's CPU handler does not read. Let the GPU ring the doorbell (the"
            " driver's PeerMappingOverride=1 and EnableStreamMemOPs=1), or apply PR 677"
            " (stack.features.publishes_to_cpu_handler)."
        )
    if kernel_path(job) == "intranode":
        config = chunk_config(job, "combine")
        if config.nvl_send <= config.nvl_recv < (safe_slots := config.nvl_send + SUMMING_WARPS - 1):
            fixes["credit-starved"] = (
                f"Combine's {SUMMING_WARPS} receiving warps take tokens in turn, and a slot is free only once all have"
                f" passed it. Set combine's num_max_nvl_chunked_recv_tokens to at least {safe_slots}."
            )
    if job.options.return_recv_hook:
        fixes["signal-erased"] = "Run each call's receive hook before the next call on the same buffer."
    if not job.features.atomic_signals:
        fix = "Use DeepEP 2d0cf41 or later (stack.features.atomic_signals), or static routing."
        fixes |= dict.fromkeys(("signal-overtakes-data", "tail-before-tokens", "wrong-tokens"), fix)
    if job.features.fills_new_tensors:
        fix = "Set torch.utils.deterministic.fill_uninitialized_memory = False."
        fixes |= dict.fromkeys(("data-race", "overwrite-before-read", "wrong-tokens"), fix)
    return fixes

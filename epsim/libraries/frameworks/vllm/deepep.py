"""How vLLM sets up DeepEP V1 and V2 (`all2all.py` and `fused_moe/prepare_finalize`)."""

from epsim._util.units_and_rounding import MIB, round_up
from epsim.libraries.frameworks.deployment import ScenarioKeys
from epsim.libraries.frameworks.shared_calls import add_phases, library_keys, quantized_dtype
from epsim.libraries.frameworks.vllm.flags import VllmDeployment
from epsim.libraries.shared.nvshmem import DEFAULT_QP_DEPTH

_DEFAULT_SMS = 20
_LOW_LATENCY_HIDDEN_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
_NORMAL_HIDDEN_MULTIPLE = 256
_BUFFER_SIZE = "VLLM_DEEPEP_BUFFER_SIZE_MB"


def add_normal_calls(deployment: VllmDeployment, tokens_by_phase: dict[str, int]) -> None:
    """vLLM gives both buffers a fixed size, and does not ask DeepEP for its hints."""
    variables = deployment.variables
    size_bytes = variables.VLLM_DEEPEP_BUFFER_SIZE_MB * MIB
    uses_rdma = deployment.crosses_nodes and not variables.VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE
    keys = library_keys(
        "deepep-v1",
        num_sms=min(variables.VLLM_DBO_COMM_SMS, _DEFAULT_SMS) if deployment.flags.enable_dbo else _DEFAULT_SMS,
        num_nvl_bytes=size_bytes,
        num_rdma_bytes=size_bytes if uses_rdma else 0,
        num_qps_per_rank=_DEFAULT_SMS // 2 if uses_rdma else 1,
        allow_mnnvl=False,
    )
    keys |= {"workload.mode": "normal"} | _padded_hidden(deployment) | quantized_dtype(deployment, "fp8")
    too_small = ("buffer-too-small", "combine-buffer-too-small", "rdma-buffer-too-small", "rdma-buffer-overrun")
    fixes = dict.fromkeys(too_small, f"Raise {_BUFFER_SIZE}, which may be at most 2047.")
    fixes |= dict.fromkeys(("nvl-bytes-invalid", "rdma-bytes-invalid"), f"Set {_BUFFER_SIZE}=2047 or less.")
    fixes["ipc-handle-across-hosts"] = (
        f"Use the backend deepep_low_latency, with VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL=1 and {_BUFFER_SIZE}=0."
    )
    add_phases(deployment, tokens_by_phase, keys, fixes | _divisibility_fix(deployment))


def add_low_latency_calls(deployment: VllmDeployment, tokens_by_phase: dict[str, int], max_tokens: int) -> None:
    variables, limit = deployment.variables, "--max-num-batched-tokens"
    if deployment.has_version("<0.20"):
        # These versions loop over chunks of a larger batch.
        max_tokens, limit = variables.VLLM_MOE_DP_CHUNK_SIZE, "VLLM_MOE_DP_CHUNK_SIZE"
    deployment.leave_unset("NVSHMEM_QP_DEPTH", DEFAULT_QP_DEPTH)
    keys = library_keys(
        "deepep-v1",
        num_nvl_bytes=variables.VLLM_DEEPEP_BUFFER_SIZE_MB * MIB,
        num_qps_per_rank=deployment.local_experts,
        allow_mnnvl=variables.VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL,
        use_fabric=False,
    )
    keys |= {"workload.mode": "low_latency", "workload.max_tokens": max_tokens} | _low_latency_hidden(deployment)
    keys |= quantized_dtype(deployment, "fp8", *(["nvfp4"] if variables.VLLM_DEEPEPLL_NVFP4_DISPATCH else []))
    if keys["workload.dispatch_dtype"] == "nvfp4":
        keys["stack.features.sglang_wheel"] = True
        deployment.assumed.append("DeepEP is a build that dispatches NVFP4")
    if deployment.hardware.has_multi_node_nvlink and deployment.crosses_nodes and not keys["stack.options.allow_mnnvl"]:
        message = "NVLink joins these nodes, and vLLM sends between them by RDMA"
        deployment.report("warning", "nvlink-unused", message, fix="Set VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL=1.")
    fixes = dict.fromkeys(("out-of-gpu-memory", "buffer-too-large"), f"Lower {limit}.") | {
        "qp-depth-too-small": f"Set NVSHMEM_QP_DEPTH={2 * (max_tokens + 1)}, or lower {limit}.",
        "slots-not-multiple-of-4": f"Make {limit} a multiple of 4.",
        "ipc-handle-across-hosts": f"Set {_BUFFER_SIZE}=0, since the low-latency kernels need no NVLink buffer.",
        "nvl-buffer-would-fail": f"Keep {_BUFFER_SIZE}=0.",
        "topk-too-large": "Use the backend deepep_high_throughput.",
    }
    calls = {phase: min(tokens, max_tokens) for phase, tokens in tokens_by_phase.items()}
    add_phases(deployment, calls, keys, fixes | _divisibility_fix(deployment))


def add_v2_calls(deployment: VllmDeployment, tokens_by_phase: dict[str, int], max_tokens: int) -> None:
    variables = deployment.variables
    deployment.leave_unset("EP_DISABLE_GIN", 0)
    keys = library_keys(
        "deepep-v2",
        allow_hybrid_mode=variables.VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE,
        num_allocated_qps=None if variables.VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE else 9,
        prefer_overlap_with_compute=variables.VLLM_DEEPEP_V2_PREFER_OVERLAP,
        allow_multiple_reduction=variables.VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION,
    )
    keys |= {"workload.max_tokens": max_tokens} | _padded_hidden(deployment) | quantized_dtype(deployment, "fp8")
    fixes = {"out-of-gpu-memory": "Lower --max-num-batched-tokens."}
    add_phases(deployment, tokens_by_phase, keys, fixes | _divisibility_fix(deployment))


def _divisibility_fix(deployment: VllmDeployment) -> dict[str, str]:
    if not deployment.model:
        return {}
    flags = (
        f"--enable-eplb --eplb-config.num_redundant_experts {deployment.model.redundant_experts_for(deployment.ep, 0)}"
    )
    return {"experts-not-divisible": f"Pass {flags}, or change the EP size."}


def _padded_hidden(deployment: VllmDeployment) -> ScenarioKeys:
    if not deployment.model or deployment.model.hidden % _NORMAL_HIDDEN_MULTIPLE == 0:
        return {}
    return {"workload.hidden": round_up(deployment.model.hidden, _NORMAL_HIDDEN_MULTIPLE)}


def _low_latency_hidden(deployment: VllmDeployment) -> ScenarioKeys:
    """vLLM pads the hidden size to the next one that the kernels are compiled for."""
    if not deployment.model or deployment.has_version("<0.11.1"):
        return {}
    hidden = deployment.model.hidden
    if (padded := min((size for size in _LOW_LATENCY_HIDDEN_SIZES if size >= hidden), default=None)) is None:
        deployment.refuse(
            "unsupported-hidden",
            f"the hidden size is {hidden}, and the low-latency kernels take at most {_LOW_LATENCY_HIDDEN_SIZES[-1]}",
            fix="Pass --all2all-backend deepep_high_throughput.",
            signature="is greater than the maximum supported hidden size",
        )
    return {"workload.hidden": padded} if padded and padded != hidden else {}

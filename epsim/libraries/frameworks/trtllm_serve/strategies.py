"""How TensorRT-LLM chooses a communication strategy: it takes the first one that it can build."""

from collections.abc import Callable

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.frameworks import shared_calls
from epsim.libraries.frameworks.deployment import ScenarioKeys
from epsim.libraries.frameworks.trtllm_serve.flags import TrtllmDeployment
from epsim.libraries.vendor import broken_rule

_FORCE = "TRTLLM_FORCE_COMM_METHOD"


def deploy(deployment: TrtllmDeployment) -> None:
    flags, forced = deployment.flags, deployment.variables.TRTLLM_FORCE_COMM_METHOD.upper()
    moe_tp = _place_ranks(deployment)
    drafts = flags.speculative_config.max_draft_len or flags.speculative_config.num_nextn_predict_layers or 0
    decode_tokens = min(flags.max_batch_size * (1 + drafts), flags.max_num_tokens)
    tokens_by_phase = {"prefill": flags.max_num_tokens, "decode": decode_tokens}
    if flags.moe_config.use_low_precision_moe_combine:
        deployment.assumed.append("combine is timed in BF16, although use_low_precision_moe_combine makes it smaller")
    if flags.moe_config.load_balancer:
        deployment.assumed.append("moe_config.load_balancer adds no slots; if it does, set workload.redundant_experts")
    if "MEGA" in flags.moe_config.backend.upper():
        deployment.not_modelled = "epsim does not model the dispatch that is fused into this moe_config.backend"
    elif not flags.enable_attention_dp or flags.tp_size == 1:
        fix = "To dispatch tokens, set enable_attention_dp: true in the file of --extra_llm_api_options."
        shared_calls.add_all_reduce(deployment, tokens_by_phase, why="attention DP is off", fix=fix)
    elif moe_tp > 1 or forced == "ALLGATHER":
        shared_calls.add_all_gather(deployment, tokens_by_phase)
    elif forced and forced not in _STRATEGIES:
        deployment.not_modelled = f"epsim does not model the strategy {_FORCE}={forced}"
    elif name := forced or _first_that_builds(deployment):
        deployment.other_backend = f"To use NCCL, set {_FORCE}=ALLGATHER."
        _add_calls(deployment, name, tokens_by_phase)
    else:
        shared_calls.add_all_gather(deployment, tokens_by_phase)


def _place_ranks(deployment: TrtllmDeployment) -> int:
    """Places the ranks, and returns the number of them that split one expert."""
    flags = deployment.flags
    world = flags.tp_size * flags.pp_size
    ep = flags.ep_size or max(flags.tp_size // (flags.moe_tensor_parallel_size or flags.tp_size), 1)
    moe_tp = flags.moe_tensor_parallel_size or max(flags.tp_size // ep, 1)
    if ep * moe_tp != flags.tp_size:
        deployment.refuse(
            "tp-not-divisible",
            f"EP {ep} times the experts' TP {moe_tp} is not --tp_size {flags.tp_size}",
            fix=f"Pass --ep_size {flags.tp_size}, or a divisor of it.",
        )
    nodes = ceil_div(world, flags.gpus_per_node) if flags.gpus_per_node else None
    fix = f"Pass --gpus_per_node {deployment.hardware.gpus_per_node}."
    deployment.spread_ranks(ep=flags.tp_size, world=world, nodes=nodes, fix=lambda _: fix)
    shared_calls.warn_if_experts_exceed_memory(deployment, world)
    return moe_tp


def _first_that_builds(deployment: TrtllmDeployment) -> str | None:
    """The two-sided strategy is left out, because it needs the same NVLink as the one-sided one before it."""
    deployment.names_library = False
    if not deployment.model or _can_build(deployment, "NVLINK_ONE_SIDED"):
        return "NVLINK_ONE_SIDED"
    names = ["NCCL_EP", *(["DEEPEP", "DEEPEPLOWLATENCY"] if deployment.variables.TRTLLM_CAN_USE_DEEP_EP else [])]
    chosen = next((name for name in names if _can_build(deployment, name)), None)
    message = (
        f"NVLink's all-to-all cannot run here, and {chosen or 'ALLGATHER'} is the first other strategy that can. The "
        "choice also depends on the version and on what is installed"
    )
    fix = f'Read "Selected communication strategy" in the log, or set {_FORCE}.'
    deployment.report("warning", "strategy-inferred", message, fix=fix)
    return chosen


def _can_build(deployment: TrtllmDeployment, name: str) -> bool:
    keys = {"workload.mode": "normal", "workload.tokens": 1} | _STRATEGIES[name](deployment)
    return broken_rule(deployment.build_job(keys)) is None


def _add_calls(deployment: TrtllmDeployment, name: str, tokens_by_phase: dict[str, int]) -> None:
    keys = _STRATEGIES[name](deployment)
    for phase, tokens in tokens_by_phase.items():
        if tokens > keys.get("workload.max_tokens", tokens):
            deployment.assumed.append(f"{phase} falls back to all-gather, since its batch exceeds the token limit")
            shared_calls.add_all_gather(deployment, {phase: tokens})
        else:
            too_large = ("out-of-gpu-memory", "buffer-too-large", "qp-depth-too-small", "qp-depth-out-of-range")
            limit = "TRTLLM_DEEP_EP_TOKEN_LIMIT" if name == "DEEPEPLOWLATENCY" else "max_num_tokens"
            fixes = dict.fromkeys(too_large, f"Lower {limit}.")
            shared_calls.add_phases(deployment, {phase: tokens}, keys, fixes)


def _one_sided(deployment: TrtllmDeployment) -> ScenarioKeys:
    keys = shared_calls.library_keys("trtllm") | {"workload.max_tokens": deployment.flags.max_num_tokens}
    if deployment.model and deployment.model.experts % deployment.ep:
        keys["stack.unchecked"] = ["experts-not-divisible"]
    return keys | _dtype(deployment, "fp8", "nvfp4")


def _nccl_ep(deployment: TrtllmDeployment) -> ScenarioKeys:
    keys = shared_calls.library_keys("nccl-ep", layout="rank_major") | {"workload.dispatch_dtype": "bf16"}
    return keys | {"workload.mode": "low_latency", "workload.max_tokens": deployment.flags.max_num_tokens}


def _deepep_normal(deployment: TrtllmDeployment) -> ScenarioKeys:
    return shared_calls.library_keys("deepep-v1") | {"workload.mode": "normal", "workload.dispatch_dtype": "bf16"}


def _deepep_low_latency(deployment: TrtllmDeployment) -> ScenarioKeys:
    flags = deployment.flags
    default = min(flags.max_num_tokens, flags.moe_config.max_num_tokens or flags.max_num_tokens)
    max_tokens = deployment.variables.TRTLLM_DEEP_EP_TOKEN_LIMIT or default
    keys = shared_calls.library_keys("deepep-v1", num_qps_per_rank=deployment.local_experts)
    keys |= {"workload.mode": "low_latency", "workload.max_tokens": max_tokens}
    return keys | {"stack.env.NVSHMEM_QP_DEPTH": str(2 * (max_tokens + 1))} | _dtype(deployment, "fp8")


def _dtype(deployment: TrtllmDeployment, *supported: str) -> ScenarioKeys:
    is_quantized_first = deployment.variables.TRTLLM_MOE_POST_QUANT_ALLTOALLV
    return shared_calls.quantized_dtype(deployment, *(supported if is_quantized_first else ()))


_STRATEGIES: dict[str, Callable[[TrtllmDeployment], ScenarioKeys]] = {
    "NVLINK_ONE_SIDED": _one_sided,
    "NCCL_EP": _nccl_ep,
    "DEEPEP": _deepep_normal,
    "DEEPEPLOWLATENCY": _deepep_low_latency,
}

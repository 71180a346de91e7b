"""How vLLM places its ranks, sizes its batches and sets up a library. One backend serves both prefill and decode."""

from epsim._util.errors import InputError
from epsim._util.units_and_rounding import ceil_div
from epsim.job.workload.model_presets import MODEL_PRESETS
from epsim.libraries.frameworks import shared_calls
from epsim.libraries.frameworks.vllm import deepep
from epsim.libraries.frameworks.vllm.flags import VllmDeployment

_ALL_GATHER, _ONE_SIDED = "allgather_reducescatter", "flashinfer_nvlink_one_sided"
_PHASES_OF_ROLE: dict[str | None, tuple[str, ...]] = {"kv_producer": ("prefill",), "kv_consumer": ("decode",)}


def deploy(deployment: VllmDeployment) -> None:
    flags = deployment.flags
    _place_ranks(deployment)
    backend = _choose_backend(deployment)
    max_tokens = _max_batch_tokens(deployment, backend)
    tokens_by_phase = _tokens_per_rank(deployment, max_tokens)
    _check_load_balancing(deployment)
    _check_overlap(deployment, _stated_backend(deployment) or backend)
    if backend != _ALL_GATHER:
        deployment.other_backend = f"To use NCCL, {_select(deployment, _ALL_GATHER)}."
    if "mega_moe" in flags.moe_backend:
        deployment.not_modelled = (
            f"epsim does not model the dispatch that is fused into --moe-backend {flags.moe_backend}"
        )
    elif flags.data_parallel_size * flags.prefill_context_parallel_size == 1:
        shared_calls.add_all_reduce(
            deployment,
            {phase: tokens * deployment.ep for phase, tokens in tokens_by_phase.items()},
            why="--data-parallel-size is 1, and vLLM then uses no all-to-all backend",
            fix=f"To dispatch tokens, pass --data-parallel-size {deployment.ep} --tensor-parallel-size 1.",
        )
    else:
        _add_calls(deployment, backend, tokens_by_phase, max_tokens)


def _add_calls(deployment: VllmDeployment, backend: str, tokens_by_phase: dict[str, int], max_tokens: int) -> None:
    match backend:
        case "allgather_reducescatter":
            shared_calls.add_all_gather(deployment, tokens_by_phase)
        case "deepep_high_throughput":
            deepep.add_normal_calls(deployment, tokens_by_phase)
        case "deepep_low_latency":
            deepep.add_low_latency_calls(deployment, tokens_by_phase, max_tokens)
        case "deepep_v2":
            deepep.add_v2_calls(deployment, tokens_by_phase, max_tokens)
        case "flashinfer_nvlink_one_sided":
            keys = shared_calls.library_keys("trtllm") | shared_calls.quantized_dtype(deployment, "fp8", "nvfp4")
            fixes = {"out-of-gpu-memory": "Lower --max-num-batched-tokens."}
            shared_calls.add_phases(deployment, tokens_by_phase, keys | {"workload.max_tokens": max_tokens}, fixes)
        case "mori" | "mori_high_throughput" | "mori_low_latency" if not deployment.variables.VLLM_MORI_EP_V2:
            is_small = max_tokens <= deployment.variables.VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD
            is_low_latency = is_small if backend == "mori" else backend == "mori_low_latency"
            blocks, warps = (32, 16) if deployment.hardware.gpu.capability == "gfx942" else (64, 8)
            keys = shared_calls.mori_keys(deployment, is_low_latency=is_low_latency, blocks=blocks, warps=warps, qps=1)
            keys |= {"workload.max_tokens": max_tokens} | shared_calls.quantized_dtype(deployment, "fp8")
            shared_calls.add_phases(deployment, tokens_by_phase, keys)
        case _:
            deployment.not_modelled = f"epsim does not model the kernels of vLLM's all-to-all backend {backend}"


def _place_ranks(deployment: VllmDeployment) -> None:
    flags = deployment.flags
    ep = flags.ranks_per_replica * flags.data_parallel_size
    uses_ray = "ray" in (flags.data_parallel_backend, flags.distributed_executor_backend)
    nodes: int | None = 1
    if flags.nnodes and flags.nnodes > 1:
        nodes = flags.nnodes
    elif uses_ray or flags.data_parallel_rank is not None or flags.data_parallel_size_local == 0:
        nodes = None
    elif flags.data_parallel_size_local:
        nodes = ceil_div(flags.data_parallel_size, flags.data_parallel_size_local)
    elif not deployment.sees_nodes:
        nodes = None

    def how_to_launch(count: int) -> str:
        if flags.data_parallel_size < count:
            return f"Pass --nnodes {count}, with --node-rank and --master-addr on each node."
        local_size = ceil_div(flags.data_parallel_size, count)
        return f"Pass --data-parallel-size-local {local_size} on each of {count} nodes, or --data-parallel-backend ray."

    world = ep * flags.pipeline_parallel_size
    deployment.spread_ranks(ep=ep, world=world, nodes=nodes, fix=how_to_launch)
    if flags.pipeline_parallel_size > 1 and flags.data_parallel_size > 1:
        deployment.assumed.append("a pipeline stage's ranks are on adjacent GPUs, although vLLM interleaves the stages")
    shared_calls.warn_if_experts_exceed_memory(deployment, world)


def _select(deployment: VllmDeployment, backend: str) -> str:
    return (
        f"pass --all2all-backend {backend}"
        if deployment.has_version(">=0.11.1")
        else f"set VLLM_ALL2ALL_BACKEND={backend}"
    )


def _stated_backend(deployment: VllmDeployment) -> str | None:
    return deployment.flags.all2all_backend or deployment.variables.VLLM_ALL2ALL_BACKEND


def _choose_backend(deployment: VllmDeployment) -> str:
    flags, hardware = deployment.flags, deployment.hardware
    backend = _stated_backend(deployment) or "auto"
    is_removed = (backend == "pplx" and deployment.has_version(">=0.17")) or (
        backend == "naive" and deployment.has_version(">=0.20")
    )
    if is_removed or (backend not in ("auto", _ALL_GATHER) and not flags.enable_expert_parallel):
        why = f"vLLM {deployment.version} has no such backend" if is_removed else "expert parallelism is off"
        fix = "Choose another backend." if is_removed else "Pass --enable-expert-parallel."
        message = f"{why}, so {backend} is replaced by all-gather and reduce-scatter"
        deployment.report("warning", "backend-ignored", message, fix=fix)
        return _ALL_GATHER
    if backend != "auto":
        return backend
    deployment.names_library = False
    if not deployment.sees_environment and deployment.has_version("<0.15"):
        message = (
            "this input does not show whether VLLM_ALL2ALL_BACKEND is set, and the prediction assumes that it is not"
        )
        deployment.report("warning", "backend-unseen", message, fix="Pass --with VLLM_ALL2ALL_BACKEND=NAME if it is.")
    if deployment.has_version("<0.11"):
        return "naive"
    is_blackwell_domain = hardware.gpu.sm_version in (100, 103) and not deployment.crosses_nodes
    prefers_one_sided = (hardware.has_multi_node_nvlink or is_blackwell_domain) and not flags.enable_elastic_ep
    is_one_sided = prefers_one_sided and flags.enable_expert_parallel and deployment.has_version(">=0.35")
    return _ONE_SIDED if is_one_sided else _ALL_GATHER


def _max_batch_tokens(deployment: VllmDeployment, backend: str) -> int:
    """Returns `--max-num-batched-tokens`, or the default of `vllm serve`."""
    flags = deployment.flags
    if flags.max_num_batched_tokens:
        return flags.max_num_batched_tokens
    if backend == "deepep_low_latency" and flags.data_parallel_size > 1 and deployment.has_version(">=0.20"):
        default = 256
    elif deployment.hardware.gpu.memory_gib >= 160 and deployment.has_version(">=0.28"):
        default = 16384
    else:
        default = 8192 if _has_large_defaults(deployment) else 2048
    default *= 2 if flags.performance_mode == "throughput" else 1
    if flags.enable_chunked_prefill:
        return default
    if not str(flags.max_model_len).isdecimal():
        raise InputError("without chunked prefill, a batch holds a whole prompt. Pass --with '--max-model-len VALUE'")
    return max(default, int(str(flags.max_model_len)))


def _has_large_defaults(deployment: VllmDeployment) -> bool:
    gpu = deployment.hardware.gpu
    return gpu.memory_gib >= 70 and "a100" not in gpu.name.lower()


def _tokens_per_rank(deployment: VllmDeployment, max_tokens: int) -> dict[str, int]:
    """Returns the tokens of one dispatch call, for the largest batch of each phase."""
    flags = deployment.flags
    if flags.max_num_seqs and flags.max_num_seqs > max_tokens:
        deployment.refuse(
            "more-requests-than-tokens",
            f"--max-num-seqs is {flags.max_num_seqs}, and a batch has at most {max_tokens} tokens",
            fix=f"Pass --max-num-seqs {max_tokens}, or --max-num-batched-tokens {flags.max_num_seqs}.",
            signature="must be greater than or equal to max_num_seqs",
        )
    default_requests = (1024 if _has_large_defaults(deployment) else 256) * (
        2 if flags.performance_mode == "throughput" else 1
    )
    tokens_per_request = 1 + (flags.speculative_config.num_speculative_tokens or 0)
    batches = {
        "prefill": max_tokens,
        "decode": min((flags.max_num_seqs or default_requests) * tokens_per_request, max_tokens),
    }
    thresholds = {"prefill": flags.dbo_prefill_token_threshold, "decode": flags.dbo_decode_token_threshold}
    tokens_by_phase, sharing_ranks = {}, _ranks_that_share_a_batch(deployment)
    for phase in _PHASES_OF_ROLE.get(flags.kv_transfer_config.kv_role, ("prefill", "decode")):
        microbatches = 2 if flags.enable_dbo and batches[phase] >= thresholds[phase] else 1
        tokens_by_phase[phase] = ceil_div(batches[phase], microbatches * sharing_ranks)
    return tokens_by_phase


def _ranks_that_share_a_batch(deployment: VllmDeployment) -> int:
    """Only a model whose code asks for it splits its tokens over the TP ranks. Otherwise each rank dispatches all."""
    flags, model_name = deployment.flags, deployment.keys.get("workload.model")
    if flags.tensor_parallel_size > 1 and flags.data_parallel_size > 1 and flags.enable_expert_parallel:
        if model_name == "mixtral-8x7b" or deployment.has_version("<0.11"):
            return flags.prefill_context_parallel_size
        if model_name not in MODEL_PRESETS:
            deployment.assumed.append("the model splits its tokens over the TP ranks, as DeepSeek's and Qwen's do")
    return flags.ranks_per_replica


def _check_load_balancing(deployment: VllmDeployment) -> None:
    flags = deployment.flags
    redundant = flags.eplb_config.num_redundant_experts or flags.num_redundant_experts
    if redundant and not flags.enable_eplb:
        deployment.refuse(
            "redundant-experts-without-eplb",
            f"there are {redundant} redundant experts, and EPLB is off",
            fix="Pass --enable-eplb.",
            signature="but EPLB is not enabled",
        )
    if flags.enable_eplb and not flags.enable_expert_parallel:
        deployment.refuse(
            "eplb-without-ep",
            "EPLB is on, and expert parallelism is off",
            fix="Pass --enable-expert-parallel.",
            signature="enable_expert_parallel must be True to use EPLB.",
        )
    chooses_itself = flags.eplb_config.num_redundant_experts is None and deployment.has_version(">=0.34")
    if flags.enable_eplb and chooses_itself and deployment.model:
        redundant = deployment.model.redundant_experts_for(deployment.ep, 0)
    if redundant:
        deployment.keys["workload.redundant_experts"] = redundant
    if flags.enable_eplb:
        shared_calls.check_experts_divide(
            deployment,
            deployment.ep,
            redundant_flag="--eplb-config.num_redundant_experts {}",
            signature="EPLB currently only supports even distribution of experts across ranks",
        )


def _check_overlap(deployment: VllmDeployment, backend: str) -> None:
    supported = ["deepep_low_latency", "deepep_high_throughput", "nixl_ep", "mooncake_ep"]
    if deployment.hardware.gpu.vendor == "amd":
        supported.append(_ALL_GATHER)
    if deployment.flags.enable_dbo and backend not in supported:
        deployment.refuse(
            "overlap-not-supported",
            f"vLLM cannot overlap two batches with {backend}",
            fix=f"Remove --enable-dbo, or {_select(deployment, 'deepep_low_latency')}.",
            signature="AssertionError: Microbatching currently only supports the",
        )

"""How SGLang sets up DeepEP V1 and V2 (`token_dispatcher/deepep.py` and `deepep_v2.py`), and what it checks first."""

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.frameworks.deployment import ScenarioKeys
from epsim.libraries.frameworks.sglang.batches import SglangBatches, explain_token_limit
from epsim.libraries.frameworks.sglang.flags import DeepepConfigs, SglangDeployment
from epsim.libraries.frameworks.shared_calls import add_phases, library_keys, quantized_dtype
from epsim.libraries.shared.nvshmem import DEFAULT_QP_DEPTH

_V1_LIMIT = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_V2_LIMIT = "SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_DEFAULT_MAX_TOKENS, _LARGEST_V1_MAX_TOKENS = 128, 1024
_DEFAULT_SMS = 20
_DEEPEP_CONFIG_FIX = "Change num_sms or the chunk sizes in --deepep-config."


def add_v1_calls(deployment: SglangDeployment, batches: SglangBatches) -> None:
    """Adds the phases. One buffer serves both, so it is as large as either needs."""
    mode, configs = _choose_v1_mode(deployment), _normal_configs(deployment)
    modes = {"prefill": "normal", "decode": "low_latency"} if mode == "auto" else dict.fromkeys(batches.phases, mode)
    needed = [tokens for phase, tokens in batches.tokens_by_phase().items() if modes[phase] == "low_latency"]
    max_tokens = deployment.token_limit(_V1_LIMIT, _DEFAULT_MAX_TOKENS, min(max(needed or [0]), _LARGEST_V1_MAX_TOKENS))
    _check_v1_max_tokens(deployment, max_tokens)
    if mode != "normal":
        _set_qp_depth(deployment, max_tokens)
    has_bf16_experts = deployment.checkpoint_format == "bf16" and deployment.hardware.gpu.vendor == "nvidia"
    if has_bf16_experts and "normal" in map(modes.get, batches.phases) and deployment.has_version(">=0.5.6,<0.5.13"):
        message = "if the experts are BF16, this version has no kernel for them in normal mode, and fails in prefill"
        deployment.report("warning", "bf16-experts-in-normal-mode", message, fix="Use an FP8 checkpoint.")
    num_sms = configs.normal_dispatch.num_sms if configs else _DEFAULT_SMS
    buffer = _v1_buffer_keys(deployment, mode, num_sms)
    kernels: dict[str, ScenarioKeys] = {
        "normal": {"workload.mode": "normal", "stack.options.num_sms": num_sms} | _chunk_keys(configs),
        "low_latency": {"workload.mode": "low_latency", "workload.max_tokens": max_tokens},
    }
    if deployment.model and mode == "auto":
        options = [deployment.build_job(buffer | keys).options for keys in kernels.values()]
        for size in ("num_nvl_bytes", "num_rdma_bytes"):
            buffer[f"stack.options.{size}"] = max(getattr(each, size) for each in options)
    fixes = {
        "qp-depth-too-small": f"Set NVSHMEM_QP_DEPTH={2 * (max_tokens + 1)}, or use SGLang 0.5.19 or later.",
        "too-few-qps": "Use SGLang 0.5.3 or later, which gives the normal kernels enough QPs, or --deepep-mode normal.",
        "unsupported-hidden": "Pass --deepep-mode normal.",
        "topk-too-large": "Pass --deepep-mode normal.",
        "slots-not-multiple-of-4": f"Set {_V1_LIMIT} to a multiple of 4.",
        "out-of-gpu-memory": f"Lower --mem-fraction-static, or {_V1_LIMIT}.",
        "buffer-too-large": f"Lower {_V1_LIMIT}.",
        "no-default-config": "Pass --deepep-config, or --deepep-mode low_latency.",
    }
    if deployment.flags.deepep_config:
        chunk_rules = ("odd-sm-count", "too-many-sms", "nvl-chunk-exceeds-ring", "rdma-chunk-exceeds-half-ring")
        fixes |= dict.fromkeys(chunk_rules, _DEEPEP_CONFIG_FIX)
    for phase, tokens in batches.tokens_by_phase(max_tokens).items():
        keys = buffer | kernels[modes[phase]] | {"workload.dispatch_dtype": _v1_dtype(deployment, modes[phase])}
        add_phases(deployment, {phase: tokens}, keys, fixes)
    explain_token_limit(deployment, batches, _V1_LIMIT, max_tokens, at_most=_LARGEST_V1_MAX_TOKENS)


def _choose_v1_mode(deployment: SglangDeployment) -> str:
    flags = deployment.flags
    if flags.deepep_mode == "auto" and flags.attention_groups > 1 and deployment.has_version("<0.4.9"):
        deployment.refuse(
            "auto-mode-with-dp-attention",
            "before 0.4.9, SGLang cannot switch DeepEP's kernels under DP attention",
            fix="Pass --deepep-mode normal or --deepep-mode low_latency.",
            signature="AssertionError: DeepEP MoE `auto` mode is not supported with DP Attention.",
        )
    if flags.moe_runner_backend != "flashinfer_cutedsl" or deployment.has_version("<0.5.17"):
        return flags.deepep_mode
    if flags.deepep_mode == "normal":
        deployment.refuse(
            "runner-needs-low-latency",
            "the flashinfer_cutedsl experts take only the low-latency kernels' layout",
            fix="Pass --deepep-mode low_latency.",
            signature="ValueError: flashinfer_cutedsl FP4 MoE only supports DeepEP low_latency dispatch",
        )
    return "low_latency"


def _normal_configs(deployment: SglangDeployment) -> DeepepConfigs | None:
    flags = deployment.flags
    if configs := flags.deepep_config:
        dispatch_sms, combine_sms = configs.normal_dispatch.num_sms, configs.normal_combine.num_sms
        if dispatch_sms != combine_sms:
            deployment.refuse(
                "configs-differ-in-sms",
                f"--deepep-config gives dispatch {dispatch_sms} SMs and combine {combine_sms}",
                fix="Give normal_dispatch and normal_combine the same num_sms in --deepep-config.",
                signature='assert config_dispatch["num_sms"] == config_combine["num_sms"]',
            )
        return configs
    is_one_b200_host = deployment.hardware.gpu.sm_version == 100 and deployment.ep == 8 and not deployment.crosses_nodes
    if not is_one_b200_host or flags.enable_two_batch_overlap or deployment.has_version("<1"):
        return None
    tuned = {"num_sms": 64, "num_max_nvl_chunked_recv_tokens": 80}
    return DeepepConfigs.model_validate(
        {
            "normal_dispatch": tuned | {"num_max_nvl_chunked_send_tokens": 12},
            "normal_combine": tuned | {"num_max_nvl_chunked_send_tokens": 6},
        }
    )


def _chunk_keys(configs: DeepepConfigs | None) -> ScenarioKeys:
    """A size that a config leaves out has the default of `Config`, and not the value in DeepEP's table."""
    if not configs:
        return {}
    defaults = {f"num_max_{link}_chunked_send_tokens": 6 for link in ("nvl", "rdma")}
    defaults |= {f"num_max_{link}_chunked_recv_tokens": 256 for link in ("nvl", "rdma")}
    return {
        f"stack.options.{call}": defaults | config.model_dump(exclude={"num_sms"}, exclude_none=True)
        for call, config in (("dispatch", configs.normal_dispatch), ("combine", configs.normal_combine))
    }


def _check_v1_max_tokens(deployment: SglangDeployment, max_tokens: int) -> None:
    if max_tokens > _LARGEST_V1_MAX_TOKENS and deployment.has_version(">=0.5.2"):
        deployment.refuse(
            "max-tokens-above-1024",
            f"{_V1_LIMIT} is {max_tokens}, and SGLang allows {_LARGEST_V1_MAX_TOKENS}",
            fix=f"Set {_V1_LIMIT}={_LARGEST_V1_MAX_TOKENS} or less.",
            signature="assert self.num_max_dispatch_tokens_per_rank <= 1024",
        )


def _set_qp_depth(deployment: SglangDeployment, max_tokens: int) -> None:
    if deployment.has_version("<0.5.19") and deployment.hardware.has_multi_node_nvlink:
        # Published GB200 and GB300 recipes (InferenceX) run these versions with 1,024 tokens and the default depth.
        deployment.assumed.append("DeepEP is SGLang's build for NVL72, which does not check NVSHMEM_QP_DEPTH")
        deployment.keys["stack.unchecked"] = ["qp-depth-too-small"]
    elif deployment.has_version("<0.5.19"):
        deployment.leave_unset("NVSHMEM_QP_DEPTH", DEFAULT_QP_DEPTH)
    else:
        stated = deployment.env.get("NVSHMEM_QP_DEPTH", "")
        depth = max(int(stated) if stated.isdecimal() else 0, DEFAULT_QP_DEPTH, 2 * (max_tokens + 1))
        deployment.keys["stack.env.NVSHMEM_QP_DEPTH"] = str(depth)


def _v1_buffer_keys(deployment: SglangDeployment, mode: str, num_sms: int) -> ScenarioKeys:
    is_old, local_experts = deployment.has_version("<0.5.3"), deployment.local_experts
    if mode == "normal":
        num_qps: int | None = num_sms // 2 if is_old else num_sms
    else:
        num_qps = local_experts and max(local_experts, num_sms if mode == "auto" and not is_old else 1)
    has_fabric = deployment.hardware.has_multi_node_nvlink
    if has_fabric and deployment.has_version("<0.5.14"):
        deployment.assumed.append("DeepEP is a build that shares its buffers by fabric handles without being asked")
    keys = library_keys(
        "deepep-v1",
        low_latency_mode=mode != "normal",
        num_qps_per_rank=num_qps,
        allow_mnnvl=has_fabric or deployment.has_version(">=0.4.8,<0.5.15"),
        use_fabric=has_fabric,
    )
    if has_fabric:
        keys["stack.features.has_use_fabric"] = True
    # Only SGLang's own builds of DeepEP dispatch NVFP4.
    if deployment.has_version(">=0.5.19") or _v1_dtype(deployment, mode) == "nvfp4":
        keys["stack.features.sglang_wheel"] = True
    return keys


def _v1_dtype(deployment: SglangDeployment, mode: str) -> str:
    flags, variables = deployment.flags, deployment.variables
    if flags.deepep_dispatcher_output_dtype in ("bf16", "fp8", "nvfp4"):
        return flags.deepep_dispatcher_output_dtype
    if variables.SGLANG_MOE_NVFP4_DISPATCH and deployment.checkpoint_format == "nvfp4" and mode != "normal":
        return "nvfp4"
    has_bf16_experts = deployment.checkpoint_format == "bf16" and deployment.has_version(">=0.5.13")
    takes_bf16 = flags.moe_runner_backend in ("cutlass", "flashinfer_cutedsl", "humming")
    return "bf16" if variables.SGLANG_DEEPEP_BF16_DISPATCH or has_bf16_experts or takes_bf16 else "fp8"


def add_v2_calls(deployment: SglangDeployment, batches: SglangBatches) -> None:
    flags = deployment.flags
    # SGLang checks a CUDA graph's tokens before it divides them among a group's ranks.
    budgets = {
        "prefill": ceil_div(batches.prefill_tokens, flags.attention_tp),
        "decode": batches.graph_requests * batches.tokens_per_request,
    }
    needed = max(*(budgets[phase] for phase in batches.phases), *batches.tokens_by_phase().values())
    max_tokens = deployment.token_limit(_V2_LIMIT, _DEFAULT_MAX_TOKENS, needed)
    for phase in batches.phases:
        if budgets[phase] > max_tokens:
            batch = "prefill budget" if phase == "prefill" else "decode CUDA graph"
            deployment.refuse(
                "tokens-exceed-max",
                f"the {batch} is {budgets[phase]:,} tokens per rank, and the buffer holds {max_tokens:,}",
                fix=f"Set {_V2_LIMIT}={needed}.",
                signature=f"ValueError: DeepEP v2 per-rank {batch} exceeds {_V2_LIMIT}",
            )
    _check_v2_flags(deployment)
    deployment.leave_unset("EP_DISABLE_GIN", 0)
    for phase, tokens in batches.tokens_by_phase(max_tokens).items():
        keys = library_keys(
            "deepep-v2",
            allow_hybrid_mode=flags.deepep_v2_mode == "hybrid",
            prefer_overlap_with_compute=False,
            num_sms=deployment.variables.SGLANG_DEEPEP_V2_NUM_SMS or None,
            do_expand=phase == "decode",
            do_cpu_sync=phase == "prefill",
        )
        keys |= {"workload.max_tokens": max_tokens} | quantized_dtype(deployment, "fp8")
        fixes = {"out-of-gpu-memory": f"Lower --mem-fraction-static, or {_V2_LIMIT}."}
        add_phases(deployment, {phase: tokens}, keys, fixes)
    explain_token_limit(deployment, batches, _V2_LIMIT, max_tokens)


def _check_v2_flags(deployment: SglangDeployment) -> None:
    flags, hardware = deployment.flags, deployment.hardware
    if flags.enable_two_batch_overlap or flags.enable_single_batch_overlap:
        deployment.refuse(
            "overlap-not-supported",
            "SGLang cannot overlap batches with DeepEP V2",
            fix="Remove --enable-two-batch-overlap and --enable-single-batch-overlap.",
            signature="ValueError: DeepEP v2 MoE has not implemented the TBO/SBO overlap hooks yet.",
        )
    if flags.moe_runner_backend not in ("auto", "deep_gemm") and deployment.has_version(">=1"):
        deployment.refuse(
            "runner-not-supported",
            f"SGLang runs DeepEP V2 only with DeepGEMM's experts, and not with {flags.moe_runner_backend}",
            fix="Pass --moe-runner-backend deep_gemm.",
            signature="ValueError: DeepEP v2 MoE currently supports only --moe-runner-backend deep_gemm.",
        )
    leaves_nvlink = deployment.crosses_nodes and not hardware.has_multi_node_nvlink and not hardware.is_assumed
    if flags.deepep_v2_mode == "direct" and leaves_nvlink and deployment.has_version(">=1"):
        deployment.refuse(
            "direct-mode-across-domains",
            "--deepep-v2-mode is direct, and NVLink does not join the nodes",
            fix="Pass --deepep-v2-mode hybrid.",
            signature="ValueError: --deepep-v2-mode direct requires all ranks to share one NVLink domain",
        )

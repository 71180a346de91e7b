"""How SGLang places its ranks and chooses a library, and how it sets up those other than DeepEP."""

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.frameworks import shared_calls
from epsim.libraries.frameworks.sglang import deepep
from epsim.libraries.frameworks.sglang.batches import SglangBatches, explain_token_limit, find_batches
from epsim.libraries.frameworks.sglang.flags import SglangDeployment

_FP8_BLOCK = 128
_MORI_LIMIT = "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_ONE_SIDED_LIMIT = "SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK"


def deploy(deployment: SglangDeployment) -> None:
    flags = deployment.flags
    backend = "deepep" if flags.enable_deepep_moe else flags.moe_a2a_backend
    # People shorten the printed arguments when they paste a log.
    deployment.names_library = (
        backend != "none" or not deployment.is_logged or "moe_a2a_backend" in flags.model_fields_set
    )
    _place_ranks(deployment, backend)
    if backend != "none":
        flag = "remove --enable-deepep-moe" if flags.enable_deepep_moe else "pass --moe-a2a-backend none"
        deployment.other_backend = f"To use NCCL, {flag}."
    batches = find_batches(deployment)
    match backend:
        case "none":
            _add_nccl_calls(deployment, batches)
        case "deepep":
            _limit_free_memory(deployment)
            deepep.add_v1_calls(deployment, batches)
        case "deepep_v2":
            _limit_free_memory(deployment)
            deepep.add_v2_calls(deployment, batches)
        case "mori":
            _add_mori_calls(deployment, batches)
        case "flashinfer" | "flashinfer_nvlink_one_sided":
            _add_one_sided_calls(deployment, batches)
        case _:
            deployment.not_modelled = f"epsim does not model the library of --moe-a2a-backend {backend}"


def _place_ranks(deployment: SglangDeployment, backend: str) -> None:
    """Tokens move among all `--tp-size` ranks, whatever `--ep-size` is."""
    flags = deployment.flags
    world, nodes = flags.tp_size * flags.pp_size, flags.nnodes or 1
    replicas = 1 if flags.enable_dp_attention else flags.dp_size
    dp_attention = "use --attn-dp-size" if deployment.has_version(">=0.5.22") else "add --enable-dp-attention"
    if replicas > 1 and (nodes > 1 or world * replicas > deployment.hardware.gpus_per_node):
        deployment.refuse(
            "replicas-exceed-node",
            f"without DP attention, --dp-size starts {replicas} whole servers, whose {world * replicas} ranks must be "
            "on one node",
            fix=f"For DP attention, {dp_attention}.",
        )
    if flags.tp_size % flags.attention_groups:
        deployment.refuse(
            "tp-not-divisible",
            f"--tp-size {flags.tp_size} cannot be divided into {flags.attention_groups} attention groups",
            fix="Make the DP size a divisor of --tp-size.",
        )
    if world % nodes:
        deployment.refuse(
            "ranks-not-divisible",
            f"{world} ranks cannot be divided evenly among {nodes} nodes",
            fix="Make --nnodes a divisor of --tp-size x --pp-size.",
            signature="AssertionError: tp_size must be divisible by number of nodes",
        )
    deployment.spread_ranks(
        ep=flags.tp_size,
        world=world,
        nodes=nodes if flags.nnodes or (deployment.sees_nodes and not flags.use_ray) else None,
        fix=lambda count: f"Pass --nnodes {count}, with --node-rank and --dist-init-addr on each node.",
    )
    if flags.ep_num_redundant_experts:
        deployment.keys["workload.redundant_experts"] = flags.ep_num_redundant_experts
    ep = flags.ep_size if backend == "none" and not flags.enable_ep_moe else flags.tp_size
    if flags.ep_size not in (1, ep):
        message = f"with --moe-a2a-backend {backend}, SGLang replaces --ep-size {flags.ep_size} by --tp-size {ep}"
        deployment.report("warning", "ep-size-overwritten", message, fix="Set --tp-size to the EP size that you want.")
    _check_expert_slices(deployment, ep)
    signature = "assert num_physical_experts % ep_size == 0"
    shared_calls.check_experts_divide(
        deployment, ep, redundant_flag="--ep-num-redundant-experts {}", signature=signature
    )
    shared_calls.warn_if_experts_exceed_memory(deployment, world)


def _check_expert_slices(deployment: SglangDeployment, ep: int) -> None:
    """The ranks that do not hold different experts each hold a slice of the same ones."""
    tp, model = deployment.flags.tp_size, deployment.model
    if tp % ep:
        deployment.refuse(
            "tp-not-divisible", f"--ep-size {ep} does not divide --tp-size {tp}", fix=f"Pass --ep-size {tp}."
        )
    elif model and deployment.checkpoint_format == "fp8" and model.moe_intermediate_size % (tp // ep * _FP8_BLOCK):
        message = (
            f"each expert's {model.moe_intermediate_size:,} columns are cut into {tp // ep} slices. If its FP8 weights "
            f"have blocks of {_FP8_BLOCK} columns, SGLang refuses that"
        )
        deployment.report("warning", "slices-split-fp8-blocks", message, fix=f"Pass --ep-size {tp}.")


def _limit_free_memory(deployment: SglangDeployment) -> None:
    """SGLang allocates DeepEP's buffer at the first call, after the weights and the KV cache have taken their share."""
    if (fraction := deployment.flags.mem_fraction_static) and not deployment.hardware.is_assumed:
        deployment.keys["cluster.free_memory_gib"] = round((1 - fraction) * deployment.hardware.gpu.memory_gib, 2)


def _add_nccl_calls(deployment: SglangDeployment, batches: SglangBatches) -> None:
    flags = deployment.flags
    has_groups = flags.attention_groups > 1
    can_overlap = deployment.has_version("<0.5.7") or (has_groups and deployment.has_version(">=0.5.15"))
    if flags.enable_two_batch_overlap and not can_overlap:
        deployment.refuse(
            "overlap-not-supported",
            "two-batch overlap needs a dispatch to overlap",
            fix="Remove --enable-two-batch-overlap, or pass --moe-a2a-backend deepep.",
            signature="ValueError: When enabling two batch overlap",
        )
    tokens_by_phase = batches.tokens_by_phase()
    if not has_groups:
        shared_calls.add_all_reduce(
            deployment,
            {phase: tokens * flags.tp_size for phase, tokens in tokens_by_phase.items()},
            why="there is neither DP attention nor an all-to-all backend",
            fix="To dispatch tokens, pass --moe-a2a-backend deepep.",
        )
        return
    for phase, tokens in tokens_by_phase.items():
        padding = "sum_len" if phase == "prefill" else "max_len"
        shared_calls.add_all_gather(deployment, {phase: tokens}, dp_padding_mode=padding, gather_topk=False)


def _add_mori_calls(deployment: SglangDeployment, batches: SglangBatches) -> None:
    variables = deployment.variables
    if deployment.flags.deepep_mode == "low_latency" or variables.SGLANG_MORI_EP_V2:
        choice = "SGLANG_MORI_EP_V2" if variables.SGLANG_MORI_EP_V2 else "--deepep-mode low_latency"
        deployment.not_modelled = f"epsim does not model the kernels of MORI that {choice} selects"
        return
    # SGLang checks an attention group's whole chunk, although its ranks share it.
    chunk_tokens = batches.chunk_tokens if "prefill" in batches.phases else 0
    max_tokens = deployment.token_limit(_MORI_LIMIT, 4096, max(chunk_tokens, *batches.tokens_by_phase().values()))
    if chunk_tokens > max_tokens:
        chunk_flag = f"--chunked-prefill-size {max_tokens * deployment.flags.attention_groups}"
        deployment.refuse(
            "tokens-exceed-max",
            f"a prefill chunk is {chunk_tokens:,} tokens, and the buffer holds {max_tokens:,} per rank",
            fix=f"Pass {chunk_flag}, or set {_MORI_LIMIT}={chunk_tokens}.",
            signature=f"AssertionError: {_MORI_LIMIT} (default 4096) must be",
        )
    is_low_latency = max_tokens <= variables.SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD
    keys = shared_calls.mori_keys(deployment, is_low_latency=is_low_latency, blocks=64, warps=8, qps=2)
    keys |= {"workload.max_tokens": max_tokens} | shared_calls.quantized_dtype(deployment, "fp8")
    if variables.SGLANG_MORI_DISPATCH_DTYPE in ("bf16", "fp8"):
        keys["workload.dispatch_dtype"] = variables.SGLANG_MORI_DISPATCH_DTYPE
    elif "4" in variables.SGLANG_MORI_DISPATCH_DTYPE + deployment.checkpoint_format:
        keys["workload.dispatch_dtype"] = "fp8"
        deployment.assumed.append("tokens are dispatched in FP8, because epsim does not model MORI's FP4")
    if variables.SGLANG_MORI_PREALLOC_MAX_RECV_TOKENS:
        keys["stack.options.max_total_recv_tokens"] = variables.SGLANG_MORI_PREALLOC_MAX_RECV_TOKENS
    fixes = {"small-max-tokens": f"Set {_MORI_LIMIT}=256 or more."}
    shared_calls.add_phases(deployment, batches.tokens_by_phase(max_tokens), keys, fixes)
    explain_token_limit(deployment, batches, _MORI_LIMIT, max_tokens)


def _add_one_sided_calls(deployment: SglangDeployment, batches: SglangBatches) -> None:
    flags = deployment.flags
    needs_every_rank = deployment.has_version(">=0.5.13,<0.5.22") and flags.attention_tp > 1
    if needs_every_rank or (flags.attention_groups == 1 and deployment.has_version(">=0.5.22")):
        dp_flags = "--attn-dp-size {}" if deployment.has_version(">=0.5.22") else "--dp-size {} --enable-dp-attention"
        deployment.refuse(
            "needs-dp-attention",
            "SGLang runs FlashInfer's all-to-all only with DP attention",
            fix=f"Pass {dp_flags.format(flags.tp_size)}.",
            signature="AssertionError: Flashinfer MoE A2A",
        )
    graph_tokens = batches.graph_requests * batches.tokens_per_request
    needed = max(batches.chunk_tokens if phase == "prefill" else graph_tokens for phase in batches.phases)
    if deployment.has_version("<0.5.13"):
        # These versions multiply the variable by the EP size, and so allow a rank that many times more tokens.
        max_tokens = deployment.ep * deployment.token_limit(_ONE_SIDED_LIMIT, 1024, ceil_div(needed, deployment.ep))
    else:
        max_tokens = deployment.token_limit(_ONE_SIDED_LIMIT, max(batches.chunk_tokens, 4096), needed)
    if needed > max_tokens and deployment.has_version(">=0.5.22"):
        deployment.refuse(
            "tokens-exceed-max",
            f"a batch is {needed:,} tokens, and the workspace holds {max_tokens:,} per rank",
            fix=f"Set {_ONE_SIDED_LIMIT}={needed}.",
            signature="ValueError: FlashInfer MoE A2A per-rank token budget exceeds its workspace",
        )
    dtypes = () if deployment.variables.SGLANG_MOE_NVFP4_DISPATCH is False else ("nvfp4",)
    keys = shared_calls.library_keys("trtllm") | shared_calls.quantized_dtype(deployment, *dtypes)
    shared_calls.add_phases(deployment, batches.tokens_by_phase(max_tokens), keys | {"workload.max_tokens": max_tokens})
    explain_token_limit(deployment, batches, _ONE_SIDED_LIMIT, max_tokens)

"""How many tokens an SGLang rank dispatches in prefill and in decode."""

from dataclasses import dataclass

from epsim._util.units_and_rounding import ceil_div
from epsim.formats.result import Finding
from epsim.libraries.frameworks.sglang.flags import SglangDeployment
from epsim.libraries.shared.nvshmem import DEFAULT_QP_DEPTH

_LEAST_DEFAULT_REQUESTS = 2048
"""Without `--max-running-requests`, an attention group may run at least this many requests."""
_SPECULATIVE_REQUESTS = 48
_DEFAULT_DRAFT_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class SglangBatches:
    """The largest batches of one attention group, whose ranks share each batch equally."""

    chunk_tokens: int
    """The prefill chunk, or 0 if chunking is off."""
    prefill_tokens: int
    graph_requests: int
    """The largest decode batch that is captured in a CUDA graph at start-up, or 0 if none is."""
    running_requests: int | None
    """The limit on a decode batch, or None if only the KV cache limits it."""
    tokens_per_request: int
    calls_per_batch: int
    """The number of dispatch calls that share a batch: one per rank, or two with two-batch overlap."""
    phases: tuple[str, ...]

    def decode_tokens_per_rank(self, requests: int) -> int:
        return ceil_div(requests * self.tokens_per_request, self.calls_per_batch)

    def requests_within(self, max_tokens: int) -> int:
        return max_tokens * self.calls_per_batch // self.tokens_per_request

    def tokens_by_phase(self, max_tokens: int | None = None) -> dict[str, int]:
        """Returns the tokens per dispatch call. A decode batch that nothing sizes is one that fits `max_tokens`."""
        if requests := self.running_requests or self.graph_requests:
            decode_tokens = self.decode_tokens_per_rank(requests)
        else:
            decode_tokens = min(self.decode_tokens_per_rank(_LEAST_DEFAULT_REQUESTS), max_tokens or 128)
        tokens = {"prefill": ceil_div(self.prefill_tokens, self.calls_per_batch), "decode": decode_tokens}
        return {phase: tokens[phase] for phase in self.phases}


def find_batches(deployment: SglangDeployment) -> SglangBatches:
    flags, groups = deployment.flags, deployment.flags.attention_groups
    chunk_tokens = flags.chunked_prefill_size or _default_chunk_tokens(deployment)
    # A log shows the chunk after SGLang has divided it.
    chunk_tokens = max(chunk_tokens if deployment.is_logged else chunk_tokens // groups, 0)
    tokens_per_request, requests = 1, flags.max_running_requests
    if flags.speculative_algorithm:
        steps = flags.speculative_num_steps
        tokens_per_request = flags.speculative_num_draft_tokens or (steps + 1 if steps else _DEFAULT_DRAFT_TOKENS)
        requests = requests or _SPECULATIVE_REQUESTS
    running_requests = max(requests // groups, 1) if requests else None
    graph_requests = _largest_graph(deployment)
    return SglangBatches(
        chunk_tokens=chunk_tokens,
        prefill_tokens=chunk_tokens or flags.max_prefill_tokens,
        graph_requests=min(graph_requests, running_requests or graph_requests),
        running_requests=running_requests,
        tokens_per_request=tokens_per_request,
        calls_per_batch=flags.attention_tp * (2 if flags.enable_two_batch_overlap else 1),
        phases=("prefill", "decode") if flags.disaggregation_mode == "null" else (flags.disaggregation_mode,),
    )


def _default_chunk_tokens(deployment: SglangDeployment) -> int:
    memory_gib = deployment.hardware.gpu.memory_gib
    smallest_gib = 20 if deployment.has_version(">=1") else 35
    return 2048 if memory_gib < smallest_gib else 4096 if memory_gib < 60 else 8192 if memory_gib < 160 else 16384


def _largest_graph(deployment: SglangDeployment) -> int:
    flags, config = deployment.flags, deployment.flags.cuda_graph_config.decode
    is_normal_only = flags.deepep_mode == "normal" and (flags.enable_deepep_moe or flags.moe_a2a_backend == "deepep")
    is_disabled = "disabled" in (flags.cuda_graph_backend_decode, config.backend)
    if is_disabled or is_normal_only or flags.disable_cuda_graph or flags.disable_decode_cuda_graph:
        return 0
    if sizes := config.bs or flags.cuda_graph_bs_decode or flags.cuda_graph_bs:
        return max(sizes)
    if largest := config.max_bs or flags.cuda_graph_max_bs_decode or flags.cuda_graph_max_bs:
        # Older versions capture only the sizes of a fixed list, which go up in steps of 8.
        return largest if deployment.has_version(">=0.5.10") or largest < 16 else largest // 8 * 8
    if flags.max_running_requests and deployment.has_version(">=1"):
        return flags.max_running_requests
    memory_gib = deployment.hardware.gpu.memory_gib
    if deployment.has_version("<0.5.3"):
        return 160 if memory_gib <= 96 else 256 if memory_gib <= 175 else 512
    if memory_gib < 60:
        return 80 if memory_gib < 35 and deployment.has_version("<1") else 160
    return 256 if flags.tp_size < 4 and memory_gib < 160 else 512


def explain_token_limit(
    deployment: SglangDeployment, batches: SglangBatches, variable: str, max_tokens: int, *, at_most: int | None = None
) -> None:
    """Says for each phase how to keep its batches within `max_tokens`, and when a larger batch would come.

    `variable` sets `max_tokens`, and may not exceed `at_most`.
    """
    groups, requests = deployment.flags.attention_groups, batches.requests_within(max_tokens)
    graph_flag = "--cuda-graph-max-bs-decode" if deployment.has_version(">=0.5.20") else "--cuda-graph-max-bs"
    smaller_batch = {
        "prefill": f"--chunked-prefill-size {max_tokens * batches.calls_per_batch * groups}",
        "decode": f"--max-running-requests {requests * groups}",
    }
    for phase, calls in deployment.phases.items():
        if calls.keys.get("workload.max_tokens") != max_tokens:
            continue
        tokens = calls.keys["workload.tokens"]
        fix = f"Pass {smaller_batch[phase]}"
        if phase == "prefill" and deployment.is_logged and groups > 1:
            fix += f" (the log shows that flag divided by {groups})"
        depth = 2 * (tokens + 1)
        needs_depth = at_most and depth > DEFAULT_QP_DEPTH and not deployment.hardware.has_multi_node_nvlink
        and_depth = f" and NVSHMEM_QP_DEPTH={depth}" if needs_depth and deployment.has_version("<0.5.19") else ""
        fix += "." if at_most and tokens > at_most else f", or set {variable}={tokens}{and_depth}."
        if phase == "prefill":
            fix += " It starts, and fails at the first long prompt."
        elif batches.graph_requests > requests:
            fix += f" It fails while it captures CUDA graphs; {graph_flag} {requests} alone only delays that."
        else:
            fix += f" It starts, and fails when an attention group runs over {requests} requests."
        calls.fixes = {**calls.fixes, "tokens-exceed-max": fix, "receive-buffer-overflow": fix}
        is_unlimited = batches.running_requests is None and requests < _LEAST_DEFAULT_REQUESTS
        if phase == "decode" and tokens <= max_tokens and is_unlimited:
            message = (
                f"the buffers hold {max_tokens:,} tokens per rank, and only the KV cache limits a decode batch. It "
                f"fails if an attention group ever runs over {requests:,} requests"
            )
            fix = f"Pass {smaller_batch[phase]}."
            calls.findings.append(Finding(id="batch-not-limited", severity="warning", message=message, fix=fix))

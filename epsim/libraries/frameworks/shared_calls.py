"""The calls and checks that several frameworks have in common."""

from collections.abc import Mapping

from epsim._util.units_and_rounding import GIB, ceil_div
from epsim.libraries.frameworks.deployment import AnyDeployment, PhaseCalls, ScenarioKeys
from epsim.libraries.mori import buffer_sizes as mori_buffers

_BYTES_PER_WEIGHT = {"bf16": 2, "fp8": 1, "nvfp4": 0.5, "4-bit": 0.5}
_MODE_OF_PHASE = {"prefill": "normal", "decode": "low_latency", "training": "normal"}


def library_keys(library: str, **options: object) -> ScenarioKeys:
    """Returns the keys that select a library and pass it these options. An option that is None is left out."""
    stated = {f"stack.options.{name}": value for name, value in options.items() if value is not None}
    return {"stack.library": library} | stated


def add_phases(
    deployment: AnyDeployment,
    tokens_by_phase: Mapping[str, int],
    keys: ScenarioKeys,
    fixes: Mapping[str, str] | None = None,
) -> None:
    """Adds phases that make the same calls with different batches. Unless `keys` has a mode, each has its usual one."""
    for phase, tokens in tokens_by_phase.items():
        batch = {"workload.mode": _MODE_OF_PHASE[phase], "workload.tokens": tokens}
        deployment.phases[phase] = PhaseCalls(batch | keys, fixes or {})


def add_all_gather(deployment: AnyDeployment, tokens_by_phase: Mapping[str, int], **options: object) -> None:
    """Adds phases in which every rank gathers all tokens, so that the experts need not divide among the ranks."""
    keys = library_keys("nccl-agrs", **options)
    if deployment.model and deployment.model.experts % deployment.ep:
        keys["stack.unchecked"] = ["experts-not-divisible"]
    add_phases(deployment, tokens_by_phase, keys | {"workload.dispatch_dtype": "bf16"})


def add_all_reduce(deployment: AnyDeployment, tokens_by_phase: Mapping[str, int], *, why: str, fix: str) -> None:
    """Adds phases without a dispatch: every rank has all tokens, and an all-reduce sums the experts' outputs."""
    message = (
        f"{why}, so no tokens are dispatched. An all-reduce over {deployment.ep} ranks sums the experts' outputs. The "
        "times are those of NCCL's all-gather and reduce-scatter, and the framework's own all-reduce may be faster"
    )
    deployment.report("warning", "no-dispatch", message, fix=fix)
    shares = {phase: ceil_div(tokens, deployment.ep) for phase, tokens in tokens_by_phase.items()}
    add_all_gather(deployment, shares, gather_topk=False)


def mori_keys(deployment: AnyDeployment, *, is_low_latency: bool, blocks: int, warps: int, qps: int) -> ScenarioKeys:
    """Returns MORI's settings. The arguments are for several nodes, where half of the blocks serve RDMA."""
    deployment.leave_unset(mori_buffers.HEAP_SIZE, f"{mori_buffers.DEFAULT_HEAP_BYTES // GIB}G")
    if not deployment.crosses_nodes:
        return library_keys("mori", kernel_type="IntraNode", block_num=80, warp_num_per_block=16, num_qp_per_pe=qps)
    return library_keys(
        "mori",
        kernel_type="InterNodeV1LL" if is_low_latency else "InterNodeV1",
        block_num=blocks,
        rdma_block_num=blocks // 2,
        warp_num_per_block=warps,
        num_qp_per_pe=qps,
    )


def quantized_dtype(deployment: AnyDeployment, *supported: str) -> ScenarioKeys:
    """Returns the dispatch type of a path that sends tokens in the experts' format if it can, and else in BF16."""
    checkpoint_format = deployment.checkpoint_format
    return {"workload.dispatch_dtype": checkpoint_format if checkpoint_format in supported else "bf16"}


def check_experts_divide(deployment: AnyDeployment, ep: int, *, redundant_flag: str, signature: str) -> None:
    """Refuses an EP size that does not divide the experts. `redundant_flag` has `{}` for the number that would."""
    if not (model := deployment.model):
        return
    redundant = deployment.keys.get("workload.redundant_experts", 0)
    if (model.experts + redundant) % ep:
        deployment.refuse(
            "experts-not-divisible",
            f"{model.experts + redundant} experts cannot be divided evenly among {ep} ranks",
            fix=f"Pass {redundant_flag.format(model.redundant_experts_for(ep, redundant))}, or change the EP size.",
            signature=signature,
        )


def warn_if_experts_exceed_memory(deployment: AnyDeployment, ranks: int) -> None:
    """Warns if the routed experts, split over that many ranks, are more than a GPU holds."""
    model, gpu = deployment.model, deployment.hardware.gpu
    if not model or deployment.hardware.is_assumed:
        return
    parameters = model.moe_layers * model.experts * model.expert_parameters
    size_gib = parameters * _BYTES_PER_WEIGHT[deployment.checkpoint_format] / ranks / GIB
    if size_gib > 0.9 * gpu.memory_gib:
        message = (
            f"in {deployment.checkpoint_format}, the routed experts alone take {size_gib:,.0f} GiB per rank, and the "
            f"{gpu.name} has {gpu.memory_gib:g} GiB. The model is unlikely to load"
        )
        fix = "Use more GPUs or a smaller format. `epsim plan` counts all weights and the KV cache."
        deployment.report("warning", "weights-exceed-memory", message, fix=fix)
        if not deployment.offloads_weights:
            deployment.why_not_loaded = f"the routed experts alone take {size_gib:,.0f} of {gpu.memory_gib:g} GiB"

"""Checks whether a rank's expert weights and communication buffers fit in GPU memory beside the reserve."""

from epsim._util.units_and_rounding import GIB
from epsim.formats.result import Finding
from epsim.job.job import AnyJob
from epsim.studies.plan.request import DEFAULT_RESERVE_FRACTION, PlanRequest

DOES_NOT_FIT = "does-not-fit"
_MATRICES_PER_EXPERT = 3
"""An expert has a gate, an up and a down projection."""


def expert_weight_bytes(request: PlanRequest, job: AnyJob) -> int:
    """Returns the size of one rank's routed experts and its copy of the shared experts, over all MoE layers."""
    model = request.model
    num_matrices = (job.workload.local_experts + model.shared_experts) * model.moe_layers * _MATRICES_PER_EXPERT
    return num_matrices * model.hidden * model.moe_intermediate_size * request.weight_bits // 8


def buffer_budget_bytes(request: PlanRequest, job: AnyJob) -> int:
    """Returns the memory that the experts and the reserve leave for one rank's buffers. It can be negative."""
    per_rank_gib = (job.topology.gpu.memory_gib - _reserve_gib(request, job)) / job.topology.ranks_per_gpu
    return int(per_rank_gib * GIB) - expert_weight_bytes(request, job)


def out_of_memory_finding(request: PlanRequest, job: AnyJob, buffer_bytes: int) -> Finding:
    """Returns the finding for a job whose weights, buffers and reserve exceed the GPU's memory."""
    return Finding(
        id=DOES_NOT_FIT,
        message=f"at EP{job.workload.ep} the experts take {expert_weight_bytes(request, job) / GIB:.1f} GiB, the"
        f" buffers {buffer_bytes / GIB:.1f} and the reserve {_reserve_gib(request, job):.1f},"
        f" out of {job.topology.gpu.memory_gib:g} GiB",
        fix=f"{_suggest_fix(request, job)}, or lower --weight-bits or --reserve-gib.",
    )


def _suggest_fix(request: PlanRequest, job: AnyJob) -> str:
    budget_bytes = buffer_budget_bytes(request, job)
    if budget_bytes > 0:
        return "Use a smaller batch or a larger EP size"
    # Only the weights are counted here, because the buffers change with the EP size.
    model, local_experts = request.model, job.workload.local_experts
    bytes_per_expert = expert_weight_bytes(request, job) // (local_experts + model.shared_experts)
    max_local_experts = local_experts + budget_bytes // bytes_per_expert if bytes_per_expert else 0
    if max_local_experts < 1:
        return "The experts do not fit at any EP size. Use a GPU with more memory"
    return f"The experts need {-(-model.experts // max_local_experts)} GPUs or more. Use a larger EP size"


def _reserve_gib(request: PlanRequest, job: AnyJob) -> float:
    if request.reserve_gib is None:
        return DEFAULT_RESERVE_FRACTION * job.topology.gpu.memory_gib
    return request.reserve_gib

"""Checks whether a rank's weights, KV cache and communication buffers fit in its GPU's memory."""

from dataclasses import dataclass

from epsim import libraries
from epsim._util.units_and_rounding import GIB, ceil_div
from epsim.formats.result import Finding
from epsim.job.compute.memory import expert_weight_bytes, kv_cache_bytes, other_weight_bytes
from epsim.studies.plan.request import PlanRequest
from epsim.studies.step.step_setup import StepSetup

DOES_NOT_FIT = "does-not-fit"
WORKSPACE_FRACTION = 0.15
"""The part of a GPU's memory for activations, CUDA graphs and the runtime."""
UNKNOWN_RESERVE_FRACTION = 0.25
"""The part for everything but the experts and the buffers, where the attention and the KV cache are not counted."""


@dataclass(frozen=True, kw_only=True)
class RankMemory:
    total_bytes: int
    expert_bytes: int
    buffer_bytes: int
    other_weight_bytes: int | None
    kv_cache_bytes: int | None
    reserve_bytes: int
    """What is set aside besides the other parts."""

    @property
    def free_bytes(self) -> int:
        """The memory that is left, which is negative if the parts do not fit."""
        return self.total_bytes - sum(self.parts.values())

    @property
    def parts(self) -> dict[str, int]:
        parts = {
            "the experts": self.expert_bytes,
            "the other weights": self.other_weight_bytes,
            "the KV cache": self.kv_cache_bytes,
            "the buffers": self.buffer_bytes,
            "the reserve": self.reserve_bytes,
        }
        return {name: size_bytes for name, size_bytes in parts.items() if size_bytes is not None}


def count_memory(request: PlanRequest, setup: StepSetup) -> RankMemory:
    """Counts a rank's memory without a simulation. A stated reserve includes the other weights and the KV cache."""
    job, model, shape = setup.job, request.model, setup.shape
    total_bytes = job.topology.gpu.memory_gib * GIB / job.topology.ranks_per_gpu
    other_bytes, kv_bytes, reserve_bytes = None, None, UNKNOWN_RESERVE_FRACTION * total_bytes
    stated_bytes = None if request.reserve_gib is None else request.reserve_gib * GIB / job.topology.ranks_per_gpu
    if request.knows_kv_cache and shape.phase != "training":
        other_bytes, kv_bytes = other_weight_bytes(model, shape), kv_cache_bytes(model, shape)
        reserve_bytes = WORKSPACE_FRACTION * total_bytes
        if stated_bytes is not None:
            reserve_bytes = max(stated_bytes - other_bytes - kv_bytes, min(stated_bytes, reserve_bytes))
    elif stated_bytes is not None:
        reserve_bytes = stated_bytes
    return RankMemory(
        total_bytes=int(total_bytes),
        # In training, pipeline stages divide the layers, and a plan does not know how.
        expert_bytes=0 if shape.phase == "training" else expert_weight_bytes(model, shape, job.workload.local_experts),
        buffer_bytes=libraries.find(job.stack.library).buffer_bytes(job),
        other_weight_bytes=other_bytes,
        kv_cache_bytes=kv_bytes,
        reserve_bytes=int(reserve_bytes),
    )


def out_of_memory_finding(setup: StepSetup, memory: RankMemory) -> Finding:
    sizes = ", ".join(f"{name} {size_bytes / GIB:.1f}" for name, size_bytes in memory.parts.items())
    return Finding(
        id=DOES_NOT_FIT,
        message=f"at EP{setup.job.workload.ep} a rank needs {(memory.total_bytes - memory.free_bytes) / GIB:.1f} of its"
        f" {memory.total_bytes / GIB:.4g} GiB: {sizes}",
        fix=f"{_suggest_fix(setup, memory)}, or narrower --weights.",
    )


def _suggest_fix(setup: StepSetup, memory: RankMemory) -> str:
    spare_bytes = memory.free_bytes + memory.buffer_bytes + (memory.kv_cache_bytes or 0)
    if memory.reserve_bytes > UNKNOWN_RESERVE_FRACTION * memory.total_bytes:
        return "Use a smaller --reserve-gib"
    fp8_cache = ", --kv-dtype fp8" if setup.shape.kv.size_bytes > 1 else ""
    if 0 < spare_bytes < (memory.kv_cache_bytes or 0) / max(setup.shape.requests, 1):
        return f"Not even one request fits. Use a shorter --context{fp8_cache} or a larger EP size"
    if spare_bytes > 0:
        shorter = f", a shorter --context{fp8_cache}" if memory.kv_cache_bytes else ""
        return f"Use a smaller batch{shorter} or a larger EP size"
    # Only the weights are counted here, because the buffers change with the EP size.
    model, local_experts = setup.model, setup.job.workload.local_experts
    bytes_per_expert = memory.expert_bytes - expert_weight_bytes(model, setup.shape, local_experts - 1)
    max_local_experts = local_experts + spare_bytes // bytes_per_expert if bytes_per_expert > 0 else 0
    if max_local_experts < 1:
        return "The weights do not fit at any EP size. Use a GPU with more memory"
    return f"The experts need {ceil_div(model.experts, max_local_experts)} GPUs or more. Use a larger EP size"

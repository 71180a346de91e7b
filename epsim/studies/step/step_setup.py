"""Everything that decides the time of one step, and the jobs whose simulations give its communication times."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario, Stack, Workload
from epsim.inputs.resolve import resolve
from epsim.job.compute.step_shape import StepShape
from epsim.job.job import AnyJob
from epsim.job.workload.architecture import GroupedQueryAttention
from epsim.job.workload.model_presets import MoeModel
from epsim.libraries.vendor import broken_rule
from epsim.studies.step.own_times import ComputeProfile


@dataclass(frozen=True, kw_only=True, eq=False)
class StepSetup:
    scenario: Scenario
    """The cluster, the library, the model and the EP size. The batch is left to `shape`."""
    model: MoeModel
    shape: StepShape
    overlaps: tuple[str, ...] = ("none",)
    """The names of the schedules that the framework may use. The step takes the fastest."""
    attention_profile: ComputeProfile | None = None
    expert_profile: ComputeProfile | None = None
    counts_compute: bool = True
    overlaps_host: bool = True
    """Whether the host prepares each step while the GPU runs the one before."""
    has_even_routing: bool = False
    """Whether the experts are equally popular, which those of a real model are not even after rebalancing."""

    def with_batch(self, batch: int) -> Self:
        return replace(self, shape=replace(self.shape, batch=batch))

    @property
    def decodes_without_graphs(self) -> bool:
        """Whether it decodes in the mode that its library has for prefill."""
        is_normal = (
            self.job.workload.mode == "normal" and not libraries.find(self.job.stack.library).modes_share_kernels
        )
        return self.shape.phase == "decode" and is_normal

    @cached_property
    def job(self) -> AnyJob:
        """The job of one layer's dispatch and combine. Tokens are sent in the experts' input format, if possible."""
        scenario, weights = self.scenario.override({"workload.tokens": self.shape.rows}), self.shape.weights
        dtype = "bf16" if weights.size_bytes >= 2 else "nvfp4" if weights.name == "nvfp4" else None
        if dtype and not scenario.workload.dispatch_dtype:
            preferred = resolve(scenario.override({"workload.dispatch_dtype": dtype}))
            if not broken_rule(preferred):
                return preferred
        return resolve(scenario)

    @cached_property
    def tensor_parallel_job(self) -> AnyJob | None:
        """The job that gathers the tokens of a group that splits attention, and scatters the sums, if there is one."""
        if (tp := self.shape.attention_tp) == 1 or self.attention_profile or not self.counts_compute:
            return None
        workload = Workload(ep=tp, tokens=self.shape.rows, hidden=self.model.hidden, experts=tp, topk=1)
        stack = Stack(library=libraries.TENSOR_PARALLEL)
        return resolve(self.scenario.model_copy(update={"stack": stack, "workload": workload, "fault": ()}))

    @cached_property
    def second(self) -> Self:
        """The set-up of the second micro-batch: half of the batch, or in training the backward pass."""
        if self.shape.phase != "training":
            return replace(self, shape=self.shape.halved())
        return replace(self, scenario=self.scenario.override({"workload.cached_handle": True}))


def check_attention_tp(model: MoeModel, tp: int) -> None:
    """Raises `InputError` unless that many GPUs can split the model's attention heads."""
    attention = model.architecture and model.architecture.attention
    if attention and attention.heads % tp:
        raise InputError(f"an attention TP of {tp} does not divide the model's {attention.heads} heads")
    if isinstance(attention, GroupedQueryAttention) and max(attention.kv_heads, tp) % min(attention.kv_heads, tp):
        raise InputError(f"an attention TP of {tp} cannot split the model's {attention.kv_heads} KV heads evenly")

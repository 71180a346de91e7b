"""One batch or micro-batch with its simulated calls, and the sum of a step's layers."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from epsim._util.units_and_rounding import ceil_div
from epsim.formats.result import Finding
from epsim.job.compute.fitted_constants import ComputeCalibration, shipped_compute_calibration
from epsim.job.compute.layer import ATTENTION_STAGES, EXPERT_STAGES
from epsim.studies.run_summary import RunSummary
from epsim.studies.step.call_profile import CallProfile
from epsim.studies.step.overlap_schedules import OverlapSchedule
from epsim.studies.step.stage_times import StageTimes
from epsim.studies.step.step_setup import StepSetup

_LAYER_STAGES = (*ATTENTION_STAGES, *EXPERT_STAGES)
PASSES_PER_BACKWARD = 2
_SM_COPY_GBYTES_S = 30.0
"""One SM sends about this much. The fitted rates of a block of DeepEP's combine lie on either side of it."""


@dataclass(frozen=True, eq=False)
class SimulatedBatch:
    """One batch or micro-batch, with the simulations of its communication."""

    setup: StepSetup
    run: RunSummary
    tensor_parallel_run: RunSummary | None = None
    calibration: ComputeCalibration = field(default_factory=shipped_compute_calibration)

    @cached_property
    def stages(self) -> StageTimes:
        return StageTimes(self.setup, self.setup.job, self.run.max_over_mean_load or 1.0, self.calibration)

    @property
    def fatal_finding(self) -> Finding | None:
        return self.run.fatal_finding or (self.tensor_parallel_run or self.run).fatal_finding

    @property
    def communication_us(self) -> float:
        return sum(call.time_us for call in self.run.calls.values())

    @property
    def _hideable_us(self) -> float:
        """The part of the calls' time in which compute can have SMs."""
        num_sms = self.setup.job.topology.gpu.num_sms
        calls = self.run.calls.values()
        beside = (part for call in calls if _runs_beside(call, num_sms) for part in call.parts)
        return sum(call.flight_us for call in calls) + sum(
            part.time_us for part in beside if 2 * part.num_sms <= num_sms
        )

    def most_saved_by_splitting_us(self, batch: int) -> float:
        """Returns what two micro-batches would save per layer if they overlapped perfectly. It may be negative."""
        num_sms, hidden_us = self.setup.job.topology.gpu.num_sms, self._hideable_us * batch / self.setup.shape.batch
        half = self._guess_stage_us(ceil_div(batch, 2), sms_for_compute(self.run.calls, num_sms) / num_sms)
        return layer_compute_us(self._guess_stage_us(batch)) - max(2 * layer_compute_us(half) - hidden_us, 0)

    def guess_step_ms(self, batch: int, calls_us: float, saved_us: float = 0.0) -> float:
        """Returns a step at another batch, if its calls take `calls_us` and overlap saves `saved_us` per layer."""
        stage_us = self._guess_stage_us(batch)
        layer_us = layer_compute_us(stage_us) + calls_us - saved_us
        return sum_step_ms(self.stages.at_batch(batch), stage_us, layer_us, calls_us)

    def _guess_stage_us(self, batch: int, sm_share: float = 1.0) -> dict[str, float]:
        """Attention TP's collectives are taken to be proportional to the batch."""
        return self._with_collectives(self.stages.at_batch(batch).in_us(sm_share), batch / self.setup.shape.batch)

    def profiles(self, schedule: OverlapSchedule, factor: float) -> dict[str, CallProfile]:
        """Returns the calls as the schedule runs them, and `factor` times as long."""
        calls, workload = dict(self.run.calls), self.setup.job.workload
        if num_sms := schedule.combine_sms:
            copy_us = workload.tokens * workload.topk * 2 * workload.hidden / (num_sms * _SM_COPY_GBYTES_S * 1e3)
            calls["combine"] = CallProfile.of_one_kernel(num_sms, max(calls["combine"].time_us, copy_us))
        return {name: call.scale(factor) for name, call in calls.items()}

    def stage_us(self, sm_share: float = 1.0) -> dict[str, float]:
        """Returns the time of each stage, with attention TP's two collectives in the two stages of attention."""
        return self._with_collectives(self.stages.on_all_sms if sm_share == 1 else self.stages.in_us(sm_share))

    def _with_collectives(self, stage_us: dict[str, float], factor: float = 1.0) -> dict[str, float]:
        times_us = dict(stage_us)
        if times_us and self.tensor_parallel_run:
            for stage, call in zip(ATTENTION_STAGES, self.tensor_parallel_run.calls.values(), strict=True):
                times_us[stage] += factor * call.time_us
        return times_us


def layer_compute_us(stage_us: dict[str, float]) -> float:
    return sum(stage_us.get(stage, 0.0) for stage in _LAYER_STAGES)


def sum_step_ms(stages: StageTimes, stage_us: dict[str, float], layer_us: float, communication_us: float) -> float:
    """Returns the time of a step whose MoE layers take `layer_us` each. Dense and draft layers overlap nothing."""
    model, shape = stages.setup.model, stages.setup.shape
    dense_us = sum(stage_us.get(stage, 0.0) for stage in (*ATTENTION_STAGES, "dense"))
    if shape.phase == "training":
        return (model.moe_layers * layer_us + model.dense_layers * (1 + PASSES_PER_BACKWARD) * dense_us) / 1e3
    step_us = model.moe_layers * layer_us + model.dense_layers * dense_us + stage_us.get("head", 0.0)
    if shape.drafts:
        # A draft pass has one token per request. Its calls are taken to be as long as those of the other layers.
        draft_us = replace(stages, setup=replace(stages.setup, shape=replace(shape, draft_tokens=0))).on_all_sms
        step_us += shape.drafts * (layer_compute_us(draft_us) + draft_us.get("head", 0.0) + communication_us)
    if stage_us and not stages.has_own_times:
        step_us += stages.calibration.step.overhead_us + shape.requests * stages.calibration.step.request_us
    return step_us / 1e3


def sms_for_compute(calls: dict[str, CallProfile], num_sms: int) -> int:
    return num_sms - max((call.num_sms for call in calls.values() if _runs_beside(call, num_sms)), default=0)


def _runs_beside(call: CallProfile, num_sms: int) -> bool:
    """Compute leaves a call its SMs, unless the call has a hook or needs over half. Then the two take turns."""
    return not call.flight_us and 2 * call.num_sms <= num_sms

"""Puts a step together from its layers, and simulates the communication that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from epsim import libraries
from epsim._util.units_and_rounding import ceil_div
from epsim.engine.simulation import SimulationRecord
from epsim.formats.result import Finding
from epsim.job.compute.fitted_constants import ComputeCalibration, shipped_compute_calibration
from epsim.job.compute.layer import ATTENTION_STAGES, EXPERT_STAGES
from epsim.job.job import AnyJob
from epsim.studies.run_summary import RunSummary
from epsim.studies.simulation_pool import SimulationPool
from epsim.studies.step.call_profile import CallProfile
from epsim.studies.step.layer_program import replay_layers
from epsim.studies.step.overlap_schedules import NO_OVERLAP, TRAINING_WITHOUT_OVERLAP, OverlapSchedule, find_schedule
from epsim.studies.step.stage_times import StageTimes
from epsim.studies.step.step_setup import StepSetup

_LAYER_STAGES = (*ATTENTION_STAGES, *EXPERT_STAGES)
_PASSES_PER_BACKWARD = 2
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
        return sum(call.time_us if _runs_beside(call, num_sms) else call.flight_us for call in self.run.calls.values())

    def _guess_compute_us(self, batch: int) -> float:
        """Returns a layer's compute at another batch. Attention TP's collectives are taken to be proportional to it."""
        return layer_compute_us(self._guess_stage_us(batch))

    def most_saved_by_splitting_us(self, batch: int) -> float:
        """Returns what two micro-batches would save per layer if they overlapped perfectly. It may be negative."""
        scale, halves_us = batch / self.setup.shape.batch, 2 * self._guess_compute_us(ceil_div(batch, 2))
        return self._guess_compute_us(batch) - max(halves_us - self._hideable_us * scale, 0)

    def guess_step_ms(self, batch: int, calls_us: float, saved_us: float = 0.0) -> float:
        """Returns a step at another batch, if its calls take `calls_us` and overlap saves `saved_us` per layer."""
        stage_us = self._guess_stage_us(batch)
        layer_us = layer_compute_us(stage_us) + calls_us - saved_us
        return sum_step_ms(self.stages.at_batch(batch), stage_us, layer_us, calls_us)

    def _guess_stage_us(self, batch: int) -> dict[str, float]:
        return self._with_collectives(self.stages.at_batch(batch).on_all_sms, batch / self.setup.shape.batch)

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


class StepTime(NamedTuple):
    schedule: OverlapSchedule
    step_ms: float
    layer_us: float
    """The time of one MoE layer."""
    exposed_us: float
    """The communication time per MoE layer that compute does not hide."""


def layer_compute_us(stage_us: dict[str, float]) -> float:
    return sum(stage_us.get(stage, 0.0) for stage in _LAYER_STAGES)


def sum_step_ms(stages: StageTimes, stage_us: dict[str, float], layer_us: float, communication_us: float) -> float:
    """Returns the time of a step whose MoE layers take `layer_us` each. Dense and draft layers overlap nothing."""
    model, shape = stages.setup.model, stages.setup.shape
    dense_us = sum(stage_us.get(stage, 0.0) for stage in (*ATTENTION_STAGES, "dense"))
    if shape.phase == "training":
        return (model.moe_layers * layer_us + model.dense_layers * (1 + _PASSES_PER_BACKWARD) * dense_us) / 1e3
    step_us = model.moe_layers * layer_us + model.dense_layers * dense_us + stage_us.get("head", 0.0)
    if shape.drafts:
        # A draft pass has one token per request. Its calls are taken to be as long as those of the other layers.
        draft_us = replace(stages, setup=replace(stages.setup, shape=replace(shape, draft_tokens=0))).on_all_sms
        step_us += shape.drafts * (layer_compute_us(draft_us) + draft_us.get("head", 0.0) + communication_us)
    if stage_us and not stages.has_own_times:
        step_us += stages.calibration.step.overhead_us + shape.requests * stages.calibration.step.request_us
    return step_us / 1e3


@dataclass(frozen=True, eq=False)
class SimulatedStep:
    """A step's batch and, if a schedule needs it, its second micro-batch. Only one that does not fail has times."""

    whole: SimulatedBatch
    second: SimulatedBatch | None = None

    @property
    def job(self) -> AnyJob:
        return self.whole.setup.job

    @property
    def is_floor(self) -> bool:
        """Whether its times count communication alone."""
        return bool(self.whole.stages.why_unknown)

    @cached_property
    def schedules(self) -> list[OverlapSchedule]:
        """The overlap schedules that the set-up allows and that the library can run."""
        setup, library = self.whole.setup, libraries.find(self.job.stack.library)
        names = [] if self.is_floor else [name for name in setup.overlaps if name != NO_OVERLAP.name]
        can_send_blocks = library.has_single_batch_overlap and setup.job.workload.mode == "low_latency"
        if NO_OVERLAP.name in setup.overlaps and not can_send_blocks:
            names = [name for name in names if name != "sbo"]
        schedules = (find_schedule(name, setup.shape, self.job.topology.gpu.family) for name in names)
        return [each for each in schedules if setup.shape.batch > 1 or not each.splits_batch]

    @property
    def needs_second(self) -> bool:
        """Whether to simulate the second micro-batch. An estimated batch is not split if that cannot be faster."""
        whole = self.whole
        if whole.fatal_finding or whole.setup.shape.phase == "training":
            return not whole.fatal_finding
        if not any(map(_has_two_micro_batches, self.schedules)):
            return False
        if NO_OVERLAP.name not in whole.setup.overlaps or whole.stages.has_own_times:
            return True
        return whole.most_saved_by_splitting_us(whole.setup.shape.batch) > 0

    @cached_property
    def plain(self) -> StepTime:
        """The step without overlap, whose layer is the sum of its parts."""
        return self.time(NO_OVERLAP)

    @cached_property
    def overlapped(self) -> list[StepTime]:
        """The step under each overlap schedule whose micro-batches were simulated."""
        has_second = self.second and not self.second.fatal_finding
        return [self.time(each) for each in self.schedules if has_second or not _has_two_micro_batches(each)]

    @cached_property
    def fastest(self) -> StepTime:
        plain = [self.plain] if NO_OVERLAP.name in self.whole.setup.overlaps or not self.overlapped else []
        # Rounding keeps a schedule that gains nothing from being recommended.
        return min([*plain, *self.overlapped], key=lambda each: round(each.step_ms, 6))

    def time(self, schedule: OverlapSchedule, communication_factor: float = 1.0) -> StepTime:
        """Returns the step's time under a schedule, if every call takes `communication_factor` times as long."""
        stage_us, communication_us = self.whole.stage_us(), self.whole.communication_us * communication_factor
        if schedule is NO_OVERLAP:
            compute_us, exposed_us = layer_compute_us(stage_us), communication_us
            if self.whole.setup.shape.phase == "training":
                compute_us *= 1 + _PASSES_PER_BACKWARD
                exposed_us += self.backward_us * communication_factor
            layer_us = compute_us + exposed_us
        else:
            layer_us, compute_us, _ = self.run_layers(schedule, communication_factor)
        step_ms = sum_step_ms(self.whole.stages, stage_us, layer_us, communication_us)
        return StepTime(schedule, step_ms, layer_us, max(layer_us - compute_us, 0.0))

    @property
    def backward_us(self) -> float:
        """The time of the two calls of a layer's backward pass in training."""
        return (self.second if self.second and not self.second.fatal_finding else self.whole).communication_us

    def run_layers(
        self, schedule: OverlapSchedule, communication_factor: float = 1.0
    ) -> tuple[float, float, SimulationRecord]:
        """Returns a layer's time on the engine, the time of its compute alone on all SMs, and the engine's record."""
        batches, is_plain = {"A": self.whole}, schedule is NO_OVERLAP
        if is_plain and self.whole.setup.shape.phase == "training":
            schedule = TRAINING_WITHOUT_OVERLAP
        if self.second and _has_two_micro_batches(schedule):
            batches = {"A": self.second if schedule.splits_batch else self.whole, "B": self.second}
        profiles = {half: batch.profiles(schedule, communication_factor) for half, batch in batches.items()}
        gpu = self.job.topology.gpu
        compute_sms = gpu.num_sms if is_plain else _sms_for_compute(profiles["A"], gpu.num_sms)
        stage_us = {half: batch.stage_us(compute_sms / gpu.num_sms) for half, batch in batches.items()}
        if schedule.combine_sms:
            stage_us["A"] = self.whole.stage_us() | {
                name: stage_us["A"].get(name, 0.0) for name in schedule.beside_combine
            }
        layer_us, record = replay_layers(gpu, schedule, stage_us, profiles, compute_sms)
        full_us = {half: batch.stage_us() for half, batch in batches.items()}
        computed = (each for each in schedule.actions if each.verb == "compute")
        return layer_us, sum(full_us[each.micro_batch].get(each.name, 0.0) * each.fraction for each in computed), record


def _has_two_micro_batches(schedule: OverlapSchedule) -> bool:
    return any(action.micro_batch == "B" for action in schedule.actions)


def _sms_for_compute(calls: dict[str, CallProfile], num_sms: int) -> int:
    return num_sms - max((call.num_sms for call in calls.values() if _runs_beside(call, num_sms)), default=0)


def _runs_beside(call: CallProfile, num_sms: int) -> bool:
    """Compute leaves a call its SMs, unless the call has a hook or needs over half. Then the two take turns."""
    return not call.flight_us and 2 * call.num_sms <= num_sms


def simulate_steps(
    setups: Sequence[StepSetup], pool: SimulationPool, *, with_seconds: bool = True
) -> list[SimulatedStep]:
    """Simulates each set-up's batch and then, unless told not to, the second micro-batch of those that need one."""
    steps = [SimulatedStep(batch) for batch in _simulate_batches(setups, pool, "Simulating")]
    to_split = [step for step in steps if with_seconds and step.needs_second]
    seconds = _simulate_batches([step.whole.setup.second for step in to_split], pool, "Simulating micro-batches")
    second_by_step = dict(zip(to_split, seconds, strict=True))
    return [SimulatedStep(step.whole, second_by_step[step]) if step in second_by_step else step for step in steps]


def _simulate_batches(setups: Sequence[StepSetup], pool: SimulationPool, description: str) -> list[SimulatedBatch]:
    runs = iter(pool.run([job for each in setups for job in (each.job, each.tensor_parallel_job) if job], description))
    return [SimulatedBatch(each, next(runs), next(runs) if each.tensor_parallel_job else None) for each in setups]

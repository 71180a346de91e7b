"""Puts a step together from its layers, and simulates the communication that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from epsim import libraries
from epsim.engine.simulation import SimulationRecord
from epsim.formats.result import Finding
from epsim.job.compute.fitted_constants import ComputeCalibration, shipped_compute_calibration
from epsim.job.compute.layer import ATTENTION_STAGES, EXPERT_STAGES
from epsim.job.job import AnyJob
from epsim.studies.run_summary import CallProfile, RunSummary
from epsim.studies.simulation_pool import SimulationPool
from epsim.studies.step.layer_program import replay_layers
from epsim.studies.step.overlap_schedules import NO_OVERLAP, OverlapSchedule, find_schedule
from epsim.studies.step.stage_times import StageTimes
from epsim.studies.step.step_setup import StepSetup

_LAYER_STAGES = (*ATTENTION_STAGES, *EXPERT_STAGES)
_PASSES_PER_BACKWARD = 2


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
        return self.run.fatal_finding or (self.tensor_parallel_run and self.tensor_parallel_run.fatal_finding)

    @property
    def communication_us(self) -> float:
        return sum(call.time_us for call in self.run.calls.values())

    def stage_us(self, sm_share: float = 1.0) -> dict[str, float]:
        """Returns the time of each stage, with attention TP's two collectives in the two stages of attention."""
        times_us = dict(self.stages.on_all_sms if sm_share == 1 else self.stages.in_us(sm_share))
        if times_us and self.tensor_parallel_run:
            for stage, call in zip(ATTENTION_STAGES, self.tensor_parallel_run.calls.values(), strict=True):
                times_us[stage] += call.time_us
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
class Step:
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
        if NO_OVERLAP.name in setup.overlaps and not (library.has_receive_hook and setup.job.workload.mode != "normal"):
            names = [name for name in names if name != "sbo"]  # Only low-latency kernels send finished blocks.
        schedules = (find_schedule(name, setup.shape.phase, self.job.topology.gpu.family) for name in names)
        return [each for each in schedules if setup.shape.batch > 1 or not each.splits_batch]

    @cached_property
    def plain(self) -> StepTime:
        """The step without overlap, whose layer is the sum of its parts."""
        return self.time(NO_OVERLAP)

    @cached_property
    def overlapped(self) -> list[StepTime]:
        """The step under each overlap schedule whose micro-batches were simulated."""
        has_second = self.second and not self.second.fatal_finding
        return [self.time(each) for each in self.schedules if has_second or not _needs_second(each)]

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
        batches = {"A": self.whole}
        if self.second and _needs_second(schedule):
            batches = {"A": self.second if schedule.splits_batch else self.whole, "B": self.second}
        profiles = {
            half: {name: _adapt(each, name, schedule, communication_factor) for name, each in batch.run.calls.items()}
            for half, batch in batches.items()
        }
        gpu = self.job.topology.gpu
        compute_sms = gpu.num_sms if schedule is NO_OVERLAP else _sms_for_compute(profiles["A"], gpu.num_sms)
        stage_us = {half: batch.stage_us(compute_sms / gpu.num_sms) for half, batch in batches.items()}
        if schedule.combine_sms:  # Only the stages beside combine give up SMs.
            stage_us["A"] |= {name: us for name, us in self.whole.stage_us().items() if name != "experts down"}
        layer_us, record = replay_layers(gpu, schedule, stage_us, profiles, compute_sms)
        full_us = {half: batch.stage_us() for half, batch in batches.items()}
        computed = (each for each in schedule.actions if each.verb == "compute")
        return layer_us, sum(full_us[each.micro_batch].get(each.name, 0.0) * each.fraction for each in computed), record


def _needs_second(schedule: OverlapSchedule) -> bool:
    return any(action.micro_batch == "B" for action in schedule.actions)


def _adapt(profile: CallProfile, name: str, schedule: OverlapSchedule, factor: float) -> CallProfile:
    if schedule.combine_sms and name == "combine":
        return CallProfile(num_sms=schedule.combine_sms, send_us=profile.time_us * factor)
    times_us = {key: factor * getattr(profile, key) for key in ("send_us", "flight_us", "receive_us")}
    return CallProfile(num_sms=profile.num_sms, **times_us)


def _sms_for_compute(calls: dict[str, CallProfile], num_sms: int) -> int:
    """Compute leaves its SMs to a call that can run beside it. It takes turns with one that needs over half."""
    beside = [call.num_sms for call in calls.values() if not call.flight_us and 2 * call.num_sms <= num_sms]
    return num_sms - max(beside, default=0)


def simulate_steps(
    setups: Sequence[StepSetup], pool: SimulationPool, is_wanted: Callable[[Step], bool] = lambda step: True
) -> list[Step]:
    """Simulates each set-up's batch, and then the second micro-batch of those that need one and pass `is_wanted`."""
    steps = [Step(batch) for batch in _simulate_batches(setups, pool, "Simulating")]
    to_split = [
        step
        for step in steps
        if not step.whole.fatal_finding
        and (step.whole.setup.shape.phase == "training" or any(map(_needs_second, step.schedules)))
        and is_wanted(step)
    ]
    seconds = _simulate_batches([step.whole.setup.second for step in to_split], pool, "Simulating micro-batches")
    second_by_step = dict(zip(to_split, seconds, strict=True))
    return [Step(step.whole, second_by_step.get(step)) for step in steps]


def _simulate_batches(setups: Sequence[StepSetup], pool: SimulationPool, description: str) -> list[SimulatedBatch]:
    runs = iter(pool.run([job for each in setups for job in (each.job, each.tensor_parallel_job) if job], description))
    return [SimulatedBatch(each, next(runs), next(runs) if each.tensor_parallel_job else None) for each in setups]

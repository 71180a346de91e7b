"""Times a step under each overlap schedule, and simulates the communication that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from epsim import libraries
from epsim.engine.simulation import SimulationRecord
from epsim.job.job import AnyJob
from epsim.studies.simulation_pool import SimulationPool
from epsim.studies.step.layer_program import replay_layers
from epsim.studies.step.overlap_schedules import NO_OVERLAP, TRAINING_WITHOUT_OVERLAP, OverlapSchedule, find_schedule
from epsim.studies.step.simulated_batch import (
    PASSES_PER_BACKWARD,
    SimulatedBatch,
    layer_compute_us,
    sms_for_compute,
    sum_step_ms,
)
from epsim.studies.step.step_setup import StepSetup


class StepTime(NamedTuple):
    schedule: OverlapSchedule
    step_ms: float
    layer_us: float
    """The time of one MoE layer."""
    exposed_us: float
    """The communication time per MoE layer that compute does not hide."""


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
        if NO_OVERLAP.name in setup.overlaps and setup.decodes_without_graphs and not self.whole.stages.has_own_times:
            return []  # Such a step is short of the host's time, and two micro-batches would double its launches.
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

    @property
    def saved_by_splitting_us(self) -> float | None:
        """What two micro-batches save per layer: as simulated, or else at most. It is None if no schedule has two."""
        if not any(each.splits_batch for each in self.schedules):
            return None
        split = (self.plain.layer_us - each.layer_us for each in self.overlapped if each.schedule.splits_batch)
        return next(split, self.whole.most_saved_by_splitting_us(self.whole.setup.shape.batch))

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
                compute_us *= 1 + PASSES_PER_BACKWARD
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
        compute_sms = gpu.num_sms if is_plain else sms_for_compute(profiles["A"], gpu.num_sms)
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
    if len(ep_sizes := {each.job.workload.ep for each in setups}) == 1:
        description += f" at EP{ep_sizes.pop()}"
    runs = iter(pool.run([job for each in setups for job in (each.job, each.tensor_parallel_job) if job], description))
    return [SimulatedBatch(each, next(runs), next(runs) if each.tensor_parallel_job else None) for each in setups]

"""Runs a few layers of an overlap schedule on the engine, where compute and communication compete for the SMs.

The calls run in order on each rank's communication stream, and the compute runs on a second stream. Events join the
two, as in a real framework. The calls may be a library's own, or a replay of its profile on one GPU.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from epsim.engine.simulation import SimulationRecord, simulate
from epsim.engine.world import TimelineSpan
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.job.topology.part_catalogue import Gpu
from epsim.protocol import Background, Call, Compute, Event, Launch, Program, Protocol, Record, WaitEvent, World
from epsim.studies.step.call_profile import CallProfile
from epsim.studies.step.overlap_schedules import Action, OverlapSchedule

_LAYERS = 3
"""The first layer fills the pipeline, and the last is timed."""


@dataclass(frozen=True)
class MicroBatch:
    """What one micro-batch does in a layer."""

    stage_us: Mapping[str, float]
    calls: Mapping[str, Call]
    """Its calls by name. One that `completes` another is that call's receive hook."""

    def hook_of(self, name: str) -> Call | None:
        return next((call for call in self.calls.values() if call.completes == name), None)


def run_layers(
    world: World, schedule: OverlapSchedule, micro_batches: Mapping[str, MicroBatch], compute_sms: int
) -> tuple[float, SimulationRecord]:
    """Returns the time per layer in microseconds once the schedule repeats, and the engine's record."""
    stream: list[tuple[Call, Event, Event]] = []
    layers = list(_plan_layers(schedule, micro_batches, stream))
    layer_ends_us = [0.0] * _LAYERS

    def compute(rank: int) -> Program:
        for number, steps in enumerate(layers):
            for step in steps:
                if isinstance(step, Action):
                    yield from _launch_stage(world, step, micro_batches[step.micro_batch], compute_sms)
                else:
                    yield step()
            layer_ends_us[number] = max(layer_ends_us[number], world.env.now)

    def communicate(rank: int) -> Program:
        position = world.call_number(rank)
        call, is_ready, is_done = stream[position]
        if not position:
            yield Background(compute(rank), stream="compute")
        yield WaitEvent(is_ready)
        yield from call.program(rank)
        yield Record(is_done)

    world.call_names = tuple(call.name for call, _, _ in stream)
    completed = {call.name: call.completes for call, _, _ in stream}
    protocol = Protocol([Call(name, communicate, completes=first) for name, first in completed.items()])
    record = simulate(world, protocol, audit=False)
    return layer_ends_us[-1] - layer_ends_us[-2], record


def _plan_layers(
    schedule: OverlapSchedule, micro_batches: Mapping[str, MicroBatch], stream: list[tuple[Call, Event, Event]]
) -> Iterator[list[Action | Callable[[], Record | WaitEvent]]]:
    """Yields each layer's steps on the compute stream, and appends the calls that they start to `stream`."""
    last_done: dict[tuple[str, str], Event] = {}
    for _ in range(_LAYERS):
        steps: list[Action | Callable[[], Record | WaitEvent]] = []
        for action in schedule.actions:
            verb, half, name, _ = action
            if verb == "compute":
                steps.append(action)
                continue
            # A micro-batch that starts in the middle of a layer has nothing to receive or to combine at first.
            follows = (half, name if verb == "receive" else "dispatch")
            if (verb, name) != ("send", "dispatch") and follows not in last_done:
                continue
            hook = micro_batches[half].hook_of(name)
            if call := micro_batches[half].calls[name] if verb == "send" else hook:
                is_ready, last_done[half, name] = Event(f"input of {name} {half}"), Event(f"{name} {half}")
                stream.append((call, is_ready, last_done[half, name]))
                steps.append(partial(Record, is_ready))
            # With a hook, both of a call's kernels run on the compute stream.
            if verb == "receive" or hook:
                steps.append(partial(WaitEvent, last_done[half, name]))
        yield steps


def _launch_stage(world: World, action: Action, micro_batch: MicroBatch, num_sms: int) -> Program:
    if time_us := micro_batch.stage_us.get(action.name, 0.0) * action.fraction:
        # A stage's time already has its launches.
        work = iter([Compute(max(time_us - world.launch_us, 0.0))])
        yield Launch(f"{action.name} {action.micro_batch}", [work], num_sms=num_sms)


def replay_layers(
    gpu: Gpu,
    schedule: OverlapSchedule,
    stage_us: Mapping[str, Mapping[str, float]],
    profiles: Mapping[str, Mapping[str, CallProfile]],
    compute_sms: int,
) -> tuple[float, SimulationRecord]:
    """Runs the schedule on one GPU, whose calls replay the slowest rank's. The mappings are keyed by micro-batch."""
    world = World(_one_gpu_job(gpu))
    world.launch_us = 0.0  # The profiles have the launches.
    micro_batches = {
        half: MicroBatch(
            stage_us[half],
            {call.name: call for name, each in calls.items() for call in _replay_call(world, name, half, each)},
        )
        for half, calls in profiles.items()
    }
    return run_layers(world, schedule, micro_batches, compute_sms)


def _replay_call(world: World, name: str, half: str, profile: CallProfile) -> Sequence[Call]:
    arrival_us = 0.0

    def send(_: int) -> Program:
        nonlocal arrival_us
        label = f"{name} {half}" + (" send" if profile.flight_us else "")
        for num_sms, time_us in profile.parts:
            yield Launch(label, [iter([Compute(time_us)])], num_sms=num_sms) if num_sms else Compute(time_us)
        arrival_us = world.env.now + profile.flight_us
        if profile.flight_us:
            world.timeline.append(TimelineSpan(0, name, f"{name} {half} in flight", world.env.now, arrival_us, False))

    def receive(_: int) -> Program:
        wait_us = max(arrival_us - world.env.now, 0.0)
        yield Launch(f"{name} {half} receive", [iter([Compute(wait_us + profile.receive_us)])], num_sms=profile.num_sms)

    return [Call(name, send), Call(f"{name} hook", receive, completes=name)][: 2 if profile.flight_us else 1]


@lru_cache(maxsize=32)
def _one_gpu_job(gpu: Gpu) -> AnyJob:
    cluster = {"gpu": gpu.model_dump(), "gpus_per_node": 1, "nics_per_node": 0, "nvswitches": 0}
    workload = {"ep": 1, "tokens": 1, "hidden": 128, "experts": 1, "topk": 1}
    return resolve(Scenario.parse({"cluster": {"topology": cluster}, "workload": workload}))

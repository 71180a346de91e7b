"""Runs a rank's calls verb by verb, and starts the roles of its kernels and the programs of its other streams."""

import traceback
from collections.abc import Callable, Generator, Iterable
from pathlib import PurePath
from typing import Any

import simpy

from epsim._util.errors import InputError
from epsim.engine import verbs
from epsim.engine.argument_checks import check_program
from epsim.engine.calls import CallInstance
from epsim.engine.devices.local_sync import KernelState, Latch
from epsim.engine.devices.trace import Origin, Thread, TraceEvent
from epsim.engine.poll_loops import UNINTERRUPTED_POLLS, PollLoop
from epsim.engine.role import Events, Role
from epsim.engine.scheduling.scheduler import Footprint
from epsim.engine.simulated_rank import CallTiming
from epsim.engine.steps import barriers, memory, requests, waiting
from epsim.engine.verbs import Verb
from epsim.engine.waits import EndlessProgram, SmWait, StreamWait
from epsim.engine.world import TimelineSpan, World
from epsim.formats.result import Finding

MAX_STEPS = 100_000
"""A program that yields more verbs than this is taken to be endless."""
_STEPS_PER_RELEASE = 500

_PROGRESS = (verbs.Post, verbs.Copy, verbs.Consume, verbs.Reset, verbs.Launch, verbs.Barrier, verbs.RunPipeline)
"""A loop that holds one of these verbs does more than poll."""

_TakeStep = Callable[[Role, Any], Any]
"""Returns an iterable of a step's events. If it is a generator, the program gets its return value for the `yield`."""


def run_rank(world: World, rank: int, rounds: Iterable[tuple[simpy.Event, list[CallInstance]]]) -> Events:
    """Runs each round's calls after its start event. A rank that is still in an earlier round joins late."""
    env, state, thread = world.env, world.ranks[rank], _new_thread(world, f"rank {rank}")
    for start, instances in rounds:
        yield start
        for instance in instances:
            if instance.position and world.compute_us and not world.scheduler:
                yield env.timeout(world.compute_us)
            state.timings.append(timing := CallTiming(instance.call.name, env.now))
            state.calls_started[timing.call_name] = state.calls_started.get(timing.call_name, 0) + 1
            if not world.faults.skips_call(rank, instance.name):
                program = instance.call.program(rank)
                check_program(f"what the program of {instance.name} returns", program)
                yield from _run_program(Role(world, rank, f"rank {rank}", instance, program, thread))
            timing.end_us = env.now


def _run_program(role: Role) -> Events:
    world, rank, instance, result = role.world, role.rank, role.instance, None
    for num_steps in range(1, MAX_STEPS + 2):
        if not num_steps % _STEPS_PER_RELEASE:
            _release_counting_loops(world)
        try:
            yielded = next(role.program) if result is None else _send_result(role, result)
        except StopIteration:
            return
        except Exception as error:
            if not (role.scheduler or world.uses_schedules) or isinstance(error, InputError):
                raise
            world.crashes.append(_describe_crash(role, error))
            yield role.env.event()
        if not isinstance(yielded, Verb):
            raise InputError(f"a program of {instance.name} yielded {yielded!r}, which is not a verb")
        result, (file, line) = None, yielded.source_line
        for verb in world.in_place_of(yielded, rank, instance):
            if role.rank_state.died_in is not None:
                yield role.env.event()  # This event never fires, so every program of a dead rank stops here.
            role.origin = Origin(rank, role.name, instance.name, verb.label, file, line)
            if role.has_polled:
                _note_progress(role, verb)
            take_step = _STEPS.get(type(verb)) or _inherited_step(verb)
            result = yield from take_step(role, verb)
    yield from role.wait_for(role.env.event(), EndlessProgram(MAX_STEPS))


def _release_counting_loops(world: World) -> None:
    """Lets the loops that wait for a change run on, since a program that is busy for long may be waiting for them."""
    for wait in (wait for state in world.ranks for wait in state.blocked):
        if isinstance(wait.on, PollLoop) and not wait.on.is_identical and wait.on.allow_polls(UNINTERRUPTED_POLLS):
            world.retest(wait)


def _note_progress(role: Role, verb: Verb) -> None:
    if isinstance(verb, _PROGRESS):
        role.polls.forget()
    elif not role.scheduler and isinstance(verb, verbs.Unlock | verbs.SyncRoles):
        role.polls.forget_states()


def _send_result(role: Role, result: object) -> Verb:
    """Gives the program the result of its last verb, and returns its next one."""
    if not isinstance(role.program, Generator):
        raise InputError(
            f"{role.origin} has a result, which only a generator can take. Join programs with `yield from`"
        )
    return role.program.send(result)


def _die(role: Role, _: verbs.Die) -> Events:
    yield from role.take_turn(lambda: Footprint(writes=[(role.rank, "alive")]))
    role.rank_state.died_in = role.instance.name


def _launch(parent: Role, verb: verbs.Launch) -> Events:
    world, env, rank, instance = parent.world, parent.env, parent.rank, parent.instance
    sms, timing = parent.rank_state.sms, parent.rank_state.timings[instance.position]
    yield from parent.sleep(world.launch_us)
    wait = parent.begin_wait(SmWait(verb.name, verb.num_sms))
    yield from parent.take_turn(lambda: Footprint(writes=[sms]), lambda: sms.num_free >= verb.num_sms)
    yield sms.take(verb.num_sms)
    parent.end_wait(wait)
    world.timeline.append(span := TimelineSpan(rank, instance.name, verb.name, env.now, None, waiting=False))
    timing.first_kernel_start_us = timing.first_kernel_start_us or env.now
    if (program := verb.only_role) is not None:
        name = parent.name
        yield from _run_program(Role(world, rank, name, instance, program, parent.thread, KernelState([name])))
    else:
        yield from _run_roles(parent, verb)
    sms.give_back(verb.num_sms)
    if world.scheduler:
        world.scheduler.wake(rank)
    span.end_us = env.now
    if verb.main:
        timing.kernel_us += env.now - span.start_us


def _run_roles(parent: Role, verb: verbs.Launch) -> Events:
    rank, programs = parent.rank, verb.named_roles()
    kernel, started = KernelState([f"rank {rank}, role {name}" for name, _ in programs]), parent.add_event()
    roles = [
        _new_role(parent, name, f"{name} of {verb.name}", program, kernel)
        for name, (_, program) in zip(kernel.roles, programs, strict=True)
    ]
    parent.rank_state.num_active_roles -= 1
    yield parent.env.all_of([parent.env.process(_run_concurrently(role, started)) for role in roles])
    parent.rank_state.num_active_roles += 1
    parent.add_event([role.thread.last for role in roles if role.thread and role.thread.last])


def _start_in_background(parent: Role, verb: verbs.Background) -> Events:
    streams, end = parent.rank_state.streams, Latch(parent.env.event())
    name = f"rank {parent.rank}, " + (f"stream {verb.stream}" if verb.stream else "another stream")
    role, previous = _new_role(parent, name, name, verb.program, None), None
    if verb.stream:
        yield from parent.take_turn(lambda: Footprint(writes=[(parent.rank, "stream", verb.stream)]))
        previous, streams[verb.stream] = streams.get(verb.stream), end

    def run(started: TraceEvent | None) -> Events:
        if previous:
            yield from role.wait_for(previous.reached, StreamWait(verb.stream))
            role.add_event(previous.after)
        yield from _run_concurrently(role, started)
        end.arrive(role.add_event())
        end.reached.succeed()

    parent.env.process(run(parent.add_event()))


def _new_role(parent: Role, name: str, actor: str, program: verbs.Program, kernel: KernelState | None) -> Role:
    thread = _new_thread(parent.world, f"{actor} in {parent.instance.name}")
    role = Role(parent.world, parent.rank, name, parent.instance, program, thread, kernel)
    at = parent.origin
    role.origin = Origin(parent.rank, name, at.call, at.step, at.file, at.line)
    role.rank_state.num_active_roles += 1
    return role


def _run_concurrently(role: Role, started: TraceEvent | None) -> Events:
    role.add_event([started] if started else [])
    yield from _run_program(role)
    role.rank_state.num_active_roles -= 1
    if role.kernel:
        role.kernel.ended.append(role.name)


def _new_thread(world: World, name: str) -> Thread | None:
    return world.trace.new_thread(name, is_role=True) if world.scheduler else None


def _describe_crash(role: Role, error: Exception) -> Finding:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Finding(
        id="program-raised",
        message=f"in {role.instance.name}, the program of {role.name} raised {error!r}"
        f" at {PurePath(frame.filename).name}:{frame.lineno}",
        fix="Unless it fails in every order, the program assumes an order of events that nothing enforces.",
    )


_STEPS: dict[type[Verb], _TakeStep] = {
    verbs.Put: requests.post,
    verbs.Get: requests.post,
    verbs.Signal: requests.post,
    verbs.RingDoorbell: requests.ring_doorbell,
    verbs.Flush: requests.flush,
    verbs.Fence: requests.fence,
    verbs.Wait: waiting.wait,
    verbs.Poll: waiting.wait,
    verbs.Lock: waiting.wait,
    verbs.Unlock: waiting.unlock,
    verbs.Load: waiting.load,
    verbs.Try: waiting.try_once,
    verbs.WaitAny: waiting.wait_any,
    verbs.Copy: memory.copy,
    verbs.Consume: memory.consume,
    verbs.Reset: memory.reset,
    verbs.Read: memory.read_flags,
    verbs.Barrier: barriers.barrier,
    verbs.RunPipeline: barriers.run_pipeline,
    verbs.SyncRoles: barriers.sync_roles,
    verbs.Record: barriers.record_event,
    verbs.WaitEvent: barriers.wait_event,
    verbs.Launch: _launch,
    verbs.Background: _start_in_background,
    verbs.Compute: lambda role, verb: role.sleep(verb.time_us),
    verbs.Spin: lambda role, _: (role.env.event(),),
    verbs.Die: _die,
    Verb: lambda *_: (),
}


def _inherited_step(verb: Verb) -> _TakeStep:
    return next(_STEPS[base] for base in type(verb).__mro__ if base in _STEPS)

"""The steps in which a role waits for other ranks, for the other roles of its kernel, or for another stream."""

from epsim._util.errors import InputError
from epsim.engine import verbs
from epsim.engine.devices.local_sync import Event, Latch, RoleBarrier
from epsim.engine.role import Events, Role
from epsim.engine.scheduling.scheduler import Footprint
from epsim.engine.waits import RoleWait


def barrier(role: Role, verb: verbs.Barrier) -> Events:
    yield from role.take_turn(lambda: Footprint(writes=[(verb.ranks, verb.communicator, role.rank)]))
    state = role.world.barriers.enter(
        role.rank,
        verb.ranks,
        verb.name,
        verb.cost_us,
        communicator=verb.communicator,
        size_bytes=verb.size_bytes,
        peer_atomics=verb.peer_atomics,
    )
    if event := role.add_event():
        state.entries.append(event)
    yield from role.wait_for(state.passed, state, verb.deadline)
    role.add_event(state.entries)


def run_pipeline(role: Role, verb: verbs.RunPipeline) -> Events:
    pipeline = verb.pipeline
    if (highest := pipeline.ranks[-1]) >= (num_ranks := role.world.topology.num_ranks):
        raise InputError(f"a source or target of {pipeline.name!r} has {highest}; it must be from 0 to {num_ranks - 1}")
    if role.rank in pipeline.ranks:
        yield from role.take_turn(lambda: Footprint(writes=[(pipeline.cargo.buffer, role.rank)]))
        state = role.world.pipelines.join(pipeline, role.origin, role.add_event(), role.instance.token_tag)
        yield from role.wait_for(state.finished[role.rank], state, verb.deadline)
        role.add_event(state.events_before_leaving(role.rank))


def sync_roles(role: Role, verb: verbs.SyncRoles) -> Events:
    if not (kernel := role.kernel):
        raise InputError(f"{role.origin} is outside a kernel. Only the roles of a Launch can meet")
    if (num_roles := verb.num_roles or len(kernel.roles)) > len(kernel.roles):
        raise InputError(f"{role.origin} waits for {num_roles} roles, but its kernel has {len(kernel.roles)}")
    # Which roles meet depends on their order only if not all of them must.
    yield from role.take_turn(lambda: Footprint(writes=[(kernel, verb.name)] if verb.num_roles else []))
    state = kernel.barriers.setdefault(verb.name, RoleBarrier(role.env.event()))
    state.arrivals.append(role.name)
    state.arrive(role.add_event())
    if len(state.arrivals) >= num_roles:
        kernel.barriers.pop(verb.name).reached.succeed()
    yield from role.wait_for(state.reached, RoleWait(kernel, state))
    role.add_event(state.after)


def record_event(role: Role, verb: verbs.Record) -> tuple[()]:
    if (latch := _find_latch(role, verb.event)).reached.triggered:
        raise InputError(f"{role.origin} records an event for the second time. Make a new Event for each use")
    latch.arrive(role.add_event())
    latch.reached.succeed()
    return ()


def wait_event(role: Role, verb: verbs.WaitEvent) -> Events:
    latch = _find_latch(role, verb.event)
    yield from role.wait_for(latch.reached, verb.event)
    role.add_event(latch.after)


def _find_latch(role: Role, event: Event) -> Latch:
    latches = role.rank_state.events
    return latches.get(event) or latches.setdefault(event, Latch(role.env.event()))

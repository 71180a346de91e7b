"""Reads, writes and resets the rank's own buffers and flags."""

from collections.abc import Iterable, Sequence

import numpy as np
import simpy

from epsim.engine import verbs
from epsim.engine.checkers.bounds import check_bounds
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.pipeline import Tails
from epsim.engine.devices.token_buffers import Region, split_region
from epsim.engine.devices.token_ledger import NO_CALL
from epsim.engine.devices.trace import AccessKind, BufferAccess, WordAccess
from epsim.engine.finding_text import RACE_FIXES
from epsim.engine.role import Events, Role
from epsim.engine.scheduling.scheduler import Footprint
from epsim.engine.simpy_events import call_at
from epsim.fabric.flow_paths import NO_LINK, FlowPaths
from epsim.formats.result import Finding


def copy(role: Role, verb: verbs.Copy) -> Iterable[simpy.Event]:
    if verb.source is not None:
        _read(role, verb.source, verb.read_bytes)
    if verb.target is not None:
        role.world.ledger.filled_in[split_region(verb.target)[0], role.rank] = role.instance.token_tag
        _access(role, AccessKind.WRITE, verb.target, verb.written_bytes)
    return () if role.scheduler else (_start_copy(role, verb),)


def consume(role: Role, verb: verbs.Consume) -> Iterable[simpy.Event]:
    _read(role, verb.buffer, 0)
    return role.sleep(0)


def reset(role: Role, verb: verbs.Reset) -> Events:
    memory = verb.memory
    if isinstance(memory, Flags):
        words = range(memory.num_words) if verb.words is None else verb.words.tolist()
        yield from role.take_turn(lambda: _words_footprint(memory, role.rank, words, writes=True))
        memory.reset(role.rank, slice(None) if verb.words is None else verb.words, role.origin)
        _access_words(role, AccessKind.RESET, memory, words)
    elif isinstance(memory, Tails):
        memory.clean_since_us[role.rank] = role.env.now
        _access(role, AccessKind.RESET, memory.words, 0)
    else:
        role.world.ledger.record_read(memory, role.rank, role.env.now, NO_CALL)
        _access(role, AccessKind.RESET, memory, 0)


def read_flags(role: Role, verb: verbs.Read) -> Events:
    flags, rank, words = verb.flags, role.rank, range(verb.flags.num_words)
    yield from role.take_turn(lambda: _words_footprint(flags, rank, words, writes=verb.consume))
    if not (role.rank_state.masked or flags.holds_one_each(rank)):
        message = f"in {role.instance.name}, rank {rank} uses {flags.name} while some are missing, or another call's"
        role.world.report(Finding(id="wrong-counts", message=message, fix=RACE_FIXES["wrong-counts"]))
    if verb.consume:
        flags.subtract(rank, slice(None), None, role.origin)
    else:
        flags.mark_seen(rank, slice(None), 1)
    _access_words(role, AccessKind.READ, flags, words)


def _words_footprint(flags: Flags, rank: int, words: Sequence[int], *, writes: bool) -> Footprint:
    keys = flags.sum_keys(rank, words) + flags.drop_keys(rank, words)
    return Footprint(keys, keys if writes else ())


def _access_words(role: Role, kind: AccessKind, flags: Flags, words: Sequence[int]) -> None:
    if role.scheduler and (event := role.add_event()):
        role.world.trace.word_accesses.append(WordAccess(kind, flags, role.rank, words, event))
        role.scheduler.wake(role.rank)


def _read(role: Role, region: Region, size_bytes: float) -> None:
    role.world.ledger.record_read(region, role.rank, role.env.now, role.instance.token_tag)
    _access(role, AccessKind.READ, region, size_bytes)


def _access(role: Role, kind: AccessKind, region: Region, size_bytes: float) -> None:
    role.world.report(check_bounds(region, size_bytes, role.origin))
    if event := role.add_event():
        buffer, indices = split_region(region)
        slots = None if indices is None else frozenset(indices.tolist())
        is_unplaced = kind is AccessKind.WRITE and not buffer.num_slots
        access = BufferAccess(kind, buffer, role.rank, slots, event, (event,), role.instance.token_tag, is_unplaced)
        role.world.trace.buffer_accesses.append(access)


def _start_copy(role: Role, verb: verbs.Copy) -> simpy.Event:
    """Starts the copy, and returns the event of its end."""
    env, network, topology = role.env, role.world.network, role.world.topology
    hbm, limit = topology.hbm[role.rank], network.limit_link(role.rank, verb.limit)
    hbm_bytes = (verb.read_bytes + verb.written_bytes) / 2
    # Nothing else can start on a GPU while its only program waits for this copy, so the copy needs no flow.
    if not hbm_bytes or topology.ranks_per_gpu == role.rank_state.num_active_roles == 1:
        return env.timeout(
            max(network.send_uncontended(hbm, hbm_bytes), network.send_uncontended(limit, verb.read_bytes))
        )
    done, read_ratio = env.event(), verb.read_bytes / hbm_bytes
    links, weights = np.array([[hbm], [limit if read_ratio else NO_LINK]]), np.array([[1.0], [read_ratio or 1.0]])
    network.send(
        FlowPaths(links, weights), np.array([hbm_bytes]), lambda _, sent_us: call_at(env, sent_us[0], done.succeed)
    )
    return done

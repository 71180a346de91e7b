"""Waits for flags, completions and locks, or tests them without waiting."""

from collections.abc import Sequence

import numpy as np

from epsim._util.arrays import Ints
from epsim.engine import verbs
from epsim.engine.devices.local_sync import LockState
from epsim.engine.devices.trace import AccessKind, WordAccess
from epsim.engine.finding_text import RACE_FIXES
from epsim.engine.poll_loops import SCHEDULED_REPEATS, TIMED_REPEATS, UNINTERRUPTED_POLLS
from epsim.engine.role import Events, Role
from epsim.engine.scheduling.scheduler import Footprint
from epsim.engine.waits import AnyWait, FlagWait, LoadedWords, LockWait, PollWait, Probe, Testable
from epsim.formats.result import Finding

POLL_US = 0.5
"""The time of a `Load` or a `Try`. It is a guess at a read from L2, and lets time pass while a loop polls."""


def wait(role: Role, verb: verbs.Waitable) -> Events:
    condition = _condition(role, verb)
    yield from role.wait_until(condition, None if isinstance(verb, verbs.Lock) else verb.deadline)
    _take(role, condition)


def wait_any(role: Role, verb: verbs.WaitAny) -> Events:
    conditions = [_condition(role, each) for each in verb.verbs]
    yield from role.wait_until(AnyWait(role.env, conditions), verb.deadline)
    index = next(index for index, condition in enumerate(conditions) if condition.is_met())
    _take(role, conditions[index])
    return index


def try_once(role: Role, verb: verbs.Try) -> Events:
    condition = _condition(role, verb.verb)
    if is_met := (yield from _poll(role, condition)):
        _take(role, condition)
        if isinstance(condition, LockWait):
            del role.polls.results[condition.key]  # The role's own hold on the lock is no change to wait for.
    return is_met


def load(role: Role, verb: verbs.Load) -> Events:
    probe = LoadedWords(verb.flags, role.rank, slice(None) if verb.words is None else np.atleast_1d(verb.words))
    values = np.array((yield from _poll(role, probe)), np.int64)
    verb.flags.mark_seen(role.rank, probe.words, values)
    _come_after_signals(role, probe, None)
    return values.item() if isinstance(verb.words, int | np.integer) else values


def unlock(role: Role, verb: verbs.Unlock) -> Events:
    lock = _find_lock(role, verb.name)
    yield from role.take_turn(lambda: Footprint(writes=[(lock, "released")]))
    if lock.holder is None or lock.holder.role != role.name:
        message = f"{role.origin} frees a lock that {lock.holder.role if lock.holder else 'no role'} holds"
        role.world.report(Finding(id="lock-not-held", message=message, fix=RACE_FIXES["lock-not-held"]))
    lock.release(role.add_event())
    if role.scheduler:
        role.scheduler.wake(role.rank)


def _find_lock(role: Role, name: str) -> LockState:
    return role.rank_state.locks.setdefault(name, LockState(name))


def _condition(role: Role, verb: verbs.Waitable) -> Testable:
    if isinstance(verb, verbs.Lock):
        return LockWait(role.env, _find_lock(role, verb.name))
    if isinstance(verb, verbs.Poll):
        return PollWait(verb.qps, int(verb.qps.queues(role.rank, verb.peer, verb.qp)), verb.count)
    words: Ints | slice = slice(None) if verb.words is None else verb.words
    at_least = verb.at_least
    if masked := role.rank_state.masked:
        at_least = at_least * ~np.isin(verb.flags.writers(role.rank)[words], list(masked))
    return FlagWait(verb.flags, role.rank, words, at_least, verb.consume)


def _poll(role: Role, probe: Probe) -> Events:
    """Returns what the probe sees. A role that keeps polling in vain first waits for a change."""
    yield from role.sleep(POLL_US)
    polls, scheduler = role.polls, role.scheduler
    must_wait = polls.begin_poll(probe, role.program, SCHEDULED_REPEATS if scheduler else TIMED_REPEATS)
    if must_wait and scheduler and not polls.is_identical and polls.num_repeats == SCHEDULED_REPEATS + 1:
        scheduler.has_held_counting_loop = True
        if scheduler.choose(f"{role.name} keeps polling while nothing else runs", 2):
            polls.allow_polls(UNINTERRUPTED_POLLS)
    if not must_wait:
        yield from role.take_turn(probe.look_footprint)
    elif not polls.may_run_on:
        yield from role.wait_until(polls)
    polls.end_poll(probe, result := probe.look(), has_waited=must_wait)
    return result


def _take(role: Role, condition: Testable) -> None:
    """Does what ends a wait for a condition that is met."""
    match condition:
        case FlagWait():
            flags, rank, words, at_least = condition.flags, condition.rank, condition.words, condition.at_least
            if role.thread:
                _come_after_signals(role, condition, (flags.values[rank, words] - at_least).tolist())
            if condition.consume:
                flags.subtract(rank, words, at_least, role.origin)
                role.note_progress()
            else:
                flags.mark_seen(rank, words, at_least)
        case PollWait(qps, queue, count):
            role.add_event(qps.completions(*condition.as_completion_wait[1:]))
            qps.polled[queue] += count
            qps.check_poll(queue, qps.polled[queue])
            role.note_progress()
        case LockWait(lock=lock):
            lock.holder = role.origin
            role.add_event([lock.last_release] if lock.last_release else [])
    if role.scheduler:
        role.scheduler.wake(role.rank)


def _come_after_signals(role: Role, seen: FlagWait | LoadedWords, surpluses: Sequence[int] | None) -> None:
    if role.thread:
        flags, words, trace = seen.flags, seen.word_list, role.world.trace
        event = trace.add_event(
            role.thread, role.origin, flags.signals_behind(role.rank, words, surpluses, role.thread, trace)
        )
        trace.word_accesses.append(WordAccess(AccessKind.WAIT, flags, role.rank, words, event))

"""Describes what one blocked role waits for: the word, the value that it holds and wants, and who last changed it."""

import numpy as np

from epsim.engine.devices.barriers import BarrierState
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.local_sync import Event
from epsim.engine.devices.pipeline_runner import PipelineState
from epsim.engine.finding_text import format_qp, format_ranks
from epsim.engine.poll_loops import PollLoop
from epsim.engine.waits import (
    AnyWait,
    BlockedWait,
    CompletionWait,
    EndlessProgram,
    FlagWait,
    LoadedWords,
    LockWait,
    PollWait,
    Probe,
    RoleWait,
    SmWait,
    StreamWait,
    WaitTarget,
)
from epsim.engine.world import World

_MAX_ALTERNATIVES = 3


def describe_blocked_role(wait: BlockedWait, world: World) -> str:
    return f"{wait.origin}: {_describe(wait.on, world)}"


def _describe(on: WaitTarget | Probe, world: World) -> str:
    match on:
        case FlagWait(flags, rank) if len(missing := on.missing_words()):
            word = int(missing[0])
            wanted = np.broadcast_to(on.at_least, len(on.word_list))[on.word_list.index(word)]
            others = f" ({len(missing) - 1} more words are short too)" if len(missing) > 1 else ""
            return _describe_word(flags, rank, word, f", and it wants {wanted}{others}", world)
        case FlagWait(flags, rank) | LoadedWords(flags, rank) if len(on.word_list):
            lowest = min(on.word_list, key=flags.values[rank].item)
            return _describe_word(flags, rank, lowest, "", world)
        case PollWait():
            return _describe(on.as_completion_wait, world)
        case CompletionWait(qps, rank, words, at_least):
            index = int(qps.completed.short_of(rank, words, at_least).argmax())
            word = int(words[index])
            return (
                f"{format_qp(rank, *divmod(word, qps.per_peer))} has completed {qps.completed.values[rank, word]} of"
                f" the {qps.reserved[rank, word]} requests posted, and it wants {at_least[index]}"
            )
        case LockWait(lock=lock):
            return f"the lock {lock.name!r} was taken by {lock.holder}"
        case AnyWait(conditions=conditions):
            return "; or ".join(_describe(each, world) for each in conditions[:_MAX_ALTERNATIVES])
        case PollLoop():
            probes = [probe for probe, _ in on.results.values()][:_MAX_ALTERNATIVES]
            return f"it has polled {on.num_repeats:,} times in vain; " + "; ".join(_describe(p, world) for p in probes)
        case BarrierState() | PipelineState():
            barrier = on if isinstance(on, BarrierState) else on.barrier
            absent = [rank for rank in barrier.ranks if rank not in barrier.arrivals]
            return f"it lacks {format_ranks(absent)}" if absent else "every rank has entered"
        case SmWait(_, num_sms):
            return f"it needs {num_sms} SMs"
        case RoleWait(kernel, barrier):
            absent_roles = (name for name in kernel.roles if name not in barrier.arrivals)
            return "it lacks " + "; ".join(
                f"{name}, which has ended" if name in kernel.ended else name for name in absent_roles
            )
        case Event(name):
            return f"the event {name!r} has not been recorded"
        case StreamWait(stream):
            return f"the program before it on the stream {stream!r} has not ended"
        case EndlessProgram(num_steps):
            return f"the program has taken {num_steps:,} steps without ending"
    return "it waits"


def _describe_word(flags: Flags, rank: int, word: int, wanted: str, world: World) -> str:
    history = []
    if flags.was_signalled(rank, word):
        post_id, time_us = flags.last_signal(rank, word)
        history.append((time_us, f"signalled by {world.devices.posts[post_id]}"))
    if change := flags.last_local_change(rank, word):
        history.append((change.time_us, f"{'reset' if change.is_reset else 'consumed'} by {change.origin}"))
    steps = ", and then ".join(text for _, text in sorted(history, key=lambda entry: entry[0]))
    wrapped = f" after it wrapped at {flags.bits} bits" if flags.wrapped[rank, word] else ""
    last = f"It was last {steps}" if history else "Nothing has written it"
    return f"word {word} of {flags.name!r} holds {flags.values[rank, word]}{wrapped}{wanted}. {last}"

"""Computes the happens-before relation of a trace with vector clocks.

A run may have a hundred thousand threads, since each credit and each ring endpoint of each call is one. Two things keep
the clocks small. A thread that starts after another has ended takes over its component. And a device's clock is a
shared array with a few components of its own, because between two steps of a role it hears from few threads.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from epsim.engine.devices.trace import BufferAccess, Trace, TraceEvent, WordAccess

_Key = TypeVar("_Key")
_Access = TypeVar("_Access", BufferAccess, WordAccess)
_Array = NDArray[np.int32]
_Clock = tuple[_Array, dict[int, int]]
"""A component's value is the greater of that in the array and that in the dictionary, or -1 if neither has it."""

MAX_OWN_COMPONENTS = 64
EVENTS_PER_HORIZON = 256
_EMPTY: _Clock = np.zeros(0, np.int32), {}


class VectorClocks:
    """An event's clock holds, for each other thread, the index of that thread's last event that comes before it.

    Most events learn nothing new, or only what one other event knew. They share a clock, which is never changed.
    """

    def __init__(self, trace: Trace) -> None:
        self._clocks: list[_Clock] = []
        self._components = [0] * trace.num_threads
        """By thread number."""
        self._ends, self._num_components = np.zeros(trace.num_threads, np.int32), 0
        """By component, the index of the last event of the thread that has it."""
        self._with_own_thread: dict[TraceEvent, _Clock] = {}
        self._only_source: dict[TraceEvent, TraceEvent] = {}
        """For an event whose clock is that of one other event, that event."""
        self._maxima: dict[tuple[int, int], tuple[_Array, _Array, _Array]] = {}
        """By their ids, two arrays and their maximum. Holding the two keeps their ids from being used again."""
        for event in trace.events:
            self._clocks.append(clock := self._compute(event))
            if not event.previous:
                self._assign_component(event, clock)

    def is_before(self, earlier: TraceEvent, later: TraceEvent) -> bool:
        """Returns whether `earlier` is `later`, or comes before it in every schedule."""
        return self.is_before_any(earlier, (later,))

    def is_before_any(self, earlier: TraceEvent, events: Iterable[TraceEvent]) -> bool:
        thread, index = earlier.thread, earlier.index
        for later in events:
            if later.thread is thread:
                if index <= later.index:
                    return True
                continue
            (array, own), component = self._clocks[later.index], self._components[thread.number]
            if index <= own.get(component, -1) or (component < len(array) and index <= array.item(component)):
                return True
        return False

    def common_past(self, events: Iterable[TraceEvent]) -> _Array:
        """Returns a clock of events that come before all of these. It may leave some out."""
        arrays = {id(array): array for array, _ in (self._clocks[event.index] for event in events)}
        return _minimum(arrays.values())

    def is_in(self, event: TraceEvent, past: _Array) -> bool:
        component = self._components[event.thread.number]
        return component < len(past) and event.index <= past.item(component)

    def _compute(self, event: TraceEvent) -> _Clock:
        previous, after = event.previous, event.after
        if not after:
            return self._clocks[previous.index] if previous else _EMPTY
        if len(after) == 1:
            source, last_source = after[0], previous and self._only_source.get(previous)
            if not previous or last_source is source or (last_source and self.is_before(last_source, source)):
                self._only_source[event] = source
                return self._with_own_thread.get(source) or self._add_own_thread(source)
        array, own = self._clocks[previous.index] if previous else _EMPTY
        own = own.copy()
        for source in after:
            component = self._components[source.thread.number]
            if source.index <= own.get(component, -1) or (
                component < len(array) and source.index <= array.item(component)
            ):
                continue  # Whatever that event knew is known too.
            other_array, others = self._clocks[source.index]
            for other, index in others.items():
                if index > own.get(other, -1):
                    own[other] = index
            own[component] = source.index
            if other_array is not array:
                array = self._maximum(array, other_array)
        return self._fold(array, own) if event.thread.is_role or len(own) > MAX_OWN_COMPONENTS else (array, own)

    def _add_own_thread(self, event: TraceEvent) -> _Clock:
        array, own = self._clocks[event.index]
        clock = self._with_own_thread[event] = array, own | {self._components[event.thread.number]: event.index}
        return clock

    def _maximum(self, first: _Array, second: _Array) -> _Array:
        """Returns one of the two if it can, so that clocks keep sharing their arrays."""
        if (key := (id(first), id(second))) not in self._maxima:
            shorter, result = (second, first) if len(second) <= len(first) else (first, second)
            if np.count_nonzero(is_greater := shorter > result[: len(shorter)]):
                if len(shorter) == len(result) and not np.count_nonzero(result > shorter):
                    result = shorter
                else:
                    np.copyto((result := result.copy())[: len(shorter)], shorter, where=is_greater)
            self._maxima[key] = first, second, result
        return self._maxima[key][-1]

    def _fold(self, array: _Array, own: dict[int, int]) -> _Clock:
        folded = np.full(self._num_components, -1, np.int32)
        folded[: len(array)] = array
        for component, index in own.items():
            if index > folded.item(component):
                folded[component] = index
        return folded, {}

    def _assign_component(self, first: TraceEvent, clock: _Clock) -> None:
        (array, own), ends = clock, self._ends
        component = next((each for each, index in own.items() if index == ends.item(each)), None)
        if (
            component is None
            and len(array)
            and (has_ended := array == ends[: len(array)]).item(free := has_ended.argmax())
        ):
            component = int(free)
        if component is None:
            component, self._num_components = self._num_components, self._num_components + 1
        assert first.thread.last
        self._components[first.thread.number], ends[component] = component, first.thread.last.index


class Horizon:
    """Tells which events come before all the rest of a list of events, so that a checker can forget them."""

    def __init__(self, clocks: VectorClocks, events: Sequence[TraceEvent]) -> None:
        self._clocks, self._events = clocks, events

    def has_passed(self, event: TraceEvent, position: int) -> bool:
        """If this returns True, the event comes before all those of the list from `position` on."""
        return self._clocks.is_in(event, self._pasts[position // EVENTS_PER_HORIZON])

    def not_passed(self, accesses: dict[_Key, _Access], position: int) -> dict[_Key, _Access]:
        return {key: access for key, access in accesses.items() if not self.has_passed(access.event, position)}

    @cached_property
    def _pasts(self) -> list[_Array]:
        pasts: list[_Array] = []
        for start in reversed(range(0, len(self._events), EVENTS_PER_HORIZON)):
            past = self._clocks.common_past(self._events[start : start + EVENTS_PER_HORIZON])
            pasts.append(_minimum([past, *pasts[-1:]]))
        return pasts[::-1]


def _minimum(arrays: Iterable[_Array]) -> _Array:
    lowest, *others = sorted(arrays, key=len)
    for other in others:
        lowest = np.minimum(lowest, other[: len(lowest)])
    return lowest

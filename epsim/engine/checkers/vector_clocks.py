"""Computes the happens-before relation of a trace with vector clocks."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from epsim.engine.devices.trace import Trace, TraceEvent

_Clock = NDArray[np.int32]


class VectorClocks:
    """An event's clock holds, for each other thread, the index of that thread's last event that comes before it.

    Most events learn nothing new, or only what one other event knew. They share a clock, which is never changed.
    """

    def __init__(self, trace: Trace) -> None:
        self._empty = np.full(trace.num_threads, -1, np.int32)
        self._clocks: list[_Clock] = []
        self._with_own_thread: dict[TraceEvent, _Clock] = {}
        self._only_source: dict[TraceEvent, TraceEvent] = {}
        """For an event whose clock is that of one other event, that event."""
        for event in trace.events:
            self._clocks.append(self._compute(event))

    def is_before(self, earlier: TraceEvent, later: TraceEvent) -> bool:
        """Returns whether `earlier` is `later`, or comes before it in every schedule."""
        if earlier.thread is later.thread:
            return earlier.index <= later.index
        return earlier.index <= self._clocks[later.index].item(earlier.thread.number)

    def is_before_any(self, earlier: TraceEvent, events: Iterable[TraceEvent]) -> bool:
        for later in events:  # noqa: SIM110 - This runs for every pair of accesses, and `any` is twice as slow.
            if self.is_before(earlier, later):
                return True
        return False

    def _compute(self, event: TraceEvent) -> _Clock:
        previous, after = event.previous, event.after
        if not after:
            return self._clocks[previous.index] if previous else self._empty
        if len(after) == 1:
            source, last_source = after[0], previous and self._only_source.get(previous)
            if not previous or (last_source and self.is_before(last_source, source)):
                self._only_source[event] = source
                return self._clock_with_own_thread(source)
        clock = (self._clocks[previous.index] if previous else self._empty).copy()
        for other in {id(self._clocks[each.index]): self._clocks[each.index] for each in after}.values():
            np.maximum(clock, other, out=clock)
        for each in after:
            if each.index > clock.item(each.thread.number):
                clock[each.thread.number] = each.index
        return clock

    def _clock_with_own_thread(self, event: TraceEvent) -> _Clock:
        if event not in self._with_own_thread:
            clock = self._with_own_thread[event] = self._clocks[event.index].copy()
            clock[event.thread.number] = event.index
        return self._with_own_thread[event]

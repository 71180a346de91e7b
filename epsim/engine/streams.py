"""The device behind the `Stream` verb. It moves a pipeline's lanes as flows, or chunk by chunk."""

from collections.abc import Iterable

import numpy as np

from epsim.arrays import Floats, Ints
from epsim.engine import arguments
from epsim.engine.barriers import Meeting
from epsim.engine.clock import call_at
from epsim.engine.lanes import Lanes
from epsim.engine.pipeline import Pipeline, hops_of
from epsim.engine.queues import Surroundings
from epsim.engine.rings import Rings
from epsim.result import Finding


class OpenStream:
    """A pipeline in motion. A rank has passed it once every lane that it has a part in has ended."""

    def __init__(self, around: Surroundings, pipeline: Pipeline, meeting: Meeting, call: int) -> None:
        self.meeting = meeting
        self._env, self._ledger, self._last_legs = around.env, around.ledger, pipeline.stages[-1].legs
        num_ranks = around.topology.num_ranks
        self._serials = around.ledger.write(call, pipeline.cargo, len(self._last_legs.lane))
        self.passed = [around.env.event() for _ in range(num_ranks)]
        self.motion: Lanes | Rings | None = None
        self.cut_lines: list[str] = []

        all_legs = [stage.legs for stage in pipeline.stages]
        ends = [ranks.max() for legs in all_legs for ranks in (legs.source, legs.target)]
        arguments.integers(f"a source or target of {pipeline.name!r}", ends, below=num_ranks)
        parts = [legs.lane * num_ranks + ranks for legs in all_legs for ranks in (legs.source, legs.target)]
        self._part_lanes, self._part_ranks = np.divmod(np.unique(np.concatenate(parts)), num_ranks)
        self._lanes_left = np.bincount(self._part_ranks, minlength=num_ranks)
        self._num_lanes, self._passed_us = int(self._part_lanes.max()) + 1, np.zeros(num_ranks)
        self._release(np.arange(num_ranks))

    def why_stuck(self) -> tuple[str, Iterable[str]]:
        return ("credit-starved", self.motion.starved()) if self.motion else ("link-cut", self.cut_lines)

    def end(self, lanes: Ints, times_us: Floats, intact: bool) -> None:
        ended_us = np.full(self._num_lanes, np.nan)
        ended_us[lanes] = times_us
        legs = np.flatnonzero(~np.isnan(ended_us[self._last_legs.lane]))
        if intact:
            self._ledger.land(self._serials[legs], self._last_legs.target[legs], ended_us[self._last_legs.lane[legs]])
        parts = np.flatnonzero(~np.isnan(ended_us[self._part_lanes]))
        np.subtract.at(self._lanes_left, self._part_ranks[parts], 1)
        np.maximum.at(self._passed_us, self._part_ranks[parts], ended_us[self._part_lanes[parts]])
        self._release(np.unique(self._part_ranks[parts]))

    def _release(self, ranks: Ints) -> None:
        for rank in ranks[self._lanes_left[ranks] == 0].tolist():
            call_at(self._env, float(self._passed_us[rank]), self.passed[rank].succeed)


class Streams:
    def __init__(self, around: Surroundings, *, by_chunk: bool) -> None:
        self._around, self._motion = around, Rings if by_chunk else Lanes
        self._open: dict[Meeting, OpenStream] = {}

    def join(self, rank: int, pipeline: Pipeline, meeting: Meeting, call: int) -> OpenStream:
        """Chunk by chunk, each rank's part starts when it comes. Lanes all start when the last rank has come."""
        if meeting not in self._open:
            stream = self._open[meeting] = OpenStream(self._around, pipeline, meeting, call)
            hops, stream.cut_lines = hops_of(pipeline, self._around)
            if not stream.cut_lines:
                stream.motion = self._motion(self._around, pipeline, hops, stream.end)
        if motion := self._open[meeting].motion:
            motion.join(rank)
        return self._open[meeting]

    def spoiled(self) -> list[Finding]:
        """Why tokens were wrong in streams that finished."""
        return [found for s in self._open.values() if isinstance(s.motion, Rings) for found in s.motion.spoiled][:1]

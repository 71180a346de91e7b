"""The device behind the `Stream` verb. It moves a pipeline's lanes as flows, or chunk by chunk."""

from collections.abc import Iterable

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine import argument_checks
from epsim.engine.devices.barriers import BarrierState
from epsim.engine.devices.pipeline import Pipeline, hops_of
from epsim.engine.devices.queue_pairs import Devices
from epsim.engine.devices.ring_chunks import Rings
from epsim.engine.devices.ring_flows import Lanes
from epsim.engine.simpy_events import call_at
from epsim.formats.result import Finding


class OpenStream:
    """A pipeline in motion. A rank has passed it once every lane that it has a part in has ended."""

    def __init__(self, devices: Devices, pipeline: Pipeline, barrier: BarrierState, call: int) -> None:
        self.barrier = barrier
        self._env, self._ledger, self._last_legs = devices.env, devices.ledger, pipeline.stages[-1].legs
        num_ranks = devices.topology.num_ranks
        self._serials = devices.ledger.write(call, pipeline.cargo, len(self._last_legs.lane))
        self.passed = [devices.env.event() for _ in range(num_ranks)]
        self.motion: Lanes | Rings | None = None
        self.cut_lines: list[str] = []

        all_legs = [stage.legs for stage in pipeline.stages]
        ends = [ranks.max() for legs in all_legs for ranks in (legs.source, legs.target)]
        argument_checks.integers(f"a source or target of {pipeline.name!r}", ends, below=num_ranks)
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
    def __init__(self, devices: Devices, *, by_chunk: bool) -> None:
        self._devices, self._motion = devices, Rings if by_chunk else Lanes
        self._open: dict[BarrierState, OpenStream] = {}

    def join(self, rank: int, pipeline: Pipeline, barrier: BarrierState, call: int) -> OpenStream:
        """Chunk by chunk, each rank's part starts when it comes. Lanes all start when the last rank has come."""
        if barrier not in self._open:
            stream = self._open[barrier] = OpenStream(self._devices, pipeline, barrier, call)
            hops, stream.cut_lines = hops_of(pipeline, self._devices)
            if not stream.cut_lines:
                stream.motion = self._motion(self._devices, pipeline, hops, stream.end)
        if motion := self._open[barrier].motion:
            motion.join(rank)
        return self._open[barrier]

    def spoiled(self) -> list[Finding]:
        """Why tokens were wrong in streams that finished."""
        return [found for s in self._open.values() if isinstance(s.motion, Rings) for found in s.motion.spoiled][:1]

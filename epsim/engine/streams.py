"""The device behind the `Stream` verb. It moves a pipeline's lanes as flows, or chunk by chunk."""

from collections.abc import Callable, Iterable

import numpy as np
import simpy

from epsim.arrays import Floats, Ints
from epsim.engine.clock import call_at
from epsim.engine.lanes import Lanes
from epsim.engine.ledger import Ledger
from epsim.engine.network import Network
from epsim.engine.pipeline import Pipeline, hops_of
from epsim.engine.rings import Rings
from epsim.topology.placement import Topology


class OpenStream:
    """A pipeline in motion. A rank has passed it once every lane that it has a part in has ended."""

    def __init__(self, env: simpy.Environment, pipeline: Pipeline, num_ranks: int, ledger: Ledger, call: int) -> None:
        self._env, self._ledger, self._last_legs = env, ledger, pipeline.stages[-1].legs
        self._serials = ledger.write(call, pipeline.cargo, len(self._last_legs.lane))
        self.passed = [env.event() for _ in range(num_ranks)]
        self.starved: Callable[[], Iterable[str]] = tuple
        """Describes the rings whose senders wait for credit."""

        all_legs = [stage.legs for stage in pipeline.stages]
        parts = [legs.lane * num_ranks + ranks for legs in all_legs for ranks in (legs.source, legs.target)]
        self._part_lanes, self._part_ranks = np.divmod(np.unique(np.concatenate(parts)), num_ranks)
        self._lanes_left = np.bincount(self._part_ranks, minlength=num_ranks)
        self._num_lanes, self._passed_us = int(self._part_lanes.max()) + 1, np.zeros(num_ranks)
        self._release(np.arange(num_ranks))

    def end(self, lanes: Ints, times_us: Floats) -> None:
        ended_us = np.full(self._num_lanes, np.nan)
        ended_us[lanes] = times_us
        legs = np.flatnonzero(~np.isnan(ended_us[self._last_legs.lane]))
        self._ledger.land(self._serials[legs], self._last_legs.target[legs], ended_us[self._last_legs.lane[legs]])
        parts = np.flatnonzero(~np.isnan(ended_us[self._part_lanes]))
        np.subtract.at(self._lanes_left, self._part_ranks[parts], 1)
        np.maximum.at(self._passed_us, self._part_ranks[parts], ended_us[self._part_lanes[parts]])
        self._release(np.unique(self._part_ranks[parts]))

    def _release(self, ranks: Ints) -> None:
        for rank in ranks[self._lanes_left[ranks] == 0].tolist():
            call_at(self._env, float(self._passed_us[rank]), self.passed[rank].succeed)


class Streams:
    def __init__(
        self, env: simpy.Environment, topology: Topology, network: Network, ledger: Ledger, *, by_chunk: bool
    ) -> None:
        self._env, self._topology, self._network, self._ledger = env, topology, network, ledger
        self._by_chunk = by_chunk
        self._open: dict[object, OpenStream] = {}

    def open(self, pipeline: Pipeline, occasion: object, call: int) -> OpenStream:
        """The first rank to come on an `occasion` starts the pipeline for all."""
        if occasion not in self._open:
            stream = OpenStream(self._env, pipeline, self._topology.num_ranks, self._ledger, call)
            hops = hops_of(pipeline, self._topology, self._network)
            motion = Rings if self._by_chunk else Lanes
            stream.starved = motion(self._env, self._network, pipeline, hops, stream.end).starved
            self._open[occasion] = stream
        return self._open[occasion]

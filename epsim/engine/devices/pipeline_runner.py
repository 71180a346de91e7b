"""Executes the `RunPipeline` verb with one of the two ring models, and releases each rank when its lanes finish."""

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.argument_checks import to_int_array
from epsim.engine.devices.barriers import BarrierState, DeviceFailure
from epsim.engine.devices.pipeline import Pipeline
from epsim.engine.devices.pipeline_hops import build_hops
from epsim.engine.devices.ring_chunks import RingChunkModel
from epsim.engine.devices.ring_flows import RingFlowModel
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.known_failures import IDLE_WARPS, is_starved_by_idle_warps
from epsim.engine.simpy_events import call_at
from epsim.formats.result import Finding


class PipelineState:
    """One run of a pipeline. A rank has finished once every lane that it takes part in has finished."""

    def __init__(self, devices: Devices, pipeline: Pipeline, barrier: BarrierState, token_tag: int) -> None:
        self.barrier = barrier
        """Records which ranks have joined."""
        self._pipeline, self._last_legs = pipeline, pipeline.stages[-1].legs
        self._env, self._ledger, num_ranks = devices.env, devices.ledger, devices.topology.num_ranks
        self._message_ids = devices.ledger.record_write(token_tag, pipeline.cargo, len(self._last_legs.lane))
        self.finished = [devices.env.event() for _ in range(num_ranks)]
        self.model: RingFlowModel | RingChunkModel | None = None
        """The model that moves the tokens. It is None if a cut link stops the pipeline."""
        self.cut_lines: list[str] = []

        all_legs = [stage.legs for stage in pipeline.stages]
        highest_ranks = [ranks.max() for legs in all_legs for ranks in (legs.source, legs.target)]
        to_int_array(f"a source or target of {pipeline.name!r}", highest_ranks, below=num_ranks)
        # A member is a pair of a lane and a rank that takes part in it.
        members = [legs.lane * num_ranks + ranks for legs in all_legs for ranks in (legs.source, legs.target)]
        self._member_lanes, self._member_ranks = np.divmod(np.unique(np.concatenate(members)), num_ranks)
        self._num_lanes_left = np.bincount(self._member_ranks, minlength=num_ranks)
        self._num_lanes, self._rank_finish_us = int(self._member_lanes.max()) + 1, np.zeros(num_ranks)
        self._release_finished_ranks(np.arange(num_ranks))

    def explain_failure(self) -> DeviceFailure:
        """Returns why the pipeline is stuck, given that every rank has joined it."""
        if not self.model:
            return DeviceFailure("link-cut", self.cut_lines)
        rings = self.model.starved_rings()
        lines = [ring.stage.starved(ring.leg, in_use=ring.slots_in_use) for ring in rings]
        looked_up = is_starved_by_idle_warps(self._pipeline, [ring.stage for ring in rings])
        return DeviceFailure("credit-starved", lines, IDLE_WARPS if looked_up else None)

    def finish_lanes(self, lanes: Ints, times_us: Floats, intact: bool) -> None:
        """Lands the lanes' tokens if they are intact, and releases the ranks that have no other lane left."""
        finish_us, last_legs = np.full(self._num_lanes, np.nan), self._last_legs
        finish_us[lanes] = times_us
        if intact:
            legs = np.flatnonzero(~np.isnan(finish_us[last_legs.lane]))
            landing_us = finish_us[last_legs.lane[legs]]
            self._ledger.record_landing(self._message_ids[legs], last_legs.target[legs], landing_us)
        members = np.flatnonzero(~np.isnan(finish_us[self._member_lanes]))
        ranks = self._member_ranks[members]
        np.subtract.at(self._num_lanes_left, ranks, 1)
        np.maximum.at(self._rank_finish_us, ranks, finish_us[self._member_lanes[members]])
        self._release_finished_ranks(np.unique(ranks))

    def _release_finished_ranks(self, ranks: Ints) -> None:
        for rank in ranks[self._num_lanes_left[ranks] == 0].tolist():
            call_at(self._env, float(self._rank_finish_us[rank]), self.finished[rank].succeed)


class PipelineRunner:
    """Runs all pipelines of one simulation, as flows or, with `by_chunk`, chunk by chunk."""

    def __init__(self, devices: Devices, *, by_chunk: bool) -> None:
        self._devices, self._model_type = devices, RingChunkModel if by_chunk else RingFlowModel
        self._states: dict[BarrierState, PipelineState] = {}

    def join(self, rank: int, pipeline: Pipeline, barrier: BarrierState, token_tag: int) -> PipelineState:
        """Adds the rank to the run that `barrier` identifies. The first rank to join supplies the pipeline.

        Chunk by chunk, a rank's part starts when it joins. As flows, all lanes start when the last rank has joined.
        """
        if barrier not in self._states:
            state = self._states[barrier] = PipelineState(self._devices, pipeline, barrier, token_tag)
            hops, state.cut_lines = build_hops(pipeline, self._devices)
            if not state.cut_lines:
                # The chunk model divides tokens evenly among the channels, so it could miss a ring without room.
                has_room = not any(len(stage.legs_without_room) for stage in pipeline.stages)
                model_type = self._model_type if has_room else RingFlowModel
                state.model = model_type(self._devices, pipeline, hops, state.finish_lanes)
        if model := self._states[barrier].model:
            model.join(rank)
        return self._states[barrier]

    def first_corruption(self) -> list[Finding]:
        """Returns the finding of the first pipeline that corrupted tokens, or an empty list."""
        models = (state.model for state in self._states.values())
        return [model.corruption for model in models if isinstance(model, RingChunkModel) and model.corruption][:1]

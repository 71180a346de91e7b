"""Executes the `RunPipeline` verb with one of the ring models, and releases each rank when its lanes finish."""

import numpy as np

from epsim._util.arrays import Floats, IndicesByKey, Ints, true_indices
from epsim.engine.devices.barriers import Barriers, BarrierState, DeviceFailure
from epsim.engine.devices.pipeline import Pipeline
from epsim.engine.devices.pipeline_hops import PipelineHop, build_hops
from epsim.engine.devices.ring_chunks import RingChunkModel
from epsim.engine.devices.ring_flows import RingFlowModel
from epsim.engine.devices.ring_steps import RingStepModel
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.devices.trace import Origin, TraceEvent
from epsim.engine.finding_text import UNORDERED_NETWORK_FIX
from epsim.engine.known_failures import IDLE_WARPS, is_starved_by_idle_warps
from epsim.engine.simpy_events import call_at
from epsim.formats.result import Finding

_RingModel = RingFlowModel | RingChunkModel | RingStepModel


class PipelineState:
    """One run of a pipeline. A rank has finished once every lane that it takes part in has finished."""

    def __init__(self, devices: Devices, pipeline: Pipeline, barrier: BarrierState, token_tag: int) -> None:
        self.barrier = barrier
        """Records which ranks have joined."""
        self._pipeline, self._last_legs = pipeline, pipeline.stages[-1].legs
        self._env, self._ledger, num_ranks = devices.env, devices.ledger, devices.topology.num_ranks
        senders = self._last_legs.source
        self._message_ids = devices.ledger.record_write(token_tag, pipeline.cargo, senders, len(senders))
        self.finished = [devices.env.event() for _ in range(num_ranks)]
        self.model: _RingModel | None = None
        """The model that moves the tokens. It is None if a cut link stops the pipeline."""
        self.cut_lines: list[str] = []

        all_legs = [stage.legs for stage in pipeline.stages]
        # A member is a pair of a lane and a rank that takes part in it.
        members = [legs.lane * num_ranks + ranks for legs in all_legs for ranks in (legs.source, legs.target)]
        distinct_members = np.flatnonzero(np.bincount(np.concatenate(members)))
        self._member_lanes, self._member_ranks = np.divmod(distinct_members, num_ranks)
        self._num_lanes_left = np.bincount(self._member_ranks, minlength=num_ranks)
        self._rank_finish_us, num_lanes = np.zeros(num_ranks), int(self._member_lanes.max()) + 1
        self._members_by_lane = IndicesByKey(self._member_lanes, num_lanes)
        self._last_legs_by_lane = IndicesByKey(self._last_legs.lane, num_lanes)

    def events_before_leaving(self, rank: int) -> list[TraceEvent]:
        """Returns the events that a rank comes after once its lanes have finished."""
        if not isinstance(self.model, RingStepModel):
            return []
        return self.model.last_events(self._member_lanes[self._member_ranks == rank].tolist())

    def explain_failure(self) -> DeviceFailure:
        """Returns why the pipeline is stuck, given that every rank has joined it."""
        if not self.model:
            return DeviceFailure("link-cut", self.cut_lines)
        rings = self.model.starved_rings()
        lines = [ring.stage.starved(ring.leg, in_use=ring.slots_in_use) for ring in rings]
        looked_up = is_starved_by_idle_warps(self._pipeline, [ring.stage for ring in rings])
        return DeviceFailure("credit-starved", lines, IDLE_WARPS if looked_up else None)

    def finish_lanes(self, lanes: Ints, times_us: Floats) -> None:
        """Lands the lanes' tokens, and releases the ranks that have no other lane left."""
        legs, num_legs = self._last_legs_by_lane.find(lanes)
        self._ledger.record_landing(self._message_ids[legs], self._last_legs.target[legs], times_us.repeat(num_legs))
        members, num_members = self._members_by_lane.find(lanes)
        ranks = self._member_ranks[members]
        np.subtract.at(self._num_lanes_left, ranks, 1)
        np.maximum.at(self._rank_finish_us, ranks, times_us.repeat(num_members))
        for rank in sorted(set(ranks[self._num_lanes_left[ranks] == 0].tolist())):
            call_at(self._env, float(self._rank_finish_us[rank]), self.finished[rank].succeed)


class PipelineRunner:
    """Runs all pipelines of one simulation: in steps under a schedule, and else as flows or chunk by chunk."""

    def __init__(self, devices: Devices, barriers: Barriers, *, by_chunk: bool) -> None:
        self._devices, self._barriers = devices, barriers
        self._model_type: type[_RingModel] = (
            RingStepModel if devices.scheduler else RingChunkModel if by_chunk else RingFlowModel
        )
        self._states: dict[BarrierState, PipelineState] = {}
        self._early_tails: list[Finding] = []

    def join(self, pipeline: Pipeline, origin: Origin, event: TraceEvent | None, token_tag: int) -> PipelineState:
        """Adds one of the pipeline's ranks to its next run. The first rank to join supplies the pipeline.

        Ranks may each build their own `Pipeline`, so two are the same if their name, ranks and buffer are.
        """
        identity = pipeline.name, pipeline.cargo.buffer
        barrier = self._barriers.enter(origin.rank, pipeline.ranks, pipeline.name, None, communicator=identity)
        if barrier not in self._states:
            state = self._states[barrier] = PipelineState(self._devices, pipeline, barrier, token_tag)
            hops, state.cut_lines = build_hops(pipeline, self._devices)
            if not (self._early_tails or self._devices.scheduler):
                self._early_tails = [_report_early_tail(hop) for hop in hops if hop.has_unordered_tail][:1]
            if not state.cut_lines:
                # The other models divide tokens evenly among the channels, so they could miss a ring without room.
                has_room = not any(len(stage.legs_without_room) for stage in pipeline.stages)
                model_type = self._model_type if has_room else RingFlowModel
                state.model = model_type(self._devices, pipeline, hops, state.finish_lanes)
        if model := self._states[barrier].model:
            model.join(origin, event, token_tag)
        return self._states[barrier]

    def first_corruption(self) -> list[Finding]:
        """Returns the finding of the first pipeline that corrupted tokens, or an empty list."""
        models = (state.model for state in self._states.values())
        found = [model.corruption for model in models if isinstance(model, RingStepModel) and model.corruption]
        return found[:1] or self._early_tails


def _report_early_tail(hop: PipelineHop) -> Finding:
    """Reports a timed run's tail. It leaves with its chunk and is far smaller, so it always lands first."""
    legs = hop.stage.legs
    leg = true_indices(legs.source != legs.target)[0]
    message = (
        f"ring from rank {legs.source[leg]} to rank {legs.target[leg]}: the new tail lands before its tokens, since"
        " this network delivers in any order"
    )
    return Finding(id="tail-before-tokens", message=message, fix=UNORDERED_NETWORK_FIX)

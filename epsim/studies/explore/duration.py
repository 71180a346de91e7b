"""Estimates how long a search will take, from the verbs of the timed run, which costs far less than one schedule."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from epsim._util.errors import InputError
from epsim.backends.sim.predict import predict
from epsim.backends.sim.schedule_search import DEFAULT_EXHAUSTIVE_SCHEDULES
from epsim.engine import verbs
from epsim.engine.devices.send_queue import MAX_SINGLE_TRANSFERS
from epsim.engine.world import World
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.libraries.library import ProtocolFactory
from epsim.studies.explore import DEFAULT_SCHEDULES
from epsim.studies.explore.shrinking import without_schedules

# These are CPU times under a schedule, with the race check. They were measured on the shipped libraries at EP8 to EP64,
# and are right within a factor of about two on a server's core.
_QUEUE_STEP_S, _REQUEST_S, _RING_CHUNK_S = 30e-6, 3e-6, 65e-6


class SearchDuration(NamedTuple):
    schedule_s: float
    """The CPU time of one schedule on the engine."""
    max_schedules: int


def estimate_duration(scenario: Scenario, protocol: ProtocolFactory | None) -> SearchDuration:
    """A schedule takes no time if the timed run fails, because the search is then seldom made."""
    times_s: list[float] = []

    def add_time(rank: int, verb: verbs.Verb) -> verbs.Verb:
        times_s.append(_time_under_schedule_s(rank, verb))
        return verb

    is_ok = False
    with suppress(InputError):  # The search reports it, after any rule that explains it.
        world = World(resolve(scenario.override({"schedules": 1})), rewrite=add_time)
        is_ok = predict(resolve(without_schedules(scenario)), world, protocol=protocol).outcome == "ok"
    default = DEFAULT_EXHAUSTIVE_SCHEDULES if scenario.exhaustive else DEFAULT_SCHEDULES
    return SearchDuration(sum(times_s) if is_ok else 0.0, scenario.schedules or default)


def _time_under_schedule_s(rank: int, verb: verbs.Verb) -> float:
    if isinstance(verb, verbs.Post):
        counts = np.bincount(verb.peers * verb.qps.per_peer + verb.qp)
        if isinstance(verb, verbs.Transfer):
            counts[counts > MAX_SINGLE_TRANSFERS] = 1
        return int(counts.sum()) * _QUEUE_STEP_S + len(verb.peers) * _REQUEST_S
    if isinstance(verb, verbs.RunPipeline) and rank == (pipeline := verb.pipeline).ranks[0]:
        # Each channel of a leg sends its own chunks, if it has any token.
        num_chunks, channels = 0.0, pipeline.channels
        for stage in pipeline.stages:
            tokens = stage.legs.tokens
            num_chunks += np.minimum(tokens, channels * np.ceil(tokens / (channels * stage.chunk))).sum()
        return num_chunks * _RING_CHUNK_S
    return 0.0

"""The verbs that several ranks do together."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from epsim.engine.argument_checks import check_integer, check_number, to_int_array
from epsim.engine.devices.barriers import normalise_ranks
from epsim.engine.devices.pipeline import Pipeline
from epsim.engine.verbs.base import Deadline, Verb


@dataclass(slots=True)
class Barrier(Verb):
    """Waits until all of `ranks` have entered a barrier of the same name. It does not wait for requests in flight."""

    name: str
    ranks: Sequence[int]
    _: KW_ONLY
    size_bytes: int = 0
    """Makes it a collective in which each rank sends this much to every other. All ranks must give the same size."""
    cost_us: float = 0.0
    """The time that the barrier takes, in addition to the latency between its ranks."""
    communicator: str = ""
    """Barriers with the same ranks and communicator are matched in the order in which each rank enters them."""
    peer_atomics: bool = False
    """Whether the barrier counts arrivals with atomics on peer memory. Without NVLink, that is a known failure."""
    deadline: Deadline | None = None

    def _check(self) -> None:
        self._check_type("name", str, "a string")
        check_integer("Barrier's size_bytes", self.size_bytes, minimum=0)
        check_number("Barrier's cost_us", self.cost_us)
        self._check_type("deadline", Deadline, optional=True)
        if not (isinstance(self.ranks, range) and self.ranks.start >= 0 and self.ranks.step > 0):
            self.ranks = normalise_ranks(np.unique(to_int_array("Barrier's ranks", self.ranks)).tolist())

    def _subject(self) -> str:
        return self.name


@dataclass(slots=True)
class RunPipeline(Verb):
    """Does this rank's part of a pipeline, and waits until every lane that the rank takes part in has finished.

    Every rank that has a leg in the pipeline must run it. Outside a schedule, no token moves until all have joined.
    """

    pipeline: Pipeline
    deadline: Deadline | None = None
    word = "stream"

    def _check(self) -> None:
        self._check_type("pipeline", Pipeline)
        self._check_type("deadline", Deadline, optional=True)

    def _subject(self) -> str:
        return self.pipeline.name

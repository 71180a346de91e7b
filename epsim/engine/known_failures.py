"""The two hangs that epsim looks up and does not simulate.

The engine has no model of either mechanism. A device asks the functions here whether the condition holds, and then
stops making progress. The finding says that it was looked up, and gives the source.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from epsim._util.arrays import Ints
from epsim.formats.result import Finding
from epsim.job.topology.rank_placement import Topology

if TYPE_CHECKING:
    from epsim.engine.devices.pipeline import Pipeline, Stage

_NOT_SIMULATED = "This is a known failure that epsim looks up and does not simulate"


@dataclass(frozen=True, slots=True)
class KnownFailure:
    """What a finding says about a hang that was looked up."""

    notice: str
    """The sentence that is added to the finding's message."""
    source: str
    inferred: bool
    """Whether the failure was deduced from source code, and not confirmed by a report or a run."""


PEER_ATOMIC_LOST = KnownFailure(
    notice=f"{_NOT_SIMULATED}.",
    source="DeepEP issue 7; the intranode barrier in DeepEP ebfe47e; CUDA's cudaDevP2PAttrNativeAtomicSupported",
    inferred=True,
)
IDLE_WARPS = KnownFailure(
    notice=f"{_NOT_SIMULATED}: a chunk has fewer tokens than the warps that forward it, so some warps never get a"
    " token and no credit is returned.",
    source="DeepEP PR 317 (d72817e)",
    inferred=False,
)


def is_known_failure(finding: Finding) -> bool:
    return _NOT_SIMULATED in finding.message


def describe_lost_peer_atomic(topology: Topology, barrier_name: str, ranks: Ints) -> str | None:
    """Returns why a barrier that counts with atomics on peer memory never completes, or None if it does.

    Such atomics are guaranteed only between GPUs with native P2P atomics, which PCIe peers generally lack. The barrier
    is taken to fail on its first use, although real hardware may run for a while before it loses an update.
    """
    over_pcie = ranks[topology.nvlink_domain[ranks] != topology.nvlink_domain[ranks[0]]]
    if not len(over_pcie):
        return None
    return (
        f"{barrier_name} adds to peers' memory atomically, but ranks {ranks[0]} and {over_pcie[0]} are joined by PCIe,"
        " which has no native atomics. Sooner or later an update is lost, and the count never completes"
    )


def has_idle_warps(stage: "Stage") -> bool:
    """Returns whether some of the stage's sender warps never get a token, so that the stage before gets no credit.

    The warps share the tokens of each chunk, and the credit is the minimum of their progress.
    """
    return stage.workers > stage.chunk


def is_starved_by_idle_warps(pipeline: "Pipeline", starved_stages: Sequence["Stage"]) -> bool:
    """Returns whether a pipeline, whose `starved_stages` wait for credit, is stuck only because of idle warps."""
    # A ring that is smaller than a chunk stops the pipeline whatever the warps do.
    if any(stage.capacity is not None and stage.capacity < stage.chunk for stage in pipeline.stages):
        return False
    return any(
        has_idle_warps(next_stage) and any(stage is starved for starved in starved_stages)
        for stage, next_stage in pairwise(pipeline.stages)
    )

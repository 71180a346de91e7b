"""Holds the screening that skips deployments to one that simulates them all."""

from itertools import pairwise

import pytest

from epsim import run
from epsim.studies.plan import planner, screening
from epsim.studies.plan.shortlist import Screened
from tests.helpers import scenario

PLAN = (
    "plan --model qwen3-30b-a3b --topology nvl72 --topology h200-ib --gpus 48 --library deepep-v1,hybrid-ep,nccl-agrs"
)


@pytest.mark.parametrize("goal", ["", "--target-ms 15 --max-batch 64"])
def test_skipping_deployments_changes_no_answer(epsim, monkeypatch, goal):
    counts = []

    def answer(screen):
        def counting(deployments, simulate):
            counts.append(len(screened := screen(deployments, simulate)))
            return screened

        monkeypatch.setattr(planner, "screen_promising", counting)
        return epsim(*PLAN.split(), *goal.split())

    complete = answer(lambda deployments, simulate: [*map(Screened, simulate(deployments))])
    assert answer(screening.screen_promising) == complete
    assert "is recommended" in complete[1]
    assert counts[1] < counts[0]


def test_an_ep_size_that_only_loses_is_not_said_to_fail(epsim):
    command = "plan --model deepseek-v3 --topology nvl72 --topology b200-ib --ep 8,64 --library nccl-agrs"
    assert "Nothing works" not in epsim(*command.split())[1]


@pytest.mark.parametrize("library", ["deepep-v1", "deepep-v2", "nccl"])
@pytest.mark.parametrize("topology", ["nvl72", "h100-ib"])
def test_a_library_communicates_no_faster_among_more_ranks(library, topology):
    keys = {"library": library, "topology": topology, "mode": "low_latency", "tokens": 16}
    times_us = [sum(phase.time_us for phase in run(scenario(**keys, ep=ep)).phases.values()) for ep in (8, 16, 32)]
    assert all(larger >= screening._MIN_TIME_FACTOR * smaller for smaller, larger in pairwise(times_us))

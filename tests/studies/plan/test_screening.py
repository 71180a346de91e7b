"""Holds the screening that skips deployments to one that simulates them all."""

import pytest

from epsim.studies.plan import planner, screening
from epsim.studies.plan.shortlist import Screened

PLAN = (
    "plan --model qwen3-30b-a3b --topology nvl72 --topology h200-ib --gpus 32 --library deepep-v1,hybrid-ep,nccl-agrs"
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

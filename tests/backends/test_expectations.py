import pytest

from epsim.backends.expectations import unmet
from epsim.formats.result import Finding, Phase, Result
from epsim.formats.scenario import Expect


def taking(time_us):
    half = Phase(time_us=time_us / 2)
    return Result(outcome="ok", evidence="calibrated", phases={"dispatch": half, "combine": half})


HUNG = Result(outcome="hang", evidence="calibrated", findings=(Finding(id="a", message="464 stranded"),))


@pytest.mark.parametrize(
    ("expect", "result", "met"),
    [
        ({"max_time_us": 100}, taking(100), True),
        ({"max_time_us": 100}, taking(101), False),
        ({"slower_than": {"case": "other", "factor": 2}}, taking(101), True),
        ({"slower_than": {"case": "other", "factor": 2}}, taking(100), False),
        ({"outcome": "hang", "finding": "a", "message": "464 stranded"}, HUNG, True),
        ({"outcome": "hang", "finding": "b"}, HUNG, False),
        ({"outcome": "hang", "message": "465"}, HUNG, False),
        ({"outcome": "hang", "max_time_us": 5}, HUNG, False),
        ({}, HUNG, False),
        ({}, taking(1).model_copy(update={"predicted": HUNG, "agrees": False, "disagreements": ("hang",)}), False),
    ],
)
def test_expectations(expect, result, met):
    assert (unmet(Expect(**expect), result, lambda case: taking(50)) == []) == met


@pytest.mark.parametrize(("finding", "is_met"), [("data-race", True), ("wrong-tokens", True), ("source-reused", False)])
def test_a_gpu_run_that_agrees_meets_an_expectation_of_the_predicted_cause_or_its_effect(finding, is_met):
    def corrupt(*ids, **fields):
        findings = [Finding(id=each, message="") for each in ids]
        return Result(outcome="corrupt", evidence="emulated", findings=findings, **fields)

    observed = corrupt("gpu-wrong-output", agrees=True, predicted=corrupt("data-race", "wrong-tokens"))
    assert (unmet(Expect(outcome="corrupt", finding=finding), observed, None) == []) == is_met

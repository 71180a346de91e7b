"""Faults in the simulator, injected into the shipped libraries."""

import pytest

import epsim
from epsim.backends.case_runner import CaseRunner
from epsim.report.run_result import print_cases
from tests.helpers import fatal, run, scenario

SMALL = {"ep": 16, "tokens": 16}


def run_with_fault(kind, keys=(), **fault):
    """Runs a small scenario with one fault. `keys` overrides the scenario's keys."""
    return run(**SMALL | dict(keys), fault=[{"kind": kind, **fault}])


def test_a_dropped_doorbell_hangs_only_if_no_later_one_follows():
    assert run_with_fault("drop_doorbell", {"tokens": 128}, rank=3, step="put").outcome == "ok"
    # The rank itself is not blocked, so it goes on to combine and rings the doorbell there.
    assert run_with_fault("drop_doorbell", rank=3, call="dispatch").outcome == "ok"
    result = run_with_fault("drop_doorbell", rank=3, call="combine", step="signal")
    assert fatal(result) == ["doorbell-not-rung"]
    assert result.phases["dispatch"].time_us > 0


def test_a_fault_can_be_aimed_at_a_later_call():
    result = run_with_fault("kill_rank", {"calls": ["dispatch", "combine"] * 2}, rank=1, call="dispatch 2")
    assert result.findings[0].message.startswith("rank 1 died in dispatch 2")
    assert [phase.time_us is not None for phase in result.phases.values()] == [True, True, False, False]


def test_a_delay_adds_to_the_time_of_its_call():
    delayed, healthy = run_with_fault("delay_rank", rank=2, call="combine", time_us=1000), run(**SMALL)
    assert delayed.phases["dispatch"].time_us == healthy.phases["dispatch"].time_us
    assert 1000 < delayed.phases["combine"].time_us < 1000 + 1.01 * healthy.phases["combine"].time_us


def test_a_slow_nic_becomes_the_bottleneck():
    result = run_with_fault("slow_link", {"tokens": 128}, link="node1/nic2 in", factor=4)
    assert result.phases["combine"].bottleneck == "node1/nic2 in"
    assert result.phases["combine"].time_us > 3 * run(ep=16).phases["combine"].time_us


@pytest.mark.parametrize(
    "keys", [{}, {"mode": "normal"}, {"library": "deepep-v2"}, {"library": "nccl"}, {"library": "hybrid-ep"}]
)
def test_a_cut_nic_is_named_whatever_the_protocol(keys):
    result = run_with_fault("cut_link", keys, link="node1/nic2")
    assert fatal(result)[0] == "link-cut"
    assert "node1/nic2" in result.findings[0].message


def test_data_that_lands_after_its_signal_is_corrupt():
    assert run_with_fault("reorder", rank=0, time_us=500).outcome == "corrupt"


@pytest.mark.parametrize(
    ("fault", "outcome"), [({"num_sms": 4}, "ok"), ({"num_sms": 5, "time_us": 50}, "ok"), ({"num_sms": 5}, "timeout")]
)
def test_dispatch_needs_128_of_132_sms(fault, outcome):
    assert run_with_fault("take_sms", rank=0, **fault).outcome == outcome


def test_masking_costs_one_deadline_and_the_dead_ranks_tokens():
    keys = {"ep": 2, "routing": "balanced", "options": {"enable_shrink": True}}
    result = run_with_fault("kill_rank", keys, rank=1)
    assert result.phases["dispatch"].time_us == pytest.approx(100e6, rel=1e-3)
    assert result.phases["combine"].time_us < 100
    # Of 2 x 128 selections, only the 64 from rank 0 to itself go out and come back.
    assert f"{2 * (256 - 64)} tokens" in result.findings[0].message


@pytest.mark.parametrize(
    ("kind", "keys", "fault", "message"),
    [
        ("drop_doorbell", {"ep": 8}, {"rank": 0}, "never fired"),
        ("kill_rank", {}, {"rank": 0, "step": "barrier"}, "dispatch: wait signals 0"),
        ("skip_call", {}, {"rank": 0, "call": "combine 2"}, "never fired"),
        ("cut_link", {"ep": 8}, {"link": "node0/nic0"}, "no traffic crosses"),
        ("cut_link", {}, {"link": "node9/nic0"}, "neither a link nor a device"),
        ("kill_rank", {}, {"rank": 16}, "0 to 15"),
        ("take_sms", {}, {"rank": 0, "num_sms": 133}, "at most the 132 SMs"),
        ("collective", {}, {"rank": 0, "num_sms": 133}, "at most the 132 SMs"),
        ("delay_rank", {}, {"rank": 0}, "needs time_us"),
        ("kill_rank", {}, {"rank": 0, "factor": 2}, "and not factor"),
        ("kill_rnk", {}, {"rank": 0}, "Did you mean 'kill_rank'"),
        ("kill_rank", {"calls": ["dispatch", "combin"]}, {"rank": 0}, "Did you mean 'combine'"),
    ],
)
def test_a_fault_that_cannot_fire_is_an_error(kind, keys, fault, message):
    with pytest.raises(epsim.InputError, match=message):
        run_with_fault(kind, keys, **fault)


def test_a_hang_of_256_ranks_fits_one_screen(capsys):
    faults = [{"kind": "drop_doorbell", "rank": 77, "call": call} for call in ("dispatch", "combine")]
    print_cases(CaseRunner(scenario(ep=256, tokens=8, fault=faults), "sim"))
    screen = capsys.readouterr().out
    assert len(screen.splitlines()) <= 24
    assert screen.index("rank 77, QP 0 to rank 0") < screen.index("248 ranks") < screen.index("in turn: 8 ranks")

"""Which scenarios a machine can represent, and how a GPU result is compared. Each test states what the kernels saw."""

import json

import numpy as np
import pytest

import epsim
from epsim.backends.expectations import unmet
from epsim.backends.gpu import build_trial, result_log
from epsim.backends.gpu.engram.observe_fetch import FetchObservation
from epsim.backends.gpu.failure_findings import timeout_findings
from epsim.backends.gpu.map_to_machine import map_to_machine
from epsim.backends.gpu.nic.settings_and_counters import NicFaults
from epsim.backends.gpu.observed_result import Observation
from epsim.backends.gpu.rank_messages import RankFault, Stall
from epsim.formats.result import Finding, Phase
from epsim.formats.scenario import Expect
from epsim.libraries.gpu_backend_settings import Startup
from tests.backends.gpu.fake_machines import ONE_H100, shipped
from tests.helpers import job, scenario

OK = epsim.Result(outcome="ok", evidence="measured")


@pytest.fixture(autouse=True)
def one_h100(monkeypatch, tmp_path):
    monkeypatch.setattr("epsim.backends.gpu.detect", lambda: ONE_H100)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path))


@pytest.fixture
def measuring(monkeypatch):
    """Runs a scenario on kernels that give this result."""

    def run(stated, result=OK, kernels="epsim"):
        monkeypatch.setattr("epsim.backends.gpu.run_all", lambda *_, **__: [Observation(result, {})])
        return epsim.run(stated, "gpu", kernels=kernels)

    return run


def aborted(name, message="On rank 0, it failed."):
    return epsim.Result(outcome="abort", evidence="measured", findings=(Finding(id=name, message=message),))


@pytest.mark.parametrize("topology", [None, "h100-no-nic", "h100-ib"])
def test_the_prediction_is_of_the_real_machine_with_the_same_routes(measuring, topology):
    result, launched = (
        measuring(scenario(topology=topology, ep=8)),
        map_to_machine(scenario(topology=topology, ep=8), ONE_H100).job,
    )
    assert result.agrees
    assert result.predicted.phases["combine"].bottleneck == "node0/gpu0 HBM"
    assert launched.topology.num_sms == 16
    assert (launched.routing.topk_idx == job(ep=8).routing.topk_idx).all()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"ep": 16}, "2 nodes"),
        ({"gpu": "b200"}, "NVIDIA B200"),
        ({"topology": "nvl72", "ep": 8}, "it has an IMEX channel"),
        ({"library": "nccl", "mode": "normal"}, "not for nccl"),
        ({"features": {"nic_per_process": True}}, "a choice of NIC"),
        ({"options": {"enable_shrink": True}, "fault": [{"kind": "kill_rank", "rank": 0}]}, "cannot mask"),
        ({"library": "deepep-v2", "fault": [{"kind": "kill_rank", "rank": 0}]}, "faults into deepep-v2"),
        ({"hidden": 1024, "mode": "low_latency"}, "unsupported-hidden"),
        ({"fault": [{"kind": "take_sms", "rank": 0, "num_sms": 1}]}, "only the simulator injects take_sms"),
        ({"fault": [{"kind": "kill_rank", "rank": 0, "step": "wait"}]}, "at the step 'wait'"),
        ({"fault": [{"kind": "skip_call", "rank": 0}]}, "no handle for combine"),
    ],
)
def test_what_the_machine_cannot_represent_is_refused(keys, reason):
    with pytest.raises(epsim.UnavailableError, match=reason):
        epsim.run(scenario(**{"topology": "h100-no-nic", "ep": 2} | keys), "gpu")


@pytest.mark.parametrize(
    ("case", "startup"),
    [
        ("ampere:with_the_check", Startup(nvshmem=None, portable=True)),
        ("ampere:without_the_check", Startup(nvshmem=None, portable=True, asks_for_rdma=True)),
        ("hopper:without_asking_for_the_hint", Startup(nvshmem=None)),
        ("hybrid_ep:b200", Startup(nvshmem=None, fabric_handle="required")),
        ("hybrid_ep:b200_with_the_fallback", Startup(nvshmem=None, fabric_handle="tried")),
        ("torch_upgrade:torch_2.15", Startup(nvshmem="3.7.2", asks_for_rdma=True)),
    ],
)
def test_a_scenario_chooses_the_build_and_the_steps(case, startup):
    assert build_trial.library_startup(map_to_machine(shipped(case), ONE_H100)) == startup


def test_nodes_are_joined_by_software_nics_at_their_share_of_the_rate():
    trial = build_trial.build_trial(
        map_to_machine(scenario(ep=4, gpus_per_node=2, nics_per_node=1, nic_gbit=200), ONE_H100)
    )
    assert [group == trial.p2p_groups[0] for group in trial.p2p_groups] == [True, True, False, False]
    assert 0.8 * 12.5 < trial.nic.gbytes_s <= 12.5


@pytest.mark.parametrize(("topology", "requested"), [("h100-no-nic", True), ("h100-ib", False)])
def test_ibgda_is_requested_unless_the_nics_are_emulated(topology, requested):
    launched = map_to_machine(scenario(topology=topology, ep=2), ONE_H100)
    assert ("NVSHMEM_IB_ENABLE_IBGDA" in build_trial.rank_variables(launched)) == requested
    assert build_trial.build_trial(launched).own.qp_check.num_emulated_qps == (None if requested else 128)


def test_a_library_that_does_not_start_ibgda_makes_no_qp_check():
    launched = map_to_machine(scenario(topology=None, library="hybrid-ep", mode="low_latency", ep=2), ONE_H100)
    assert build_trial.build_trial(launched).own.qp_check is None


@pytest.mark.parametrize(
    ("case", "observed", "agrees"),
    [
        ("torch_upgrade:torch_2.15", aborted("gpu-qp-check"), True),
        ("torch_upgrade:torch_2.15", aborted("gpu-rank-failed"), False),
        ("torch_upgrade:torch_2.14", aborted("gpu-qp-check"), False),
        ("proposed_fix:nvlink_turned_off", aborted("gpu-rank-failed"), False),
        ("proposed_fix:nvlink_turned_off", aborted("gpu-rank-failed", "building transport map failed"), True),
    ],
)
def test_an_abort_agrees_only_at_the_predicted_step(measuring, case, observed, agrees):
    stated = shipped(case)
    result = measuring(stated, observed)
    assert (result.outcome, result.findings, result.agrees) == ("abort", observed.findings, agrees)
    assert (unmet(stated.expect, result, None) == []) == agrees


@pytest.mark.parametrize(
    ("case", "rank", "dispatch", "combine", "is_timed"),
    [
        ("dead_rank_spins_peers:deadline", 5, RankFault(skips_call=True), RankFault(skips_call=True), False),
        (
            "dropped_in_low_latency:on_the_last_signals",
            3,
            RankFault(),
            RankFault(nic=NicFaults(drop_signal_doorbell=True)),
            False,
        ),
        ("late_rank_looks_like_slow_dispatch:rank_5_is_late", 5, RankFault(delay_s=0.002), RankFault(), True),
        # 110 s against a limit of 100 s is 2.2 s against 2 s.
        ("jit_skew_trips_watchdog:110_s_late", 5, RankFault(delay_s=2.2, passes_deadline=True), RankFault(), False),
    ],
)
def test_a_fault_is_injected_into_its_rank(case, rank, dispatch, combine, is_timed):
    trial = build_trial.build_trial(map_to_machine(shipped(case), ONE_H100))
    assert trial.faults == {rank: {"dispatch": dispatch, "combine": combine}}
    assert (trial.own.wait_deadline_s, trial.num_repeats > 0) == (2, is_timed)


def waited_for(rank):
    findings = timeout_findings({0: Stall(wait_kind="dispatch", index=0, src_rank=rank, seen=0)}, deadline_s=2)
    return epsim.Result(outcome="timeout", evidence="measured", findings=findings)


@pytest.mark.parametrize(
    ("case", "predicted"),
    [
        ("dead_rank_spins_peers:no_deadline", ("hang", "peer-died")),
        ("dead_rank_spins_peers:deadline", ("timeout", "peer-died")),
        ("jit_skew_trips_watchdog:110_s_late", ("timeout", "deadline-passed")),
    ],
)
def test_one_observation_is_reported_and_saved_unchanged_under_any_prediction(measuring, case, predicted):
    stated, observed = shipped(case), waited_for(5)
    result = measuring(stated, observed)
    saved = epsim.Result.model_validate(json.loads(result_log.path().read_text())["result"])
    assert (result.outcome, result.findings) == (saved.outcome, saved.findings) == ("timeout", observed.findings)
    assert (result.predicted.outcome, result.predicted.findings[0].id) == predicted
    assert (result.agrees, result.compared) == (True, ("outcome", "cause"))
    assert unmet(stated.expect, result, None) == []


def test_a_wait_for_another_rank_than_the_faulty_one_disagrees_and_fails_the_expectation(measuring):
    stated = shipped("dead_rank_spins_peers:no_deadline")
    result = measuring(stated, waited_for(4))
    assert (result.agrees, result.disagreements) == (False, ("predicted hang, measured timeout",))
    assert "expected hang, got timeout" in unmet(stated.expect, result, None)


@pytest.mark.parametrize(
    ("expect", "is_met"),
    [
        ({"outcome": "hang", "finding": "peer-died", "message": "rank 5 died"}, True),
        ({"outcome": "hang", "finding": "peer-died", "message": "Rank 0 waited 2 s"}, True),
        ({"outcome": "timeout", "finding": "gpu-wait-timeout"}, True),
        ({"outcome": "timeout", "finding": "peer-died"}, False),
        ({"outcome": "hang", "finding": "link-cut"}, False),
        ({}, False),
    ],
)
def test_an_expectation_may_describe_either_the_observed_or_the_consistent_predicted_failure(measuring, expect, is_met):
    result = measuring(shipped("dead_rank_spins_peers:no_deadline"), waited_for(5))
    assert (unmet(Expect(**expect), result, None) == []) == is_met


@pytest.mark.parametrize(("tolerance", "agrees"), [(None, True), (0.25, True), (0.15, False)])
def test_a_tolerance_bounds_the_error_of_each_phase(measuring, tolerance, agrees):
    stated = scenario(topology=None, ep=2, expect={"tolerance": tolerance})
    predicted_us = measuring(stated).predicted.phases["combine"].time_us
    slower = OK.model_copy(update={"phases": {"combine": Phase(time_us=predicted_us / 0.8)}})
    result = measuring(stated, slower)
    assert (result.agrees, result.compared) == (agrees, ("outcome", "time") if tolerance else ("outcome",))


def test_an_adapter_is_not_compared_with_a_library_that_refuses_the_job(measuring):
    result = measuring(scenario(topology=None, ep=2, hidden=1024, mode="low_latency"), kernels="json:Adapter")
    [warning] = result.findings
    assert (result.outcome, result.predicted, result.agrees, warning.id) == ("ok", None, None, "gpu-not-compared")
    assert "unsupported-hidden" in warning.message


def test_times_through_software_nics_are_not_compared(measuring):
    emulated = epsim.Result(outcome="ok", evidence="emulated", phases={"combine": Phase(time_us=1e6)})
    result = measuring(scenario(ep=4, gpus_per_node=2, expect={"tolerance": 0.1}), emulated)
    assert (result.agrees, result.compared) == (True, ("outcome",))
    assert result.comparison_notes == ("Times were not compared, because the NICs are emulated.",)


def test_the_terminal_does_not_call_times_consistent_that_were_not_compared(epsim, monkeypatch):
    observed = OK.model_copy(update={"phases": {"combine": Phase(time_us=1e4)}})
    monkeypatch.setattr("epsim.backends.gpu.run_all", lambda *_, **__: [Observation(observed, {})])
    status, output, _ = epsim("run", "--backend", "gpu", "--model", "deepseek-v3")
    assert status == 0
    assert "outcome: consistent with the prediction. Times were not compared." in " ".join(output.split())


def test_results_are_saved_with_the_machine(measuring):
    for ep in (2, 4):
        measuring(scenario(topology=None, ep=ep))
    entries = list(map(json.loads, result_log.path().read_text().splitlines()))
    assert [entry["scenario"]["workload"]["ep"] for entry in entries] == [2, 4]
    assert entries[0]["result"]["machine"]["gpu_name"] == "NVIDIA H100 80GB HBM3"


@pytest.fixture
def fetching(monkeypatch):
    """Runs 2000 gets on each of two ranks' two QPs. A doorbell follows get 1536, which strands 464 on each QP."""

    def run(stranded, *, outcome="hang", cause="doorbell-not-rung", tolerance=0):
        result = epsim.Result(outcome=outcome, evidence="emulated", findings=(Finding(id=cause, message="Stuck."),))
        observed = FetchObservation(result, np.reshape(stranded, (2, 2, 1)), stranded_tolerance=tolerance)
        monkeypatch.setattr("epsim.backends.gpu.engram.fetch", lambda *_, **__: observed)
        return epsim.run(shipped("get_counts:2000_gets"), "gpu")

    return run


def test_a_hang_is_compared_by_its_stranded_requests(fetching):
    result = fetching([464] * 4)
    assert (result.outcome, result.agrees, result.evidence) == ("hang", True, "emulated")
    assert result.compared == ("outcome", "cause", "traffic")


@pytest.mark.parametrize("stranded", [463, 465])
def test_one_get_more_or_less_on_any_qp_disagrees(fetching, stranded):
    assert fetching([464, 464, 464, stranded]).disagreements == (
        f"rank 1, QP 0 to rank 1: predicted 464 stranded, measured {stranded}; 1 QPs differ",
    )


@pytest.mark.parametrize(("stranded", "agrees"), [(495, True), (496, False)])
def test_racing_warps_may_move_the_count_only_by_the_tolerance(fetching, stranded, agrees):
    assert fetching([464, 464, 464, stranded], tolerance=31).agrees == agrees


def test_a_fetch_that_times_out_is_no_doorbell_hang(fetching):
    result = fetching([464] * 4, outcome="timeout", cause="gpu-wait-timeout")
    assert (result.outcome, result.agrees) == ("timeout", False)

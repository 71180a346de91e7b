"""Follows runs on made-up machines with several GPUs as far as the ranks' plan and environment. No rank starts."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import epsim
from epsim.backends.gpu import run_trials
from epsim.backends.gpu.observed_result import Observation
from tests.backends.gpu.fake_machines import EIGHT_A100S, EIGHT_H100S, EIGHT_L20S, ONE_H100, on_two_hosts
from tests.helpers import scenario

TWO_HOSTS = on_two_hosts(EIGHT_H100S)
MODES = pytest.mark.parametrize("mode", ["low_latency", "normal"])


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Returns a function that runs a scenario about a machine whose ranks pass, and returns what they were given."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(run_trials, "build", lambda *_, **__: Path("libepsim.so"))
    monkeypatch.setattr(run_trials, "build_nic", lambda *_: Path("nic.so"))
    monkeypatch.setattr(run_trials.vendor_wheels, "find", lambda *_: None)

    def start(machine, kernels="epsim", **keys):
        started = SimpleNamespace()

        def run_plan(plan, _machine, env, _command):
            started.plan, [started.trial], started.env = plan, plan.trials, env
            return [Observation(epsim.Result(outcome="ok", evidence="measured"), {})]

        monkeypatch.setattr(run_trials, "_run_plan", run_plan)
        monkeypatch.setattr("epsim.backends.gpu.detect", lambda: machine)
        started.result = epsim.run(scenario(**{"topology": None, "tokens": 8} | keys), "gpu", kernels=kernels)
        started.warnings = {finding.id: finding.message for finding in started.result.findings}
        return started

    return start


@MODES
def test_two_hosts_run_on_an_nvshmem_with_which_deepep_fails(start, mode):
    started = start(replace(TWO_HOSTS, nvshmem="3.8.0"), mode=mode)
    assert (started.plan.startup.nvshmem, started.plan.gpu_by_rank) == ("3.8.0", [*range(8)] * 2)
    assert (started.result.outcome, started.result.agrees, started.trial.nic) == ("ok", None, None)
    assert "qp-miswired here, and epsim's own kernels do not have that fault" in started.warnings["gpu-not-compared"]


@MODES
@pytest.mark.parametrize("library", ["deepep-v1", "deepep-v2", "hybrid-ep", "nccl", "trtllm"])
@pytest.mark.parametrize("machine", [ONE_H100, EIGHT_H100S], ids=["one", "eight"])
def test_every_library_runs_or_is_refused_with_a_reason(start, machine, library, mode):
    if library in ("nccl", "trtllm"):
        way_on = r" Use --kernels installed" if library == "nccl" else "$"
        with pytest.raises(epsim.UnavailableError, match=rf"and not for {library}\.{way_on}"):
            start(machine, library=library, mode=mode)
    else:
        assert start(machine, library=library, mode=mode).trial.shape.mode == mode


@MODES
def test_both_modes_ask_for_ibgda_across_hosts_and_check_that_it_started(start, mode):
    started = start(TWO_HOSTS, mode=mode)
    assert (started.env["NVSHMEM_IB_ENABLE_IBGDA"], started.trial.own.needs_ibgda) == ("1", True)
    assert "NVSHMEM_REMOTE_TRANSPORT" not in started.env
    assert [group == started.trial.p2p_groups[0] for group in started.trial.p2p_groups] == [True] * 8 + [False] * 8
    assert started.result.agrees


@MODES
def test_ibgda_need_not_start_within_one_host(start, mode):
    assert not start(EIGHT_H100S, mode=mode).trial.own.needs_ibgda


@MODES
@pytest.mark.parametrize("num_nics", [0, 2])
def test_eight_l20s_time_epsims_kernels(start, mode, num_nics):
    started = start(replace(EIGHT_L20S, num_nics=num_nics), mode=mode)
    assert (started.plan.gpu_by_rank, started.trial.num_repeats) == ([*range(8)], 9)
    assert (started.plan.startup.asks_for_rdma, started.trial.own.qp_check, started.trial.nic) == (False, None, None)
    assert started.result.outcome == "ok"
    assert "epsim's own kernels do not have that fault" in started.warnings["gpu-not-compared"]
    # With no NIC, ranks that did not store into each other's memory could not communicate at all.
    assert num_nics or started.trial.p2p_groups == [0] * 8


@MODES
def test_eight_l20s_time_nccl_with_no_compiler(start, mode):
    started = start(EIGHT_L20S, "installed", library="nccl", mode=mode)
    assert (started.trial.adapter.name, started.trial.ep, started.trial.num_repeats) == ("AllToAll", 8, 9)
    assert (started.plan.library, started.plan.nic_library, started.result.agrees) == (None, None, True)


@MODES
def test_a100s_on_two_hosts_run_over_nvshmem(start, mode):
    started = start(on_two_hosts(EIGHT_A100S), mode=mode)
    assert (started.plan.startup.nvshmem, started.trial.ep, started.result.outcome) == ("3.4.5", 16, "ok")
    assert len(set(started.trial.p2p_groups)) == 2
    assert "NVSHMEM_REMOTE_TRANSPORT" not in started.env


def test_normal_mode_within_one_host_does_not_depend_on_the_nics(start):
    env = start(EIGHT_H100S, mode="normal").env
    assert (env["NVSHMEM_REMOTE_TRANSPORT"], env.get("NVSHMEM_IB_ENABLE_IBGDA")) == ("none", None)


@MODES
@pytest.mark.parametrize("allow_mnnvl", [False, True])
def test_nvlink_between_hosts_is_used_only_if_the_prediction_uses_it(start, mode, allow_mnnvl):
    tray = replace(EIGHT_H100S, num_gpus=4, num_nics=4, has_imex_channel=True, nvlink_clique="rack/1")
    started = start(on_two_hosts(tray), mode=mode, options={"allow_mnnvl": allow_mnnvl})
    assert len(set(started.trial.p2p_groups)) == (1 if allow_mnnvl else 2)
    assert started.env.get("NVSHMEM_DISABLE_MNNVL") == (None if allow_mnnvl else "1")


def test_a_variable_of_the_shell_that_the_ranks_do_not_get_is_named(start, monkeypatch):
    monkeypatch.setenv("NVSHMEM_IB_GID_INDEX", "3")
    started = start(TWO_HOSTS)
    assert "NVSHMEM_IB_GID_INDEX" not in started.env
    assert "--set stack.env.NVSHMEM_IB_GID_INDEX=3" in started.warnings["gpu-shell-env-dropped"]

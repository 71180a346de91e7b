import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import islice

import pytest

from epsim._util import shipped_paths
from epsim.studies import parallel

H100 = ["sweep", "--topology", "h100-ib", "--model", "deepseek-v3", "--ep", "16"]
SEEDS = ["--tokens", "8", "--vary", "workload.seed=0..5", "--json"]


def rows(call):
    return json.loads(call[1])["rows"]


def test_half_the_nics_or_half_their_rate_nearly_doubles_the_time(epsim):
    savings = "--vary", "cluster.nics_per_node=8,4", "--vary", "cluster.nic_gbit=40,20"
    assert [row["slowdown"] for row in rows(epsim(*H100, *savings, "--json"))] == pytest.approx([1, 2, 2, 4], rel=0.08)
    one_at_a_time = rows(epsim(*H100, *savings, "--each", "--json"))
    assert [list(row["settings"].values()) for row in one_at_a_time] == [[8, 40], [4, 40], [8, 20]]


def test_it_says_where_the_bottleneck_moves(epsim):
    """PCIe gen5 carries 504 Gb/s."""
    out = epsim(*H100, "--vary", "cluster.nic_gbit=200,400,800,1600")[1]
    assert [line for line in out.splitlines() if "moves" in line] == [
        "The bottleneck moves from NIC to PCIe at nic_gbit 800."
    ]


def test_prefill_and_decode_have_their_own_baselines(epsim):
    """Normal mode stays on its rail, and low latency crosses the spines."""
    found = rows(epsim(*H100, "--vary", "cluster.oversubscription=1,4", "--by", "workload.tokens=128,1024", "--json"))
    assert [row["limit"] for row in found[:2]] == ["NIC", "spine"]
    assert found[1]["slowdown"] > 2
    assert [row["slowdown"] for row in found[2:]] == pytest.approx([1, 1], rel=0.01)


def test_ecmp_has_a_median_and_a_worst_over_its_seeds(epsim):
    request = *H100[:-1], 32, "--tokens", 32, "--vary", "cluster.network_routing=adaptive,ecmp"
    adaptive, ecmp = rows(epsim(*request, "--over", "cluster.ecmp_seed=0..2", "--json"))
    times_us = sorted(sample["total_us"] for sample in ecmp["samples"])
    assert (ecmp["total_us"], ecmp["worst_us"]) == (times_us[1], times_us[2])
    assert adaptive["worst_us"] == adaptive["total_us"] < times_us[0] < times_us[2]
    assert "Congestion control (PFC, ECN, DCQCN) is not modelled" in epsim(*request)[1]


def test_redundant_experts_win_back_what_a_hot_expert_costs(epsim, tmp_path):
    (load := tmp_path / "load.json").write_text(json.dumps({"logical_count": [[25] * 4 + [1] * 252]}))
    request = *H100, "--vary", f"workload.expert_load=none,{load}", "--vary", "workload.redundant_experts=0,16"
    even, _, skewed, mended = rows(epsim(*request, "--json"))
    # Rank 0 serves 4 x 25 + 12 of 352 selections, where a sixteenth is 22.
    assert skewed["max_over_mean_load"] == pytest.approx(112 / 22, rel=0.15)
    assert mended["max_over_mean_load"] < 1.5
    won = (skewed["total_us"] - mended["total_us"]) / (skewed["total_us"] - even["total_us"])
    assert f"redundant_experts 16 wins back {won:.0%}" in " ".join(epsim(*request)[1].split())


def test_a_setting_that_fails_gets_its_cause_and_no_time(epsim):
    status, out, _ = epsim(*H100, "--tokens", 8, "--vary", "workload.dispatch_dtype=fp8,nvfp4")
    assert status == 0
    assert out.startswith("1 of 2 settings run. The first that fails: dispatch_dtype nvfp4.")
    assert "unsupported-dtype" in out


def test_a_sweep_names_its_baseline_and_a_mode_that_changes_with_the_setting(epsim):
    out = epsim(*H100[:-1], 8, "--vary", "workload.tokens=8,1024")[1]
    assert "The baseline: deepep-v1 low_latency, EP8, 8 tokens a GPU; tokens 8." in out
    assert "1024    deepep-v1 normal" in out


def test_a_change_that_costs_nothing_is_said_to(epsim):
    out = epsim(*H100[:-1], 8, "--tokens", 8, "--vary", "cluster.nic_gbit=400,200")[1]
    assert out.startswith("2 of 2 settings run. No change moves the time")


@pytest.mark.parametrize("ctrl_c", [True, False], ids=["ctrl-c", "parent killed"])
def test_no_worker_outlives_a_stopped_study(ctrl_c):
    """Each job would take an hour. The pipe closes only when the last process that holds it has gone."""
    script = """
import multiprocessing, os, signal, time
from epsim.studies import parallel
def job(_):
    os.write(1, b"started\\n")
    time.sleep(3600)
signal.signal(signal.SIGINT, signal.default_int_handler)
multiprocessing.set_start_method("fork")
parallel._cores = lambda: 1
try:
    with parallel.workers() as pool:
        list(parallel.as_finished(pool, job, range(4), ""))
except KeyboardInterrupt:
    print("stopped")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as study:
        try:
            assert study.stdout.readline() == "started\n"
            if ctrl_c:
                os.killpg(study.pid, signal.SIGINT)
            else:
                study.kill()
            assert study.communicate(timeout=60)[0] == "stopped\n" * ctrl_c
        finally:
            with suppress(ProcessLookupError):
                os.killpg(study.pid, signal.SIGKILL)


@pytest.fixture
def simulated(monkeypatch):
    """Counts the jobs that are sent to workers. With `stop_after`, Ctrl-C comes after that many."""

    class Count:
        jobs, stop_after = 0, None

    def counting(pool, function, items, description):
        Count.jobs += len(items)
        yield from islice(parallel.as_finished(pool, function, items, description), Count.stop_after)
        if Count.stop_after:
            Count.jobs, Count.stop_after = 0, None
            raise KeyboardInterrupt

    monkeypatch.setattr("epsim.studies.simulation_pool.as_finished", counting)
    return Count


def test_an_interrupted_sweep_resumes(epsim, simulated, tmp_path):
    whole = epsim(*H100, *SEEDS)[1]
    simulated.stop_after = 4
    status, out, err = epsim(*H100, *SEEDS)
    assert (status, out) == (130, "")
    assert "4 points kept" in err
    next((tmp_path / "cache").rglob("*.json")).write_text("{ damaged")
    assert (epsim(*H100, *SEEDS)[1], simulated.jobs) == (whole, 3)
    assert not list((tmp_path / "cache").rglob("*.json"))


def test_no_point_is_resumed_after_its_file_has_changed(epsim, simulated, tmp_path):
    path = shutil.copy(shipped_paths.TOPOLOGIES / "h100-ib.toml", tmp_path / "mine.toml")
    simulated.stop_after = 4
    epsim(*H100, *SEEDS, "--topology", path)
    path.write_text(path.read_text() + "nic_gbit = 200\n")
    epsim(*H100, *SEEDS, "--topology", path)
    assert simulated.jobs == 6


def test_a_sweep_needs_no_cache(epsim, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert len(rows(epsim(*H100, *SEEDS))) == 6


def test_a_dask_cluster_gives_the_same_answer(epsim):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    request = *H100, *SEEDS, "--vary", "stack.library=deepep-v1,nccl"
    local = epsim(*request)[1]
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=1, **settings) as cluster:
        assert epsim(*request, "--scheduler", cluster.scheduler_address)[1] == local
        assert cluster.scheduler.n_tasks == 12


def test_a_scheduler_that_is_not_there(epsim, monkeypatch):
    pytest.importorskip("distributed", reason="needs the dask extra")
    monkeypatch.setattr(parallel, "_CONNECT_S", 0.2)
    assert epsim(*H100, *SEEDS, "--scheduler", "nonsense://")[0] == 2
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, _, err = epsim(*H100, *SEEDS, "--scheduler", f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    assert (status, "no dask scheduler answers" in err) == (3, True)


def test_a_scheduler_without_the_extra_exits_3(epsim, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, err = epsim(*H100, *SEEDS, "--scheduler", "inproc://nowhere")
    assert status == 3
    assert "[dask]" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to sweep"),
        ("--vary cluster.nic_gbit", "expected KEY=A,B"),
        ("--vary cluster.nic_gbps=400,200", "Did you mean 'nic_gbit'"),
        ("--vary nic_gbit=400,200", "Did you mean 'cluster.nic_gbit'"),
        ("--vary cluster.nic_gbit=400,-1", "cluster.nic_gbit=-1"),
        ("--vary workload.seed=9..1", "goes upwards"),
        ("--vary workload.seed=1,2 --over workload.seed=3,4", "swept twice"),
        ("--vary workload.seed=0..999 --over cluster.ecmp_seed=0..999", "1,000,000 points"),
        ("--vary workload.seed=1,2 --csv same --report same", "the same file"),
    ],
)
def test_bad_input_exits_2_before_any_work(epsim, simulated, arguments, message):
    status, out, err = epsim(*H100, *arguments.split())
    assert (status, out, simulated.jobs) == (2, "", 0)
    assert message in err

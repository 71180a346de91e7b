"""Tests resuming a stopped study and running one on dask, through `epsim sweep`."""

import json
import os
import shutil
import socket
import sys
from itertools import islice

import pytest

from epsim._util import shipped_paths
from epsim.studies import parallel

SIX_SEEDS = [
    *("sweep", "--topology", "h100-ib", "--model", "deepseek-v3", "--ep", "16"),
    *("--tokens", "8", "--vary", "workload.seed=0..5", "--json"),
]


@pytest.fixture
def submitted(monkeypatch):
    """Counts the jobs that are sent to workers. If `interrupt_after` is set, Ctrl-C follows that many results."""

    class Submitted:
        num_jobs, interrupt_after = 0, None

    def count_jobs(executor, function, items, description):
        Submitted.num_jobs += len(items)
        yield from islice(parallel.map_unordered(executor, function, items, description), Submitted.interrupt_after)
        if Submitted.interrupt_after:
            Submitted.num_jobs, Submitted.interrupt_after = 0, None
            raise KeyboardInterrupt

    monkeypatch.setattr("epsim.studies.simulation_pool.map_unordered", count_jobs)
    return Submitted


def test_an_interrupted_sweep_resumes(epsim, submitted, tmp_path):
    uninterrupted = epsim(*SIX_SEEDS)[1]
    submitted.interrupt_after = 4
    status, out, err = epsim(*SIX_SEEDS)
    assert (status, out) == (130, "")
    assert "resume from 4 saved results" in err
    next((tmp_path / "cache").rglob("*.json")).write_text("{ damaged")
    assert (epsim(*SIX_SEEDS)[1], submitted.num_jobs) == (uninterrupted, 3)
    assert not list((tmp_path / "cache").rglob("*.json"))


def test_no_result_is_reused_after_an_input_file_has_changed(epsim, submitted, tmp_path):
    path = shutil.copy(shipped_paths.TOPOLOGIES / "h100-ib.toml", tmp_path / "mine.toml")
    submitted.interrupt_after = 4
    epsim(*SIX_SEEDS, "--topology", path)
    path.write_text(path.read_text() + "nic_gbit = 200\n")
    epsim(*SIX_SEEDS, "--topology", path)
    assert submitted.num_jobs == 6


def test_a_sweep_works_when_the_cache_cannot_be_written(epsim, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert len(json.loads(epsim(*SIX_SEEDS)[1])["rows"]) == 6


def test_a_dask_cluster_gives_the_same_json(epsim):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    request = *SIX_SEEDS, "--vary", "stack.library=deepep-v1,nccl"
    local = epsim(*request)[1]
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=1, **settings) as cluster:
        assert epsim(*request, "--scheduler", cluster.scheduler_address)[1] == local
        assert cluster.scheduler.n_tasks == 12


def test_a_malformed_scheduler_address_exits_2_and_an_unreachable_one_exits_3(epsim, monkeypatch):
    pytest.importorskip("distributed", reason="needs the dask extra")
    monkeypatch.setattr(parallel, "_DASK_TIMEOUT_S", 0.2)
    assert epsim(*SIX_SEEDS, "--scheduler", "nonsense://")[0] == 2
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        status, _, err = epsim(*SIX_SEEDS, "--scheduler", f"tcp://127.0.0.1:{not_listening.getsockname()[1]}")
    assert (status, "no dask scheduler answers" in err) == (3, True)


def test_a_scheduler_without_dask_installed_exits_3(epsim, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, err = epsim(*SIX_SEEDS, "--scheduler", "inproc://nowhere")
    assert status == 3
    assert "[dask]" in err


def test_a_worker_that_dies_exits_3_with_one_line(epsim, monkeypatch):
    def exit_in_worker(executor, *_):
        return parallel.map_unordered(executor, os._exit, [1], "")

    monkeypatch.setattr("epsim.studies.simulation_pool.map_unordered", exit_in_worker)
    status, out, err = epsim(*SIX_SEEDS)
    assert (status, out, err.count("\n")) == (3, "", 1)
    assert "a worker process was killed" in err

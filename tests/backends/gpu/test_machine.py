import subprocess
import sys
from dataclasses import replace

import pytest

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import detect
from epsim.backends.gpu.launch import launcher_env
from epsim.backends.gpu.launch.rank_env import passed_on, rank_environment


def test_importing_needs_no_torch():
    code = "import sys; sys.modules.update(torch=None, pynvml=None); import epsim.backends.gpu"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_driver_is_the_reason(monkeypatch, tmp_path):
    monkeypatch.setattr("epsim.backends.gpu.cuda_driver._DRIVER", str(tmp_path / "libcuda.so.1"))
    with pytest.raises(UnavailableError, match="no NVIDIA driver"):
        detect.__wrapped__()


@pytest.mark.parametrize(
    ("num_gpus", "ep", "gpus", "busiest"),
    [(1, 3, [0, 0, 0], 3), (8, 2, [0, 1], 1), (2, 4, [0, 0, 1, 1], 2), (3, 4, [0, 0, 1, 2], 2)],
)
def test_ranks_share_gpus_only_when_they_must(h100, num_gpus, ep, gpus, busiest):
    host = replace(h100, num_gpus=num_gpus)
    assert (host.gpus_of_ranks(ep), host.ranks_per_gpu(ep)) == (gpus, busiest)


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ("", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=16 RANK=3", None),  # A batch script's own shell is no task of a step.
        ("TORCHELASTIC_RUN_ID=a RANK=9 WORLD_SIZE=16 GROUP_WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=2", (9, 16, 2)),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=32 SLURM_STEP_NUM_NODES=4", (5, 32, 4)),
    ],
    ids=["alone", "sbatch", "torchrun", "srun"],
)
def test_a_task_finds_its_place(monkeypatch, env, place):
    monkeypatch.setattr("os.environ", dict(word.split("=") for word in f"{env} MASTER_ADDR=a MASTER_PORT=1".split()))
    found = launcher_env.from_environment()
    assert (found and (found.rank, found.num_ranks, found.num_hosts)) == place


def test_slurm_tasks_need_an_address(monkeypatch):
    monkeypatch.setattr("os.environ", {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"})
    with pytest.raises(InputError, match="Export MASTER_ADDR and MASTER_PORT"):
        launcher_env.from_environment()


def test_tuning_variables_pass():
    env = {"NVSHMEM_HCA_LIST": "^mlx5_0:1,mlx5_1", "NVSHMEM_REMOTE_TRANSPORT": "none"}
    assert passed_on(env | {"NVSHMEM_QP_DEPTH": 2048}) == env | {"NVSHMEM_QP_DEPTH": "2048"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LD_PRELOAD", "mine"),
        ("PYTHONPATH", "mine"),
        ("NVSHMEM_BOOTSTRAP_PLUGIN", "mine"),
        ("NVSHMEM_DEBUG_FILE", "mine"),
        ("NVSHMEM_REMOTE_TRANSPORT", "mine"),
        ("NVSHMEM_HCA_LIST", "../mine"),
    ],
)
def test_variables_that_name_code_or_files_do_not(h100, name, value):
    assert rank_environment(h100, {name: value}).get(name) != value


def test_only_the_scenario_tunes_nvshmem(h100, monkeypatch):
    monkeypatch.setenv("NVSHMEM_DISABLE_P2P", "1")
    env = rank_environment(h100, {"NVSHMEM_REMOTE_TRANSPORT": "ibrc"})
    assert "NVSHMEM_DISABLE_P2P" not in env
    assert env["NVSHMEM_REMOTE_TRANSPORT"] == "ibrc"

"""Tests how the variables of torchrun and Slurm are read."""

import pytest

from epsim._util.errors import InputError
from epsim.backends.gpu.launch import launcher_env


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=16 RANK=3", None),  # A batch script's shell is not a task of a step.
        ("TORCHELASTIC_RUN_ID=a RANK=9 WORLD_SIZE=16 GROUP_WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=2", (9, 16, 2)),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=32 SLURM_STEP_NUM_NODES=4", (5, 32, 4)),
    ],
    ids=["alone", "sbatch", "torchrun", "srun"],
)
def test_a_task_reads_its_rank_and_the_job_size(monkeypatch, env, expected):
    monkeypatch.setattr("os.environ", dict(word.split("=") for word in f"{env} MASTER_ADDR=a MASTER_PORT=1".split()))
    found = launcher_env.from_environment()
    assert (found and (found.rank, found.num_ranks, found.num_hosts)) == expected


def test_slurm_tasks_need_an_address(monkeypatch):
    monkeypatch.setattr("os.environ", {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"})
    with pytest.raises(InputError, match="Export MASTER_ADDR and MASTER_PORT"):
        launcher_env.from_environment()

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


def is_refused(monkeypatch, root, env, *, num_visible_gpus=1, fix=""):
    """Returns whether a task with those variables, one of 8 on its host, is refused for the GPUs that it sees."""
    monkeypatch.setattr("os.environ", dict(word.split("=") for word in env.split()))
    launcher = launcher_env.LauncherEnv(rank=0, num_ranks=16, num_hosts=2, address="a", port=1, has_store=False)
    try:
        launcher_env.check_gpu_binding(launcher, num_visible_gpus=num_visible_gpus, root=root)
    except InputError as error:
        return fix in str(error)
    return False


@pytest.mark.parametrize(
    ("env", "num_visible_gpus", "refused"),
    [
        ("SLURM_GPUS_PER_TASK=1 SLURM_GPUS_ON_NODE=1", 1, True),
        ("SLURM_TRES_PER_TASK=cpu:4,gres/gpu:1", 1, True),
        ("SLURM_TRES_BIND=gres/gpu:single:1+gres/nic:none", 1, True),
        ("SLURM_GPU_BIND=closest", 4, True),
        ("SLURM_GPUS_ON_NODE=8", 1, True),
        ("SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none", 8, False),
        ("SLURM_NTASKS_PER_GPU=8 SLURM_GPU_BIND=verbose,none", 1, False),
        ("SLURM_GPUS_ON_NODE=1 SLURM_TRES_PER_TASK=cpu:4", 1, False),
    ],
)
def test_slurm_tasks_may_share_gpus_but_not_be_bound_to_them(monkeypatch, tmp_path, env, num_visible_gpus, refused):
    fix = "--gpus-per-node 8" if refused else ""
    assert is_refused(monkeypatch, tmp_path, env, num_visible_gpus=num_visible_gpus, fix=fix) is refused


@pytest.mark.parametrize(
    ("ancestors", "refused"),
    [
        (["A=1"], True),
        (["CUDA_VISIBLE_DEVICES=0,1"], True),
        (["TORCHELASTIC_RUN_ID=a CUDA_VISIBLE_DEVICES=0", "A=1"], True),
        (["CUDA_VISIBLE_DEVICES=0"], False),
        (["TORCHELASTIC_RUN_ID=a", "CUDA_VISIBLE_DEVICES=0"], False),
        ([""], False),
        ([], False),
    ],
    ids=["set", "narrowed", "wrapper", "shared", "shared-with-wrapper", "blank", "hidden"],
)
def test_torchrun_tasks_may_share_a_gpu_but_not_be_bound_to_one(monkeypatch, tmp_path, ancestors, refused):
    monkeypatch.setattr("os.getppid", lambda: 100)
    for pid, variables in enumerate(ancestors, 100):
        (folder := tmp_path / "proc" / str(pid)).mkdir(parents=True)
        (folder / "environ").write_text("\0".join(variables.split()))
        (folder / "stat").write_text(f"{pid} (a) b) S {pid + 1} 1 1")
    # Slurm's binding is that of torchrun itself, so all of its tasks see the same GPU.
    env = "TORCHELASTIC_RUN_ID=a CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_PER_TASK=1"
    assert is_refused(monkeypatch, tmp_path, env, fix="only before torchrun" if refused else "") is refused


def test_a_task_on_one_cpu_is_warned(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _pid: {5}, raising=False)
    assert "--cpus-per-task" in launcher_env.cpu_binding_warning()
    monkeypatch.setattr("os.sched_getaffinity", lambda _pid: {5, 6})
    assert launcher_env.cpu_binding_warning() is None

"""Reads the variables that torchrun or Slurm gives a task.

Under those launchers, every task runs the same epsim command and starts only its own rank.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from epsim._util.errors import InputError

_MAX_WRAPPER_PROCESSES = 8


@dataclass(frozen=True, kw_only=True)
class LauncherEnv:
    """This task's rank in a torchrun or Slurm job. All hosts have the same number of ranks, numbered host by host."""

    rank: int
    num_ranks: int
    num_hosts: int
    address: str
    port: int
    has_store: bool
    """Whether the launcher serves a `TCPStore` at that address. If it does not, rank 0 must."""


def from_environment() -> LauncherEnv | None:
    """Returns None unless torchrun or Slurm started this process. Raises `InputError` if their variables are bad."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        names = "RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE"
    elif env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"
    else:
        return None
    try:
        rank, num_ranks, num_hosts, port = (int(env[name]) for name in (*names, "MASTER_PORT"))
        address = env["MASTER_ADDR"]
    except (KeyError, ValueError) as error:
        raise InputError(
            f"This process is one of several tasks, and a variable is missing or is not a number: {error}. "
            "Export MASTER_ADDR and MASTER_PORT, naming the host of rank 0 and a free port."
        ) from None
    if num_ranks % num_hosts:
        raise InputError(f"{num_ranks} tasks do not divide among {num_hosts} hosts. Start the same number on each.")
    has_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return LauncherEnv(
        rank=rank, num_ranks=num_ranks, num_hosts=num_hosts, address=address, port=port, has_store=has_store
    )


def check_gpu_binding(launcher: LauncherEnv, *, num_visible_gpus: int, root: Path) -> None:
    """Raises `InputError` if this task sees too few GPUs because each task was given its own.

    Such a task would take its peers to share its GPU. Tasks that all see the same few GPUs do share them, and pass.
    `root` is the folder that holds proc.
    """
    tasks_per_host = launcher.num_ranks // launcher.num_hosts
    if num_visible_gpus >= tasks_per_host:
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        is_bound = _changed_visible_devices_after_torchrun(root)
        fix = "Set CUDA_VISIBLE_DEVICES only before torchrun, and leave out --virtual-local-rank."
    else:
        is_bound = _slurm_binds_gpus(num_visible_gpus)
        fix = f"Give srun --gpus-per-node {tasks_per_host} --gpu-bind none, and leave out --gpus-per-task."
    if is_bound:
        raise InputError(
            f"This host has {tasks_per_host} tasks, and this one is bound to {num_visible_gpus} of its GPUs. "
            f"Each task must see the GPUs of all tasks on its host. {fix}"
        )


def _slurm_binds_gpus(num_visible_gpus: int) -> bool:
    env = os.environ
    num_allocated = env.get("SLURM_GPUS_ON_NODE", "")
    if num_allocated.isdecimal() and int(num_allocated) > num_visible_gpus:
        return True
    # SLURM_TRES_BIND is such as "gres/gpu:per_task:1+gres/nic:closest".
    tres_binding = re.search(r"gpu:([^+]*)", env.get("SLURM_TRES_BIND", ""))
    if binding := env.get("SLURM_GPU_BIND") or (tres_binding[1] if tres_binding else ""):
        return not binding.endswith("none")
    return "SLURM_GPUS_PER_TASK" in env or "SLURM_NTASKS_PER_GPU" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def _changed_visible_devices_after_torchrun(root: Path) -> bool:
    """Returns whether this task's CUDA_VISIBLE_DEVICES differs from torchrun's own. It is false if that is hidden.

    torchrun is the nearest ancestor that is not itself a task. A wrapper script may stand between the two.
    """
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return False
    pid = str(os.getppid())
    for _ in range(_MAX_WRAPPER_PROCESSES):
        try:
            variables = (root / "proc" / pid / "environ").read_bytes().split(b"\0")
            # The parent's id is the second field after the command's name, which may hold spaces.
            pid = (root / "proc" / pid / "stat").read_text(errors="replace").rpartition(")")[2].split()[1]
        except (OSError, IndexError):
            return False
        if not any(variable.startswith(b"TORCHELASTIC_RUN_ID=") for variable in variables):
            return any(variables) and os.fsencode(f"CUDA_VISIBLE_DEVICES={visible}") not in variables
    return False


def cpu_binding_warning() -> str | None:
    """Returns a warning's text if this process, and so each rank that it starts, may run on only one CPU."""
    if len(os.sched_getaffinity(0)) > 1:
        return None
    return (
        "This task is bound to one CPU. A rank's thread that waits for the GPU shares it with the proxy thread of "
        "NVSHMEM or NCCL, which can lengthen the times. Give each task more CPUs, such as with srun --cpus-per-task 4."
    )

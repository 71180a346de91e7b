"""Reads the variables that torchrun or Slurm gives a task.

Under those launchers, every task runs the same epsim command and starts only its own rank.
"""

import os
from dataclasses import dataclass

from epsim._util.errors import InputError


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

"""Descriptions of machines, on which nothing runs, and shortcuts for mapping scenarios to them."""

from dataclasses import replace

import epsim
from epsim.backends.gpu import Machine
from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.backends.gpu.map_to_machine import map_to_machine
from epsim.formats.scenario_lookup_and_paths import find_scenario
from tests.helpers import scenario

ONE_H100 = Machine("NVIDIA H100 80GB HBM3", 1, (9, 0), 132, 80 * 2**30, nvlink=False, num_nics=0, nvshmem="3.4.5")
EIGHT_H100S = replace(ONE_H100, num_gpus=8, nvlink=True, num_nics=8)
EIGHT_L20S = Machine("NVIDIA L20", 8, (8, 9), 92, 48 * 2**30, nvlink=False, num_nics=0, nvshmem="3.4.5")
EIGHT_A100S = replace(EIGHT_H100S, gpu_name="NVIDIA A100-SXM4-80GB", capability=(8, 0), num_sms=108)


def on_two_hosts(machine):
    """Returns the machine as the first task of a job with a task per GPU sees it."""
    launcher = LauncherEnv(rank=0, num_ranks=2 * machine.num_gpus, num_hosts=2, address="first", port=1, has_store=True)
    return replace(machine, launcher=launcher)


def gpu_job(machine=ONE_H100, kernels="epsim", **keys):
    return map_to_machine(scenario(**keys), machine, kernels)


def shipped(name):
    """Returns the case of a shipped scenario that "scenario:case" names."""
    path, case = name.split(":")
    return epsim.load(find_scenario(path)).cases()[case]

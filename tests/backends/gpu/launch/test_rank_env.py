"""Tests which environment variables reach a rank."""

import os
import shlex
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.backends.gpu.launch.rank_env import (
    allowed_variables,
    dropped_shell_variables,
    dropped_shell_variables_warning,
    rank_environment,
)
from epsim.cli import app


def test_tuning_variables_are_passed_on():
    env = {"NVSHMEM_HCA_LIST": "^mlx5_0:1,mlx5_1", "NVSHMEM_REMOTE_TRANSPORT": "none"}
    assert allowed_variables(env | {"NVSHMEM_QP_DEPTH": 2048}) == env | {"NVSHMEM_QP_DEPTH": "2048"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LD_PRELOAD", "mine"),
        ("PYTHONPATH", "mine"),
        ("NVSHMEM_BOOTSTRAP_PLUGIN", "mine"),
        ("NVSHMEM_DEBUG_FILE", "mine"),
        ("NVSHMEM_REMOTE_TRANSPORT", "mine"),
        ("NVSHMEM_HCA_LIST", "../mine"),
        ("NVSHMEM_HCA_LIST", ".."),
        ("NVSHMEM_LIBFABRIC_PROVIDER", "lib/mine.so"),
        ("NCCL_SOCKET_IFNAME", ".mine"),
        ("NCCL_NET_PLUGIN", "mine"),
        ("NCCL_TUNER_PLUGIN", "mine"),
        ("NCCL_DEBUG_FILE", "mine"),
        ("NCCL_TOPO_DUMP_FILE", "mine"),
    ],
)
def test_variables_that_name_code_or_files_are_withheld(h100, name, value):
    assert rank_environment(h100, {name: value}).get(name) != value


def test_only_the_scenario_tunes_nvshmem(h100, monkeypatch):
    monkeypatch.setenv("NVSHMEM_DISABLE_P2P", "1")
    env = rank_environment(h100, {"NVSHMEM_REMOTE_TRANSPORT": "ibrc"})
    assert "NVSHMEM_DISABLE_P2P" not in env
    assert env["NVSHMEM_REMOTE_TRANSPORT"] == "ibrc"


def test_a_sites_network_settings_are_passed_on():
    env = {
        "NVSHMEM_IB_ADDR_FAMILY": "AF_INET6",
        "NVSHMEM_IB_ROCE_VERSION_NUM": "2",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY": "AF_INET6",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "bond0.100",
        "NVSHMEM_LIBFABRIC_PROVIDER": "efa",
        "NCCL_IB_HCA": "^=mlx5_1:1,mlx5_2",
        "NCCL_P2P_LEVEL": "NVL",
        "NCCL_SOCKET_IFNAME": "=bond0.100",
    }
    assert allowed_variables(env) == env


def test_the_scenario_overrides_the_shells_nccl_variables(h100, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_NET_PLUGIN": "site", "NCCL_P2P_DISABLE": "0"})
    env = rank_environment(h100, {"NCCL_P2P_DISABLE": 1})
    assert (env["NCCL_NET_PLUGIN"], env["NCCL_P2P_DISABLE"]) == ("site", "1")


def test_dropped_shell_variables_are_named_with_flags_that_work(monkeypatch):
    shell = {"HCA_LIST": "^mlx5_0:1,mlx5_1", "IB_GID_INDEX": "3", "DEBUG_FILE": "log", "IB_SL": "1", "DIR": "/opt"}
    monkeypatch.setattr(os, "environ", {f"NVSHMEM_{name}": value for name, value in shell.items()} | {"NCCL_X": "1"})
    scenario_env = {"NVSHMEM_IB_SL": "2", "NVSHMEM_DEBUG_FILE": "log"}
    assert dropped_shell_variables(scenario_env) == ["NVSHMEM_DEBUG_FILE", "NVSHMEM_HCA_LIST", "NVSHMEM_IB_GID_INDEX"]
    flags, _, rest = dropped_shell_variables_warning(scenario_env).partition(" add ")[2].partition(". ")
    assert shlex.split(flags) == [
        *("--set", "stack.env.NVSHMEM_HCA_LIST=^mlx5_0:1,mlx5_1"),
        *("--set", "stack.env.NVSHMEM_IB_GID_INDEX=3"),
    ]
    assert rest.startswith("NVSHMEM_DEBUG_FILE cannot be passed on")
    command = f"run --topology h100-ib --model deepseek-v3 --ep 8 {flags}"
    assert CliRunner().invoke(app, shlex.split(command)).exit_code == 0


def test_a_shell_without_tuning_variables_gets_no_warning(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NVSHMEM_VERSION": "3.4.5"})
    assert dropped_shell_variables_warning({}) is None


@pytest.mark.parametrize(
    ("num_nics", "has_remote_peers", "ibgda", "transport"),
    [
        (8, False, None, "none"),
        (8, False, "0", "none"),
        (8, False, False, "none"),
        (8, False, "1", None),
        (8, True, None, None),
        (0, True, None, "none"),
        (0, False, "1", None),
    ],
)
def test_the_network_transport_starts_only_if_it_is_needed(h100, num_nics, has_remote_peers, ibgda, transport):
    scenario_env = {} if ibgda is None else {"NVSHMEM_IB_ENABLE_IBGDA": ibgda}
    env = rank_environment(replace(h100, num_nics=num_nics), scenario_env, has_remote_peers=has_remote_peers)
    assert env.get("NVSHMEM_REMOTE_TRANSPORT") == transport


@pytest.mark.parametrize(("num_hosts", "interface"), [(1, "lo"), (2, "eth0")])
def test_gloo_uses_loopback_only_on_one_host(h100, monkeypatch, num_hosts, interface):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    launcher = LauncherEnv(rank=0, num_ranks=2, num_hosts=num_hosts, address="a", port=1, has_store=True)
    assert rank_environment(replace(h100, launcher=launcher), {})["GLOO_SOCKET_IFNAME"] == interface

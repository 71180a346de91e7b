"""Tests which environment variables reach a rank."""

import pytest

from epsim.backends.gpu.launch.rank_env import allowed_variables, rank_environment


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
    ],
)
def test_variables_that_name_code_or_files_are_withheld(h100, name, value):
    assert rank_environment(h100, {name: value}).get(name) != value


def test_only_the_scenario_tunes_nvshmem(h100, monkeypatch):
    monkeypatch.setenv("NVSHMEM_DISABLE_P2P", "1")
    env = rank_environment(h100, {"NVSHMEM_REMOTE_TRANSPORT": "ibrc"})
    assert "NVSHMEM_DISABLE_P2P" not in env
    assert env["NVSHMEM_REMOTE_TRANSPORT"] == "ibrc"

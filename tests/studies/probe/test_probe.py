"""Tests `epsim probe` on made-up proc, sys and dev folders."""

import json
import os
from dataclasses import replace
from functools import partial
from importlib import metadata

import pytest
from typer.testing import CliRunner

import epsim
from epsim import libraries
from epsim._util.errors import UnavailableError
from epsim.backends.gpu import driver_queries
from epsim.cli import app
from epsim.studies.probe import host_facts, probe
from epsim.studies.probe.compatibility import check_compatibility
from tests.inputs.readers.samples import hgx

PARAMS = 'EnableStreamMemOPs: 1\nRegistryDwords: "Other=2;PeerMappingOverride=1"\n'
HIDDEN_PORTS = {
    f"sys/class/infiniband/mlx5_{nic}/ports/1/{name}": None
    for nic in range(8)
    for name in ("state", "rate", "link_layer")
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Returns a function that writes a host's proc, sys and dev folders, and a script that imitates its nvidia-smi."""

    def no_driver():
        raise UnavailableError

    monkeypatch.setattr(driver_queries, "AttributeReader", no_driver)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})

    def make(*, gpu="NVIDIA H100 80GB HBM3, 9.0", nics=8, prefix="mlx5_", files=(), env=(), **versions):
        names = [f"{prefix}{nic}" for nic in range(nics)]
        tree = {"proc/driver/nvidia/params": PARAMS, "proc/modules": "nvidia 1 0\n", "dev/nvidia0": ""}
        tree["proc/driver/nvidia/version"] = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23"
        for name in names:
            port = f"sys/class/infiniband/{name}/ports/1/"
            tree |= {port + "state": "4: ACTIVE", port + "rate": "200 Gb/sec (4X HDR)", port + "link_layer": "Ethernet"}
            tree["dev/infiniband/uverbs0"] = ""
        for name, text in (tree | dict(files)).items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
        matrix = hgx(nics, names=names).replace("\tGPU0", "\t\x1b[4mGPU0", 1)
        if gpu:
            script = f"#!/bin/sh\nif [ $1 = topo ]; then printf %s '{matrix}'; else echo '{gpu}'; fi\n"
            (tmp_path / "nvidia-smi").write_text(script)
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(
            host_facts,
            "_installed_version",
            lambda packages: next((v for k, v in versions.items() if k in packages[0]), None),
        )
        os.environ.update(env)
        return tmp_path

    return make


def probe_and_check(root, library, mode, nodes):
    result = probe(root)
    compatibility = check_compatibility(result.facts, result.scenario, library, mode, nodes)
    return compatibility.works, compatibility.finding and compatibility.finding.id


def test_a_host_becomes_a_scenario_that_runs(host):
    down = {"sys/class/infiniband/mlx5_3/ports/1/state": "1: DOWN"}
    root = host(files=down, env={"NCCL_IB_SL": "1", "HF_TOKEN": "x"}, nccl="2.30.7", nvshmem="3.3.20")
    printed = CliRunner().invoke(app, ["probe", "--root", str(root), "--json", "-o", str(root / "here.toml")])
    report, saved = json.loads(printed.stdout), epsim.load(root / "here.toml")
    assert report["host"]["nearest_nics"] == [[gpu] for gpu in range(8)]
    assert (report["host"]["driver_version"], report["host"]["imex_channel"]) == ("570.86.15", False)
    assert report["stack"] == {"nccl": "2.30.7", "nvshmem": "3.3.20", "env": {"NCCL_IB_SL": "1"}}
    assert {
        "library": "deepep-v1",
        "mode": "low_latency",
        "nodes": 2,
        "ep": 16,
        "works": "yes",
        "finding": None,
    } in report["libraries"]
    assert [finding["message"] for finding in report["findings"]] == [
        "these RDMA devices have a port that is not active: mlx5_3"
    ]
    keys = ("gpu", "nics_per_node", "nic_gbit", "network")
    assert [saved.cluster.topology[key] for key in keys] == ["h100", 7, 200, "roce"]
    assert epsim.run(saved.override({"workload.model": "deepseek-v3", "workload.ep": 16})).outcome == "ok"


@pytest.mark.parametrize(
    ("keys", "nodes", "expected"),
    [
        ({"nics": 0, "nvshmem": "3.4.5"}, 1, ("yes", None)),
        ({"nics": 0, "nvshmem": "3.6.5"}, 1, ("no", "qp-check-without-rdma")),
        ({"nics": 0}, 2, ("no", "peer-needs-rdma")),
        ({"prefix": "ibp"}, 2, ("no", "peer-needs-rdma")),
        ({"prefix": "ibp", "env": {"NVSHMEM_HCA_PREFIX": ""}}, 2, ("yes", None)),
        ({"files": {"dev/infiniband/uverbs0": None}}, 2, ("no", "verbs-unreachable")),
        ({"files": {"proc/driver/nvidia/params": None}}, 2, ("unknown", "doorbell-unknown")),
        ({"files": {"proc/driver/nvidia/params": "EnableStreamMemOPs: 0"}}, 2, ("unknown", "no-gpu-doorbell")),
        ({"files": HIDDEN_PORTS}, 2, ("unknown", "ports-unknown")),
        ({"env": {"NVSHMEM_QP_DEPTH": "deep"}}, 2, ("unknown", "not-simulated")),
    ],
)
def test_the_hosts_set_up_decides_whether_low_latency_mode_works(host, keys, nodes, expected):
    assert probe_and_check(host(**keys), "deepep-v1", "low_latency", nodes) == expected


def test_without_nvidia_smi_the_driver_names_the_gpus(host):
    root = host(
        gpu=None, files={f"proc/driver/nvidia/gpus/0000:0{i}/information": "Model: \t NVIDIA H20\n" for i in "12"}
    )
    topology = probe(root).scenario["cluster"]["topology"]
    assert (topology["gpu"], topology["gpus_per_node"]) == ("h20", 2)
    assert any("NVLink" in line for line in topology["assumed"])


def test_an_imex_channel_is_detected(host):
    assert probe(host(files={"dev/nvidia-caps-imex-channels/channel0": ""})).scenario["cluster"]["imex_channel"]


def test_facts_that_cannot_be_read_are_reported_as_unknown(host, tmp_path):
    report = json.loads(CliRunner().invoke(app, ["probe", "--root", str(tmp_path), "--json"]).stdout)
    assert {report["host"][key] for key in ("gpus", "nics", "imex_channel", "peer_mapping_override")} == {"unknown"}
    assert (report["libraries"], report["findings"][0]["id"]) == ([], "no-gpu")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("wheel", "version"), [("sgl_deep_ep", "0.1.2.post1"), ("sgl_deep_ep_v25", "0.1.0rc0")])
def test_sglangs_wheels_are_found_under_their_own_names(tmp_path, monkeypatch, wheel, version):
    name = wheel.replace("_", "-")
    (info := tmp_path / f"{wheel}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.4\nName: {name}\nVersion: {version}\n")
    monkeypatch.setattr(host_facts.metadata, "distributions", partial(metadata.distributions, path=[str(tmp_path)]))
    versions = host_facts.read_host_facts(tmp_path).versions
    assert (versions["deep_ep"], versions[name]) == (version, version)


def test_the_installed_build_is_the_one_that_is_checked(host, monkeypatch):
    library = libraries.find("deepep-v1")
    without_nvshmem = {"stack.version": "1.2.1", "stack.features.built_with_nvshmem": False}
    built = replace(library, installed=replace(library.installed, find=lambda: without_nvshmem))
    monkeypatch.setattr("epsim.libraries.deepep_v1.LIBRARY", built)
    assert probe_and_check(host(deep_ep="1.2.1"), "deepep-v1", "low_latency", 1) == ("no", "needs-nvshmem")


@pytest.mark.parametrize(
    ("prefix", "vendor", "layer", "network"),
    [
        ("rdmap", "0x1d0f", "InfiniBand", "efa"),
        ("erdma_", "0x1ded", "Ethernet", "roce"),
        ("rocep", "0x14e4", "Ethernet", "roce"),
    ],
)
def test_another_vendors_nic_is_not_taken_for_connectx(host, prefix, vendor, layer, network):
    devices = [f"sys/class/infiniband/{prefix}{nic}" for nic in range(8)]
    files = {f"{device}/device/vendor": vendor for device in devices}
    root = host(prefix=prefix, files=files | {f"{device}/ports/1/link_layer": layer for device in devices})
    assert probe(root).scenario["cluster"]["topology"]["network"] == network
    assert probe_and_check(root, "deepep-v1", "low_latency", 2) == ("no", "nic-lacks-ibgda")


@pytest.mark.parametrize(
    ("mode", "speed", "devices_per_bond", "expected"),
    [
        ("802.3ad 4", "400000", 1, (2, 400)),
        ("802.3ad 4", "-1", 1, (2, 400)),
        ("active-backup 1", "200000", 1, (1, 200)),
        ("802.3ad 4", "400000", 2, (None, 200)),
    ],
)
def test_a_bond_has_the_rate_of_its_members_together(host, mode, speed, devices_per_bond, expected):
    files = {}
    for nic in range(8):
        master, bond = f"sys/class/infiniband/mlx5_bond_{nic}/device/net/eth{nic}/master/", nic // devices_per_bond
        files |= {master + "bonding/slaves": f"a{bond} b{bond}", master + "bonding/mode": mode, master + "speed": speed}
    topology = probe(host(prefix="mlx5_bond_", files=files)).scenario["cluster"]["topology"]
    assert (topology.get("ports_per_nic"), topology["nic_gbit"]) == expected


@pytest.mark.parametrize(("provider", "expected"), [("60.0", ("yes", None)), ("39.0", ("no", "rdma-core-mismatch"))])
def test_the_verbs_libraries_give_rdma_cores_versions(host, provider, expected):
    names = {"opt/efa/lib/libibverbs.so.1": ".15.60.0", "usr/lib64/libibverbs.so.1": ".14.39.0"}
    names["usr/lib64/libmlx5.so.1"] = f".25.{provider}"
    root = host(files={name + suffix: "" for name, suffix in names.items()}, env={"LD_LIBRARY_PATH": "/opt/efa/lib"})
    for name, suffix in names.items():
        (root / name).symlink_to(root / (name + suffix))
    stack = probe(root).scenario["stack"]
    assert (stack["rdma_core"], stack["rdma_core_provider"]) == ("60.0", provider)
    assert probe_and_check(root, "deepep-v1", "low_latency", 2) == expected


def test_the_fullest_gpu_gives_the_free_memory(host):
    script = host() / "nvidia-smi"
    answer = 'case $1 in *memory.free) printf "81000 MiB\\n512 MiB\\n"; exit;; esac\n'
    script.write_text(script.read_text().replace("\n", "\n" + answer, 1))
    assert probe(script.parent).scenario["cluster"]["free_memory_gib"] == 0.5
    # The buffer has 4 areas of 128 experts x 128 tokens x 14560 bytes, which is 0.9 GiB.
    assert probe_and_check(script.parent, "deepep-v1", "low_latency", 1) == ("no", "out-of-gpu-memory")

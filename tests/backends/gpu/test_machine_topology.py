"""Tests that a made-up host, from its sysfs, nvidia-smi, driver and NVML, becomes the cluster that a run would use."""

import ctypes
import json
import os
import struct
import sys
import types
from dataclasses import replace

import pytest

import epsim
from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import detect, driver_queries, machine
from epsim.backends.gpu.machine_topology import UnknownGpuError, machine_cluster
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from tests.inputs.readers.samples import hgx, matrix

EIGHT = [f"mlx5_{index}" for index in range(8)]
SIXTEEN = [f"mlx5_{index}" for index in range(16)]
CLUSTER_UUID = bytes(range(16))  # It starts with a zero byte, which must not end it.


class FakeNvmlError(Exception):
    pass


class FakeNotSupportedError(FakeNvmlError):
    pass


def fake_nvml(nvlink, fabric):
    def get_fabric_info(_gpu, info):
        if fabric is None:
            raise FakeNotSupportedError
        # The version and the layout are those of nvmlGpuFabricInfo_v2_t in nvml.h.
        assert struct.unpack_from("I", info._obj) == (0x02000024,)
        cluster_uuid, clique_id, state = fabric
        ctypes.memmove(info, struct.pack("I16sIIBI", 0x02000024, cluster_uuid, 0, clique_id, state, 0), 36)

    return types.SimpleNamespace(
        NVMLError=FakeNvmlError,
        NVMLError_NotSupported=FakeNotSupportedError,
        NVMLError_FunctionNotFound=FakeNotSupportedError,
        NVML_P2P_CAPS_INDEX_NVLINK=2,
        NVML_P2P_STATUS_OK=0,
        NVML_GPU_FABRIC_STATE_COMPLETED=3,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByUUID=str,
        nvmlDeviceGetP2PStatus=lambda *_: 0 if nvlink else 5,
        nvmlDeviceGetGpuFabricInfoV=get_fabric_info,
    )


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Returns a function that makes up a host of 8 GPUs, and returns what `detect` finds. `files` edits its folders."""
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr(machine.vendor_wheels, "find_installed", lambda _name: None)

    def make(nics=EIGHT, *, gpu="NVIDIA H100", visible=range(8), hosts=1, files=(), topo=None, **nvml):
        tree = {}
        for index, name in enumerate(nics):
            port = f"sys/class/infiniband/{name}/ports/1/"
            tree |= {port + "state": "4: ACTIVE", port + "rate": "200 Gb/sec (4X HDR)", port + "link_layer": "Ethernet"}
            tree |= {f"sys/class/infiniband_verbs/uverbs{index}/ibdev": name, f"dev/infiniband/uverbs{index}": ""}
        uuids, topo = (
            "\n".join(f"GPU-{i}f, {i}" for i in range(8)),
            hgx(len(nics), names=nics) if topo is None else topo,
        )
        tree["nvidia-smi"] = (
            f"#!/bin/sh\ncase $1 in topo) printf %s '{topo}';; *uuid*) echo '{uuids}';;"
            f" *) for _ in 0 1 2 3 4 5 6 7; do echo '{gpu}, 9.0'; done;; esac\n"
        )
        for name, text in (tree | dict(files)).items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
                (tmp_path / name).chmod(0o755)
        driver = types.SimpleNamespace(
            device_count=lambda: len(visible),
            device_name=lambda _device: gpu,
            device_uuid=lambda device: f"GPU-{visible[device]}f",
            compute_capability=lambda: (9, 0),
            num_sms=lambda: 132,
            memory_bytes=lambda: 80 * 2**30,
            orders_rdma_writes=lambda: True,
            cuda_version=lambda: "13.0",
        )
        monkeypatch.setattr(driver_queries, "DriverApi", lambda: driver)
        monkeypatch.setitem(sys.modules, "pynvml", fake_nvml(nvml.get("nvlink", True), nvml.get("fabric")))
        if hosts > 1:
            os.environ |= {"SLURM_PROCID": "0", "SLURM_STEP_NUM_NODES": str(hosts), "MASTER_ADDR": "a"}
            os.environ |= {"MASTER_PORT": "1"}
            os.environ.setdefault("SLURM_STEP_NUM_TASKS", str(hosts * len(visible)))
        with monkeypatch.context() as patch:
            patch.setattr(machine.importlib.util, "find_spec", lambda _name: "torch is installed")
            return detect.__wrapped__(tmp_path)

    return make


def scenario_on(found, ep, env=None, *, num_software_nics=0, **workload):
    cluster = machine_cluster(found, ep, num_software_nics=num_software_nics, env=env)
    tables = {"workload": {"model": "deepseek-v3", "ep": ep, **workload}, "stack": {"env": env or {}}}
    return Scenario.parse(tables).model_copy(update={"cluster": cluster})


def nics_of_first_host(job):
    """Returns the device name of the NIC that each rank of the first host uses."""
    topology = job.topology
    used = [nic for nic, node in zip(topology.nics, topology.node, strict=True) if node == 0]
    return [topology.hosts.nic_names[int(nic.rpartition("nic")[2])] for nic in used]


def test_the_nics_have_their_real_names_rates_and_link_layer(host):
    names = [f"mlx5_bond_{index}" for index in range(8)]
    found = host(names, hosts=2)
    scenario = scenario_on(found, 16, {"NVSHMEM_HCA_LIST": ",".join(names)})
    job = resolve(scenario)
    assert (nics_of_first_host(job), job.topology.gbit_per_gpu, job.topology.hosts.network) == (names, 200, "roce")
    assert epsim.run(scenario).outcome == "ok"
    described = json.loads(json.dumps(found.description()))
    assert described["nics"][7] == {"device": "mlx5_bond_7", "gbit": 200, "link_layer": "Ethernet"}


def test_a_host_like_a_preset_is_predicted_like_it(host):
    ports = [f"sys/class/infiniband/{name}/ports/1/" for name in EIGHT]
    files = {port + "rate": "400 Gb/sec" for port in ports} | {port + "link_layer": "InfiniBand" for port in ports}
    scenario = scenario_on(host(hosts=2, files=files), 16)
    here = epsim.run(scenario).phases
    preset = epsim.run(Scenario.parse({"cluster": {"topology": "h100-ib"}, "workload": scenario.workload})).phases
    for phase in ("dispatch", "combine"):
        assert here[phase].time_us == pytest.approx(preset[phase].time_us, rel=0.01)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, SIXTEEN[::2]),
        ({"NVSHMEM_HCA_LIST": ",".join(f"{name}:1" for name in SIXTEEN[1::2])}, SIXTEEN[1::2]),
        ({"NVSHMEM_HCA_LIST": "^mlx5_0,mlx5_14"}, ["mlx5_1", *SIXTEEN[2:14:2], "mlx5_15"]),
    ],
)
def test_each_gpu_uses_the_nearest_nic_that_the_list_allows(host, env, expected):
    assert nics_of_first_host(resolve(scenario_on(host(SIXTEEN, hosts=2), 16, env))) == expected


def test_a_list_that_names_no_nic_of_this_host_is_predicted_to_fail(host):
    result = epsim.run(scenario_on(host(hosts=2), 16, {"NVSHMEM_HCA_LIST": "mlx5_ib0"}))
    assert result.outcome == "abort"
    assert "hides every NIC" in result.findings[0].message


def test_slower_nics_for_storage_are_left_out(host):
    files = {f"sys/class/infiniband/{name}/ports/1/rate": "100 Gb/sec" for name in SIXTEEN[::2]}
    assert nics_of_first_host(resolve(scenario_on(host(SIXTEEN, hosts=2, files=files), 16))) == SIXTEEN[1::2]


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({"sys/class/infiniband/mlx5_0/ports/1/state": "1: DOWN"}, EIGHT[1:]),
        ({"sys/class/infiniband/mlx5_0/ports/2/state": "1: DOWN"}, EIGHT),
        ({f"dev/infiniband/uverbs{index}": None for index in range(6)}, EIGHT[6:]),
        ({f"dev/infiniband/uverbs{index}": None for index in range(8)}, []),
        ({f"sys/class/infiniband_verbs/uverbs{index}/ibdev": None for index in range(8)}, EIGHT),
    ],
    ids=["down", "second-port-down", "two-in-the-container", "none-in-the-container", "unnamed-device-files"],
)
def test_only_live_nics_that_can_be_opened_count(host, files, usable):
    found = host(files=files)
    assert (found.num_nics, [port.device for port in found.ports]) == (len(usable), usable)
    assert resolve(scenario_on(found, 8)).topology.nics_per_node == len(usable)


def test_only_the_visible_gpus_in_use_choose_nics(host):
    assert nics_of_first_host(resolve(scenario_on(host(visible=[6, 3, 0]), 2))) == ["mlx5_6", "mlx5_3"]


@pytest.mark.parametrize("topo", ["", hgx(0)], ids=["no-matrix", "no-nics-in-the-matrix"])
def test_nics_that_nvidia_smi_does_not_place_are_still_used(host, topo):
    job = resolve(scenario_on(host(hosts=2, topo=topo), 16))
    assert (nics_of_first_host(job), job.topology.nvlink_domain_size) == (EIGHT, 8)


@pytest.mark.parametrize("visible", [[0], [0, 1]])
def test_a_host_without_nics_gets_software_nics(host, visible):
    topology = resolve(scenario_on(host([], visible=visible), 4, num_software_nics=2)).topology
    assert (topology.nics_per_node, all(topology.nics), topology.ranks_per_gpu) == (2, True, 4 // len(visible))


def test_nvlink_bridges_join_only_their_pairs(host):
    cells = [["X" if a == b else "NV12" if a // 2 == b // 2 else "NODE" for b in range(8)] for a in range(8)]
    found = host([], gpu="NVIDIA H100 NVL", topo=matrix(cells, 8), nvlink=False)
    topology = resolve(scenario_on(found, 8)).topology
    assert (topology.gpu.name, topology.nvlink_domain_size) == ("NVIDIA H100 NVL", 2)


@pytest.mark.parametrize(
    ("has_imex_channel", "fabric", "gpus_per_host", "domain_size"),
    [
        (True, (CLUSTER_UUID, 7, 3), 4, 8),
        (True, (CLUSTER_UUID, 7, 3), 1, 2),
        (False, (CLUSTER_UUID, 7, 3), 4, 4),
        (True, (bytes(16), 0, 3), 4, 4),
        (True, (CLUSTER_UUID, 7, 2), 4, 4),
        (True, None, 4, 4),
    ],
    ids=["rack", "one-gpu-per-tray", "no-imex", "hgx", "fabric-not-ready", "no-fabric"],
)
@pytest.mark.parametrize("nics", [EIGHT, []], ids=["nics", "no-nics"])
def test_nvlink_spans_hosts_that_have_a_clique_and_an_imex_channel(
    host, nics, has_imex_channel, fabric, gpus_per_host, domain_size
):
    files = {"dev/nvidia-caps-imex-channels/channel0": ""} if has_imex_channel else {}
    found = host(nics, gpu="NVIDIA GB200", visible=range(gpus_per_host), hosts=2, files=files, fabric=fabric)
    job = resolve(scenario_on(found, 2 * gpus_per_host))
    spans = domain_size > gpus_per_host
    assert (job.topology.nvlink_domain_size, job.options.allow_mnnvl) == (domain_size, spans)
    assert found.nvlink_clique == ("00010203-0405-0607-0809-0a0b0c0d0e0f/7" if spans else None)


def test_a_task_that_srun_binds_to_one_gpu_is_refused(host):
    os.environ |= {"SLURM_STEP_NUM_TASKS": "16", "SLURM_GPUS_PER_TASK": "1"}
    with pytest.raises(InputError, match="8 tasks, and this one is bound to 1 of its GPUs"):
        host(visible=[3], hosts=2)


def test_the_gpu_has_the_sms_and_memory_that_the_driver_reports(h100):
    gpu = resolve(scenario_on(replace(h100, num_sms=60, memory_bytes=40 * 2**30), 2)).topology.gpu
    assert (gpu.num_sms, gpu.memory_gib, gpu.hbm_gbytes_s) == (60, 40, 3350)


def test_a_gpu_without_a_part_has_an_error_of_its_own(h100):
    with pytest.raises(UnknownGpuError, match="no description of the NVIDIA L40;"):
        machine_cluster(replace(h100, gpu_name="NVIDIA L40"), 2, num_software_nics=0)


def test_ranks_must_share_the_gpus_evenly_whatever_the_gpu(h100):
    with pytest.raises(UnavailableError, match="3 ranks cannot share this machine's 2 GPUs evenly"):
        machine_cluster(replace(h100, gpu_name="NVIDIA L40", num_gpus=2), 3, num_software_nics=0)

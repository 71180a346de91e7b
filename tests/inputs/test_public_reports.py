"""Tests the kinds of file that public bug reports contained. Each sample is written here, after the report's form."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsim import InputError
from epsim.formats.scenario import Scenario
from epsim.studies.diagnose import diagnose
from tests.helpers import fatal, job, run
from tests.inputs.readers.samples import PORTS, hgx, ibstat, ibstatus, ibv_devinfo, matrix, nccl_tests_log, nccl_xml

SMALL = {"ep": 16, "tokens": 4, "mode": "low_latency"}
SIZES = {"hidden_size": 512, "n_routed_experts": 16, "num_experts_per_tok": 2}
SIX = SIZES | {"num_hidden_layers": 6}


def warning(result, finding_id):
    return next(finding.message for finding in result.findings if finding.id == finding_id)


# ai-dynamo/aiconfigurator f6b2779: a hybrid model whose layers are given only by a list.
@pytest.mark.parametrize(
    ("config", "moe_layers"),
    [
        (SIZES | {"layers_block_type": ["mamba", "moe", "mamba", "attention", "moe", "mlp"]}, 2),
        (SIX | {"layers_block_type": ["mamba", "moe"] * 3, "mtp_layers_block_type": ["moe"]}, 3),
        (SIX | {"layers_block_type": ["mamba", "attention"] * 3}, 6),
        (SIZES | {"hybrid_override_pattern": "ME*E-M"}, 2),
        (SIZES | {"layer_types": ["linear_attention", "full_attention"] * 3}, 6),
        (SIX | {"block_configs": [{"block_type": "moe"}, {"block_type": "mamba"}] * 3}, 3),
        (SIX | {"mlp_layer_types": ["dense", "dense"] + ["sparse"] * 5}, 4),
        (SIX | {"moe_layer_freq": [0, 1, 1, 0, 1, 1]}, 4),
        (SIX | {"mlp_only_layers": [0, 3], "decoder_sparse_step": 2}, 2),
        (SIX | {"interleave_moe_layer_step": 3}, 2),
        (SIX | {"moe_layers": [1, 5]}, 2),
        (SIX | {"moe_layers_enum": "2, 3,4"}, 3),
        (SIX | {"moe_layer_start_index": 1, "moe_layer_end_index": 4, "moe_layer_interval": 1}, 4),
    ],
)
def test_the_moe_layers_of_a_hybrid_model_are_counted(inspect, config, moe_layers):
    facts = inspect(json.dumps(config | {"time_step_limit": [0, float("inf")]}))
    assert (facts["moe_layers"], facts["num_layers"]) == (moe_layers, 6)


@given(st.text("ME*-", max_size=40))
def test_a_pattern_and_its_list_give_the_same_counts(inspect, pattern):
    names = [{"M": "mamba", "E": "moe", "*": "attention", "-": "mlp"}[letter] for letter in f"{pattern}E"]
    for layers in ({"hybrid_override_pattern": f"{pattern}E"}, {"layers_block_type": names}):
        facts = inspect(json.dumps(SIZES | layers))
        assert (facts["moe_layers"], facts["num_layers"]) == (pattern.count("E") + 1, len(pattern) + 1)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (SIZES, "no list of layers"),
        (SIX | {"model_type": "nemotron_h"}, "does not list them"),
        (SIX | {"hybrid_override_pattern": "MEXMEM"}, "has 'X'"),
        (SIX | {"layer_types": ["mamba_moe"] * 6}, "has 'mamba_moe'"),
        (SIX | {"mlp_layer_types": ["sparse"] * 4}, "only 4 of the 6"),
        (SIX | {"mlp_layer_types": ["sparse"] * 6, "moe_layer_freq": [0, 1] * 3}, "gives 6 but moe_layer_freq gives 3"),
    ],
)
def test_a_layer_count_that_cannot_be_read_is_explained(epsim, inspect, saved, config, reason):
    facts = inspect(text := json.dumps(config))
    assert facts["moe_layers"] is None
    assert reason in " ".join(facts["cannot_say"])
    assert reason in epsim("plan", "--model", saved(text), "--topology", "h100-ib", "--ep", 8)[2]


# NVIDIA/nccl issue 2345: a matrix that its author trimmed to the GPUs' rows.
def test_a_matrix_with_only_the_rows_of_its_gpus_is_read(inspect):
    rows = ["X NV12 SYS SYS SYS PXB", "NV12 X SYS SYS SYS PXB", "SYS SYS X NV12 PXB SYS", "SYS SYS NV12 X PXB SYS"]
    lines = ["GPU0 GPU1 GPU2 GPU3 NIC0 NIC1", *(f"GPU{gpu} {row}" for gpu, row in enumerate(rows))]
    facts = inspect("\n".join([*lines, "", "NIC0: rocep7s0 (storage too)", "NIC1: rocep9s0 -> eth4"]))
    assert (facts["nvlink_islands"], facts["nearest_nics"]) == ([[0, 1], [2, 3]], [[1], [1], [0], [0]])
    assert (facts["topology"]["network"], facts["topology"]["nic_names"]) == ("roce", ["rocep9s0", "rocep7s0"])
    assert "no rows for the NICs" in facts["notes"][0]


@given(st.sampled_from([1, 2, 4, 8]))
def test_the_rows_of_the_nics_add_nothing(inspect, num_nics):
    trimmed = "\n".join(line for line in hgx(num_nics).split("\n") if not line.startswith("NIC"))
    assert inspect(trimmed)["nearest_nics"] == inspect(hgx(num_nics))["nearest_nics"]


def test_a_matrix_that_lacks_only_some_rows_of_nics_is_refused(inspect):
    with pytest.raises(InputError, match="the row of NIC0 should come next"):
        inspect("\n".join(line for line in hgx(2).split("\n") if not line.startswith("NIC0")))


def devinfo(name, vendor_id, link_layer):
    return ibv_devinfo([(name, True, 200, link_layer)]).replace("\tphys_", f"\tvendor_id:\t{vendor_id}\n\tphys_")


def legend(stem, num_nics=8):
    return hgx(num_nics, names=[stem.format(nic) for nic in range(num_nics)])


def other_ibstat(heading, card_type, name, link_layer):
    text = ibstat([(name, True, 200, link_layer)])
    return text.replace("CA type: MT4129", f"{heading} type: {card_type}").replace("CA '", f"{heading} '")


def xml(vendor_id, pci_class="0x020000"):
    return nccl_xml([(1, 1)] * 8).replace('"0x020700"', f'"{pci_class}" vendor="{vendor_id}"').replace("mlx5_", "net")


# linux-rdma/rdma-core pull request 884: ibv_devinfo calls EFA's link layer InfiniBand.
OTHER_NICS = [
    (devinfo("rdmap9s0", "0x1d0f", "InfiniBand"), "EFA", "efa"),
    (ibstatus([("efa_0", True, 100, "Unknown")]), "EFA", "efa"),
    (other_ibstat("???", "", "rdmap9s0", "Unknown"), "EFA", "efa"),
    (legend("rdmap{}s0"), "EFA", "efa"),
    (xml("0x1d0f"), "EFA", "efa"),
    (devinfo("rocep9s0", "0x1ded", "Ethernet"), "eRDMA", "roce"),
    (other_ibstat("iWARP RNIC", "", "erdma_0", "Ethernet"), "eRDMA", "roce"),
    (devinfo("rocep9s0", "0x14e4", "Ethernet"), "Broadcom", "roce"),
    (other_ibstat("CA", "Broadcom NetXtreme", "rocep9s0", "Ethernet"), "Broadcom", "roce"),
    (legend("bnxt_re{}"), "Broadcom", "roce"),
    (xml("0x1dd8"), "Pollara", "roce"),
    (legend("ionic_{}"), "Pollara", "roce"),
    (devinfo("rocep9s0", "0x8086", "Ethernet"), "irdma", "roce"),
    (devinfo("rocep9s0", "0x1414", "Ethernet"), "another vendor", "roce"),
    (xml("0x17db"), "Slingshot", "tcp"),
    (xml("0x8086", "0x020800"), "Omni-Path", "tcp"),
    (ibstatus([("hfi1_0", True, 100, "InfiniBand")]), "Omni-Path", "tcp"),
    (ibstatus([("rxe0", True, 10, "Ethernet")]), "software RDMA", "tcp"),
]


@pytest.mark.parametrize(("text", "title", "network"), OTHER_NICS, ids=lambda value: value[:12].strip())
def test_another_nic_is_taken_neither_for_infiniband_nor_for_mlx5(inspect, saved, text, title, network):
    facts = inspect(text)
    assert title in " ".join(facts["notes"] + facts["assumed"])
    assert "InfiniBand" not in [port["link_layer"] for port in facts.get("ports", ())]
    topology = job(topology=saved(text), library="nccl", **SMALL).topology
    assert (topology.hosts.network, topology.network.supports_ibgda) == (network, False)


def test_deepeps_low_latency_mode_does_not_start_on_efa_but_does_on_connectx(saved):
    assert fatal(run(topology=saved(devinfo("rdmap9s0", "0x1d0f", "InfiniBand")), **SMALL))
    assert not fatal(run(topology=saved(devinfo("mlx5_0", "0x02c9", "InfiniBand")), **SMALL))


def test_times_on_a_network_that_epsim_does_not_model_are_extrapolated(saved):
    result = run(topology=saved(legend("erdma_{}")), gpu="h100", library="nccl", **SMALL)
    assert "no model of this network" in " ".join(result.evidence_notes)


def test_udevs_name_does_not_tell_the_vendor(inspect):
    assert any(line.startswith("mlx5_queues: true") for line in inspect(legend("rocep{}s0"))["assumed"])
    assert not any("mlx5_queues" in line for line in inspect(devinfo("rocep9s0", "0x02c9", "Ethernet"))["assumed"])


def test_each_gpu_keeps_its_four_efa_nics(saved):
    listed, preset = (job(topology=each, library="nccl", **SMALL) for each in (saved(legend("efa_{}", 32)), "aws-p5"))
    assert listed.topology.gbit_per_gpu == preset.topology.gbit_per_gpu == 4 * 100
    assert listed.topology.network == preset.topology.network


def test_a_second_port_per_gpu_counts_only_if_its_rate_is_listed(inspect):
    ports = [(f"mlx5_{nic}", True, 200, "Ethernet") for nic in range(16)]
    assert [inspect(hgx(16) + more)["topology"]["nics_per_node"] for more in ("", ibstat(ports))] == [8, 16]


def test_a_storage_nic_of_another_kind_is_left_out_and_named(inspect):
    cells = [["X", "PIX", "PIX", "PIX"], ["PIX", "X", "PIX", "PIX"], ["PIX", "PIX", "X", "PIX"], [*["PIX"] * 3, "X"]]
    facts = inspect(matrix(cells, 1, names=["irdma0", "mlx5_0", "mlx5_1"]))
    assert facts["topology"]["nic_names"] == ["mlx5_0"]
    assert "host: the ports of Intel (irdma) carry no traffic between GPUs" in facts["assumed"]


# deepseek-ai/DeepEP issue 614: ibstat shows half of a bond's rate.
def test_a_bond_may_be_twice_as_fast_as_it_is_listed(saved):
    bonds = ibstat([(name.replace("_", "_bond_"), *rest) for name, *rest in PORTS])
    keys = {"topology": saved(bonds), "gpu": "h800", "library": "deepep-v2", "mode": "normal", "ep": 16, "tokens": 16}
    result = run(**keys)
    assert "set ports_per_nic to 2 and nic_gbit to 400" in warning(result, "assumed-hardware")
    assert "SMs for 200 Gb/s" in warning(result, "bond-misleads-sm-estimate")
    assert "bond" not in warning(run(**keys, ports_per_nic=2, nic_gbit=400), "assumed-hardware")


# NVIDIA/nccl-tests issue 78: an old all-to-all with no list of ranks, a hundred times too slow.
def test_an_all_to_all_without_its_header_is_read_and_judged(inspect, saved):
    log = nccl_tests_log("alltoall", 16, {2**27: 2e5}, layout="old", header=False)
    (logged,) = inspect(log)["runs"]
    assert (logged["collective"], logged["ranks"], logged["peak_busbw_gbytes_s"]) == ("alltoall", 16, 0.63)
    diagnosis = diagnose([saved(log)], Scenario(cluster={"topology": "h100-ib"}))
    assert (diagnosis.verdict, diagnosis.causes[0].id) == ("slow", "tcp-fallback")
    assert "16 ranks, from size over count" in diagnosis.notes[0]


# deepseek-ai/DeepEP issue 60: too few NICs, in a log whose ratio of bandwidths is that of four nodes.
def test_causes_that_fit_alike_come_in_order_of_how_common_they_are_and_a_wrong_ep_is_noticed(saved):
    log = "[tuning] Best combine: SMs 24, NVL chunk 2, RDMA chunk 16: 3.60 GB/s (RDMA), 7.25 GB/s (NVL)"
    stated = Scenario(cluster={"topology": "h100-ib"}, workload={"ep": 16, "tokens": 64})
    diagnosis = diagnose([saved(log)], stated)
    assert [cause.id for cause in diagnosis.causes[:2]] == ["shared-nic", "lower-link-rate"]
    assert "the times cannot tell shared-nic" in diagnosis.summary
    assert "contradict the stated sizes" in diagnosis.summary
    assert "fits ep = 32, and not ep = 16" in diagnosis.notes[0]

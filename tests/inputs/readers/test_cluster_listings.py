"""Tests that each cluster listing reads back as it was written, and that a damaged one is refused."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.inputs.readers.cluster_listings import read_listings
from epsim.inputs.readers.nvidia_smi_topo import PCIE_LEVELS
from epsim.inputs.readers.slurm_topology import expand_hostlist
from tests.inputs.readers.samples import (
    LISTINGS,
    PORTS,
    SLURM_TREE,
    WRAPPINGS,
    hgx,
    ibnetdiscover,
    ibstat,
    ibstatus,
    ibv_devinfo,
    matrix,
    nccl_xml,
)


@given(st.integers(2, 6), st.integers(0, 4), st.sampled_from(["\t", "  ", " "]), st.booleans(), st.data())
def test_any_matrix_reads_back(num_gpus, num_nics, separator, joins_cells, data):
    size = num_gpus + num_nics
    cells = [["X"] * size for _ in range(size)]
    for i, j in combinations(range(size), 2):
        cells[i][j] = cells[j][i] = data.draw(st.sampled_from((*PCIE_LEVELS, "NV12") if j < num_gpus else PCIE_LEVELS))
    text = matrix(cells, num_gpus, separator=separator, numa=lambda gpu: 7 - gpu)
    host = read_listings(text.replace(f"SYS{separator}NODE", "SYSNODE") if joins_cells else text).host
    assert [[distance.level for distance in gpu.nics] for gpu in host.gpus] == [
        row[num_gpus:] for row in cells[:num_gpus]
    ]
    assert [gpu.numa for gpu in host.gpus] == [7 - gpu for gpu in range(num_gpus)]
    for i, j in combinations(range(num_gpus), 2):
        assert cells[i][j] != "NV12" or any({i, j} <= set(island) for island in host.nvlink_islands)


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(1, 2)), min_size=1, max_size=5), st.sampled_from([0, 8]))
def test_any_xml_reads_back(switches, nvlinks):
    host = read_listings(nccl_xml(switches, nvlinks=nvlinks)).host
    nearest = [[host.nics[nic].ports[0].device for nic in gpu.nearest_nics] for gpu in host.gpus]
    names = iter(f"mlx5_{nic}" for nic in range(10))
    nics_by_switch = [[next(names) for _ in range(num_nics)] for _, num_nics in switches]
    assert nearest == [
        nics for (num_gpus, _), nics in zip(switches, nics_by_switch, strict=True) for _ in range(num_gpus)
    ]
    assert (host.nvlinks, len(host.nvlink_islands)) == (nvlinks, 1 if nvlinks else len(host.gpus))


@given(
    st.sampled_from([ibstat, ibstatus, ibv_devinfo]),
    st.lists(
        st.tuples(st.booleans(), st.sampled_from([10, 100, 400]), st.sampled_from(["InfiniBand", "Ethernet"])),
        min_size=1,
    ),
)
def test_any_port_listing_reads_back(tool, states):
    ports = [(f"mlx5_{nic}", *state) for nic, state in enumerate(states)]
    assert [(p.device, p.active, p.gbit, p.link_layer) for p in read_listings(tool(ports)).ports] == ports


@given(st.integers(1, 4), st.integers(1, 8), st.integers(1, 8))
def test_any_fat_tree_reads_back(leaves, hosts, uplinks):
    fabric = read_listings(ibnetdiscover(leaves=leaves, hosts=hosts, uplinks=uplinks)).fabric
    assert (fabric.nodes, fabric.nics_per_node, fabric.link_gbit) == (hosts, leaves, 200)
    assert fabric.oversubscription == pytest.approx(max(hosts / uplinks, 1), abs=0.005)


@given(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 5)), min_size=1, max_size=4), st.integers(1, 4))
def test_any_hostlist_expands(spans, digits):
    ranges = ",".join(f"{start:0{digits}}-{start + more:0{digits}}" for start, more in spans)
    names = [f"n-{number:0{digits}}x" for start, more in spans for number in range(start, start + more + 1)]
    assert expand_hostlist(f"login,n-[{ranges}]x") == ["login", *names]


@given(st.sampled_from(sorted(LISTINGS)), st.data())
def test_a_damaged_listing_is_read_or_refused(inspect, name, data):
    text = LISTINGS[name]
    start = data.draw(st.integers(0, len(text)))
    damaged = (
        text[:start]
        + data.draw(st.text("09[]\"'=,-X \t\n", max_size=3))
        + text[start + data.draw(st.integers(0, 30)) :]
    )
    try:
        assert inspect(damaged)["kind"] == "topology"
    except epsim.InputError as error:
        assert "pasted" in str(error)  # noqa: PT017


@pytest.mark.parametrize("name", LISTINGS)
def test_a_paste_reads_the_same_however_it_is_wrapped(inspect, name):
    plain = inspect(LISTINGS[name])
    assert {way: inspect(wrap(LISTINGS[name])) for way, wrap in WRAPPINGS.items()} == dict.fromkeys(WRAPPINGS, plain)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(hgx().split("\n")[:5]), "line 5: the row of GPU4 should come next"),
        (hgx()[: hgx().index("NIC7\tSYS") + 12], "line 17: NIC7 has 2 cells"),
        (hgx().replace("PIX", "PXB", 1), "line 10: NIC0 to GPU0 is PIX, but GPU0 to NIC0 is PXB"),
        (hgx() + hgx(4), "a second matrix"),
        (LISTINGS["xml"][:400], "line 5: not valid XML: it is cut short"),
        (LISTINGS["xml"].replace("0001:01", "0001:00"), "line 5: the bus id 0001:00:00.0 appears twice"),
        ('<!DOCTYPE s [<!ENTITY a "b">]>\n' + LISTINGS["xml"], "line 1: XML entities"),
        (nccl_xml([(0, 2)]), "lists no GPUs"),
        (nccl_xml([(129, 0)]), "the limit is 128 GPUs"),
        (ibstat(PORTS)[:-45], "line 69: mlx5_7 has no rate"),
        (ibstat(PORTS) + ibstatus([("mlx5_0", True, 400, "Ethernet")]), "line 73: mlx5_0 is listed again"),
        (LISTINGS["ibnetdiscover"][:-80], r"line \d+: .*cut short"),
        (LISTINGS["ibnetdiscover"].replace("4xHDR", "4xEDR", 1), "line 2: line 10 lists the other end"),
        (SLURM_TREE.replace("a,b", "a,c"), "line 3: the switch c is not defined"),
        (SLURM_TREE.replace("a,b", "a,top"), "line 3: the switch top is below itself"),
        (SLURM_TREE[:50], r"line 2: 'n\[0' is not a complete hostlist"),
        ("SwitchName=a Nodes=n[1-999]x[1-999]", "the limit is 262144 names"),
        (ibstat(PORTS)[30:], "line 7: this port has no heading"),
        (ibstat(PORTS) + "CA 'mlx", "line 73: the listing is cut short"),
        (ibstatus(PORTS) + "Infiniband dev", "line 49: the listing is cut short"),
        (SLURM_TREE + "SwitchName=c Nodes=n", "line 4: the listing is cut short at 'n'"),
        (SLURM_TREE + "SwitchName= Nodes=n9", "line 4: the switch or block has no name"),
        (SLURM_TREE + "Swi", "line 4: the listing is cut short"),
        (hgx().encode("utf-16")[:501], "line 3: GPU1 has"),
        ("Dear diary", "not a format that epsim knows"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_truncated_or_contradictory_listing_is_refused_with_its_line(inspect, text, message):
    with pytest.raises(epsim.InputError, match=message):
        inspect(text)


@pytest.mark.parametrize("name", LISTINGS)
def test_a_launcher_prefix_or_a_fence_on_the_same_line_changes_nothing(inspect, name):
    text = LISTINGS[name]
    prefixed = [
        "".join(prefix + line for line in text.splitlines(True)) for prefix in (" 0: ", "2026-01-02T03:04:05Z ")
    ]
    assert [inspect(paste) for paste in (*prefixed, f"```{text.rstrip()}```")] == [inspect(text)] * 3


def test_a_truncated_nic_legend_is_ignored(inspect):
    facts = inspect(hgx(4).removesuffix("  NIC3: mlx5_3\n"))
    assert (facts["nics"], facts["topology"].get("nic_names")) == (4, None)
    assert facts["notes"][0].startswith("line 23: the NIC legend is cut")

"""Tests which shipped part a GPU's name from the driver gets."""

import pytest

import epsim
from epsim.formats.scenario import Scenario
from epsim.job.topology import part_catalogue


@pytest.mark.parametrize("part", part_catalogue.list_shipped_names(part_catalogue.PARTS / "gpus"))
def test_each_part_matches_its_own_name(part):
    assert part_catalogue.match_shipped_gpu(part_catalogue.load_gpu(part).name) == part


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("H100", "h100"),
        ("NVIDIA H100 PCIE", "h100-pcie"),
        ("NVIDIA GH200 120GB", "gh200"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA H200 NVL", "h200"),
        ("NVIDIA L40", None),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-PCIE-80GB", "a100-pcie"),
        ("NVIDIA H20-3e", "h20-3e"),
        ("NVIDIA H20 141GB", "h20-3e"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("AMD_Instinct_MI308X_OAM", "mi308x"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        ("NVIDIA RTX 6000 Ada Generation", None),
        ("NVIDIA A800 80GB PCIe", None),
        ("NVIDIA H800 PCIe", None),
        ("NVIDIA GH200 144G HBM3e", "gh200-144g"),
    ],
)
def test_a_name_gets_no_part_with_other_bandwidths(name, part):
    assert part_catalogue.match_shipped_gpu(name) == part


@pytest.mark.parametrize(
    ("gpu", "label"),
    [("h100", "calibrated"), *((gpu, "extrapolated") for gpu in ("h100-pcie", "h100-nvl", "h20-3e", "a800", "l40s"))],
)
def test_a_part_that_was_never_measured_is_extrapolated(gpu, label):
    tables = {"cluster": {"topology": "h100-ib", "gpu": gpu}, "workload": {"model": "deepseek-v3", "ep": 8}}
    result = epsim.run(
        Scenario.parse(tables).override({"stack.library": "nccl" if gpu in ("a800", "l40s") else "deepep-v1"})
    )
    assert result.evidence == label


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *((name, "rtx-pro-6000") for name in ("RTX PRO 6000", "RTX6000", "RTXPRO6000")),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("H100 SXM5", "h100"),
        ("H100 PCIE", "h100-pcie"),
        ("H20-141GB", "h20-3e"),
        ("MI308X", "mi308x"),
        ("AMD Instinct MI350X", "mi350x"),
    ],
)
def test_a_product_name_finds_its_part(name, part):
    assert part_catalogue.load_gpu(name) == part_catalogue.load_gpu(part)


@pytest.mark.parametrize("name", ["h100-pcei", "h100-mine.toml", "H800 PCIe", "RTX 6000 Ada"])
def test_a_name_with_an_unknown_word_is_refused(name):
    with pytest.raises(epsim.InputError, match="neither a known name nor a file"):
        part_catalogue.load_gpu(name)

"""Tests that the extras in pyproject.toml cannot ask for wheels that epsim refuses."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

EXTRAS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]
CUDA_OF_TORCH = {"2.10.0": "cu12", "2.11.0": "cu13", "2.16.0": "cu13"}  # From the metadata of torch's wheels on PyPI.


@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_a_gpu_extra_admits_only_torch_builds_for_its_cuda(extra):
    [torch] = (found for found in map(Requirement, EXTRAS[extra]) if found.name == "torch")
    assert {cuda for version, cuda in CUDA_OF_TORCH.items() if version in torch.specifier} == {extra}

"""Runs the examples of docs/extending.md, in which a GPU is one file and a library is one folder."""

import json
import sys

import pytest

from epsim import libraries
from epsim.job.time_model_constants import DECLARED
from tests.helpers import fatal, run
from tests.inputs.readers.samples import MEASUREMENTS
from tests.manual import ROOT, blocks

PAGE = ROOT / "docs/extending.md"


@pytest.fixture
def direct_library(tmp_path, monkeypatch):
    """Installs the page's example library for the length of a test."""
    (tmp_path / "direct").mkdir()
    (tmp_path / "direct/__init__.py").write_text(blocks(PAGE, "python")[0])
    monkeypatch.setattr(libraries, "__path__", [*libraries.__path__, str(tmp_path)])
    yield
    del sys.modules["epsim.libraries.direct"]
    DECLARED.remove("direct.start_us")


def test_a_gpu_with_twice_the_nvlink_is_faster_and_says_that_it_is_extrapolated(tmp_path):
    (tmp_path / "gpu.toml").write_text(blocks(PAGE, "toml")[0])
    b200, faster = (run(topology="b200-ib", gpu=gpu, library="trtllm") for gpu in ("b200", tmp_path / "gpu.toml"))
    assert faster.phases["combine"].time_us < b200.phases["combine"].time_us
    assert faster.evidence == "extrapolated"


def test_a_library_folder_is_run_checked_and_listed(direct_library, epsim):
    result = run(library="direct", ep=16)
    # Half of a rank's 128 x 8 tokens of 14,336 bytes leave by its NIC, at 50 GB/s.
    assert result.phases["dispatch"].time_us == pytest.approx(512 * 14336 / 50e3, rel=0.25)
    assert result.evidence == "extrapolated"
    assert fatal(run(library="direct", ep=64)) == ["too-many-ranks"]
    assert "direct" in json.loads(epsim("list", "--json")[1])["libraries"]


def test_a_new_librarys_constant_is_fitted(direct_library, epsim, tmp_path):
    kernel_us = run(library="direct", ep=8, tokens=1).phases["dispatch"].kernel_us
    table = tmp_path / "ours.csv"
    table.write_text(f"{MEASUREMENTS.split()[0]}\ndirect,low_latency,dispatch,H100,8,1,7168,256,8,{kernel_us + 5}\n")
    status, out, _ = epsim("calibrate", table, "-o", tmp_path / "ours.json", "--json")
    assert status == 0
    assert json.loads(out)["constants"]["direct.start_us"] > 3 + 2

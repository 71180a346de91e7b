"""Tests how files reach the readers: several at once, through a pipe, or inside a Markdown fence."""

import json
import os

import pytest
from typer.testing import CliRunner

import epsim
from epsim.cli import app
from tests.helpers import job
from tests.inputs.readers.samples import LISTINGS, hgx


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_listings_together_are_saved_as_one_topology(tmp_path, suffix):
    for name in ("matrix", "ibstat", "slurm"):
        (tmp_path / name).write_text(LISTINGS[name])
    files, output = [str(tmp_path / name) for name in ("matrix", "ibstat", "slurm")], tmp_path / f"ours.{suffix}"
    printed = CliRunner().invoke(app, ["inspect", *files, "--gpu", "h200", "-o", str(output), "--json"])
    again = CliRunner().invoke(app, ["inspect", str(output), "--json"])
    for facts in map(json.loads, (printed.stdout, again.stdout)):
        assert (facts["format"], facts["gpus"], facts["nics"], facts["nearest_nics"][2]) == (1, 8, 4, [1])
    topology = job(topology=output).topology
    assert (topology.gpu.name, topology.num_nodes, topology.gbit_per_gpu) == ("NVIDIA H200", 8, 100)


def test_a_listing_may_be_piped_in():
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe:
        pipe.write(hgx(2))
    printed = CliRunner().invoke(app, ["inspect", f"/dev/fd/{reader}", "--json"])
    os.close(reader)
    assert json.loads(printed.stdout)["nics"] == 2


def test_a_markdown_fence_around_a_scenario_is_dropped_and_one_inside_it_is_kept(saved):
    assert epsim.load(saved('```toml\ntitle = "a"\n```\n')).title == "a"
    assert epsim.load(saved('title = """a\n```\nb"""\n')).title == "a\n```\nb"


@pytest.mark.parametrize("command", ["inspect", "diagnose"])
def test_an_unknown_home_directory_is_reported_as_a_missing_file(epsim, command):
    status, _, error = epsim(command, "~nobody-at-all/topo.txt")
    assert (status, "No such file" in error) == (2, True)

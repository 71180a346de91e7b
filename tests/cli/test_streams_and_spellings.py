"""Tests standard input and output, compressed files, full disks, narrow terminals, and values as people type them."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import sys
from concurrent.futures import BrokenExecutor
from pathlib import Path

import pytest

from epsim._util import input_files, text_files
from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario, load
from epsim.inputs.readers.measurement_table import read_measurements
from epsim.report import console
from epsim.studies import parallel
from tests.cli.test_bad_input import COMMANDS, SCENARIO, TABLE, folder_with_valid_files  # noqa: F401
from tests.inputs.readers.samples import hgx

FAILURE = "RuntimeError: DeepEP error: CPU recv timeout\n"
ASSERTING_PROTOCOL = """
from epsim.protocol import Call, Protocol

def protocol(job, world):
    def program(rank):
        assert rank != 1, "rank 1 has no buffer"
        yield from ()

    return Protocol([Call("call", program)])
"""


@pytest.fixture
def pipe_in(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("inspect FILE", hgx(2)),
        ("diagnose FILE", FAILURE),
        ("run FILE", SCENARIO),
        ("run scenario.toml --topology FILE", hgx(2)),
        ("validate FILE", TABLE),
    ],
    ids=lambda value: value[:8],
)
def test_standard_input_and_compressed_files_read_like_the_plain_file(epsim, pipe_in, command, text):
    def output(name):
        status, out, _ = epsim(*command.replace("FILE", name).split(), "--json")
        return status, out.replace("-:1", "input:1").replace('"-"', '"input"')

    Path("input").write_text(text)
    expected = output("input")
    assert expected[0] in (0, 1)
    pipe_in(gzip.compress(text.encode()))
    assert output("-") == expected
    Path("input").write_bytes(gzip.compress(text.encode()))
    assert output("input") == expected


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)])
def test_a_compressed_file_is_bounded_by_its_unpacked_size(epsim, monkeypatch, compress):
    monkeypatch.setattr(input_files, "MAX_STREAM_BYTES", 2000)
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 2000)
    Path("packed").write_bytes(compress(FAILURE.encode() * 40))
    assert text_files.read_text(Path("packed")) == FAILURE * 40
    Path("packed").write_bytes(compress(FAILURE.encode() * 50))
    assert "may hold at most" in epsim("diagnose", "packed")[2]
    assert "larger than the limit" in epsim("validate", "packed")[2]


@pytest.mark.parametrize("command", ["run", "sweep", "validate"])
def test_the_file_dash_is_standard_output_and_the_usual_text_goes_to_standard_error(epsim, command):
    _, text, _ = epsim(*COMMANDS[command].split(), "--csv", "out.csv")
    assert epsim(*COMMANDS[command].split(), "--csv", "-") == (0, Path("out.csv").read_text(), text)
    assert "both need standard output" in epsim(*COMMANDS[command].split(), "--csv", "-", "--json")[2]
    assert not Path("-").exists()


def test_a_pipe_that_is_named_as_an_output_is_not_replaced(epsim):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    epsim("run", "scenario.toml", "--csv", "pipe")
    assert (os.read(reader, 7), Path("pipe").is_fifo()) == (b"format,", True)
    os.close(reader)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("command", ["run scenario.toml", "run scenario.toml --json", "--version"])
def test_a_full_standard_output_gives_one_line(epsim, monkeypatch, command):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        status, _, error = epsim(*command.split())
    assert (status, error.count("\n"), "No space left" in error) == (2, 1, True)


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    console.show("é 集群")
    assert written.getvalue() == b"\xe9 \\u96c6\\u7fa4\n"


def test_an_assertion_in_a_protocol_is_printed_even_if_its_replay_cannot_be_written(epsim, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    Path("asserting.py").write_text(ASSERTING_PROTOCOL)
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    status, out, error = epsim("explore", "--protocol", "asserting:protocol", "--schedules", 1)
    assert (status, "No space left" in error) == (2, True)
    assert "rank 1 has no buffer" in out
    assert "under schedule 0" in out
    assert "Replay it" not in out


def test_a_killed_worker_of_explore_gives_one_line(epsim, monkeypatch):
    def break_the_pool(*_, **__):
        raise BrokenExecutor

    monkeypatch.setattr(parallel, "_num_cores", lambda: 2)
    monkeypatch.setattr(parallel.ProcessPoolExecutor, "map", break_the_pool)
    assert epsim("explore", "scenario.toml", "--schedules", 10_000) == (3, "", f"epsim: {parallel.WORKER_KILLED}\n")


@pytest.mark.parametrize("command", ["validate", "calibrate", "inspect"])
def test_every_command_names_the_columns_that_it_does_not_use(epsim, command):
    Path("table.csv").write_text(TABLE.replace("_us\n", "_us,link_speed,rack\n").replace("20.5", "20.5,200,b"))
    status, out, error = epsim(*COMMANDS.get(command, "inspect table.csv").split(), "--json")
    assert status == 0
    assert "not used: 'link_speed', 'rack'" in out + error


@pytest.mark.parametrize("command", ["run", "plan"])
def test_words_stay_whole_in_a_narrow_terminal(epsim, monkeypatch, command):
    def words(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        out = epsim(*COMMANDS[command].split())[1]
        assert max(map(len, out.splitlines())) <= columns
        return set(out.split())

    monkeypatch.setattr(console, "MIN_PIPED_WIDTH", 0)
    assert words(50) <= words(300)


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        *(("nic_gbit", typed, 200) for typed in ("200G", "200 Gb/s", "200gbps", "200GbE", "25 GB/s", "0.2T")),
        *(("oversubscription", typed, 1.5) for typed in ("1.5:1", "3:2", "1:1.5")),
        ("network", "IB", "infiniband"),
        ("network", "RoCE v2", "roce"),
        ("NIC-Gbit", 100, 100),
    ],
)
def test_a_value_is_read_as_people_type_it(key, typed, value):
    scenario = Scenario.parse({"cluster": {key: typed}})
    assert list(scenario.cluster.model_dump(exclude_unset=True).values()) == [value]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"cluster": {"nic_gbit": "200GB"}}, "this unit is not known"),
        ({"workload": {"compute_us": "3 GB/s"}}, "this unit is not known"),
        ({"workload": {"ep": 8, "EP": 16}}, "given twice"),
    ],
)
def test_an_ambiguous_value_is_refused(table, cause):
    with pytest.raises(InputError, match=cause):
        Scenario.parse(table)


def test_a_key_in_capitals_is_overridden_like_any_other_and_a_variable_keeps_its_case():
    Path("a.toml").write_text('[Workload]\nEP = 8\n[stack.env]\nEP = "1"\n[[case]]\nname = "a"\nworkload.EP = 4')
    scenario = load("a.toml")
    assert (scenario.workload.ep, scenario.cases()["a"].workload.ep, scenario.stack.env) == (8, 4, {"EP": "1"})
    assert scenario.override({"workload.Ep": 2}).cases()["a"].workload.ep == 2


def test_a_table_may_have_units_and_product_names(epsim):
    header = "library;mode;phase;GPU;EP;tokens;hidden;experts;topk;network;nic_gbit;Measured (µs)\n"
    rows = (f"nccl;normal;dispatch;NVIDIA GB200;8;4;7168;256;8;IB;200G;{time}\n" for time in ("45,5 us", "1,5 ms"))
    Path("table.csv").write_text(header + "".join(rows))
    read = [(row.gpu, row.network, row.nic_gbit, row.measured_us) for row in read_measurements(Path("table.csv"))]
    assert read == [("GB200", "infiniband", 200, 45.5), ("GB200", "infiniband", 200, 1500)]
    Path("topo.txt").write_text(hgx(2))
    _, out, _ = epsim("inspect", "topo.txt", "--gpu", "NVIDIA H100 80GB HBM3", "--json")
    assert json.loads(out)["topology"]["gpu"] == "h100"
    assert re.match("ok", epsim("run", "scenario.toml", "--set", "cluster.gpu=NVIDIA H100 80GB HBM3")[1])

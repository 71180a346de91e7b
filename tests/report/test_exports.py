"""Tests the files that `--trace` and `--matrix` write, and the checks of the output flags."""

import json

import numpy as np
import pytest

from epsim.engine.simulation import SimulationRecord
from epsim.engine.world import TimelineSpan
from epsim.report.exports import write_trace

RUN = ["run", "--topology", "h100-ib", "--model", "deepseek-v3", "--ep", "16", "--tokens", "16"]


def test_a_trace_has_every_ranks_kernels(epsim, tmp_path):
    result = json.loads(epsim(*RUN, "--trace", tmp_path / "trace.json", "--json")[1])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event["name"] == "combine"]
    assert len({(event["pid"], event["tid"]) for event in kernels}) == 16
    assert max(event["dur"] for event in kernels) == pytest.approx(result["phases"]["combine"]["kernel_us"], abs=0.002)


def test_slices_that_cannot_nest_get_threads_of_their_own(tmp_path):
    times_us = {"kernel": (0, 10), "one role": (1, 6), "another": (4, 9), "next": (10, None)}
    spans = [TimelineSpan(0, "call", name, *ends_us, False) for name, ends_us in times_us.items()]
    write_trace(tmp_path / "trace.json", SimulationRecord("hang", timeline=spans), [0], "")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    thread = {event["name"]: event["tid"] for event in events if event["ph"] == "X"}
    assert thread["kernel"] == thread["one role"] == thread["next (never ends)"] != thread["another"]


@pytest.mark.parametrize(("call", "token_bytes"), [("dispatch", 7408), ("combine", 14336)])
def test_the_matrix_has_the_bytes_between_each_pair_of_ranks(epsim, tmp_path, call, token_bytes):
    """With balanced routing, each of the 16 ranks gets 8 of a rank's 16 x 8 selections."""
    epsim(*RUN, "--set", "workload.routing=balanced", "--matrix", tmp_path / "matrix.txt", "--matrix-of", call)
    assert np.loadtxt(tmp_path / "matrix.txt", dtype=int).tolist() == [[8 * token_bytes] * 16] * 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "demo/doorbell_hang", "--trace", "out"], "Choose a --case"),
        ([*RUN, "--matrix", "out", "--matrix-of", "combien"], "Did you mean 'combine'"),
        ([*RUN, "--backend", "gpu", "--trace", "out"], "leave out --backend gpu"),
        ([*RUN, "--report", "."], "cannot be written"),
    ],
)
def test_a_bad_output_flag_exits_2_and_writes_nothing(epsim, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = epsim(*arguments)
    assert (status, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in err

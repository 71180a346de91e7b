"""Tests the reader of nccl-tests' output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsim import InputError
from epsim.inputs.readers import nccl_tests
from tests.inputs.readers.samples import WRAPPINGS, nccl_tests_log
from tests.inputs.test_line_prefixes import PREFIXES, with_prefix

TIMES_US = {2**20: 50.0, 2**24: 200.0, 2**28: 2500.0}
LOG = nccl_tests_log("alltoall", 4, TIMES_US, per_host=2)
DEBUG_LINE = "gpu0:41:41 [0] NCCL INFO Connected all rings\n"


@pytest.fixture(scope="session")
def read(saved):
    return lambda text: nccl_tests.read_nccl_tests([saved(text)])


def times_us(run):
    return {row.size_bytes: row.time_us for row in run.rows}


@given(
    st.sampled_from(["alltoall", "all_gather", "reduce_scatter", "all_reduce"]),
    st.sampled_from([4, 8, 16, 64]),
    st.sampled_from(["new", "old"]),
    st.booleans(),
    st.dictionaries(st.sampled_from([2**10, 2**20, 2**25]), st.integers(100, 99_999).map(float)),
    st.sampled_from(["", *PREFIXES]),
)
def test_any_run_reads_back(read, collective, ranks, layout, header, times, prefix):
    times |= {2**30: 5000.0}
    (run,) = read(with_prefix(prefix, nccl_tests_log(collective, ranks, times, layout=layout, header=header)))
    assert (run.collectives, run.ranks, times_us(run), run.all_notes) == ([collective], ranks, times, [])


@pytest.mark.parametrize(
    ("collective", "found"),
    [("sendrecv", "sendrecv"), ("broadcast", "broadcast"), ("reduce", "reduce"), ("gather", "gather or scatter")],
)
def test_the_other_collectives_are_told_by_their_columns_or_their_command(inspect, collective, found):
    log = nccl_tests_log(collective, 8, TIMES_US)
    assert inspect(log)["runs"][0]["collective"] == found
    assert inspect(f"$ ./build/{collective}_perf -g 8\n{log}")["runs"][0]["collective"] == collective


@given(st.integers(0, len(LOG)), st.integers(0, 30), st.text("09.e- \n#", max_size=3), st.booleans())
def test_a_damaged_log_gives_no_time_that_its_bandwidth_contradicts(read, start, length, junk, is_cut):
    for run in read("x\n" + LOG[:start] + ("" if is_cut else junk + LOG[start + length :])):
        assert run.is_finished or "no summary" in run.all_notes[len(run.notes)]
        assert not is_cut or times_us(run).items() <= TIMES_US.items()
        assert all(0.4 < row.algbw_gbytes_s * row.time_us * 1000 / row.size_bytes < 1.2 for row in run.rows)


def test_a_paste_reads_the_same_however_it_is_wrapped(inspect):
    rows = inspect(LOG)["runs"][0]["rows"]
    assert [way for way, wrap in WRAPPINGS.items() if inspect(wrap(LOG))["runs"][0]["rows"] != rows] == []


def test_a_row_that_nccls_own_log_breaks_is_joined(read):
    (run,) = read(LOG.replace("-1  ", f"-1{DEBUG_LINE}{DEBUG_LINE}  ", 1).replace("  0  ", f"  0{DEBUG_LINE}  ", 1))
    assert (times_us(run), run.all_notes, run.rows[0].in_place_time_us) == (TIMES_US, [], 50)


def test_several_runs_in_one_file_are_kept_apart(read):
    bare_rows = "".join(
        line
        for ranks in (8, 16)
        for line in nccl_tests_log("all_gather", ranks, TIMES_US).splitlines(keepends=True)
        if not line.startswith("#")
    )
    runs = read(LOG + LOG[: LOG.index("# Out")] + nccl_tests_log("all_reduce", 2, TIMES_US, wrong=3) + bare_rows)
    assert [(run.ranks, run.is_finished, run.wrong_values) for run in runs] == [
        (4, True, 0),
        (4, False, 0),
        (2, True, 9),
        (8, False, 0),
        (16, False, 0),
    ]


def test_further_columns_and_times_without_decimals_are_read(read):
    half = " 1.1e+07    0.10    0.09       0  1.0  2.0  3.0  4.0"
    (run,) = read(f"1073741824  33554432  float  none  -1 {half} {half.replace('1.1', '1.2')}  2026-01-31 12:00:00\n")
    assert (run.ranks, run.rows[0].time_us, run.rows[0].in_place_time_us) == (8, 1.1e7, 1.2e7)


def test_a_slow_all_reduce_does_not_tell_its_ranks(read):
    (run,) = read(nccl_tests_log("all_reduce", 64, {2**24: 50_000.0}, header=False))
    assert (run.collectives, run.ranks) == (["all_reduce"], None)


def test_too_many_rows_or_runs_are_refused(read, monkeypatch):
    monkeypatch.setattr(nccl_tests, "MAX_RUNS", 2)
    with pytest.raises(InputError, match="the limit is 2 runs"):
        read(LOG * 3)
    monkeypatch.setattr(nccl_tests, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="the limit is 2 rows"):
        read(LOG)

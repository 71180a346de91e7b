"""Reading the output of DeepEP's benchmark scripts."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim._util import log_files
from epsim.inputs.readers.benchmark_log import read_benchmark
from tests.inputs.readers.samples import WRAPPINGS, internode_log, low_latency_log

CONFIG, RATES = "SMs 24, NVL chunk 8, RDMA chunk 16", "40.00 GB/s (RDMA), 130.00 GB/s (NVL)"
INTERNODE_METRICS = {"rdma_gbytes_s": 40, "nvl_gbytes_s": 130, "nvl_chunk": 8, "rdma_chunk": 16}
TIMED_METRICS = INTERNODE_METRICS | {"kernel_us": 900, "notify_us": 50}
ELASTIC_LINE = (
    "   # EP:   3/16 | cached dispatch: 16 GB/s (SO), 50 GB/s (SU), 100.000 us, 5000000 bytes | copy: 9 GB/s, 12.500 us"
)
METRICS_BY_LINE = {
    f"[tuning] Best dispatch (FP8): {CONFIG}: {RATES} ": INTERNODE_METRICS,
    f"[tuning] Best combine: {CONFIG}, transmit: 900.00 us, notify: 50.00 us, BW: {RATES}": TIMED_METRICS,
    f"[tuning] Best dispatch (BF16): {CONFIG}: 50 + 900 us, {RATES}": TIMED_METRICS,
    f"[tuning] Best combine: {CONFIG}, 50.00 + 900.00 us, {RATES}": TIMED_METRICS,
    "[tuning] Best combine: SMs 24, NVL chunk default: 300.50 GB/s (NVL)": {"nvl_gbytes_s": 300.5},
    "[tuning] Best dispatch (FP8): SMs 24, NVL chunk default, 3.00 GB/s (NVL), t: 5.00 us": {
        "nvl_gbytes_s": 3,
        "time_us": 5,
    },
    "[rank 1] Dispatch send/recv time: 30.00 us | Combine send/recv time: 9.00 us": {"send_and_recv_us": 30},
    "[rank 1] Dispatch send/recv time: 20.00 + 8.00 us | Combine send/recv time: 1.00 + 2.00 us": {
        "send_us": 20,
        "recv_us": 8,
    },
    "[rank 1] Dispatch send/recv time: 28.00 = 20.00 + 8.00 us | Combine send/recv time: 3.00 = 1.00 + 2.00 us": {
        "send_us": 20,
        "recv_us": 8,
    },
    ELASTIC_LINE: {"so_gbytes_s": 16, "su_gbytes_s": 50, "kernel_us": 100, "epilogue_us": 12.5},
    " > Rank 1/8 | issue: 10.0 us, wait: 30.0 us, 26.2 GB/s, bytes: 1.0 MB, 3.20 MPPS (256 B/msg)": {
        "issue_us": 10,
        "wait_us": 30,
        "time_us": 40,
        "gbytes_s": 26.2,
        "size_mib": 1,
    },
}


def read_metrics(path):
    return [metrics for series in read_benchmark([path]).series.values() for metrics in series.by_rank.values()]


@pytest.mark.parametrize("line", METRICS_BY_LINE, ids=range(len(METRICS_BY_LINE)))
def test_every_result_format_is_read_and_no_truncated_line_is_misread(saved, line):
    assert read_metrics(saved(f"node0: {line}\n[tuning] {CONFIG}: {RATES}\n"))[0] == METRICS_BY_LINE[line]
    for end in range(8, len(line)):
        assert all(read.items() <= METRICS_BY_LINE[line].items() for read in read_metrics(saved(line[:end]))[:1])


@given(st.floats(5, 5000), st.integers(1, 16), st.randoms(use_true_random=False))
def test_results_are_found_in_any_order_among_any_noise(saved, time_us, ep, random):
    lines = low_latency_log(time_us, 2 * time_us, ep=ep).splitlines()
    random.shuffle(lines)
    text = "".join(line + random.choice(["\n", "", "\nhost:1:2 [0] NCCL INFO ok\n", "[W] x\r"]) for line in lines)
    dispatch = read_benchmark([saved(text)]).series["dispatch", ""]
    assert dispatch.values("kernel_us") == pytest.approx(dict.fromkeys(range(ep), time_us), abs=0.006)


def test_a_pasted_log_reads_the_same_however_it_is_wrapped(inspect):
    text = internode_log((50, 900), (60, 1700), tokens=4096)
    assert {name: inspect(wrap(text)) for name, wrap in WRAPPINGS.items()} == dict.fromkeys(WRAPPINGS, inspect(text))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (f"{ELASTIC_LINE}\n{ELASTIC_LINE[:60]}", "pasted:2: a result is cut short"),
        (
            f"{ELASTIC_LINE}\n{ELASTIC_LINE.replace('50 GB', '90 GB')}",
            "pasted:2: its bandwidth and time do not give its bytes",
        ),
        (low_latency_log(10, 20, ep=1).replace("max_t=31", "max_t=21"), "pasted:1: avg_t is not between"),
        (low_latency_log(10, 20, ep=2) + low_latency_log(30, 20, ep=2), "pasted:5: rank 0 prints again"),
    ],
    ids=range(4),
)
def test_a_truncated_inconsistent_or_repeated_result_is_noted_with_its_line(saved, text, note):
    assert read_benchmark([saved(text)]).notes[0].startswith(note)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (internode_log((1, 9), (1, 9), tokens=64) + internode_log((1, 9), (1, 9), tokens=32), "pasted:4: tokens is 32"),
        (low_latency_log(10, 20, ep=1) + ELASTIC_LINE, "pasted:3: a result of the elastic test"),
        (ELASTIC_LINE.replace("3/16", "16/16"), "there is no rank 16"),
        (gzip.compress(ELASTIC_LINE.encode())[:-9], "the compressed file is cut short"),
        (bytes(range(2, 256)) * 4, "binary"),
        ("\n \n", "empty"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_the_log_of_one_run_is_refused(saved, content, message):
    with pytest.raises(epsim.InputError, match=message):
        read_benchmark([saved(content)])


def test_a_log_over_the_size_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", 10)
    with pytest.raises(epsim.InputError, match="larger than the limit"):
        read_benchmark([saved(ELASTIC_LINE)])

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim._util import files
from epsim.inputs.readers.benchmark_log import read_benchmark
from epsim.inputs.readers.log_lines import lines_with
from tests.inputs.readers.samples import WRAPPINGS, internode_log, low_latency_log

HEAD, RATES = "SMs 24, NVL chunk 8, RDMA chunk 16", "40.00 GB/s (RDMA), 130.00 GB/s (NVL)"
INTERNODE = {"rdma_gbytes_s": 40, "nvl_gbytes_s": 130, "nvl_chunk": 8, "rdma_chunk": 16}
TIMED = INTERNODE | {"kernel_us": 900, "notify_us": 50}
ELASTIC = (
    "   # EP:   3/16 | cached dispatch: 16 GB/s (SO), 50 GB/s (SU), 100.000 us, 5000000 bytes | copy: 9 GB/s, 12.500 us"
)
FORMS = {
    f"[tuning] Best dispatch (FP8): {HEAD}: {RATES} ": INTERNODE,
    f"[tuning] Best combine: {HEAD}, transmit: 900.00 us, notify: 50.00 us, BW: {RATES}": TIMED,
    f"[tuning] Best dispatch (BF16): {HEAD}: 50 + 900 us, {RATES}": TIMED,
    f"[tuning] Best combine: {HEAD}, 50.00 + 900.00 us, {RATES}": TIMED,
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
    ELASTIC: {"so_gbytes_s": 16, "su_gbytes_s": 50, "kernel_us": 100, "epilogue_us": 12.5},
    " > Rank 1/8 | issue: 10.0 us, wait: 30.0 us, 26.2 GB/s, bytes: 1.0 MB, 3.20 MPPS (256 B/msg)": {
        "issue_us": 10,
        "wait_us": 30,
        "time_us": 40,
        "gbytes_s": 26.2,
        "size_mib": 1,
    },
}


def figures(path):
    return [of_rank for series in read_benchmark([path]).series.values() for of_rank in series.by_rank.values()]


@pytest.mark.parametrize("line", FORMS, ids=range(len(FORMS)))
def test_every_form_is_read_and_no_cut_one_is_misread(saved, line):
    assert figures(saved(f"node0: {line}\n[tuning] {HEAD}: {RATES}\n"))[0] == FORMS[line]
    for end in range(8, len(line)):
        assert all(read.items() <= FORMS[line].items() for read in figures(saved(line[:end]))[:1])


@given(st.floats(5, 5000), st.integers(1, 16), st.randoms(use_true_random=False))
def test_results_are_found_in_any_order_among_any_noise(saved, time_us, ep, random):
    lines = low_latency_log(time_us, 2 * time_us, ep=ep).splitlines()
    random.shuffle(lines)
    text = "".join(line + random.choice(["\n", "", "\nhost:1:2 [0] NCCL INFO ok\n", "[W] x\r"]) for line in lines)
    dispatch = read_benchmark([saved(text)]).series["dispatch", ""]
    assert dispatch.values("kernel_us") == pytest.approx(dict.fromkeys(range(ep), time_us), abs=0.006)


def test_a_paste_reads_the_same_however_it_is_wrapped(inspect):
    text = internode_log((50, 900), (60, 1700), tokens=4096)
    assert {way: inspect(wrap(text)) for way, wrap in WRAPPINGS.items()} == dict.fromkeys(WRAPPINGS, inspect(text))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (f"{ELASTIC}\n{ELASTIC[:60]}", "pasted:2: a result is cut short"),
        (f"{ELASTIC}\n{ELASTIC.replace('50 GB', '90 GB')}", "pasted:2: its bandwidth and time do not give its bytes"),
        (low_latency_log(10, 20, ep=1).replace("max_t=31", "max_t=21"), "pasted:1: avg_t is not between"),
        (low_latency_log(10, 20, ep=2) + low_latency_log(30, 20, ep=2), "pasted:5: rank 0 prints again"),
    ],
    ids=range(4),
)
def test_a_torn_or_repeated_result_is_noted_with_its_line(saved, text, note):
    assert read_benchmark([saved(text)]).notes[0].startswith(note)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (internode_log((1, 9), (1, 9), tokens=64) + internode_log((1, 9), (1, 9), tokens=32), "pasted:4: tokens is 32"),
        (low_latency_log(10, 20, ep=1) + ELASTIC, "pasted:3: a result of the elastic test"),
        (ELASTIC.replace("3/16", "16/16"), "there is no rank 16"),
        (gzip.compress(ELASTIC.encode()), "unpack it"),
        (bytes(range(2, 256)) * 4, "binary"),
        ("\n \n", "empty"),
    ],
    ids=range(6),
)
def test_what_is_not_one_runs_log_is_refused(saved, content, message):
    with pytest.raises(epsim.InputError, match=message):
        read_benchmark([saved(content)])


def test_lines_keep_their_numbers_across_blocks_and_stray_bytes(saved, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARS", 64)
    path = saved(b"a quiet line\n" * 50 + b"caf\xe9 rank 12 TIMEOUT\r\n" + b"more\r" * 30 + b"rank 3 timeout")
    assert [line.number for line in lines_with(path, ["rank 0 timeout"])] == [51, 82]


def test_a_log_with_no_newline_is_searched_across_its_blocks(saved, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARS", 64)
    for before in range(110, 130):
        lines = lines_with(saved("." * before + "rank 3 timeout" + "." * 99), ["rank 0 timeout"])
        assert any("rank 3 timeout" in line.text for line in lines)


def test_a_log_has_a_limit(saved, monkeypatch):
    monkeypatch.setattr(files, "MAX_LOG_BYTES", 10)
    with pytest.raises(epsim.InputError, match="larger than the limit"):
        read_benchmark([saved(ELASTIC)])

"""Evidence that is in the log is used, effects are not listed as causes, and the terminal is easy to read."""

import pytest

from epsim.report.diagnosis import print_diagnosis
from epsim.studies.diagnose.matched_lines import strip_prefixes_and_folders

TIMEOUT = "RuntimeError: DeepEP error: timeout (dispatch CPU)\n"
CAPTURE_ERROR = "RuntimeError: CUDA error: operation not permitted when stream is capturing\n"
JIT_FAILED = "NVCC compilation failed: \n"
NO_PEERMEM = "WARN: neither nv_peer_mem, or nvidia_peermem detected. Skipping transport.\n"
NO_TRANSPORT = (
    "/b/src/host/transport/transport.cpp:nvshmemi_transport_init:9: init failed for transport: IBGDA\n"
    "/b/src/host/init/init.cu:9: non-zero status: 3 building transport map failed\n"
)


def ids(diagnosis):
    return [cause.id for cause in diagnosis.causes]


@pytest.mark.parametrize(
    "template",
    [
        "[2026-01-01 10:00:00 DP{0} TP{0} EP{0}] Scheduler hit an exception: Traceback (most recent call last):\n",
        "[2026-01-01 10:00:00 TP{0} PID70] Traceback (most recent call last):\nKeyError: 1\n"
        "During handling of the above exception, another exception occurred:\nTraceback (most recent call last):\n",
        "(EngineCore_DP0 pid=7) (Worker_DP0_TP{0}_EP{0} pid=9) ERROR ",
        "(EngineCore_DP{0} pid=7) ERROR ",
    ],
    ids=["sglang", "chained", "vllm-worker", "vllm-engine"],
)
def test_a_servers_prefixes_give_the_ranks(diagnose_text, template):
    diagnosis = diagnose_text("".join(template.format(rank) + TIMEOUT for rank in range(8) if rank != 2))
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((0, 1, 3, 4, 5, 6, 7), (2,))


def test_an_engine_that_relays_its_workers_timeout_is_no_rank(diagnose_text):
    log = f"(Worker_DP1_TP1_EP5 pid=9) {TIMEOUT}(EngineCore_DP1 pid=7) {TIMEOUT}"
    assert diagnose_text(log).complaining_ranks == (5,)


def test_compiling_on_the_silent_rank_is_evidence(diagnose_text):
    log = "The server is fired up and ready to roll!\n[10:00:00 DP2 TP2 EP2] Try DeepGEMM JIT Compiling for <A>\n"
    cause = diagnose_text(log + "".join(f"[rank{rank}]: {TIMEOUT}" for rank in range(8) if rank != 2)).causes[0]
    assert cause.id == "deadline-passed"
    assert "the rank that was compiling is silent (run.log:2)" in cause.supported_by


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f"Exception: Capture cuda graph failed: {TIMEOUT}", "host-waits-during-capture"),
        (f'  File "/a/moe.py", line 1, in f\n    n = counts.item()\n{CAPTURE_ERROR}', "host-waits-during-capture"),
        (f'  File "/a/deep_ep/buffer.py", line 1, in __init__\n{CAPTURE_ERROR}', "first-call-during-capture"),
        (f"{JIT_FAILED}nvcc fatal : Unsupported gpu architecture 'sm_103a'", "toolkit-lacks-this-gpu"),
        (f"{JIT_FAILED}#error -- unsupported GNU version!", "jit-toolchain-unsuitable"),
        (f'{JIT_FAILED}k.cu(3): error: static assertion failed with "odd"', "jit-shape-refused"),
        ("RDMA buffer MR registration failed: Bad address", "uccl-no-gpudirect"),
        ("RDMA buffer MR registration failed: Cannot allocate memory", "uccl-buffer-too-large-to-register"),
        ("Init torch distributed begin.\na.cpp:1: non-zero status: 800 cuMemCreate failed", "imex-channel-missing"),
        (
            "CUDA out of memory. Tried to allocate 1 GiB. Process 4 has 30.00 GiB memory in use. Including "
            "non-PyTorch memory, this process has 48.00 GiB memory in use.",
            "gpu-shared-with-other-process",
        ),
    ],
    ids=range(10),
)
def test_what_the_log_shows_ends_a_tie(diagnose_text, log, cause):
    diagnosis = diagnose_text(log)
    assert (ids(diagnosis)[0], diagnosis.tied_causes) == (cause, ())


def test_evidence_from_elsewhere_in_the_log_does_not_count(diagnose_text):
    assert diagnose_text("    n = counts.item()" + "\n" * 20 + CAPTURE_ERROR).tied_causes
    assert "host-waits-during-capture" not in ids(diagnose_text(TIMEOUT))
    assert ids(diagnose_text("WARNING skipped: ImportError: libx.so: cannot open shared object file")) == []


def test_a_reason_cites_the_line_that_gives_it(diagnose_text):
    log = "DeepEP timeout check failed: rank = 0, thread = 5, value = 1024)\nDeepEP error: CPU recv timeout\n"
    reasons = {cause.id: cause.reason for cause in diagnose_text(log).ruled_out}
    assert reasons["rdma-not-delivered"].endswith("(run.log:2)")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (NO_PEERMEM + NO_TRANSPORT, "peermem-not-detected"),
        (f"{TIMEOUT}NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.", "cuda-hardware-error"),
        (
            "n:1:1 [0] NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system. "
            "Check the IMEX channel configuration",
            "mnnvl-without-imex",
        ),
    ],
    ids=["transport", "hardware", "same-cause"],
)
def test_a_clear_cause_stands_alone(diagnose_text, log, cause):
    assert ids(diagnose_text(log)) == [cause]


def test_an_error_of_a_rank_that_timed_out_leaves_the_timeout_to_explain(diagnose_text):
    log = f"[rank1]: {TIMEOUT}[rank1]: CUDA error: uncorrectable NVLink error detected\n"
    assert "peer-never-signalled" in ids(diagnose_text(log))


def test_a_rule_says_who_stopped_and_why(diagnose_text):
    diagnosis = diagnose_text("Failed: Assertion error /a/deep_ep.cpp:9 'layout.total_bytes <= num_rdma_bytes'")
    assert diagnosis.summary.startswith("DeepEP stopped, because it requires that the low-latency layout fits")
    assert diagnosis.causes[0].check == ""


def test_the_terminal_gives_the_check_of_every_tied_cause(diagnose_text, capsys):
    diagnosis = diagnose_text(TIMEOUT)
    print_diagnosis(diagnosis)
    printed = capsys.readouterr().out
    assert len(diagnosis.tied_causes) == printed.count("\n  check ") == 5
    assert len(printed.splitlines()) <= 24


def test_the_terminal_keeps_a_label_whole(diagnose_text, capsys):
    print_diagnosis(diagnose_text("ibgda.cpp:1: NULL value get_device_list failed"))
    assert "\n  meaning " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        ("(Worker_EP1 pid=9) ERROR 01-02 10:00:00 [core.py:8] KeyError: 1", "KeyError: 1"),
        ("[2026-01-01 10:00:00 DP0 TP0] at /b/src/init.cu:start:9: no", "at init.cu:start:9: no"),
        ("n1:7:9 [3] misc/shm.cc:8 cannot extend /dev/shm/a", "shm.cc:8 cannot extend /dev/shm/a"),
        ("/a/b.h:1:2: fatal error: infiniband/verbs.h: No", "b.h:1:2: fatal error: infiniband/verbs.h: No"),
    ],
    ids=range(4),
)
def test_a_quoted_line_loses_only_its_prefixes_and_source_folders(line, quoted):
    assert strip_prefixes_and_folders(line) == quoted

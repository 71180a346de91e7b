"""Judging the output of nccl-tests."""

import pytest

import epsim
from tests.inputs.readers.samples import nccl_tests_log

GIB = 2**30
NIC_BYTES_PER_US = 400e3 / 8


@pytest.mark.parametrize(
    ("collective", "bytes_per_nic"),
    # On two nodes, half of an all-to-all leaves each GPU's node. Eight rings each pass 15/16 of an eighth of the size.
    [("alltoall", GIB / 2), ("all_gather", GIB * 15 / 16 / 8), ("reduce_scatter", GIB * 15 / 16 / 8)],
)
def test_a_run_near_the_rate_of_its_links_is_healthy(diagnose_text, collective, bytes_per_nic):
    time_us = bytes_per_nic / NIC_BYTES_PER_US / 0.88
    diagnosis = diagnose_text(nccl_tests_log(collective, 16, {GIB: time_us}), topology="h100-ib")
    assert diagnosis.verdict == "healthy"
    assert diagnosis.figures[0].expected == pytest.approx(time_us, rel=0.15)
    assert diagnosis.figures[1].measured == pytest.approx(GIB * 15 / 16 / time_us / 1000, rel=0.001)


def test_the_hosts_and_gpus_of_the_header_are_simulated(diagnose_text):
    log = nccl_tests_log("alltoall", 2, {GIB: GIB / 2 / NIC_BYTES_PER_US / 0.88}, per_host=1, gpu="NVIDIA H200")
    diagnosis = diagnose_text(log, topology="h100-ib", nics_per_node=1)
    assert diagnosis.verdict == "healthy"
    assert "cluster.gpu = h200" in " ".join(diagnosis.notes)


def test_the_worst_of_several_runs_gives_the_verdict(diagnose_text):
    good, slow = (nccl_tests_log("all_gather", 4, {GIB: time_us}) for time_us in (2400, 30_000))
    diagnosis = diagnose_text(good + slow, topology="h100-ib")
    assert (diagnosis.verdict, diagnosis.causes[0].id) == ("slow", "no-peer-access")
    assert diagnosis.notes[0].startswith("run.log:1 is healthy")


@pytest.mark.parametrize(
    ("log", "verdict", "words"),
    [
        (nccl_tests_log("all_reduce", 4, {GIB: 4500}), "unknown", "is for a ring"),
        (nccl_tests_log("all_reduce", 4, {GIB: 20_000}), "slow", "all_reduce_perf on 4 ranks"),
        (nccl_tests_log("all_reduce", 64, {2**24: 50_000}, header=False), "unknown", "give --ep"),
        (nccl_tests_log("sendrecv", 4, {GIB: 4000}), "unknown", "no model of sendrecv_perf"),
        (nccl_tests_log("alltoall", 4, {2**16: 900}), "unknown", "mostly latency"),
        (nccl_tests_log("alltoall", 4, {GIB: 900}), "unknown", "faster than the range"),
        (nccl_tests_log("all_gather", 4, {GIB: 2400}).replace("     0", "   N/A"), "unknown", "put the command line"),
        (nccl_tests_log("alltoall", 4, {GIB: 2400}, per_host=3), "unknown", "different numbers of ranks"),
        (nccl_tests_log("alltoall", 4, {GIB: 2400}, wrong=7), "failed", "7 wrong values"),
        (nccl_tests_log("alltoall", 4, {GIB: 2400}, wrong=7, layout="old"), "failed", "out of bounds"),
        (nccl_tests_log("alltoall", 4, {GIB: 2400}).partition("#  size")[0], "unknown", "no result"),
        ("# nThread 1 nGpus 1 minBytes 8 maxBytes 8\n .. gpu0 pid 41: Test failure common.cu:9\n", "failed", ""),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_run_is_not_called_healthy_unless_that_is_known(diagnose_text, log, verdict, words):
    diagnosis = diagnose_text(log, topology="h100-ib")
    assert (diagnosis.verdict, words in diagnosis.summary) == (verdict, True)


def test_a_mistake_in_the_topology_is_an_error(diagnose_text):
    with pytest.raises(epsim.InputError, match="Did you mean 'h100-ib'"):
        diagnose_text(nccl_tests_log("alltoall", 4, {GIB: 2400}), topology="h100-ibb")

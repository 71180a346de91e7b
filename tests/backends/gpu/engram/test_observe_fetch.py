"""Tests which kernels a fetch compiles, and the result that it makes of the counters. Each test states the counters."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import epsim
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.engram import compile_fetch, fetch, observe_fetch
from epsim.backends.gpu.engram.plan_and_report import FetchPlan, FetchReport, StuckKernel
from epsim.backends.gpu.nic.settings_and_counters import SoftwareNicSettings
from epsim.backends.gpu.rank_messages import plan_path, report_path
from epsim.backends.gpu.toolchain import library_headers, vendor_wheels
from tests.helpers import job, scenario

# Each of two ranks posts 2000 gets on each of its two QPs.
KEYS = {"mode": "engram", "hidden": 128, "ep": 2, "tokens": 4000, "entries_per_token": 1, "routing": "balanced"}
KEYS |= {"nccl": "2.32.3", "options": {"num_qps": 1, "allow_hybrid_mode": False}}
STRANDED, UNRUNG, DONE = [[2000, 1536, 1536]], [[2000, 0, 0]], [[2000, 2000, 2000]]
STUCK = StuckKernel(rank=0, kernel="wait", idle_s=0.5)


class FakeRun:
    def __init__(self, machine):
        self.machine = machine

    def __call__(self, counters=((DONE, DONE),) * 2, *, installed=False, stuck=None, wrong=None, **keys):
        self.report = FetchReport(counters=counters, stuck=stuck, wrong=wrong, times_us=[30, 10, 20])
        return fetch(job(**KEYS | keys), self.machine, installed=installed)

    def launch(self, *_, folder, **__):
        self.plan = FetchPlan.model_validate_json(plan_path(folder).read_text())
        report_path(folder, 0, 0).write_text(self.report.model_dump_json())

    def build(self, name, _arch, _portable, _cuda_major, sources, flags):
        [self.source], self.flags = sources, flags
        return Path(name)


@pytest.fixture
def run(h100, tmp_path, monkeypatch):
    run = FakeRun(h100)
    (tmp_path / "deep_ep/include").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(observe_fetch, "launch", run.launch)
    monkeypatch.setattr(observe_fetch, "build_nic", lambda *_, **__: Path("nic.so"))
    monkeypatch.setattr(observe_fetch, "software_nic_settings", lambda _: SoftwareNicSettings(gbytes_s=1, latency_us=1))
    monkeypatch.setattr(compile_fetch, "build_cached", run.build)
    monkeypatch.setattr(library_headers, "find", lambda _: tmp_path / "deep_ep")
    monkeypatch.setattr(vendor_wheels, "find", lambda name, version: vendor_wheels.Wheel(name, version, 13, tmp_path))
    return run


def test_a_hang_is_worded_as_the_simulator_words_it(run):
    observed = run([[STRANDED, STRANDED]] * 2, stuck=STUCK)
    assert (observed.result.outcome, observed.result.evidence) == ("hang", "emulated")
    assert observed.result.findings[0] == epsim.run(scenario(**KEYS)).findings[0]
    assert observed.stranded.ravel().tolist() == [464] * 4


@pytest.mark.parametrize(
    "counters", [[[STRANDED, [[2000, 1536, 9]]]] * 2, [[DONE, DONE], [STRANDED, DONE]]], ids=["rung", "another_rank"]
)
def test_a_kernel_that_no_missing_doorbell_explains_is_a_timeout(run, counters):
    result = run(counters, stuck=STUCK).result
    assert (result.outcome, result.findings[0].id) == ("timeout", "gpu-wait-timeout")


def test_only_a_right_fetch_is_timed(run):
    assert run().result.phases["fetch"].time_us == 20
    result = run(wrong="Rank 1, fetch: request 3 is wrong, the first of 1.").result
    assert (result.outcome, result.phases["fetch"].time_us) == ("corrupt", None)


def test_only_racing_warps_on_a_rung_qp_have_a_tolerance(run):
    counters = [[STRANDED, UNRUNG]] * 2
    assert run(counters, stuck=STUCK).stranded_tolerance == 0
    assert run(counters, stuck=STUCK, installed=True).stranded_tolerance.ravel().tolist() == [31, 0, 31, 0]
    assert not run(installed=True, version="2.5.0").stranded_tolerance.any()


@pytest.mark.parametrize("orders_rdma_writes", [True, False])
def test_use_mcst_follows_the_real_attribute(run, orders_rdma_writes):
    run.machine = replace(run.machine, orders_rdma_writes=orders_rdma_writes)
    run()
    assert run.plan.use_mcst != orders_rdma_writes


@pytest.mark.parametrize(("version", "source"), [("2.1.0", "deepep_2_1.cu"), ("2.5.0", "deepep_2_5.cu")])
def test_the_source_of_each_version_gets_exactly_the_macros_that_it_uses(run, version, source):
    notes = run(installed=True, version=version).result.evidence_notes
    assert (run.source.name, notes[0].split("'")[0]) == (source, f"DeepEP {version}")
    defined = {flag[2:].split("=")[0] for flag in run.flags if flag.startswith("-D")}
    assert defined == set(re.findall(r"EPSIM_\w+", run.source.read_text()))


def test_patched_headers_are_compiled_again(run, tmp_path):
    run(installed=True)
    before = run.plan.kernel_library
    (tmp_path / "deep_ep/include/patch.cuh").write_text("// new")
    run(installed=True)
    assert run.plan.kernel_library != before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"installed": True, "features": {"ring_last_get": True}}, r"lack features\.ring_last_get.*--kernels epsim"),
        ({"installed": True, "features": {"ring_last_batch": True}}, r"lack features\.ring_last_batch.*the simulator"),
        ({"installed": True, "version": "2.5.0", "features": {"ring_last_batch": False}}, "have features"),
        ({"version": "2.5.0"}, "does not post in batches.*--kernels installed"),
        ({"env": {"NCCL_GIN_GDAKI_NIC_HANDLER": "17"}}, "no doorbell for"),
        ({"installed": True, "env": {"NCCL_GIN_GDAKI_NIC_HANDLER": "10"}}, "overwrite another"),
        ({"ep": 128}, "at most 64"),
        (
            {"ep": 64, "tokens": 8192, "options": {"num_qps": 129, "allow_hybrid_mode": False}},
            "QPs of 64 ranks are too large",
        ),
    ],
)
def test_what_the_kernels_cannot_follow_is_refused(run, keys, message):
    with pytest.raises(UnavailableError, match=message):
        run(**keys)

"""Tabulating and storing a GPU's micro-benchmarks, and scaling the simulator's constants by them."""

import pytest

from epsim._util import shipped_paths
from epsim.backends.gpu import microbenchmarks
from epsim.backends.sim.predict import predict
from epsim.formats.gpu_calibration import GpuCalibration
from epsim.formats.result import Phase
from tests.helpers import job

SHARED = {"mode": "normal", "ep": 8, "ranks_per_gpu": 8, "tokens": 1024}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path))


def slower_h100(factor):
    """Returns the shipped micro-benchmarks with every time multiplied by `factor`."""
    data = GpuCalibration.read(shipped_paths.MICROBENCHMARKS).model_dump()
    data["stream_us"] = {
        kind: [[factor * us for us in row] for row in rows] for kind, rows in data["stream_us"].items()
    }
    data["sum_us"] = {terms: factor * us for terms, us in data["sum_us"].items()}
    data["sharing"] = {ranks: {key: factor * us for key, us in each.items()} for ranks, each in data["sharing"].items()}
    return GpuCalibration.parse(data)


def test_a_calibration_is_tabulated_and_found_again(h100):
    """A launch takes 1 us per rank, a signal 2 us, and each SM moves 1,000 bytes per us."""

    def time_of(point, ep):
        moving_us = point.size_bytes / point.num_sms / 1000
        return Phase(time_us=ep, kernel_us=2.0 * point.count if point.kind == "ping_pong" else moving_us)

    sets = microbenchmarks.microbenchmark_sets(h100)
    timed = [{name: time_of(point, each.ep) for name, point in each.points.items()} for each in sets]
    assert microbenchmarks.load(h100) is None
    microbenchmarks.save_to_cache(microbenchmarks.tabulate(h100, timed), h100)
    found = microbenchmarks.load(h100)
    assert (found.sharing[4].launch_us, found.sharing[4].signal_us) == (4, 2)
    assert found.gbytes_s("copy") == pytest.approx({sms: 2 * sms for sms in (8, 16, 32, 64, 128)})


@pytest.mark.parametrize("factor", [1, 2])
def test_a_slower_gpu_gets_longer_times_and_a_note(h100, factor):
    microbenchmarks.save_to_cache(slower_h100(factor), h100)
    scaled = microbenchmarks.apply_to_job(job(**SHARED), h100)
    before, after = predict(job(**SHARED)), predict(scaled)
    for name, phase in after.phases.items():
        assert phase.kernel_us == pytest.approx(factor * before.phases[name].kernel_us, rel=0.02)
    assert "micro-benchmarks" in after.evidence_notes[-1]
    assert microbenchmarks.apply_to_job(scaled, h100) is scaled


def test_a_job_is_unchanged_without_a_calibration_for_its_gpu(h100):
    on_h100 = job(**SHARED)
    assert microbenchmarks.apply_to_job(on_h100, h100) is on_h100
    microbenchmarks.save_to_cache(slower_h100(2), h100)
    for other in (job(**SHARED, gpu="h200"), job(**SHARED, calibration=str(shipped_paths.CALIBRATION))):
        assert microbenchmarks.apply_to_job(other, h100) is other

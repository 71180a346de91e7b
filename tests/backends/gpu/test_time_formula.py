"""The time formula for epsim's own kernels, on a made-up GPU whose costs are round numbers."""

import pytest

from epsim.backends.gpu import microbenchmarks, time_formula
from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout, NormalLayout
from epsim.backends.gpu.rank_messages import Trial
from epsim.backends.gpu.time_formula_costs import GpuCosts
from epsim.formats.result import Phase

SM_BYTES_PER_US = 1000


def time_of(point, ep):
    """A launch takes 1 us per rank, and a signal 2 us. A copy takes 1 us, and then each SM moves 1,000 bytes per us."""
    if point.kind == "ping_pong":
        return Phase(kernel_us=2.0 * point.count)
    if point.kind == "sum":
        return Phase(kernel_us=point.size_bytes / SM_BYTES_PER_US)
    if not point.size_bytes:
        return Phase(time_us=ep + 3.0 * (point.kind == "rendezvous"))
    return Phase(kernel_us=1 + (point.size_bytes - 2**16 // ep) / point.num_sms / SM_BYTES_PER_US)


@pytest.fixture
def calibration(h100):
    benchmark_sets = microbenchmarks.microbenchmark_sets(h100)
    return microbenchmarks.tabulate(
        h100,
        [
            {name: time_of(point, benchmarks.ep) for name, point in benchmarks.points.items()}
            for benchmarks in benchmark_sets
        ],
    )


def swap(layout):
    """Two ranks send each other all their tokens."""
    return Trial(layout=layout, topk_idx=[[[1 - rank]] * layout.max_tokens for rank in range(2)])


def test_costs_lie_between_the_points_measured(calibration):
    costs = GpuCosts(calibration, num_ranks=3, working_set_bytes=2**31)
    assert (costs.launch_us, costs.rendezvous_us, costs.signal_us, costs.latency_us) == (3, 6, 2, 1)
    assert costs.sm_us(5000, 2000) == pytest.approx(2 + 3, rel=1e-3)  # Copies 2,000 bytes, and reads the rest.
    assert costs.memory_us(128_000, 128_000) == pytest.approx(1, rel=1e-3)
    assert [costs.sum_us(1000, terms) for terms in (1, 3, 8, 11)] == pytest.approx([1, 3, 8, 11])


def test_a_call_with_no_tokens_costs_its_rendezvous_and_latencies(calibration, h100):
    layout = LowLatencyLayout(ep=2, max_tokens=1, hidden=1024, experts=2, topk=1, use_fp8=False)
    phases = time_formula.predict(Trial(layout=layout, topk_idx=[[[-1]], [[-1]]]), h100, calibration)
    # 5 us to meet, and 7 accesses. One SM also reads the token's 2,048 bytes.
    assert phases["dispatch"].time_us == pytest.approx(5 + 7 + 2.048, rel=0.01)


def test_a_ring_goes_at_the_pace_of_its_slower_end(calibration, h100):
    sizes = {"ep": 2, "max_tokens": 1000, "hidden": 5000, "experts": 2, "topk": 1, "use_fp8": False}
    phases = time_formula.predict(
        swap(NormalLayout(**sizes, num_channels=1, chunk_tokens=10, num_stages=2)), h100, calibration
    )
    # A token takes 10 us to send and 20 us to sum, over two ranks. The first of 100 steps is sent before any is
    # summed, and each step costs a signal and two accesses.
    assert phases["combine"].time_us == pytest.approx(2 + 1000 * 20 + 10 * 10 + 101 * 4, rel=1e-3)


def test_a_calibration_is_found_again(calibration, h100, tmp_path, monkeypatch):
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path))
    assert microbenchmarks.load(h100) is None
    microbenchmarks.save_to_cache(calibration, h100)
    assert microbenchmarks.load(h100).stream_us == calibration.stream_us

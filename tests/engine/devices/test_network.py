"""Link sharing and rate limits.

Times are worked out by hand on `toy_world`: 1000 bytes/us, and 2 us from NIC to NIC.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsim.engine.world import COARSE, EXACT
from epsim.protocol import Compute, Flush, Limit, Put
from tests.engine.records import call_time_us
from tests.helpers import ints, play, toy_world


def test_a_late_flow_takes_half_of_the_link(world, qps):
    # The first flow is alone for 4 us, and both then send 6000 bytes at half rate until 16 us. The late flow sends
    # its last 4000 bytes alone until 20 us, and the round trip adds 4 us.
    first, late = [Put(qps, ints(2), 10_000), Flush(qps)], [Compute(4), Put(qps, ints(2), 10_000), Flush(qps)]
    assert call_time_us(play(world, first, late)) == 24


def test_a_limit_slows_a_put(world, qps):
    record = play(world, [Put(qps, ints(1), 1_000, limit=Limit("SMs", 0.1)), Flush(qps)])
    assert call_time_us(record) == 10 + 4
    assert record.phases["call"].bottleneck == "rank 0 SMs"


def test_a_limit_applies_only_to_its_own_put(world, qps):
    sender = [Put(qps, 1, 1_000, limit=Limit("SMs", 0.1)), Put(qps, 1, 5_000), Flush(qps)]
    assert call_time_us(play(world, sender)) == 10 + 5 + 4


@given(st.integers(0, 1000))
def test_coarse_steps_stay_near_exact_sharing(seed):
    def all_to_all(resolution):
        rng, world = np.random.default_rng(seed), toy_world(6, resolution=resolution)
        qps = world.queue_pairs()
        programs = [
            [Compute(rng.uniform(0, 30)), Put(qps, np.arange(6), rng.integers(1, 40_000, 6)), Flush(qps)]
            for _ in range(6)
        ]
        return play(world, *programs).phases["call"].time_us

    assert all_to_all(COARSE) == pytest.approx(all_to_all(EXACT), rel=0.03)

"""A wait that outlasts its deadline is a timeout."""

import pytest

from epsim.protocol import Compute, Deadline, Signal, Wait
from tests.helpers import ints, play


@pytest.mark.parametrize(("late_s", "outcome"), [(0.9, "ok"), (1.1, "timeout")])
def test_a_late_rank_makes_its_peer_miss_a_deadline(world, qps, flag, late_s, outcome):
    late = [Compute(late_s * 1e6), Signal(qps, ints(1), flag, 0)]
    assert play(world, late, [Wait(flag, deadline=Deadline(1, lambda *_: ""))]).outcome == outcome


def test_a_deadlines_signature_may_be_a_string(world, flag):
    record = play(world, [Wait(flag, deadline=Deadline(1, "timed out"))])
    assert (record.outcome, record.findings[0].signature) == ("timeout", "timed out")

"""Lost work requests are reported even if the run finishes."""

import pytest

from epsim.protocol import Put
from tests.helpers import play


@pytest.mark.parametrize(
    ("destinations", "outcome", "findings"),
    [((), "ok", ["warning doorbell-not-rung"]), ((1,), "corrupt", ["fatal doorbell-not-rung", "fatal wrong-tokens"])],
)
def test_a_request_without_a_doorbell_is_reported_although_nothing_waits(world, qps, destinations, outcome, findings):
    record = play(world, [Put(qps, 1, 8, ring=False)], destinations=destinations)
    assert (record.outcome, [f"{each.severity} {each.id}" for each in record.findings]) == (outcome, findings)
    assert record.findings[0].message.startswith("rank 0, QP 0 to rank 1: 1 request posted, doorbell rung up to 0")

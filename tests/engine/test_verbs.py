"""The arguments, labels and effects of single verbs.

Times are worked out by hand on `toy_world`: 1000 bytes/us, and 2 us from NIC to NIC.
"""

import pytest

from epsim.protocol import (
    Background,
    Barrier,
    Buffer,
    Compute,
    Consume,
    Copy,
    Flush,
    Get,
    Launch,
    Payload,
    Pipeline,
    Put,
    Read,
    Reset,
    RingDoorbell,
    RunPipeline,
    Signal,
    Wait,
)
from tests.engine.records import call_time_us
from tests.engine.toy_pipelines import rdma_stage
from tests.helpers import ints, play, toy_world


def test_lists_are_accepted_as_arrays(world, qps):
    counts = world.flags("counts", writers=[0, 0])
    sender = [Signal(qps, [1, 1], counts, [0, 1], add=[1, 2]), Compute(5), Signal(qps, [1], counts, [1])]
    assert call_time_us(play(world, sender, [Wait(counts, [0, 1], at_least=[1, 3], consume=True)])) == 5 + 2


@pytest.mark.parametrize(("num_sms", "outcome"), [(31, "ok"), (32, "hang")])
def test_a_waiting_kernel_keeps_its_sms(world, qps, num_sms, outcome):
    # The three kernels can take 1 + 100 + 31 SMs, which is all 132 of an H100.
    flag = world.flags("flag", writers=ints(0))
    waiter = Launch("waiter", [iter([Wait(flag)])], num_sms=100)
    helper = Launch("helper", [iter([Signal(qps, ints(0), flag, 0)])], num_sms=num_sms)
    assert play(world, [Launch("host", [iter([waiter]), iter([helper])], num_sms=1)]).outcome == outcome


def test_step_labels_are_the_released_ones(qps, flag):
    # Users' faults select steps by these labels.
    inbox = Buffer("inbox")
    pipeline = Pipeline("tokens", [rdma_stage(0, 1, chunk=1)], channels=1, cargo=Payload(inbox, [0]))
    expected = [
        (Put(qps, 1, 8), "put"),
        (Get(qps, 1, 8), "get"),
        (Signal(qps, 1, flag, 0), "signal ready"),
        (RingDoorbell(qps), "ring"),
        (Flush(qps), "flush"),
        (Wait(flag), "wait ready"),
        (Read(flag), "read ready"),
        (Reset(inbox), "reset inbox"),
        (Copy(0, 0, source=inbox), "copy"),
        (Consume(inbox), "copy"),
        (Compute(1), "compute"),
        (Barrier("entry", range(3)), "barrier entry"),
        (RunPipeline(pipeline), "stream tokens"),
        (Launch("kernel", []), "launch kernel"),
        (Background(iter([])), "background"),
    ]
    assert [verb.label for verb, _ in expected] == [text for _, text in expected]


@pytest.mark.parametrize("seed", [None, *range(10)])
@pytest.mark.parametrize("read_at_us", [2.9, 3, 500])
def test_consume_acts_as_an_empty_copy_from_its_buffer(seed, read_at_us):
    def run_reader(read):
        world, inbox = toy_world(2, schedule=seed), Buffer("inbox")
        sender = [Put(world.queue_pairs(), 1, 1_000, cargo=Payload(inbox, [0]))]
        record = play(world, sender, [Compute(read_at_us), read(inbox)], destinations=[1])
        return record.outcome, record.phases, [finding.id for finding in record.findings], world.env.now

    consumed = run_reader(Consume)
    assert consumed == run_reader(lambda inbox: Copy(0, 0, source=inbox))
    if seed is None:
        assert consumed[0] == ("ok" if read_at_us >= 1 + 2 else "corrupt")

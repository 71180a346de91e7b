"""Kernels on different streams share the GPU's SMs and HBM, and wait on events."""

import pytest

from epsim.protocol import Background, Compute, Copy, Event, Launch, Lock, Record, SyncRoles, WaitEvent
from tests.engine.records import call_time_us, causes
from tests.helpers import play, toy_world

COPY = Copy(1e9, 1e9)


def time_us(*steps):
    return play(toy_world(), steps).phases["call"].time_us


def on_another_stream(*steps):
    """Returns the verb that starts the steps, and the one that waits for them."""
    done = Event("done")
    return Background(iter([*steps, Record(done)])), WaitEvent(done)


@pytest.mark.parametrize("num_copies", [2, 8])
def test_the_roles_of_a_kernel_share_the_memory_rate(num_copies):
    kernel = Launch("kernel", [iter([COPY]) for _ in range(num_copies)])
    assert time_us(kernel) == pytest.approx(toy_world().launch_us + num_copies * time_us(COPY))


def test_two_streams_share_the_memory_rate_only_while_both_copy():
    # One copy runs alone for half its time. Its other half then takes twice as long, so it ends at 1.5.
    alone_us = time_us(COPY)
    start, _ = on_another_stream(Compute(alone_us / 2), COPY)
    assert time_us(start, COPY) == pytest.approx(1.5 * alone_us)


@pytest.mark.parametrize(("num_sms", "expected_us"), [(66, 100), (67, 200)])
def test_two_kernels_overlap_if_their_sms_fit_together(num_sms, expected_us):
    first, second = (Launch(name, [iter([Compute(100)])], num_sms=num_sms) for name in "ab")
    start, wait = on_another_stream(first)
    assert time_us(start, second, wait) == pytest.approx(toy_world().launch_us + expected_us)


@pytest.mark.parametrize(("second_stream", "expected_us"), [("a", 30), ("b", 20)])
def test_the_programs_of_one_stream_run_in_turn(world, second_stream, expected_us):
    done = Event("done")
    first, second = iter([Compute(10)]), iter([Compute(20), Record(done)])
    steps = [Background(first, stream="a"), Background(second, stream=second_stream), WaitEvent(done)]
    assert call_time_us(play(world, steps)) == expected_us


@pytest.mark.parametrize(
    ("roles", "cause"),
    [
        (([WaitEvent(Event("done"))], []), "event-never-recorded"),
        (([SyncRoles()], []), "role-never-arrived"),
        (([SyncRoles("a")], [SyncRoles("b")]), "role-never-arrived"),
        (([Lock("lock")], [Lock("lock")]), "lock-starved"),
    ],
)
def test_a_hang_within_a_rank_has_a_cause(roles, cause):
    assert causes(lambda world: [[Launch("kernel", [iter(steps) for steps in roles])]]) == {cause}

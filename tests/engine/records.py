"""Reads the `SimulationRecord` that `play` returns."""

import pytest

from tests.helpers import play, toy_world


def call_time_us(record):
    """Requires the run to be ok, and returns its time as a value that compares equal within rounding."""
    assert record.outcome == "ok", record.findings
    return pytest.approx(record.phases["call"].time_us)


def outcome_and_cause(record):
    """Returns the outcome, and the id and message of the first finding."""
    return record.outcome, record.findings[0].id, record.findings[0].message


def causes(build, *, num_ranks=2, schedules=(None, *range(10)), destinations=()):
    """Runs the programs that `build(world)` returns several times, and returns each run's cause, or "ok"."""
    found = set()
    for schedule in schedules:
        world = toy_world(num_ranks, schedule=schedule)
        record = play(world, *build(world), destinations=destinations)
        found.add("ok" if record.outcome == "ok" else record.findings[0].id)
    return found

"""Reads the `SimulationRecord` that `play` returns."""

import pytest


def call_time_us(record):
    """Requires the run to be ok, and returns its time as a value that compares equal within rounding."""
    assert record.outcome == "ok", record.findings
    return pytest.approx(record.phases["call"].time_us)


def outcome_and_cause(record):
    """Returns the outcome, and the id and message of the first finding."""
    return record.outcome, record.findings[0].id, record.findings[0].message

"""Bugs of real kernels are found within ten schedules, with their true cause, and their corrected twins pass."""

import re
from functools import partial
from pathlib import Path

import pytest

import epsim
from tests.engine import kernel_bugs
from tests.engine.kernel_bugs import BUGS


@pytest.mark.parametrize("first_seed", [0, 100, 200])
@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_found_within_ten_schedules_and_its_cause_is_named(name, first_seed):
    protocol, scenario, outcome, cause, phrases = BUGS[name]
    scenario = scenario.override({"schedule": first_seed})
    result = epsim.explore(scenario, schedules=10, protocol=partial(protocol, is_fixed=False))
    assert (result.outcome, result.findings[0].id) == (outcome, cause)
    assert [phrase for phrase in phrases if phrase not in result.findings[0].message] == []


@pytest.mark.parametrize("name", BUGS)
def test_the_corrected_twin_passes_in_every_order(name):
    protocol, scenario, *_ = BUGS[name]
    fixed = partial(protocol, is_fixed=True)
    assert epsim.explore(scenario, schedules=20, protocol=fixed).outcome == "ok"
    assert epsim.explore(scenario, exhaustive=True, protocol=fixed).covers_every_order


def test_a_race_report_gives_the_source_lines_of_both_accesses():
    protocol, scenario, *_ = BUGS["credit_before_read"]
    message = epsim.explore(scenario, protocol=partial(protocol, is_fixed=False)).findings[0].message
    source = Path(kernel_bugs.__file__).read_text().splitlines()
    read, write = (source[int(line) - 1] for line in re.findall(r"(?:read|write): .* at kernel_bugs.py:(\d+)", message))
    assert "Copy(" in read
    assert "Put(" in write

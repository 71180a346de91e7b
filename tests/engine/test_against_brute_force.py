"""The race checker and the exhaustive search agree with an enumeration of all orders, on random small programs.

`python -m benchmarks.race_checker` runs the same checks on many more programs.
"""

from collections import Counter
from random import Random

import pytest

import epsim
from epsim.backends.sim.predict import run_under
from epsim.engine.scheduling.exhaustive import ExhaustiveSearch
from epsim.inputs.resolve import resolve
from tests.engine.random_programs import Op, as_protocol, enumerate_orders, random_program, small_scenario

ROUTINGS = ("adaptive", "static")
JOBS = {routing: resolve(small_scenario(routing)) for routing in ROUTINGS}


def search(roles, routing):
    return epsim.explore(small_scenario(routing), protocol=as_protocol(roles), exhaustive=True)


def check_race_verdict(seed):
    """Returns the kind of the program."""
    roles, routing = random_program(seed), ROUTINGS[seed % 2]
    truth, result = enumerate_orders(roles, routing), search(roles, routing)
    if result.outcome == "corrupt" and "is overwritten before" in result.findings[0].message:
        return "lost write"  # That is a finding without a race, which the reference does not look for.
    possible = {outcome for outcome, can in (("corrupt", truth.has_race), ("hang", truth.can_hang)) if can}
    assert result.outcome in (possible or {"ok"}), (seed, roles)
    assert result.covers_every_order == (not possible), seed
    return result.outcome


def check_one_schedule_is_enough(seed):
    """Without branches, and with one queue that signals each word, every schedule has the same trace."""
    roles, routing = random_program(seed, with_branches=False), ROUTINGS[seed % 2]
    roles = [[op._replace(kind="signal", qp=0) if "signal" in op.kind else op for op in ops] for ops in roles]
    roles[2] = [op for op in roles[2] if op.kind in ("read", "write", "wait")]
    truth, record = enumerate_orders(roles, routing), run_under(JOBS[routing], as_protocol(roles), seed)
    if truth.can_hang or (record.findings and "is overwritten before" in record.findings[0].message):
        return "left out"
    assert record.outcome == ("corrupt" if truth.has_race else "ok"), (seed, roles)
    return record.outcome


def check_compute_changes_nothing(seed):
    roles, routing, random = random_program(seed), ROUTINGS[seed % 2], Random(seed)
    slower = [list(ops) for ops in roles]
    for ops in random.choices(slower, k=3):
        ops.insert(random.randint(0, len(ops)), Op("compute", other=random.choice([1, 5_000, 10**7])))
    assert (search(slower, routing).outcome == "ok") == (search(roles, routing).outcome == "ok"), (seed, slower)
    first, second = (run_under(JOBS[routing], as_protocol(each), seed) for each in (roles, slower))
    assert (first.outcome, first.findings) == (second.outcome, second.findings), (seed, slower)
    return first.outcome


def check_every_result_is_reached(seed):
    roles, routing, observations = random_program(seed, with_accesses=False), ROUTINGS[seed % 2], []
    if (truth := enumerate_orders(roles, routing)).can_hang:
        protocol = as_protocol(roles)
        assert any(run_under(JOBS[routing], protocol, s).outcome == "hang" for s in ExhaustiveSearch().schedulers()), (
            seed
        )
        return "hang"
    for scheduler in ExhaustiveSearch().schedulers():
        run_under(JOBS[routing], as_protocol(roles, observations), scheduler)
    assert {tuple(map(tuple, seen)) for seen in observations} == truth.observations, (seed, roles)
    return "one result" if len(truth.observations) == 1 else "several results"


CHECKS = {
    check_race_verdict: (100, {"ok", "corrupt"}),
    check_one_schedule_is_enough: (200, {"ok", "corrupt"}),
    check_compute_changes_nothing: (30, {"ok", "corrupt"}),
    check_every_result_is_reached: (20, {"several results"}),
}


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_random_programs(check):
    num_programs, expected_kinds = CHECKS[check]
    kinds = Counter(map(check, range(num_programs)))
    assert all(kinds[kind] >= num_programs / 10 for kind in expected_kinds), kinds

"""Tests exploring schedules, shrinking a failure, and the `epsim explore` command."""

import json
import re

import pytest

import epsim
from epsim._util import shipped_paths
from epsim.backends.expectations import unmet
from epsim.formats.scenario import Expect
from epsim.protocol import Call, Protocol, Put
from epsim.studies.explore import case_explorer
from epsim.studies.explore.duration import estimate_duration
from epsim.studies.explore.shrinking import shrink, without_schedules, write_replay_file
from tests.helpers import fatal, scenario
from tests.libraries.cases import SMALL_JOBS
from tests.libraries.small_jobs import TINY_MODEL


def many_posters_case(case):
    return epsim.load(shipped_paths.SCENARIOS / "doorbell/many_posters.toml").cases()[case]


def test_a_race_passes_in_program_order_and_its_seed_replays_it():
    in_program_order = many_posters_case("a_multiple_of_768").model_copy(update={"schedules": None})
    assert epsim.run(in_program_order).outcome == "ok"
    failure = epsim.explore(in_program_order)
    assert (failure.outcome, fatal(failure)) == ("hang", ["doorbell-not-rung"])
    assert epsim.run(in_program_order.override({"schedule": failure.seed})).findings == failure.findings


def test_a_failure_shrinks_in_ranks_tokens_and_faults_and_its_file_replays_it(tmp_path):
    faults = [{"kind": "delay_rank", "rank": 1, "time_us": 5}, {"kind": "kill_rank", "rank": 13}]
    large = scenario(ep=32, tokens=128, fault=faults)
    small, failure = shrink(large, epsim.explore(large))
    assert (small.workload.ep, small.workload.tokens, [fault.kind for fault in small.fault]) == (2, 1, ["kill_rank"])
    write_replay_file(small, path := tmp_path / "small.toml")
    assert epsim.run(epsim.load(path)) == failure


def test_a_race_shrinks_to_a_race():
    # With fewer tokens, the number of gets is not a multiple of 768, and program order hangs with the same finding.
    race = many_posters_case("a_multiple_of_768")
    small, failure = shrink(race, epsim.explore(race))
    assert failure.choices == small.choices
    assert [choice.option is None for choice in small.choices] == [False]
    assert epsim.run(without_schedules(small)).outcome == "ok"


def test_a_time_limit_is_unmet_under_a_schedule_because_the_run_is_not_timed():
    result = epsim.run(scenario(**TINY_MODEL, ep=2, tokens=4, schedule=1))
    (miss,) = unmet(Expect(max_time_us=100), result, lambda _: result)
    assert "a run under a schedule is not timed" in miss


def test_the_command_writes_a_replay_and_never_says_safe(epsim, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    status, out, _ = epsim("explore", "many_posters", "--case", "ring_on_the_last_sequence_number", "--json")
    report = json.loads(out)
    assert report["cases"][0]["seed"] == report["seed"]
    assert (status, report["outcome"], report["schedules"]) == (0, "hang", report["seed"] + 1)
    replayed = json.loads(epsim("run", report["replay"], "--json")[1])
    assert (replayed["outcome"], replayed["unmet"]) == ("hang", [])

    _, clean, _ = epsim("explore", "many_posters", "--case", "merged_fix", "--schedules", "12")
    assert "12 schedules were tried" in " ".join(clean.split())
    assert "safe" not in clean


def test_a_large_case_says_how_long_it_will_take_before_its_first_schedule(epsim, monkeypatch, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(case_explorer, "explore", interrupt)
    write_replay_file(scenario(mode="normal", ep=16, tokens=4096), path := tmp_path / "large.toml")
    assert re.search(r"about \d+ s of CPU time, so 200 may take \d+ minutes", epsim("explore", path)[2])
    assert "CPU time" not in epsim("explore", path, "--set", "workload.ep=2", "--set", "workload.tokens=16")[2]


def test_the_estimate_of_a_schedule_counts_steps_and_requests():
    def protocol(_, world):
        qps = world.queue_pairs()
        return Protocol([Call("call", lambda rank: iter([Put(qps, [1 - rank] * count, 8) for count in (16, 100)]))])

    # On each of two ranks, 16 puts take a step each and 100 take one together: 17 x 30 us, and 116 x 3 us.
    duration = estimate_duration(scenario(**TINY_MODEL, ep=2, tokens=4, schedules=7), protocol)
    assert duration == (pytest.approx(2 * 858e-6), 7)


@pytest.mark.parametrize("program", SMALL_JOBS)
def test_unchanged_programs_raise_no_false_alarm(program):
    result = epsim.run(scenario(**SMALL_JOBS[program], schedules=6))
    assert (result.outcome, result.schedules) == ("ok", 6)
    assert "possible-race" not in {each.id for each in epsim.run(scenario(**SMALL_JOBS[program], schedule=0)).findings}


QP_DEPTH_RULES = ["qp-depth-too-small"]
RING_BUFFER_RULES = [
    "nvl-chunk-exceeds-ring",
    "rdma-chunk-exceeds-half-ring",
    "combine-chunk-exceeds-ring-part",
    "combine-ring-part-too-small",
    "combine-rdma-chunk-too-small",
]
QP_DEPTH_SETTINGS = [
    {"mode": "low_latency", "ep": 2, "tokens": tokens, "padding_tokens": tokens, "calls": ["dispatch", "combine"] * 2}
    | {"env": {"NVSHMEM_QP_DEPTH": "128"}, "options": {"allow_nvlink_for_low_latency_mode": False}}
    for tokens in (62, 64, 126, 128, 200)
]


def ring_settings(ep, tokens, **chunks):
    options = {f"num_max_{key[:-5]}_chunked_{key[-4:]}_tokens": value for key, value in chunks.items()}
    if ep <= 8:  # No assertion refuses a ring that is too small for the intranode combine.
        options = {"dispatch": options}
    return {"mode": "normal", "ep": ep, "tokens": tokens, "options": {"num_sms": 4, **options}}


RING_BUFFER_SETTINGS = [
    *(ring_settings(2, 32, nvl_send=send, nvl_recv=8) for send in (1, 7, 8, 9)),
    *(ring_settings(16, 8, nvl_send=send, nvl_recv=26, rdma_send=12, rdma_recv=24) for send in (1, 14)),
    ring_settings(16, 8, nvl_send=1, nvl_recv=26, rdma_send=12, rdma_recv=12),
    ring_settings(16, 32, nvl_send=1, nvl_recv=2, rdma_send=11, rdma_recv=24),
]


@pytest.mark.parametrize(
    ("rule_ids", "settings"),
    [(QP_DEPTH_RULES, QP_DEPTH_SETTINGS), (RING_BUFFER_RULES, RING_BUFFER_SETTINGS)],
    ids=["depth", "credit"],
)
def test_with_its_assertions_off_deepep_fails_only_with_settings_that_they_refuse(rule_ids, settings):
    outcomes = set()
    for keys in settings:
        broken_rules = fatal(epsim.run(scenario(**TINY_MODEL | keys)))
        assert set(broken_rules) <= set(rule_ids)
        fails = epsim.run(scenario(**TINY_MODEL | keys, unchecked=rule_ids, schedules=4)).outcome != "ok"
        outcomes.add((bool(broken_rules), fails))
    # The assertions are conservative, so some settings that they refuse would have worked.
    assert outcomes == {(False, False), (True, False), (True, True)}

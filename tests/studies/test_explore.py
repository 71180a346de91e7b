import json

import pytest

import epsim
from epsim._util import shipped_paths
from epsim.backends.expectations import unmet
from epsim.formats.scenario import Expect
from epsim.studies.explore.shrinking import save, shrink, under
from tests.helpers import fatal, scenario
from tests.libraries.mutants import PROGRAMS, TINY


def races(case):
    return epsim.load(shipped_paths.SCENARIOS / "doorbell/many_posters.toml").cases()[case]


def test_a_race_hides_from_program_order_and_its_seed_replays_it():
    lucky = races("a_multiple_of_768").model_copy(update={"schedules": None})
    assert epsim.run(lucky).outcome == "ok"
    found = epsim.explore(lucky)
    assert (found.outcome, fatal(found)) == ("hang", ["doorbell-not-rung"])
    assert epsim.run(lucky.override({"schedule": found.seed})).findings == found.findings


def test_a_failure_shrinks_in_ranks_tokens_and_faults_and_its_file_replays_it(tmp_path):
    faults = [{"kind": "delay_rank", "rank": 1, "time_us": 5}, {"kind": "kill_rank", "rank": 13}]
    large = scenario(ep=32, tokens=128, fault=faults)
    small, failure = shrink(large, epsim.explore(large))
    assert (small.workload.ep, small.workload.tokens, [fault.kind for fault in small.fault]) == (2, 1, ["kill_rank"])
    save(small, path := tmp_path / "small.toml")
    assert epsim.run(epsim.load(path)) == failure


def test_a_race_shrinks_to_a_race():
    # With fewer tokens the gets are no multiple of 768, and program order hangs with the same finding.
    race = races("a_multiple_of_768")
    small, failure = shrink(race, epsim.explore(race))
    assert small.schedule == failure.seed is not None
    assert epsim.run(under(small, None)).outcome == "ok"


def test_a_time_is_not_expected_of_a_schedule():
    result = epsim.run(scenario(**TINY, ep=2, tokens=4, schedule=1))
    (miss,) = unmet(Expect(max_time_us=100), result, lambda _: result)
    assert "a run under a schedule is not timed" in miss


def test_the_command_writes_a_replay_and_never_says_safe(epsim, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    status, found, _ = epsim("explore", "many_posters", "--case", "ring_on_the_last_sequence_number", "--json")
    report = json.loads(found)
    assert report["cases"][0]["seed"] == report["seed"]
    assert (status, report["outcome"], report["schedules"]) == (0, "hang", report["seed"] + 1)
    replayed = json.loads(epsim("run", report["replay"], "--json")[1])
    assert (replayed["outcome"], replayed["unmet"]) == ("hang", [])

    _, clean, _ = epsim("explore", "many_posters", "--case", "merged_fix", "--schedules", "12")
    assert "12 schedules were tried" in " ".join(clean.split())
    assert "safe" not in clean


@pytest.mark.parametrize("program", PROGRAMS)
def test_unchanged_programs_raise_no_false_alarm(program):
    result = epsim.run(scenario(**PROGRAMS[program], schedules=6))
    assert (result.outcome, result.schedules) == ("ok", 6)


QUEUE_CHECKS = ["qp-depth-too-small"]
CREDIT_CHECKS = [
    "nvl-chunk-exceeds-ring",
    "rdma-chunk-exceeds-half-ring",
    "combine-chunk-exceeds-ring-part",
    "combine-ring-part-too-small",
    "combine-rdma-chunk-too-small",
]
DEPTHS = [
    {"mode": "low_latency", "ep": 2, "tokens": tokens, "padding_tokens": tokens, "calls": ["dispatch", "combine"] * 2}
    | {"env": {"NVSHMEM_QP_DEPTH": "128"}, "options": {"allow_nvlink_for_low_latency_mode": False}}
    for tokens in (62, 64, 126, 128, 200)
]


def ring(ep, tokens, **chunks):
    options = {f"num_max_{key[:-5]}_chunked_{key[-4:]}_tokens": value for key, value in chunks.items()}
    return {"mode": "normal", "ep": ep, "tokens": tokens, "options": {"num_sms": 4, **options}}


RINGS = [
    *(ring(2, 32, nvl_send=send, nvl_recv=8) for send in (1, 7, 8, 9)),
    *(ring(16, 8, nvl_send=send, nvl_recv=26, rdma_send=12, rdma_recv=24) for send in (1, 14)),
    ring(16, 8, nvl_send=1, nvl_recv=26, rdma_send=12, rdma_recv=12),
    ring(16, 32, nvl_send=1, nvl_recv=2, rdma_send=11, rdma_recv=24),
]


@pytest.mark.parametrize(
    ("checks", "settings"), [(QUEUE_CHECKS, DEPTHS), (CREDIT_CHECKS, RINGS)], ids=["depth", "credit"]
)
def test_with_its_assertions_off_deepep_fails_only_where_they_would_refuse(checks, settings):
    outcomes = set()
    for keys in settings:
        refused = fatal(epsim.run(scenario(**TINY | keys)))
        assert set(refused) <= set(checks)
        fails = epsim.run(scenario(**TINY | keys, unchecked=checks, schedules=4)).outcome != "ok"
        outcomes.add((bool(refused), fails))
    # They are cautious, so some that they refuse would have worked.
    assert outcomes == {(False, False), (True, False), (True, True)}

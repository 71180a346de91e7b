"""Tests how scenarios are read, overridden and validated."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import epsim
from epsim.formats.scenario import Cluster, Stack, Workload
from tests.helpers import run

SCENARIO_TOML = """format = 1
title = "Zwei Knoten in München"
[cluster]
topology = "h100-ib"
[workload]
model = "deepseek-v3"
mode = "low_latency"
ep = 2
[[case]]
name = "plain"
[[case]]
name = "small"
workload.tokens = 4
stack.env.NVSHMEM_QP_DEPTH = 2048
"""


def write_and_load(tmp_path, content):
    (path := tmp_path / "scenario.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return epsim.load(path)


def test_a_case_overrides_only_the_keys_that_it_gives(tmp_path):
    small = write_and_load(tmp_path, SCENARIO_TOML).cases()["small"]
    assert (small.workload.tokens, small.workload.ep, small.stack.env) == (4, 2, {"NVSHMEM_QP_DEPTH": "2048"})


def test_an_override_applies_to_every_case(tmp_path):
    cases = write_and_load(tmp_path, SCENARIO_TOML).override({"workload.tokens": 8}).cases()
    assert [case.workload.tokens for case in cases.values()] == [8, 8]


@pytest.mark.parametrize(
    "content",
    [
        *(SCENARIO_TOML.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        SCENARIO_TOML.replace("\n", "\r\n"),
        SCENARIO_TOML.replace("low_latency", "Low-Latency"),
        json.dumps(tomllib.loads(SCENARIO_TOML)),
    ],
    ids=range(7),
)
def test_encoding_line_endings_spelling_and_json_do_not_change_the_scenario(tmp_path, content):
    assert write_and_load(tmp_path, content) == write_and_load(tmp_path, SCENARIO_TOML)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "binary"),
        (SCENARIO_TOML.replace("ep = 2", "ep = "), "line 8"),
        (SCENARIO_TOML.replace("ep = 2", "tokns = 2"), "workload: unknown key 'tokns'. Did you mean 'tokens'?"),
        (SCENARIO_TOML.replace("format = 1", "format = 2\nfaults = []"), "later release"),
        (SCENARIO_TOML.replace("tokens = 4", "tokens = -4"), "case 'small': workload.tokens = -4"),
        (SCENARIO_TOML.replace("small", "plain"), "'plain' is taken"),
        (SCENARIO_TOML + "stack.nvshmem = 3.10", 'write "3.1" or "3.10"'),
        (SCENARIO_TOML + 'expect.slower_than.case = "plane"', "Did you mean 'plain'?"),
        ('{"workload": {"ep": 2, "ep": 4}}', "'ep' is given twice"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_name_and_the_cause(tmp_path, content, message):
    with pytest.raises(epsim.InputError, match=r"scenario\.toml: ") as raised:
        write_and_load(tmp_path, content)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"topology": "h100-ibb"}, "Did you mean 'h100-ib'?"),
        ({"model": "deepsek-v3"}, "Did you mean 'deepseek-v3'?"),
        ({"library": "deep-ep-v1"}, "Did you mean 'deepep-v1'?"),
        ({"options": {"allow_mnvl": True}}, "Did you mean 'allow_mnnvl'?"),
        ({"features": {"ring_last_get": True}}, "stack.features: unknown key"),
        ({"nodes": 1, "ep": 16}, "only 8 GPUs"),
        ({"experts": 4}, "only 4 experts"),
        ({"nic_gbit": float("inf")}, "finite"),
        ({"ep": True}, "expected a number"),
        ({"ep": 4096, "tokens": 131072}, "ep x tokens x topk is 4294967296, and the limit is 134217728"),
        ({"mode": "engram", "ep": 16, "entries_per_token": 2**15}, "ep x tokens x entries_per_token is 268435456"),
        ({"calls": ["dispatch"] * 1001}, "there are 1001 calls, and the limit is 1000"),
        ({"calls": []}, "the list is empty"),
        ({"groups": 7}, "must divide"),
        ({"env": {"NVSHMEM_QP_DEPTH": "deep"}}, "whole number"),
        ({"mode": "engram", "library": "deepep-v1"}, "deepep-v1 has only"),
    ],
)
def test_an_invalid_setting_is_rejected_with_the_cause(keys, message):
    with pytest.raises(epsim.InputError) as raised:
        run(**keys)
    assert message in str(raised.value)


@given(
    st.sampled_from([key for table in (Cluster, Stack, Workload) for key in table.model_fields]),
    st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=5) | st.just([]) | st.just({"a": 1}),
)
def test_any_value_gives_a_result_or_an_input_error(key, value):
    try:
        result = run(**{"ep": 2, "tokens": 4} | {key: value})
    except epsim.InputError as error:
        assert len(str(error)) > 10  # noqa: PT017
    else:
        assert (result.outcome == "ok") == all(finding.severity != "fatal" for finding in result.findings)


def test_a_scenario_names_other_files_relative_to_its_folder(tmp_path):
    (tmp_path / "ours.toml").write_text('base = "h100-ib"\ngpu = "h20"')
    case = write_and_load(tmp_path, SCENARIO_TOML.replace('"h100-ib"', '"ours.toml"')).cases()["plain"]
    assert epsim.run(case).phases == run(gpu="h20", ep=2).phases


def test_a_scenarios_result_round_trips_through_json():
    result = run(ep=2)
    assert epsim.Result.model_validate_json(result.model_dump_json()) == result

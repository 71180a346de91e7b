"""Every library's rules: their boundaries, their order, their names and the lines that they print."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epsim
from epsim import libraries
from epsim.inputs.load_topology import list_topology_presets
from epsim.libraries.rule import check_all
from tests.helpers import fatal, job, run
from tests.libraries.cases import BOUNDARIES


def build_job(name, keys):
    """Returns the job with these keys, each of which is put in the scenario table that it belongs to."""
    library, keys = libraries.find(name), {key: value for key, value in keys.items() if value is not None}
    tables = {"options": library.options.model_fields, "features": library.features.model_fields}
    tables["env"] = [key for key in keys if key.isupper()]
    nested = {table: {key: keys.pop(key) for key in names if key in keys} for table, names in tables.items()}
    return job(library=name, **nested, **keys)


@pytest.mark.parametrize(
    ("library", "stage", "finding", "holds", "breaks"), BOUNDARIES, ids=[f"{row[0]}:{row[2]}" for row in BOUNDARIES]
)
def test_a_rule_holds_on_one_side_and_breaks_on_the_other(library, stage, finding, holds, breaks):
    # A library may make one check in several places, each with its own line, so rules can share an id.
    rules = [rule for rule in libraries.find(library).rules if (rule.stage, rule.id) == (stage, finding)]
    assert check_all(rules, build_job(library, holds)) == []
    assert [found.id for found in check_all(rules, build_job(library, breaks))] == [finding]


@pytest.mark.parametrize("library", libraries.names())
def test_every_rule_has_a_boundary_a_condition_a_fix_and_a_source(library):
    rules = libraries.find(library).rules
    assert {(rule.stage, rule.id) for rule in rules} == {row[1:3] for row in BOUNDARIES if row[0] == library}
    jobs = [(row[1:3], build_job(library, row[4])) for row in BOUNDARIES if row[0] == library]
    for rule in rules:
        assert any(rule.check(breaks) for key, breaks in jobs if key == (rule.stage, rule.id)), rule.must_hold
    assert [rule.id for rule in rules if not (rule.must_hold and rule.fix and rule.source)] == []


@pytest.mark.parametrize("library", libraries.names())
def test_every_rule_function_is_named_for_what_it_checks(library):
    names = [(rule.id, rule.find_problem.__name__) for rule in libraries.find(library).rules]
    assert [(rule_id, name) for rule_id, name in names if not re.fullmatch(r"check(_[a-z0-9]+){2,}", name)] == []


@pytest.mark.parametrize("library", [*map(libraries.find, libraries.names())], ids=libraries.names())
def test_the_rules_that_limit_the_default_ep_and_mode_exist(library):
    assert {*library.ep_limit_rule_ids, *library.mode_limit_rule_ids, *library.unmodelled_rule_ids} <= {
        rule.id for rule in library.rules
    }


def test_every_variable_that_is_read_is_declared():
    sources = (path.read_text() for path in Path(libraries.__file__).parent.rglob("*.py"))
    read = {name for text in sources for name in re.findall(r'(?:switch|number|env\.get)\("(\w+)"', text)}
    assert read <= {name for library in libraries.names() for name in libraries.find(library).env_variables}


def test_nccl_without_rdma_runs_over_tcp_and_says_what_it_assumes():
    result = run(library="nccl", topology="h100-no-nic", ep=16, unchecked=["tcp-not-modelled"])
    assert (result.outcome, [finding.id for finding in result.findings]) == ("ok", ["tcp-fallback"])
    assert "one Ethernet port per node, of 25 Gb/s" in result.findings[0].message


def test_findings_come_in_the_order_in_which_the_library_checks():
    result = run(mode="normal", ep=12, topk=33, options={"num_sms": 21})
    assert fatal(result)[:3] == ["odd-sm-count", "no-default-config", "ranks-not-multiple-of-8"]
    assert fatal(result).index("experts-not-divisible") < fatal(result).index("topk-too-large")


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("1.2.1", "RuntimeError: Failed: Assertion error <file>:<line> 'not (zero_copy and use_logfmt)'"),
        ("2.1.0", "RuntimeError: Assertion exception (<file>:<line>): not(zero_copy and use_logfmt)"),
    ],
)
def test_each_version_prints_its_own_line(version, line):
    assert run(ep=8, version=version, options={"zero_copy": True, "use_logfmt": True}).findings[0].signature == line


def test_a_chunk_of_no_tokens_is_bad_input():
    with pytest.raises(epsim.InputError, match="NUM_OF_TOKENS_PER_CHUNK_DISPATCH_API = '0'"):
        run(library="hybrid-ep", ep=8, env={"NUM_OF_TOKENS_PER_CHUNK_DISPATCH_API": "0"})


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(libraries.names()),
    keys=st.fixed_dictionaries(
        {
            "topology": st.sampled_from(list(list_topology_presets())),
            "mode": st.sampled_from(["normal", "low_latency"]),
            "ep": st.sampled_from([1, 2, 3, 8, 12, 16]),
            "experts": st.sampled_from([4, 7, 48, 4096]),
            "hidden": st.sampled_from([1, 100, 7168, 2**20]),
            "topk": st.integers(1, 4),
            "ranks_per_gpu": st.sampled_from([1, 200]),
            "nics_per_node": st.sampled_from([0, 1, None]),
        }
    ),
    num_sms=st.sampled_from([None, 1, 3, 1000]),
)
def test_any_job_gets_a_size_and_uneven_experts_are_always_refused(name, keys, num_sms):
    library = libraries.find(name)
    resolved = build_job(name, keys | {"num_sms": num_sms if "num_sms" in library.options.model_fields else None})
    assert library.buffer_bytes(resolved) >= 0
    found = [finding.id for finding in check_all(library.rules, resolved)]
    assert ("experts-not-divisible" in found) == bool(keys["experts"] % keys["ep"])

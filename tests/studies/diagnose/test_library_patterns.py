"""The libraries' declarations for `diagnose` are consistent, and a new library needs only its own."""

from dataclasses import replace

import pytest

import epsim
from epsim import libraries
from epsim.libraries import nccl
from epsim.libraries.benchmark_format import (
    FLOAT,
    INT,
    BenchmarkFormat,
    BenchmarkScript,
    InferredScenario,
    ParsedResult,
)
from epsim.libraries.log_patterns import LinePattern, LogPatterns, ParsedTimeout, TimeoutFormat
from epsim.studies.diagnose.library_patterns import LibraryPatterns
from epsim.studies.diagnose.rule_matching import RuleMatcher
from tests.helpers import job, run


@pytest.fixture(scope="module")
def rule_matcher():
    return RuleMatcher(None, LibraryPatterns().failed_check)


@pytest.mark.parametrize("library", libraries.names())
@pytest.mark.parametrize("version", [0, -1], ids=["oldest", "newest"])
def test_the_line_that_a_rule_prints_matches_that_rule(rule_matcher, library, version):
    printed_by = job(ep=8, library=library, version=libraries.find(library).versions[version])
    for rule in libraries.find(library).rules:
        if rule.text and rule.severity == "fatal":
            line = rule.printer(printed_by, rule.text).replace("<file>:<line>", "/src/deep_ep.cpp:12")
            assert rule in [match.rule for match in rule_matcher.find_rules(f"[rank3]: {line}")], line


@pytest.mark.parametrize("name", libraries.names())
def test_every_survivable_rule_is_a_rule_of_its_library(name):
    library = libraries.find(name)
    assert {rule.rule_id for rule in library.log_patterns.survivable_rules} <= {rule.id for rule in library.rules}


@pytest.mark.parametrize(
    ("line", "is_v1"),
    [
        ("DeepEP combine forwarder (RDMA check) timeout, channel: 0, RDMA: 1, nvl: 2, dst RDMA: 0", True),
        ("DeepEP RDMA sender coordinator timeout, channel: 0, IB: 1, nvl 2, dst IB: 0", True),
        ("(anyscale-worker) RuntimeError: DeepEP error: timeout (dispatch CPU)", True),
        ("DeepEP combine (scale-out wait all) timeout, scale-out: 1/2, scale-up: 3/8, channel: 0", False),
        ("DeepEP hybrid dispatch (forwarding) timeout, scale-out: 1, scale-up: 3, channel: 0", False),
    ],
    ids=range(5),
)
def test_a_timeout_has_one_format_and_gets_the_causes_of_that_library(diagnose_text, line, is_v1):
    assert sum(bool(start.regex.search(line)) for start in LibraryPatterns().timeouts.values()) == 1
    assert ("qp-miswired" in [cause.id for cause in diagnose_text(line).causes]) == is_v1


NEW_ERRORS = """
error = [{ id = "no-provider", texts = ["a2a: no provider"], meaning = "none", check = "Look.", fix = "Add one." }]
cause = [{ id = "proxy-stalled", message = "the proxy stalled", check = "Look.", fix = "Pin it." }]
"""


@pytest.fixture
def new_declarations(monkeypatch, tmp_path):
    """Gives the NCCL baseline made-up log patterns and a made-up benchmark, as a new library's folder would."""

    def parse_timeout(message):
        waiting_rank, awaited_rank = (int(word) for word in message.split() if word.isdecimal())
        return ParsedTimeout(waiting_rank=waiting_rank, awaited_rank=awaited_rank, crosses_nodes=True)

    timeout = TimeoutFormat(
        start=LinePattern(r"a2a: rank \d+ gave up", keywords=("gave up",)),
        parse=parse_timeout,
        causes=["proxy-stalled"],
    )
    (tmp_path / "known_errors").mkdir()
    (tmp_path / "known_errors/errors.toml").write_text(NEW_ERRORS)
    monkeypatch.setattr(libraries, "__path__", [*libraries.__path__, str(tmp_path)])
    defaults = {"workload.hidden": 7168, "workload.experts": 256, "workload.topk": 8}
    script = BenchmarkScript("a2a", "low_latency", lambda output, known: InferredScenario(defaults=defaults))

    def parse_result(rank, time_us):
        return [ParsedResult(script, "dispatch", rank, {"time_us": time_us})]

    benchmarks = BenchmarkFormat(
        keywords=("a2a",),
        results={rf"a2a {INT}: dispatch {FLOAT} us": parse_result},
        result_start=r"a2a \d+:",
        settings=("a2a ranks=<ep> batch=<tokens>",),
    )
    log_patterns = LogPatterns(timeouts=[timeout])
    monkeypatch.setattr(nccl, "LIBRARY", replace(nccl.LIBRARY, log_patterns=log_patterns, benchmarks=benchmarks))


def test_a_new_librarys_failures_are_diagnosed(new_declarations, diagnose_text):
    assert [cause.id for cause in diagnose_text("a2a: no provider\n").causes] == ["no-provider"]
    diagnosis = diagnose_text("a2a: rank 3 gave up on 9\n")
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((3,), (9,))
    assert [cause.id for cause in diagnosis.causes] == [
        "peer-never-signalled",
        "deadline-passed",
        "proxy-stalled",
        "collective-mismatch",
    ]


def test_a_new_librarys_benchmark_is_diagnosed(new_declarations, diagnose_text):
    time_us = run(library="nccl", ep=8, tokens=64, routing="uniform").phases["dispatch"].time_us
    log = f"a2a ranks=8 batch=64\na2a 0: dispatch {time_us:.1f} us\n"
    diagnosis = diagnose_text(log)
    assert (diagnosis.verdict, diagnosis.assumed["workload.hidden"]) == ("healthy", 7168)
    assert diagnosis.figures[0].expected == pytest.approx(time_us, rel=0.1)
    with pytest.raises(epsim.InputError, match=r"run\.log:2: a result is cut short"):
        diagnose_text(log[:-4])

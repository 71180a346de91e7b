"""Facts from other lines and from the scenario raise, lower and rule out the causes of a failure."""

import pytest

from epsim.formats.scenario import Scenario
from epsim.studies.diagnose import diagnose
from epsim.studies.diagnose.run_facts import RunFacts

V1_TIMEOUT = "[rank3]: RuntimeError: DeepEP error: timeout (dispatch CPU)\n"
V2_TIMEOUT = "DeepEP Gin barrier timeout, tag: 4, scaleout: 1, scaleup: 2/8, signal: 3, target: 4\n"
BAD_ACCESS = "[rank3]: RuntimeError: CUDA error: an illegal memory access was encountered\n"
IBGDA_FAILED = "transport.cpp:nvshmemi_transport_init:282: init failed for transport: IBGDA\n"
HEALTHY_SERVER = """\
[2026-03-01 10:00:00] server_args=ServerArgs(model_path='m', dist_timeout=None, watchdog_timeout=300, log_level='error')
[2026-03-01 10:00:01 DP0 TP0 EP0] Init torch distributed begin.
[W301 10:00:01.1 socket.cpp:755] [c10d] The client socket cannot be initialized (errno: 97)
n0:71:71 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so. Using internal network plugin.
n0:71:71 [0] NCCL INFO Failed to open libibverbs.so[.1]
/opt/lib/torch/cuda/__init__.py:63: FutureWarning: The pynvml package is deprecated.
[Gloo] Rank 0 is connected to 15 peer ranks. Expected number of connected peer ranks is : 15
NVSHMEM v3.4.5
WARN: device mlx5_bond_0 cannot allocate buffer on the specified memory type. Skipping...
[2026-03-01 10:02:00 DP0 TP0 EP0] Entering DeepGEMM JIT Pre-Compile session.
Capturing batches (bs=128 avail_mem=12.31 GB): 100%|##########| 20/20 [00:41<00:00]
(EngineCore_DP0 pid=9) INFO 03-01 10:03:00 [logger.py:40] Received request: 'why does malloc failed mean out of memory?'
(APIServer pid=1) INFO: 10.0.0.7:5122 - "POST /v1/completions HTTP/1.1" 400 Bad Request
chmod: /cache: operation not permitted
WARNING: destroy() was not called before DeepEP buffer destruction, which can leak resources.
"""


@pytest.fixture
def diagnose_run(tmp_path):
    def diagnose_with(text, settings=None):
        (log := tmp_path / "run.log").write_text(text)
        return diagnose([log], Scenario().override(settings or {}))

    return diagnose_with


def ids(causes):
    return [cause.id for cause in causes]


def reasons(diagnosis):
    return {cause.id: cause.reason for cause in diagnosis.ruled_out}


def test_one_bare_timeout_has_no_likeliest_cause(diagnose_run):
    summary = diagnose_run(V1_TIMEOUT).summary
    assert "cannot tell" in summary
    assert "likeliest" not in summary


@pytest.mark.parametrize("is_in_log", [True, False], ids=["log", "scenario"])
def test_a_version_raises_or_rules_out_a_cause(diagnose_run, is_in_log):
    new, old = (
        diagnose_run(f"NVSHMEM v{version}\n{V1_TIMEOUT}")
        if is_in_log
        else diagnose_run(V1_TIMEOUT, {"stack.nvshmem": version})
        for version in ("3.10.0", "3.4.5")
    )
    assert new.causes[0].id == "qp-miswired"
    assert new.causes[0].supported_by[0].startswith("NVSHMEM's version is 3.10.0")
    assert "qp-miswired" not in ids(old.causes)
    assert reasons(old)["qp-miswired"].startswith("NVSHMEM's version is 3.4.5")


def test_sources_that_disagree_rule_nothing_out(diagnose_run):
    diagnosis = diagnose_run("NVSHMEM v3.7.2\n" + V1_TIMEOUT, {"stack.nvshmem": "3.4.5"})
    assert "qp-miswired" in ids(diagnosis.causes)
    assert any("3.7.2" in note and "3.4.5" in note for note in diagnosis.notes)


def test_a_default_is_no_evidence(diagnose_run):
    # The simulation uses NVSHMEM 3.4.5, which the user did not state.
    settings = {"cluster.topology": "h100-ib", "workload.model": "deepseek-v3", "workload.ep": 16, "workload.tokens": 4}
    assert "qp-miswired" in ids(diagnose_run(V1_TIMEOUT, settings).causes)


def test_a_topology_rules_out_a_cause(diagnose_run):
    text = "DeepEP timeout check failed: rank = 1, thread = 6, value = 1024)\n"
    assert "peer-atomic-lost" in ids(diagnose_run(text, {"cluster.topology": "l20-pcie"}).causes)
    ruled_out = reasons(diagnose_run(text, {"cluster.topology": "h100-ib", "workload.ep": 8}))
    assert ruled_out.keys() >= {"peer-atomic-lost", "rdma-not-delivered"}


@pytest.mark.parametrize(
    ("topology", "is_evidence"),
    [
        ({"gpu": "h100", "network": "roce"}, True),
        ({"gpu": "h100", "network": "roce", "assumed": ["network: roce, since no listing gives it"]}, False),
    ],
    ids=["stated", "assumed"],
)
def test_a_probed_topology_counts_for_what_it_does_not_assume(diagnose_run, topology, is_evidence):
    diagnosis = diagnose_run(V1_TIMEOUT, {"cluster.topology": topology})
    assert (diagnosis.causes[0].id == "rdma-not-delivered") == is_evidence
    # Many runs on RoCE time out for other reasons.
    assert {"rdma-not-delivered", "peer-never-signalled"} <= set(diagnosis.tied_causes)


def test_a_library_that_runs_on_nccl_gets_no_advice_about_nvshmem(diagnose_run):
    diagnosis = diagnose_run("NVSHMEM v3.7.2\n" + IBGDA_FAILED + V2_TIMEOUT)
    assert [cause.id for cause in diagnosis.causes if "NVSHMEM" in cause.message + cause.check + cause.fix] == []
    assert "ibgda-not-started" in ids(diagnosis.warnings)


def test_a_bad_access_counts_only_after_the_same_ranks_timeout(diagnose_run):
    assert ids(diagnose_run(V1_TIMEOUT + BAD_ACCESS).causes)[0] == "qp-miswired"
    for text in (BAD_ACCESS + V1_TIMEOUT, V1_TIMEOUT + BAD_ACCESS.replace("rank3", "rank9")):
        assert ids(diagnose_run(text).causes)[0] == "peer-never-signalled"


def test_a_warning_at_the_start_does_not_explain_a_much_later_timeout(diagnose_run):
    assert ids(diagnose_run(IBGDA_FAILED + V1_TIMEOUT).causes)[0] == "ibgda-not-started"
    assert "ibgda-not-started" in ids(diagnose_run(IBGDA_FAILED + "step\n" * 1000 + V1_TIMEOUT).warnings)


def test_a_secondary_error_alone_is_not_called_the_cause(diagnose_run):
    assert "likeliest" not in diagnose_run("RuntimeError: CUDA error: unspecified launch failure\n").summary


def test_a_noisy_healthy_log_has_no_cause(diagnose_run):
    diagnosis = diagnose_run(HEALTHY_SERVER)
    assert (diagnosis.verdict, diagnosis.causes) == ("warnings", ())


@pytest.mark.parametrize(
    ("value", "condition", "results"),
    [
        ("3.10.0", ">=3.5.19", [True]),
        ("2.9.0+cu130", "<=2.9", [True]),
        (8, ">8", [False]),
        ("1", True, [True]),
        ("ROCE", ["roce", "efa"], [True]),
        (["a", "b"], "a", []),
        (["a", "b"], "c", [False]),
        ("nightly", ">=3", []),
        (None, 1, []),
    ],
)
def test_a_condition_holds_fails_or_is_undecided(value, condition, results):
    facts = RunFacts({})
    facts.add("run.x", value, "here")
    assert [test.holds for test in facts.test({"run.x": condition})] == results

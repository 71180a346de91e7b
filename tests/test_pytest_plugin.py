import subprocess
import sys
from functools import partial

import pytest

import epsim
from tests.helpers import run, scenario

SCENARIO = """
[cluster]
topology = "h100-no-nic"
nodes = 2
[workload]
model = "deepseek-v3"
ep = 16
[[case]]
name = "right"
expect = { outcome = "abort", finding = "peer-needs-rdma" }
[[case]]
name = "other_reason"
expect = { outcome = "abort", finding = "topk-too-large" }
"""


@pytest.fixture
def collect(pytester):
    # In this process numpy is loaded already, and pytester would unload it.
    return lambda *arguments: pytester.runpytest_subprocess("-p", "no:cacheprovider", *arguments)


def test_a_case_and_backend_is_an_item_and_foreign_files_are_left_alone(pytester, collect):
    pytester.makefile(".toml", mine=SCENARIO, pyproject="[project]\nname = 'x'", bench="[workload]\nmodel = 1")
    pytester.makefile(".toml", serving="[cluster]\nsize = 2\n[workload]\nmodel = 'llama'")
    pytester.makefile(".json", config='{"hidden_size": 1}', mesh='{"cluster": {"topology": "ring"}, "workload": {}}')
    pytester.makefile(".json", saved=run(tokens=1).model_dump_json(indent=1))
    outcome = collect("-rs")
    outcome.assert_outcomes(passed=1, failed=1, skipped=2)
    outcome.stdout.fnmatch_lines(["*expected the finding topk-too-large, got peer-needs-rdma*", "SKIPPED*mine.toml*"])


def test_the_kernels_option_reaches_only_the_gpu_tests(pytester, collect):
    pytester.makefile(".toml", mine=SCENARIO.rpartition("[[case]]")[0])
    pytester.makeconftest("""
        import epsim.backends.run_and_compare

        def refuse(scenarios, kernels):
            raise epsim.UnavailableError(f"asked for {kernels}")

        epsim.backends.run_and_compare.run_and_compare_all = refuse
    """)
    outcome = collect("-rs", "--epsim-kernels", "mine:Adapter")
    outcome.assert_outcomes(passed=1, skipped=1)
    outcome.stdout.fnmatch_lines(["SKIPPED*asked for mine:Adapter"])


def test_a_mistyped_kernels_option_fails_and_does_not_skip(pytester, collect):
    pytester.makefile(".toml", mine=SCENARIO)
    outcome = collect("-m", "gpu", "--epsim-kernels", "instaled")
    outcome.assert_outcomes(failed=2, deselected=2)
    outcome.stdout.fnmatch_lines(["*kernels = 'instaled': expected epsim, installed*"])


def test_a_mistyped_scenario_is_an_error(pytester, collect):
    typos = {"nodes = 2": "nodes = ", "topology": "topolgy", "model": "modle", "workload": "worklaod"}
    without_ep = SCENARIO.replace("ep = 16", "")
    pytester.makefile(".toml", **{f"typo{n}": without_ep.replace(*typo) for n, typo in enumerate(typos.items())})
    collect().assert_outcomes(errors=4)


def test_a_suite_beside_another_tools_cluster_file_runs_as_it_does_without_epsim(pytester, collect):
    pytester.makefile(".toml", deploy='[cluster]\nnodes = 4\n[workload]\nmodel = "x"\ntp = 2\nep = 8')
    pytester.makepyfile("def test_theirs(): assert 1 + 1 == 2")
    collect("-W", "error").assert_outcomes(passed=1)


def test_a_doubtful_file_is_named_beside_scenarios_and_collected_when_asked_for(pytester, collect):
    doubtful = '[cluster]\ntopology = "nvl72"\n[workload]\nmodel = "deepseek-v3"\nbatch_size = 8'
    pytester.makefile(".toml", **{"ours/mine": SCENARIO, "ours/doubtful": doubtful, "theirs/deploy": doubtful})
    outcome = collect("--collect-only")
    outcome.stdout.fnmatch_lines(["epsim: *doubtful.toml is not recognised as a scenario*"])
    outcome.stdout.no_fnmatch_line("*deploy.toml*")
    collect("ours/doubtful.toml").stdout.fnmatch_lines(["*unknown key 'batch_size'*"])


def test_patterns_replace_the_guess_from_the_content(pytester, collect):
    pytester.makeini("[pytest]\nepsim_scenarios = ours/*.toml")
    pytester.makefile(".toml", ignored=SCENARIO, **{"ours/deep/odd": "[workload]\ntp = 2"})
    outcome = collect()
    outcome.assert_outcomes(errors=1)
    outcome.stdout.fnmatch_lines(["*odd.toml*unknown key 'tp'*"])


def test_foreign_files_load_nothing_heavy(tmp_path):
    (tmp_path / "deploy.toml").write_text('[cluster]\ntopology = "ring"\n[workload]\nmodel = "deepseek-v3"\nep = 8')
    code = (
        "import pathlib, sys; from epsim.pytest_plugin import is_scenario; is_scenario(pathlib.Path(sys.argv[1]));"
        "sys.exit(bool({'numpy', 'pydantic', 'networkx'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "deploy.toml"], check=False).returncode == 0


def test_a_replay_that_needs_a_protocol_is_skipped_with_the_command(pytester, collect):
    keys = {"new": 'needs_protocol = "mine:buggy"', "old": 'title = "Four ranks, with --protocol mine:buggy"'}
    pytester.makefile(".toml", **{name: key + SCENARIO.partition("[[case]]")[0] for name, key in keys.items()})
    outcome = collect("-rs")
    outcome.assert_outcomes(skipped=4)
    outcome.stdout.fnmatch_lines([f"SKIPPED*epsim run {name}.toml --protocol mine:buggy" for name in keys])


def test_the_fixtures_and_functions_say_what_to_pass(epsim_check, epsim_check_kernels):
    for call in epsim.run, epsim.explore, partial(epsim_check, print), partial(epsim_check_kernels, "epsim"):
        with pytest.raises(epsim.InputError, match=r"expected an epsim\.Scenario\. Pass epsim\.load"):
            call("demo/small_cluster")
    with pytest.raises(epsim.InputError, match=r"protocol = 'mine:fixed': expected a function"):
        epsim_check("mine:fixed", scenario())

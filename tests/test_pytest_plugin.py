import subprocess
import sys

import pytest

from tests.helpers import run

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


def test_a_mistyped_scenario_is_an_error(pytester, collect):
    slips = {"nodes = 2": "nodes = ", "topology": "topolgy", "model": "modle", "workload": "worklaod"}
    without_ep = SCENARIO.replace("ep = 16", "")
    pytester.makefile(".toml", **{f"slip{n}": without_ep.replace(*slip) for n, slip in enumerate(slips.items())})
    collect().assert_outcomes(errors=4)


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, epsim.pytest_plugin; sys.exit(bool({'numpy', 'pydantic', 'networkx'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

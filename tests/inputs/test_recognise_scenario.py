"""Which TOML and JSON files the pytest plugin takes for scenarios."""

import json
from pathlib import Path

import pytest

from epsim import Scenario
from epsim.formats.scenario_lookup_and_paths import shipped_scenarios
from epsim.inputs.recognise_scenario import is_scenario

MODEL = '[workload]\nmodel = "deepseek-v3"\nep = 8\n'

OURS = {
    "a preset": f'[cluster]\ntopology = "nvl72"\n{MODEL}',
    "a preset in capitals and single quotes": f"[cluster]\ntopology = 'H100_IB'\n{MODEL}",
    "a listing beside it": '[cluster]\ntopology = "topo.txt"\n[workload]\nmodel = "config.json"',
    "a topology file that is made later": f'[cluster]\ntopology = "made.toml"\n{MODEL}',
    "an inline topology": f'[cluster.topology]\ngpu = "h100"\ngpus_per_node = 8\n{MODEL}',
    "dotted keys": 'cluster.topology = "nvl72"\nworkload.hidden = 512\nworkload.mode = "engram"',
    "everything in its cases": '[[case]]\nname = "a"\n[case.cluster]\ntopology = "nvl72"\n[case.workload]\nmodel = "x"',
    "no cluster, for this machine": f'[stack]\nnccl = "2.31.2"\n{MODEL}',
    "no cluster, with sizes": "[expect]\ntolerance = 0.2\n[workload]\nhidden = 512\nexperts = 8\ntopk = 2\nep = 2",
    "JSON": '{"cluster": {"topology": "nvl72"}, "workload": {"model": "mixtral"}}',
    "JSON with nulls": Scenario(cluster={"topology": "nvl72"}, workload={"model": "mixtral"}).model_dump_json(),
    "no cluster, but the word": f'title = "On our cluster."\n# [cluster]\n[stack]\nnccl = "2.31.2"\n{MODEL}',
    "an empty cluster": f"[cluster]\n{MODEL}",
    "sizes split over cases": '[workload]\nhidden = 512\nmode = "engram"\n[[case]]\nname = "a"\nworkload.ep = 2',
    "triple quotes": f'[cluster]\ntopology = """nvl72"""\n{MODEL}',
    "a long comment first": "# comment\n" * 2000 + f'[cluster]\ntopology = "nvl72"\n{MODEL}',
    "half of a preset": f'[cluster]\ntopology = "h100"\n{MODEL}',
    "a shortened topology key": f'[cluster]\ntopo = "h100-ib"\n{MODEL}',
    "a stray key beside an expectation": f'[expect]\noutcome = "ok"\n[cluster]\ntopology = "nvl72"\n{MODEL}tp = 2',
    "a misspelt key": f'[cluster]\ntopology = "nvl72"\n{MODEL}tokns = 4',
    "a misspelt preset": f'[cluster]\ntopology = "h100-ibb"\n{MODEL}',
    "a misspelt table": '[cluster]\ntopology = "nvl72"\n[worklaod]\nmodel = "deepseek-v3"',
    "a misspelt topology key": f'[cluster]\ntopolgy = "topo.txt"\n[stack]\nlibrary = "deepep-v2"\n{MODEL}',
    "a misspelt topology key with a preset": f'[cluster]\ntopolgy = "h100-ib"\n{MODEL}',
    "a syntax error": f'[cluster]\ntopology = "topo.txt"\nnodes = \n{MODEL}',
    "a stray key beside one of our presets": f'[cluster]\ntopology = "h100-ib"\n{MODEL}tp = 2',
}
FOREIGN = {
    "tensor parallelism": '[cluster]\nnodes = 4\n[workload]\nmodel = "x"\ntp = 2\nep = 8',
    "only keys that we have too": f"[cluster]\nnodes = 4\n{MODEL}",
    "a topology that we lack": f'[cluster]\ntopology = "ring"\n{MODEL}',
    "a topology table of its own": f'[cluster.topology]\nkind = "fat-tree"\n{MODEL}',
    "a rack and a library that we know": f'[cluster]\ntopology = "nvl72"\n[stack]\nlibrary = "nccl"\n{MODEL}tp = 2',
    "a benchmark's result": json.dumps({"cluster": "a", "workload": {"model": "x", "ep": 8}, "outcome": "ok"}),
    "no cluster": '[stack]\nname = "prod"\n[workload]\nmodel = "deepseek-v3"\nep = 8\nreplicas = 2',
    "a template": '[cluster]\nnodes = {{ nodes }}\n[stack]\nlibrary = "nccl"\n[workload]\nmodel = "x"\nep = 8',
    "a list": '[{"cluster": {"topology": "ring"}, "workload": {"model": "x"}, "outcome": "ok"}]',
    "a topology name that no file could have": f'[cluster]\ntopology = "~{"x" * 900}"\n{MODEL}',
    "a library that we know": '[workload]\nmodel = "llama-70b"\n[stack]\nlibrary = "trtllm"',
    "a preset's name, and no model": "[cluster]\ntopology = 'h100-ib'\nowner = 'me'\n[workload]\nscript = 'train.py'",
    "a topology file of its own": '{"cluster": {"topology": "fat_tree.json"}, "workload": {"model": "a", "layers": 9}}',
    "an expected outcome": '{"case": "t1", "workload": {"model": "resnet"}, "expect": {"outcome": "ok"}}',
    "a template for a rack": f'[cluster]\ntopology = "nvl72"\nnodes = {{{{ nodes }}}}\n{MODEL}',
    "nothing": "",
}


@pytest.fixture
def write(tmp_path):
    (tmp_path / "topo.txt").touch()

    def write(text, encoding="utf-8"):
        (tmp_path / "file.toml").write_text(text, encoding=encoding)
        return tmp_path / "file.toml"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", OURS)
def test_a_scenario_is_recognised(write, name, encoding):
    assert is_scenario(write(OURS[name], encoding))


@pytest.mark.parametrize("name", FOREIGN)
def test_another_tools_file_is_left_alone(write, name):
    assert not is_scenario(write(FOREIGN[name]))


def test_a_json_list_of_results_on_a_rack_is_left_alone(tmp_path):
    (tmp_path / "rows.json").write_text('[{"cluster": {"topology": "NVL72"}, "workload": {"model": "deepseek-v3"}}]')
    assert not is_scenario(tmp_path / "rows.json")


def test_the_shipped_and_the_released_scenarios_are_recognised_and_no_other_stored_file():
    stored = list(Path(__file__).parents[1].glob("promises/format1/*"))
    assert all(map(is_scenario, shipped_scenarios().values()))
    assert {path.name for path in stored if is_scenario(path)} == {"scenario.toml", "scenario.json"}

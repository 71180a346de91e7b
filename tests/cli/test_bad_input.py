"""Tests that every command refuses invalid input, and accepts valid input in any encoding or spelling."""

import json
from pathlib import Path

import pytest

SCENARIO = """format = 1
[cluster]
topology = "h100-ib"
[stack]
library = "deepep-v1"
env.NVSHMEM_QP_DEPTH = "2048"
[workload]
model = "deepseek-v3"
mode = "low_latency"
ep = 2
tokens = 4
"""
SCENARIO_JSON = """{"format": 1, "cluster": {"topology": "h100-ib"},
"workload": {"model": "deepseek-v3", "mode": "low_latency", "ep": 2, "tokens": 4}}
"""
TOPOLOGY = """format = 1
gpu = "h100"
device = [{ name = "a", kind = "gpu", node = 0 }, { name = "b", kind = "gpu", node = 0 }]
link = [{ ends = ["a", "b"], gbytes_s = 450, latency_us = 1 }]
"""
LAYOUT = 'format = 1\nbase = "h100-ib"\nnetwork = "infiniband"\nnodes = 1\n'
CALIBRATION = '{"format": 1,\n"constants": {"gpu.launch_us": 2.5, "nccl.start_us": 3}}\n'
TABLE = """library,mode,phase,gpu,ep,tokens,hidden,experts,topk,measured_us
trtllm,low_latency,dispatch,H100,2,4,7168,256,8,20.5
"""
VALID_FILES = {
    "scenario.toml": SCENARIO,
    "scenario.json": SCENARIO_JSON,
    "topology.toml": TOPOLOGY,
    "layout.toml": LAYOUT,
    "constants.json": CALIBRATION,
    "table.csv": TABLE,
}
COMMANDS = {
    "run": "run scenario.toml",
    "explore": "explore scenario.toml --schedules 1",
    "sweep": "sweep scenario.toml --vary workload.seed=0",
    "plan": "plan --model qwen3-30b-a3b --topology h100-ib --library deepep-v1 --mode low_latency --ep 2 --tokens 4",
    "validate": "validate table.csv",
    "calibrate": "calibrate table.csv -o out.json",
}
SCENARIO_COMMANDS = ("run", "explore", "sweep", "plan")


def commands_that_read(file):
    """Returns each command line that reads the file."""
    if file.startswith("scenario"):
        return [COMMANDS[name].replace("scenario.toml", file) for name in ("run", "explore", "sweep")]
    if file == "constants.json":
        return [f"{command} --calibration {file}" for command in COMMANDS.values()]
    if file == "table.csv":
        return [COMMANDS["validate"], COMMANDS["calibrate"]]
    settings = (f"{COMMANDS[name]} --set cluster.topology={file}" for name in ("run", "explore", "sweep"))
    return [*settings, COMMANDS["plan"].replace("h100-ib", file)]


@pytest.fixture(autouse=True)
def folder_with_valid_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in VALID_FILES.items():
        Path(name).write_text(text)


@pytest.fixture
def assert_refused(epsim):
    """Returns a function that checks that a command exits with 2, and that its error contains all the words."""

    def check(command, *words):
        status, out, err = epsim(*command.split(), "--json")
        assert (status, out) == (2, ""), command
        assert all(word in err for word in words), (command, err)

    return check


@pytest.mark.parametrize("command", SCENARIO_COMMANDS)
@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("workload.tokns=4", "Did you mean 'tokens'?"),
        ("clustre.nodes=4", "Did you mean 'cluster'?"),
        ("cluster.gpu=h1000", "Did you mean 'h100'?"),
        ("workload.model=deepsek-v3", "Did you mean 'deepseek-v3'?"),
        ("workload.routing=unifrom", "Did you mean 'uniform'?"),
        ("stack.options.allow_mnvl=true", "Did you mean 'allow_mnnvl'?"),
        ("stack.features.built_with_sm9=true", "Did you mean 'built_with_sm90'?"),
        ("stack.options.num_sms=0", "num_sms = 0"),
        ("workload.hidden=-1", "hidden = -1"),
        ("cluster.nic_gbit=0", "greater than 0"),
        ("cluster.nic_gbit=nan", "finite"),
        ("cluster.oversubscription=inf", "finite"),
        ("cluster.nic_gbit=1e308", "between 1e-9 and 1e15"),
        ("workload.experts=4", "only 4 experts"),
        ("workload.expert_load=", "expected a name or a file"),
        ("format=2", "later release"),
        ("workload.experts=16385", "16384"),
        ("cluster.nodes=4096", "the limit is 16384 GPUs"),
    ],
)
def test_a_bad_setting_is_refused(assert_refused, command, setting, cause):
    assert_refused(f"{COMMANDS[command]} --set {setting}", cause)


@pytest.mark.parametrize("command", ["run", "sweep", "plan"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--topology h100-ibb", "Did you mean 'h100-ib'?"),
        ("--library deepep-v", "Did you mean 'deepep-v"),
        ("--mode low_latncy", "Did you mean 'low_latency'?"),
        ("--tokens 0", "0"),
        ("--ep -2", "-2"),
        ("--ep 16 --set cluster.nodes=1", "only 8 GPUs"),
        ("--ep 4097", "4096"),
        ("--tokens 1048577", "1048576"),
        ("--ep 256 --tokens 131072", "the limit is 134217728"),
        ("--csv missing/out.csv", "cannot be written"),
        ("--calibration constants.json --csv constants.json", "this is the input"),
    ],
)
def test_a_bad_flag_is_refused(assert_refused, command, flags, cause):
    # `plan` collects repeated --ep flags, so the default is removed where the case gives its own.
    default_ep = "" if "--ep" in flags else "--ep 2"
    assert_refused(f"{COMMANDS[command].replace(' --ep 2', '')} {default_ep} {flags}", cause)


@pytest.mark.parametrize("file", VALID_FILES)
@pytest.mark.parametrize(
    ("content", "cause"), [(None, ""), (b"", "empty"), (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1\2", "binary")], ids=str
)
def test_a_missing_empty_or_binary_file_is_refused(assert_refused, file, content, cause):
    Path(file).unlink()
    if content is not None:
        Path(file).write_bytes(content)
    for command in commands_that_read(file):
        assert_refused(command, file, cause)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        *((file, "format = 1", "format = 2", "later release") for file in VALID_FILES if file.endswith(".toml")),
        *((file, '"format": 1', '"format": 2', "later release") for file in VALID_FILES if file.endswith(".json")),
        ("scenario.toml", "[stack]", "[stack]\nnvshmem = 3.10", 'write "3.1" or "3.10"'),
        ("scenario.toml", "[stack]", "[stak]", "Did you mean 'stack'?"),
        ("scenario.toml", '"2048"', '"deep"', "NVSHMEM_QP_DEPTH"),
        ("scenario.json", '"tokens": 4', '"tokens": NaN', "finite"),
        ("scenario.json", '"tokens": 4', '"placement": "a\\u0000"', "expected a name or a file"),
        ("scenario.json", "}}", "}", "not valid JSON"),
        ("topology.toml", "link =", "# link =", "disconnected"),
        ("topology.toml", '["a", "b"]', '["a", "bb"]', "Did you mean 'b'?"),
        ("topology.toml", "gbytes_s", "gbyte_s", "Did you mean 'gbytes_s'?"),
        ("topology.toml", "450", "0", "greater than 0"),
        ("topology.toml", "latency_us = 1", "latency_us = inf", "finite"),
        ("layout.toml", "h100-ib", "h100-ibb", "Did you mean 'h100-ib'?"),
        ("layout.toml", "nodes", "node", "Did you mean 'nodes'?"),
        ("layout.toml", "base", "bsae", "Did you mean 'base'?"),
        ("layout.toml", "nodes = 1", "nodes = -1", "nodes = -1"),
        ("constants.json", "constants", "constant", "Did you mean 'constants'?"),
        ("constants.json", "launch_us", "lunch_us", "Did you mean 'gpu.launch_us'?"),
        ("constants.json", "2.5", "0", "greater than 0"),
        ("constants.json", "2.5", "Infinity", "finite"),
        ("table.csv", "trtllm", "trtlm", "Did you mean 'trtllm'?"),
        ("table.csv", "H100", "H1000", "Did you mean 'h100'?"),
        ("table.csv", "measured_us", "measure_us", "Did you mean 'measured_us'?"),
        ("table.csv", "20.5", "-1", "measured_us"),
        ("table.csv", "20.5", "nan", "finite"),
        ("table.csv", "256,8", "4,8", "only 4 experts"),
        ("table.csv", "H100,2", "H100,5000", "4096"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(assert_refused, file, old, new, cause):
    Path(file).write_text(VALID_FILES[file].replace(old, new))
    for command in commands_that_read(file):
        assert_refused(command, file, cause)


def respell(text):
    for name in ("h100-ib", "h100", "deepep-v1", "deepseek-v3", "infiniband", "gpu"):
        text = text.replace(f' "{name}"', f' "{name.upper()}"')
    return text.replace("low_latency", "Low-Latency").replace("trtllm", "TRTLLM").replace('"2048"', "2048")


@pytest.mark.parametrize("file", VALID_FILES)
def test_encoding_line_endings_and_spelling_do_not_change_the_output(epsim, file):
    text = VALID_FILES[file]
    for command in commands_that_read(file):
        outputs = []
        for saved in (text.encode(), text.replace("\n", "\r\n").encode("utf-16"), respell(text).encode("utf-8-sig")):
            Path(file).write_bytes(saved)
            outputs.append(epsim(*command.split(), "--json")[:2])
        assert outputs[0][0] == 0, command
        assert outputs == outputs[:1] * 3, command


@pytest.mark.parametrize(
    "command",
    [
        "run scenario.toml --csv scenario.toml",
        "explore scenario.toml -o scenario.toml",
        "validate table.csv --csv table.csv",
        "validate table.csv --calibration constants.json --report constants.json",
        "calibrate table.csv -o table.csv",
        "calibrate table.csv --topology constants.json -o constants.json",
        "explore scenario.toml --calibration constants.json -o constants.json",
    ],
)
def test_an_output_never_replaces_an_input(assert_refused, command):
    assert_refused(command, "this is the input")


@pytest.mark.parametrize(
    "command", [f"{COMMANDS[name]} --csv out.json" for name in ("run", "sweep", "validate")] + [COMMANDS["calibrate"]]
)
def test_a_write_that_fails_leaves_the_old_file_and_the_result_is_still_printed(epsim, monkeypatch, command):
    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:5].encode())
        raise OSError(28, "No space left on device")

    Path("out.json").write_text("old")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    status, out, err = epsim(*command.split(), "--json")
    assert (status, json.loads(out)["format"], "No space left" in err) == (2, 1, True)
    assert {path.name: path.read_text() for path in Path().glob("*out.json*")} == {"out.json": "old"}


def test_no_text_from_a_scenario_is_run_by_a_shell(epsim):
    Path("scenario.toml").write_text(SCENARIO.replace("[workload]", 'env.LD_PRELOAD = "$(touch made)"\n[workload]'))
    assert epsim("run", "scenario.toml")[0] == 0
    assert epsim("run", "scenario.toml", "--topology", "; touch made")[0] == 2
    assert not Path("made").exists()

"""Tests the exit statuses and the output of the `epsim` commands."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

from epsim._util.errors import UnavailableError

RUN_TWO_RANKS = ["run", "--topology", "h100-no-nic", "--model", "deepseek-v3", "--ep", "2"]


def test_json_has_the_documented_keys(epsim):
    status, out, _ = epsim(*RUN_TWO_RANKS, "--json")
    result = json.loads(out)
    assert (status, result["format"], result["outcome"], result["buffer_bytes"]) == (0, 1, "ok", 1908410496)
    assert result["phases"]["combine"].keys() >= {"time_us", "kernel_us", "bottleneck"}


def test_a_failing_scenario_exits_1_with_its_cause_and_fix(epsim):
    status, out, _ = epsim(*RUN_TWO_RANKS, "--set", "stack.nvshmem=3.10")
    assert status == 1
    assert out.index("qp-check-without-rdma") < out.index("num_rc_per_pe >=") < out.index("PR 695")


def test_an_expected_hang_exits_0_and_an_unexpected_pass_exits_1(epsim):
    status, out, _ = epsim("run", "doorbell/nccl_versions", "--json")
    assert (status, [case["outcome"] for case in json.loads(out)["cases"]]) == (0, ["ok", "ok", "hang", "hang"])
    status, out, _ = epsim("run", "nccl_versions", "--set", "stack.features.ring_last_get=true")
    assert status == 1
    assert "written for the unchanged scenario" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "workload.model is missing"),
        (["run", "nothing.toml"], "neither a file nor"),
        (["run", "nccl_versions", "--case", "nccl_2.32"], "Did you mean"),
        ([*RUN_TWO_RANKS, "--set", "stack.nccl"], "KEY=VALUE"),
        ([*RUN_TWO_RANKS, "--backend", "cuda"], "gpu, sim"),
    ],
)
def test_bad_input_exits_2(epsim, arguments, message):
    status, out, err = epsim(*arguments, "--json")
    assert (status, out) == (2, "")
    assert message in err


def test_no_gpu_exits_3(epsim, monkeypatch):
    def detect():
        raise UnavailableError("no driver")

    monkeypatch.setattr("epsim.backends.gpu.detect", detect)
    assert epsim(*RUN_TWO_RANKS, "--backend", "gpu") == (3, "", "epsim: no driver\n")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        # 2^26 selections of 6 bytes.
        ("--ep 64 --tokens 131072", "64 ranks of 131072 tokens, which takes about 0.4 GB; lower workload.tokens, topk"),
        # 13.1 million gets of 110 bytes.
        ("--ep 16 --mode engram --tokens 4096 --set workload.entries_per_token=200", "1.4 GB; lower workload.entries_"),
        # 2^18 pairs of 1,000 bytes.
        ("--ep 512 --library nccl --mode normal --tokens 8 --set workload.experts=512", "0.3 GB; lower workload.ep"),
    ],
)
def test_too_little_memory_exits_3_and_names_the_keys_that_matter(epsim, monkeypatch, arguments, advice):
    def route(_):
        raise MemoryError

    monkeypatch.setattr("epsim.job.job.route_tokens", route)
    status, _, err = epsim("run", "--topology", "h100-ib", "--model", "deepseek-v3", *arguments.split())
    assert status == 3
    assert advice in err


@pytest.mark.parametrize(
    ("rows", "status"),
    [(["engram,8"], 2), (["engram,8", "normal,2"], 0), (["normal,3"], 1), (["engram,8", "normal,3"], 1)],
)
def test_validate_exits_0_only_if_it_predicted_something(epsim, tmp_path, rows, status):
    lines = (f"{row},deepep-v2,dispatch,H100,8,7168,256,8\n" for row in rows)
    (path := tmp_path / "a.csv").write_text("mode,ep,library,phase,gpu,tokens,hidden,experts,topk\n" + "".join(lines))
    assert epsim("validate", path)[0] == status


def test_markup_and_escape_codes_in_a_title_are_not_interpreted(epsim, tmp_path):
    (path := tmp_path / "a.toml").write_text('title = "[/bold] :smile: \\u001b[2J"')
    assert epsim(*RUN_TWO_RANKS, path)[1].startswith("[/bold] :smile:  [2J\n")


def test_list_names_topologies_models_libraries_and_scenarios(epsim):
    assert {"nvl72", "kimi-k2", "deepep-v2", "doorbell/ways_out"} <= set(epsim("list")[1].split())


def test_list_says_which_library_runs_where(epsim, monkeypatch):
    monkeypatch.setattr("epsim.report.list_shipped.list_topology_presets", lambda: {"a100-ib": ""})
    assert "hybrid-ep normal, low_latency needs-sm90 a100-ib" in " ".join(epsim("list")[1].split())


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ("--mode low_latency --set stack.options.num_sms=8", "option-ignored"),
        ("--mode normal --set stack.options.use_logfmt=true", "option-ignored"),
        ("--mode normal --set stack.options.num_sms=8", None),
        ("--set stack.env.CUDA_VISIBLE_DEVICES=0,1,2,3", "env-ignored"),
        ("--set stack.env.CUDA_VISIBLE_DEVICES=0,1,2,3 --set cluster.gpus_per_node=4", None),
    ],
)
def test_a_setting_that_changes_nothing_gets_a_warning(epsim, settings, finding):
    _, out, _ = epsim(*f"run --topology h100-ib --model deepseek-v3 --ep 8 --tokens 8 --json {settings}".split())
    assert [each["id"] for each in json.loads(out)["findings"]] == ([finding] if finding else [])


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        ("--tokens 4,096", "such as 128,4096"),
        ("--set stack.options.num_sms=24", "Add --library deepep-v1,deepep-v2,hybrid-ep"),
        ("--set workload.modle=x", "Did you mean 'model'?"),
    ],
)
def test_a_mistake_in_a_plan_is_reported_with_its_fix(epsim, mistake, fix):
    status, _, error = epsim(*f"plan --topology h100-ib --model deepseek-v3 --ep 8 {mistake}".split())
    assert status == 2
    assert fix in error


def test_routes_of_a_smaller_model_are_refused(epsim, tmp_path):
    routes = tmp_path / "routes.jsonl"
    routes.write_text("".join(f'{{"layer": 0, "topk_ids": {list(range(n, 64, 8))}}}\n' for n in range(8)))
    status, _, error = epsim("run", "--topology=h100-ib", "--model=deepseek-v3", f"--set=workload.expert_load={routes}")
    assert status == 2
    assert "has 64 experts, but the model has 256" in error


@pytest.mark.parametrize("arguments", ["run --topology=h100-ib --model=deepseek-v3", "list --markdown"])
def test_a_closed_output_pipe_does_not_change_the_exit_status(arguments):
    command = [sys.executable, "-m", "epsim", *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_page_is_written_under_an_undecodable_name(epsim, tmp_path):
    page = tmp_path / "r\udce9.html"
    assert epsim("run", "--topology=h100-ib", "--model=deepseek-v3", "--report", page)[0] == 0
    assert "It runs" in page.read_text()


def test_the_version_is_the_installed_one(epsim):
    assert epsim("--version")[:2] == (0, f"epsim {version('epsim')}\n")

"""A launch line as the input of each command."""

import json

import pytest

LIMIT = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
LINE = (
    "python3 -m sglang.launch_server --model-path Qwen/Qwen3-30B-A3B --tp 2 --dp 2 --enable-dp-attention "
    "--moe-a2a-backend deepep --chunked-prefill-size 64 --cuda-graph-max-bs 256 --new-flag\n"
)


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "launch.sh").write_text(LINE)
    return path


def test_run_says_which_phase_fails_and_what_to_type(epsim, script):
    status, out, _ = epsim("run", script, "--topology", "h200-ib", "--json")
    result = json.loads(out)
    assert (status, result["outcome"], result["not_understood"]) == (1, "abort", ["--new-flag"])
    assert [(case["name"], case["outcome"]) for case in result["cases"]] == [("prefill", "ok"), ("decode", "abort")]
    assert result["findings"][0]["fix"].startswith(f"Pass --max-running-requests 256, or set {LIMIT}=256.")
    status, out, _ = epsim("run", script, "--topology", "h200-ib", "--with", "--max-running-requests 16")
    assert (status, out.splitlines()[0]) == (0, "ok, its dispatch and combine run")


def test_a_server_that_its_framework_refuses_has_no_times_and_no_sweep(epsim, script):
    arguments = (script, "--topology", "h200-ib", "--set", f"stack.env.{LIMIT}=2048")
    status, out, _ = epsim("run", *arguments, "--json")
    assert (status, [case["phases"] for case in json.loads(out)["cases"]]) == (1, [{}, {}])
    status, _, error = epsim("sweep", *arguments, "--vary", "cluster.nic_gbit=200,400")
    assert status == 2
    assert "does not start" in error


def test_what_epsim_cannot_answer_is_not_a_failure(epsim, script):
    assert epsim("run", script, "--topology", "h200-ib", "--with", "--moe-a2a-backend nixl")[0] == 3
    assert epsim("run", script)[::2] == (
        2,
        f"epsim: {script}: a launch line does not name its hardware; give --topology\n",
    )


def test_inspect_gives_a_scenario_that_runs_alike(epsim, script, tmp_path):
    facts = json.loads(epsim("inspect", script, "--json", "-o", tmp_path / "saved.toml")[1])
    assert (facts["kind"], facts["scenario"]["workload"]["ep"]) == ("launch line", 2)
    assert (
        json.loads(epsim("run", tmp_path / "saved.toml", "--case", "decode", "--json")[1])["cases"][0]["outcome"]
        == "abort"
    )


def test_diagnose_words_the_fix_for_the_launch_line(epsim, script, tmp_path):
    (log := tmp_path / "run.log").write_text(
        "RuntimeError: Failed: Assertion error /DeepEP/csrc/deep_ep.cpp:1105 "
        "'x.size(0) == topk_idx.size(0) and x.size(0) <= num_max_dispatch_tokens_per_rank'\n"
    )
    cause = json.loads(epsim("diagnose", log, "--scenario", script, "--json")[1])["causes"][0]
    assert (cause["id"], f"{LIMIT}=256" in cause["fix"]) == ("tokens-exceed-max", True)
    log.write_text(LINE + log.read_text())
    assert json.loads(epsim("diagnose", log, "--json")[1])["causes"][0]["fix"] == cause["fix"]


def test_a_log_that_shows_a_crash_is_never_ok_and_its_graph_capture_points_to_decode(epsim, tmp_path):
    (log := tmp_path / "run.log").write_text(
        "server_args=ServerArgs(model_path='Qwen3-30B-A3B-FP8', tp_size=2, moe_a2a_backend='deepep', "
        "deepep_mode='low_latency', chunked_prefill_size=512, max_running_requests=384)\n"
        "Exception: Capture cuda graph failed: Failed: Assertion error /DeepEP/csrc/deep_ep.cpp:1105 "
        "'x.size(0) == topk_idx.size(0) and x.size(0) <= num_max_dispatch_tokens_per_rank'\n"
    )
    status, out, _ = epsim("run", log, "--topology", "h200-ib")
    assert (status, out.startswith("unknown, this log shows a failure")) == (3, True)
    assert f"{LIMIT}={384 // 2}" in json.loads(epsim("diagnose", log, "--json")[1])["causes"][0]["fix"]


def test_the_users_scenario_is_simulated_even_if_the_log_shows_a_launch_line(epsim, tmp_path):
    (log := tmp_path / "run.log").write_text("server_args=ServerArgs(model_path='m', tp_size=2)\n")
    scenario = "--scenario", "doorbell/nccl_versions", "--case", "nccl_2.32.3"
    causes = json.loads(epsim("diagnose", log, *scenario, "--json")[1])["causes"]
    assert [cause["id"] for cause in causes] == ["doorbell-not-rung"]


@pytest.mark.parametrize(
    ("flags", "expected_status", "first_line"),
    [
        # 58 layers x 256 experts x 3 x 7168 x 2048 bytes / 4 ranks are 152 GiB.
        ("", 3, "unknown, the model is unlikely to load: the routed experts alone take 152 of 80 GiB per GPU"),
        ("--cpu-offload-gb 0", 3, "unknown, the model is unlikely to load"),
        ("--kv-offloading-size 100", 3, "unknown, the model is unlikely to load"),
        ("--cpu-offload-gb 100", 0, "ok, its dispatch and combine run, but read the warning below"),
    ],
)
def test_experts_that_exceed_the_memory_are_ok_only_if_offloaded(epsim, script, flags, expected_status, first_line):
    script.write_text(f"vllm serve DeepSeek-V3 -dp 4 -ep --all2all-backend deepep_low_latency {flags}\n")
    status, out, _ = epsim("run", script, "--topology", "h100-ib")
    assert (status, out[: len(first_line)]) == (expected_status, first_line)


@pytest.mark.parametrize(
    ("written", "slip"),
    [
        ("--moe-a2a-backnd", "--moe-a2a-backnd looks misspelt"),
        ("\\ \n --moe-a2a-backend", "a space follows the backslash on line 2"),
    ],
)
def test_the_first_line_names_a_slip_that_would_stop_the_command(epsim, script, written, slip):
    script.write_text("#!/bin/bash\n" + LINE.replace("--moe-a2a-backend", written))
    status, out, _ = epsim("run", script, "--topology", "h200-ib", "--with", "--max-running-requests 16")
    assert status == 0
    assert out.startswith(f"ok, but it may not start as written: {slip}. Read the warning")

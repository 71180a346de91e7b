"""Tests the advice that `epsim plan` gives a buyer who has no profile."""

import json
import re
import shutil

import pytest

from epsim._util import shipped_paths

V3 = "plan --model deepseek-v3"
SMALL = "plan --model qwen3-30b-a3b --library nccl-agrs --ep 8 --topology h200-ib"


@pytest.fixture
def plan(epsim):
    return lambda command, *more: json.loads(epsim(*command.split(), *more, "--json")[1])


@pytest.fixture
def screen(epsim):
    return lambda command, *more: " ".join(epsim(*command.split(), *more)[1].split())


def test_deepseek_v3_at_50_ms_is_near_the_published_throughputs_and_wide_ep_beats_ep8(plan):
    """vLLM reports 2,200 tokens/s per H200. SGLang reports 7,583 and 9,087 per GB200 in FP8, at a longer TPOT."""
    where = "--topology nvl72 --topology h200-ib --gpus 144 --ep 8,48 --library deepep-v1 --mode low_latency"
    document = plan(f"{V3} {where} --target-ms 50 --price nvl72=6 --price h200-ib=2.6")
    rows = {(each["topology"], each["ep"]): each for each in document["at_largest_batch"]}
    assert 0.75 * 2200 < rows["h200-ib", 48]["tokens_s_gpu"] < 1.35 * 2200
    assert 0.75 * 7583 < rows["nvl72", 48]["tokens_s_gpu"] < 9087
    assert rows["nvl72", 48]["tokens_s_gpu"] > 1.15 * rows["nvl72", 8]["tokens_s_gpu"]
    assert all(47 < each["tpot_ms"] <= 50 and each["fits"] for each in rows.values())
    assert (rows["nvl72", 48]["replicas"], rows["h200-ib", 48]["replicas"]) == (2, 3)
    best, rival = document["recommendation"]
    assert (best["topology"], best["ep"], best["cost_per_hour"]) == ("nvl72", 48, 96 * 6)
    assert rival["break_even_price"] == pytest.approx(6 * rival["tokens_s_gpu"] / best["tokens_s_gpu"])


def test_the_kv_cache_limits_the_batch(plan):
    """An H200 has 140 GiB. Less a reserve of 21, 78.5 of experts and 16.3 of other weights, 24.2 are left."""
    (row,) = plan(f"{V3} --topology h200-ib --ep 8 --library trtllm --target-ms 999 --context 8192")["at_largest_batch"]
    assert row["tokens"] == int(24.2 * 2**30 / (8192 * 70272)) == 45
    assert row["kv_cache_bytes"] == 45 * 8192 * 70272


def test_without_a_target_the_default_batch_shrinks_until_it_fits_but_a_stated_one_does_not(epsim):
    command = f"{V3} --topology h200-ib --ep 8 --library trtllm --context 8192".split()
    assert "at 45 requests per GPU" in " ".join(epsim(*command)[1].split())
    status, out, _ = epsim(*command, "--tokens", 128)
    assert (status, "the KV cache 68.6" in " ".join(out.split())) == (1, True)


def test_formats_are_chosen_per_topology(plan):
    rows = plan(f"{SMALL} --topology b200-ib --tokens 8 --weights b200-ib=NVFP4 --kv-dtype h200-ib=fp8")["candidates"]
    blackwell, hopper = sorted(rows, key=lambda each: each["topology"])
    assert blackwell["weight_bytes"] == 0.5625 * hopper["weight_bytes"]
    assert blackwell["kv_cache_bytes"] == 2 * hopper["kv_cache_bytes"]


def test_the_tpot_is_the_step_over_the_accepted_tokens(plan):
    drafts = f"{SMALL} --tokens 8 --mtp-draft-tokens 2 --mtp-accepted"
    (one,), (two,) = (plan(drafts, accepted)["candidates"] for accepted in (1, 2))
    assert (two["tpot_ms"], two["tokens_s_gpu"]) == pytest.approx((one["tpot_ms"] / 2, one["tokens_s_gpu"] * 2))
    assert one["communication_ms"] == plan(f"{SMALL} --tokens 24")["candidates"][0]["communication_ms"]


def test_attention_tp_saves_weights_and_costs_two_collectives(plan):
    (whole,), (split,) = (plan(f"{SMALL} --tokens 8 --attention-tp", tp)["candidates"] for tp in (1, 4))
    assert whole["other_weight_bytes"] - split["other_weight_bytes"] == 48 * 0.75 * 2 * 2048 * 128 * (32 + 4)
    assert split["layer_us"] > whole["layer_us"] + 5


def test_a_large_batch_is_a_prefill_unless_the_phase_is_stated(plan):
    rows = plan(f"{SMALL} --tokens 8,2048 --context 512")["candidates"]
    assert [(each["phase"], each["kv_cache_bytes"] / 98_304) for each in rows] == [("decode", 4096), ("prefill", 2048)]
    assert plan(f"{SMALL} --tokens 2048 --context 16 --phase decode")["candidates"][0]["phase"] == "decode"


def test_an_own_time_below_the_physical_bound_is_raised_to_it_with_a_warning(plan, screen):
    """A GB200 reads 33 experts of 44 MB in 182 us."""
    command = f"{V3} --topology nvl72 --ep 8,32 --library trtllm --attention-us 300 --expert-us 150 --no-overlap"
    wide, narrow = plan(command)["candidates"]
    assert (wide["ep"], wide["layer_us"] - wide["exposed_us"]) == (32, pytest.approx(450))
    assert narrow["layer_us"] - narrow["exposed_us"] == pytest.approx(300 + 182, abs=1)
    assert [[finding["id"] for finding in each["findings"]] for each in (wide, narrow)] == [
        [],
        ["experts-time-below-bound"],
    ]
    assert "at EP8 and a batch of 128, --expert-us comes to 150 us" in screen(command)
    assert wide["tpot_range_ms"][1] > 1.15 * wide["tpot_ms"]


def test_shared_errors_cancel_so_a_slower_spine_and_a_higher_price_are_told_apart(plan, tmp_path):
    shutil.copy(shipped_paths.TOPOLOGIES / "h200-ib.toml", tmp_path / "dearer.toml")
    (tmp_path / "spine.toml").write_text('base = "h200-ib"\noversubscription = 2')
    where = f"--topology h200-ib --topology {tmp_path}/dearer.toml --topology {tmp_path}/spine.toml --ep 32"
    command = f"{V3} {where} --library deepep-v1 --mode low_latency --price 2 --price dearer=2.46 --target-ms 50"
    document = plan(command)
    for table in "candidates", "at_largest_batch":
        first, *others = document[table]
        assert (first["topology"], first["indistinguishable_from"]) == ("h200-ib", [])
        assert all(each["cost_range"][0] < first["cost_range"][1] for each in others)
    dearer = next(each for each in document["recommendation"] if "dearer" in each["topology"])
    assert dearer["ratio_range"] == pytest.approx([1.23, 1.23])


@pytest.mark.parametrize(("price", "winner"), [(0.6, "nvl72"), (0.1, "h200-ib")])
def test_an_extrapolated_row_leads_only_beyond_its_range(screen, price, winner):
    where = "--topology nvl72 --topology h200-ib --ep 8 --library trtllm --tokens 8"
    out = screen(f"{V3} {where} --price 1 --price h200-ib={price}")
    assert out.startswith(f"{winner} with trtllm at EP8 is recommended")
    assert ("h200-ib is predicted to be" in out) == (winner == "nvl72")


def test_the_short_search_recommends_what_the_complete_one_does(plan, epsim):
    command = f"{V3} --topology h200-ib --topology b200-ib --gpus 16 --target-ms 40 --price h200-ib=2 --price b200-ib=4"
    command += " --library deepep-v1,deepep-v2,nccl-agrs,trtllm"
    out = epsim(*command.split())[1]
    table = [line.split() for line in out.split("\n\n")[1].splitlines()[2:]]
    complete = [[each["topology"], str(each["ep"]), each["library"]] for each in plan(command)["recommendation"]]
    assert [row[:3] for row in table] == complete
    assert len(out.splitlines()) <= 24
    assert max(map(len, out.splitlines())) <= 100
    assert "if its price fell to $" in " ".join(out.split())


def test_a_model_that_cannot_be_priced_gets_the_floor_and_the_reason(plan, screen, tmp_path):
    config = {"hidden_size": 2048, "num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {"linear_num_key_heads": 16}))
    command = f"plan --model {tmp_path} --library nccl-agrs --ep 8 --topology h200-ib --price 2"
    (row,) = (document := plan(command))["candidates"]
    assert (row["is_floor"], row["cost_per_million_tokens"], row["tpot_ms"]) == (True, None, None)
    assert document["recommendation"] == []
    assert "it has linear attention (linear_num_key_heads)" in screen(command)


def test_a_gpu_without_peaks_is_left_out_of_the_ranking(screen, tmp_path):
    (tmp_path / "new.toml").write_text('base = "mi300x-roce"\ngpu = "mi308x"')
    out = screen(f"{SMALL} --topology {tmp_path}/new.toml --tokens 8 --price 2 --price new=0.01")
    assert out.startswith("h200-ib with nccl-agrs at EP8 is recommended")
    assert "new is not ranked or priced, since the AMD Instinct MI308X has no bf16_tflops" in out


def test_a_plan_counts_the_traffic_of_the_other_groups_that_its_budget_holds(plan):
    command = "plan --model kimi-k2 --topology h200-ib --ep 32 --library deepep-v1 --mode low_latency"
    command += " --tokens 64 --set cluster.nodes=16 --set cluster.oversubscription=4 --gpus"
    (alone,), (shared,) = (plan(command, gpus)["candidates"] for gpus in (32, 128))
    assert shared["communication_ms"] > 2 * alone["communication_ms"]
    assert "idle-nodes" in {each["id"] for each in alone["findings"]} - {each["id"] for each in shared["findings"]}


def test_training_gives_both_passes_and_what_is_exposed(plan, screen):
    command = f"{V3} --topology h800-ib --ep 16 --library deepep-v1 --phase training --tokens 1024"
    (overlapped,), (plain,) = (plan(command, flag)["candidates"] for flag in ("--overlap", "--no-overlap"))
    forward_us, backward_us = plain["forward_communication_us"], plain["backward_communication_us"]
    assert 0.8 * forward_us < backward_us < forward_us  # The backward dispatch reuses the layout.
    assert overlapped["exposed_us"] < plain["exposed_us"] == pytest.approx(forward_us + backward_us)
    assert (plain["tpot_ms"], "nothing is recommended" in screen(command)) == (None, True)


@pytest.mark.parametrize(("framework", "overlap"), [("sglang", "tbo"), ("vllm", "dbo")])
def test_the_trace_shows_a_call_in_flight_beside_the_other_micro_batchs_compute(plan, tmp_path, framework, overlap):
    command = f"{V3} --topology h200-ib --ep 32 --library deepep-v1 --mode low_latency --tokens 256 --framework"
    (row,) = plan(command, framework, "--trace", tmp_path / "trace.json")["candidates"]
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    flights, attention = (
        [each for each in events if each["name"] == name] for name in ("combine A in flight", "attention B")
    )
    assert any(0 <= one["ts"] - flight["ts"] < flight["dur"] for flight in flights for one in attention)
    assert (row["overlap"], attention[-1]["ts"] - attention[-2]["ts"]) == (
        overlap,
        pytest.approx(row["layer_us"], abs=0.01),
    )


def test_decode_in_normal_mode_is_not_recommended_in_any_output_where_low_latency_mode_runs(plan, screen):
    command = f"{V3} --topology h200-ib --ep 32 --library deepep-v1 --set cluster.oversubscription=8 --target-ms 200"
    document = plan(command, "--max-batch", 64)
    first, second = document["at_largest_batch"]
    assert (first["mode"], second["mode"], second["tpot_ms"] < first["tpot_ms"]) == ("low_latency", "normal", True)
    assert document["recommendation"][0]["mode"] == "low_latency"
    assert screen(command, "--max-batch", 64).startswith("h200-ib with deepep-v1 LL")


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        (
            "--ep 48 --gpus 144 --price 6 --tokens 8",
            "48 more GPUs, which other work can use. If they stay idle, every cost is 50%",
        ),
        ("--ep 8,72 --tokens 8", "Nothing works at EP72"),
        (
            "--ep 8 --tokens 8,2000,2048",
            "a batch of 2,000, for the reasons in the details. Only the details show prefill",
        ),
        ("--ep 8 --gpus 16 --tokens 8 --set cluster.nodes=2", "only 8 GPUs, so this takes copies of it"),
        ("--ep 8 --target-ms 999 --context 99999", "Memory limits the batch"),
        ("--ep 8 --target-ms 999 --max-batch 4", "A larger --max-batch lets it go on"),
        ("--ep 8 --context 9999999", "Not even one request fits"),
    ],
)
def test_the_first_screen_says_what_limits_the_answer(screen, flags, sentence):
    assert sentence in screen(f"{V3} --topology nvl72 --library trtllm {flags}")


def test_the_trace_of_training_without_overlap_has_both_passes(plan, tmp_path):
    (row,) = plan(f"{SMALL} --phase training --tokens 64 --no-overlap --trace", tmp_path / "trace.json")["candidates"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    starts_us = [each["ts"] for each in events if each["name"] == "projections A"]
    assert starts_us[1] - starts_us[0] == pytest.approx(row["layer_us"], abs=0.01)


def test_two_batch_overlap_breaks_even_where_sglang_reports_it(screen):
    """SGLang's post of 2025-05-05 finds that it loses at 32 requests per H100, and breaks even between 64 and 128."""
    out = screen(f"{V3} --topology h100-ib --ep 72 --library deepep-v1 --mode low_latency --tokens 32,128 -v")
    assert 64 < int(re.search(r"overlap is faster at a batch above about (\d+)", out)[1]) < 128


def test_the_summary_says_that_memory_limits_the_batch_and_lists_no_failure_of_a_larger_one(screen):
    command = f"{V3} --topology h200-ib --ep 8 --library trtllm --target-ms 999 --context 8192 -v"
    out = screen(command)
    assert re.search(r"Memory limits the batch: only 0\.\d+ GiB per GPU is free\. With --kv-dtype fp8", out)
    assert "does-not-fit" not in out
    out = screen(command, "--kv-dtype", "fp8", "--tokens", 128)
    assert ("Memory limits the batch" in out, "With --kv-dtype fp8" in out) == (True, False)
    assert "at EP8 with 128 tokens per GPU (does-not-fit)" in out
    assert "Memory limits" not in screen(f"{SMALL} --target-ms 15")


def test_commas_separate_topologies_and_prices_but_not_the_name_of_a_file(plan, tmp_path):
    (path := tmp_path / "h100-ib,b.toml").write_text('base = "h100-ib"')
    prices = "--price", "h200-ib=3,b200-ib=5", "--price", f"{path}=2"
    rows = plan(f"{SMALL},b200-ib --tokens 8", "--topology", path, *prices)["recommendation"]
    assert {each["topology"]: each["cost_per_hour"] for each in rows} == {"h200-ib": 24, "b200-ib": 40, str(path): 16}

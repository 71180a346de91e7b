"""Tests `epsim plan`: its step times and costs, its choice of the best candidate, and what it prints."""

import json
import math
import re

import pytest
import tomli_w

from epsim.job.compute.fitted_constants import shipped_compute_calibration
from epsim.report.plan.crossovers import find_crossovers

PLAN_V3 = ["plan", "--model", "deepseek-v3"]
COMPUTE_TIMES = ["--tokens", 100, "--attention-us", 400, "--expert-us", 222]


@pytest.fixture
def ideal_plan(epsim, tmp_path):
    """Runs `epsim plan` in the setting of the bound in arXiv 2505.09343. Each topology is named after its GB/s.

    The paper sends each token to 9 remote experts, as 7000 bytes out and 14000 back, and counts nothing else.
    trtllm sends exactly that, with no header or scales, if ten ranks hold one expert each and a token selects all ten.
    The calibration turns the fixed costs off, so at 50 GB/s a token takes 3.78 us per layer.
    """
    config = {"hidden_size": 7000, "num_experts": 10, "num_experts_per_tok": 10, "num_hidden_layers": 61}
    (tmp_path / "config.json").write_text(json.dumps(config))
    costs = ["gpu.launch_us", "gpu.straggle_us.hopper", "trtllm.dispatch.token_us", "trtllm.combine.rank_us"]
    costs += [f"trtllm.{phase}.{cost}" for phase in ("dispatch", "combine") for cost in ("start_us", "copy_us")]
    constants = dict.fromkeys(costs, 1e-9) | {"nvlink.efficiency.hopper": 1, "hbm.efficiency": 1}
    doubling = {"base": math.log(2), "per_distance": 0, "per_nearby_error": 0}
    (tmp_path / "ideal.json").write_text(json.dumps({"constants": constants, "range_model": doubling}))

    def plan(*arguments, rates_gbytes_s=(50,)):
        topologies = []
        for gbytes_s in rates_gbytes_s:
            gpus = [{"name": f"gpu{index}", "kind": "gpu", "node": 0} for index in range(10)]
            links = [{"ends": [gpu["name"], "switch"], "gbytes_s": gbytes_s, "latency_us": 0} for gpu in gpus]
            wiring = {"gpu": "h100", "device": [*gpus, {"name": "switch", "kind": "nvswitch"}], "link": links}
            (path := tmp_path / f"{gbytes_s}.toml").write_text(tomli_w.dumps(wiring))
            topologies += ["--topology", path]
        ideal = "--model", tmp_path / "config.json", "--calibration", tmp_path / "ideal.json"
        return epsim("plan", *ideal, *topologies, "--library", "trtllm", "--ep", 10, *arguments)

    return plan


def candidates(call, table="candidates"):
    return json.loads(call[1])[table]


def unwrapped(call):
    """Returns the standard output on one line, with single spaces."""
    return " ".join(call[1].split())


@pytest.mark.parametrize(("gbytes_s", "layer_us", "tpot_ms"), [(50, 120.96, 14.76), (900, 6.72, 0.82)])
def test_without_fixed_costs_the_times_equal_the_papers_bound(ideal_plan, gbytes_s, layer_us, tpot_ms):
    """The paper's step is two micro-batches of 32 tokens, whose compute is hidden or takes no time."""
    no_compute = "--attention-us", "1e-6@64", "--expert-us", "1e-6@64"
    micro, step = candidates(ideal_plan("--tokens", "32,64", *no_compute, "--json", rates_gbytes_s=[gbytes_s]))
    assert round(sum(phase["time_us"] for phase in micro["phases"].values()), 2) == layer_us
    assert round(step["communication_ms"], 2) == round(step["tpot_overlapped_ms"], 2) == tpot_ms


def test_tpot_throughput_and_cost_match_hand_arithmetic(ideal_plan):
    (candidate,) = candidates(ideal_plan(*COMPUTE_TIMES, "--price", 3.6, "--json"))
    # A step takes 61 x (400 + 222 + 378) us. trtllm occupies every SM, so overlap hides nothing.
    assert (candidate["tpot_plain_ms"], candidate["tpot_overlapped_ms"]) == pytest.approx((61, 61))
    assert candidate["exposed_us"] == pytest.approx(378)
    assert candidate["tokens_s_gpu"] == pytest.approx(100 / 0.061)
    assert candidate["cost_per_million_tokens"] == pytest.approx(0.61)
    # This calibration's ranges reach a factor of 2. The error of the 62.2% that is compute is independent of that.
    compute = 0.622 * math.log(shipped_compute_calibration().step_range_factor)
    down, up = (math.hypot(compute, math.log((622 + end_us) / 1000)) for end_us in (189, 756))
    assert candidate["tpot_range_ms"] == pytest.approx([61 / math.exp(down), 61 * math.exp(up)])


def test_a_floor_is_neither_ranked_nor_priced(ideal_plan):
    request = "--communication-only", "--price", 1, "--target-ms", 1000, "--max-batch", 128
    slow, fast = candidates(ideal_plan(*request, "--json", rates_gbytes_s=(50, 900)))
    assert slow["communication_ms"] == pytest.approx(18 * fast["communication_ms"])
    assert [slow[key] for key in ("is_floor", "tpot_ms", "tokens_s_gpu", "cost_per_million_tokens")] == [
        True,
        *[None] * 3,
    ]
    out = unwrapped(ideal_plan(*request, "-v", rates_gbytes_s=(50, 900)))
    assert out.startswith("These times count communication alone")
    assert not re.search(r"\$|cheapest|recommended|meets|tokens/s", out)


@pytest.mark.parametrize(("target_ms", "largest"), [(6.2, 10), (14.7, 24), (1000, 64)])
def test_the_largest_batch_within_a_target(ideal_plan, target_ms, largest):
    """Each token adds 61 x 10 us. The search stops at four times the requested batch."""
    times = "--attention-us", "4@1", "--expert-us", "2.22@1"
    (candidate,) = candidates(ideal_plan("--tokens", 16, *times, "--target-ms", target_ms, "--json"))
    assert (candidate["largest_batch"], candidate["meets_target"]) == (largest, largest >= 16)


def test_a_target_that_no_batch_meets_exits_1(ideal_plan):
    status, out, _ = ideal_plan("--tokens", 4, "--target-ms", 0.2)
    assert status == 1
    assert out.startswith("No candidate meets the TPOT target of 0.2 ms")


@pytest.mark.parametrize(("target_ms", "cheapest"), [(70, "50"), (0.5, "900")])
def test_the_cheapest_that_meets_the_target_wins(ideal_plan, target_ms, cheapest):
    """The slow switch takes 0.61 ms per token at a price of 1, and the fast one 0.39 ms at a price of 2."""
    prices = "--price", 1, "--price", "900=2"
    out = ideal_plan(*COMPUTE_TIMES, *prices, "--target-ms", target_ms, rates_gbytes_s=(50, 900))[1]
    assert out.startswith(
        f"{cheapest} with trtllm at EP10 is recommended as the cheapest within a TPOT of {target_ms} ms"
    )


def test_only_candidates_within_the_range_of_their_ratio_cannot_be_told_apart(ideal_plan):
    """Each range is a factor of 2, and 70% of its variance is shared. That leaves 2 ** sqrt(2 x 0.3), or 1.71."""
    rows = candidates(ideal_plan("--json", rates_gbytes_s=(50, 85, 147)))
    assert [each["indistinguishable_from"] for each in rows] == [[1], [0], []]


def test_a_tie_with_a_library_that_the_table_hides_is_reported(epsim):
    out = unwrapped(epsim(*PLAN_V3, "--topology", "h200-ib", "--ep", 8, "--library", "trtllm,nccl-ep", "--tokens", 16))
    assert re.search(r"On h200-ib, it cannot be told apart from (trtllm|nccl-ep LL)\.", out)


@pytest.mark.parametrize(("target_ms", "verdict"), [(45, "misses"), (55, "may meet"), (70, "may miss"), (90, "meets")])
def test_a_target_within_the_range_gets_no_plain_yes_or_no(ideal_plan, target_ms, verdict):
    """A step takes 61 ms, and its range is about 47 to 87 ms."""
    out = ideal_plan(*COMPUTE_TIMES, "--target-ms", target_ms, "--max-batch", 100, "-v")[1]
    assert re.search(rf" 100 +none +61\.0 .* {verdict} +extrapolated$", out, re.MULTILINE)


def test_the_answer_leads_with_the_best_batch_and_gives_the_total_cost_and_the_break_even_prices(ideal_plan):
    """The fast switch takes 61 x (622 + 21) us for 100 tokens, and the slow one 61 ms. The search stops at 400."""
    request = *COMPUTE_TIMES, "--gpus", 25, "--price", 1, "--target-ms", 250
    out = unwrapped(ideal_plan(*request, rates_gbytes_s=(50, 900)))
    assert re.match(
        r"900 with trtllm at EP10 .* \$0\.109 per million output tokens \(.*?\), at 400 requests per GPU", out
    )
    assert "2 such groups, on 20 GPUs. Those serve 51,000 tokens/s, and cost $20.0 per hour, or $14,600" in out
    assert (
        "56% higher than predicted, or if its price fell to $0.643 per GPU-hour, or if that of 900 rose to $1.56."
        in out
    )


def test_assumptions_about_an_nvidia_smi_listing_are_reported(epsim, tmp_path):
    (listing := tmp_path / "topo.txt").write_text("\tGPU0\tGPU1\nGPU0\t X \tNV18\nGPU1\tNV18\t X \n")
    where = "--model", "qwen3-30b-a3b", "--topology", listing, "--ep", 2, "--library", "nccl"
    for call in epsim("plan", *where), epsim("sweep", *where, "--vary", "workload.tokens=1,2"):
        assert "gpu: h100, since the model is not stated" in unwrapped(call)


def test_failures_name_only_the_candidates_that_fail(epsim):
    """On H100 nothing fits at EP8. At EP16 everything fits, except the 28 GiB low-latency buffers for 2048 tokens."""
    where = "--topology", "h100-ib", "--ep", "8,16", "--library", "deepep-v1", "--tokens", "8,2048"
    out = unwrapped(epsim(*PLAN_V3, *where, "--communication-only", "-v"))
    assert "what every library at EP8; deepep-v1 LL at EP16 with 2048 tokens per GPU (does-not-fit)" in out
    # An expert takes 2.38 GiB over 58 layers, so 60 GiB hold the shared one and 24 of the 256.
    assert "The experts need 11 GPUs or more." in out


def test_a_prefill_table_keeps_each_row_on_one_line(epsim):
    where = "--topology", "h20-roce", "--ep", 16, "--tokens", 4096, "--library", "deepep-v1"
    out = epsim(*PLAN_V3, *where, "--mode", "normal", "--set", "cluster.nic_gbit=25", "-v")[1]
    assert re.search(r"^h20-roce +16 +deepep-v1 normal +4,096 +\d+ \+ \d+ .* extrapolated$", out, re.MULTILINE)


@pytest.mark.parametrize("command", ["plan", "run", "sweep --vary workload.seed=0,1"])
def test_no_output_replaces_an_input(epsim, tmp_path, command):
    text = json.dumps({"hidden_size": 2048, "num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 1})
    (config := tmp_path / "config.json").write_text(text)
    status, _, err = epsim(*command.split(), "--model", config, "--topology", "nvl72", "--ep", 8, "--csv", config)
    assert (status, "this is the input" in err, config.read_text()) == (2, True, text)


def test_a_receive_hook_lets_overlap_hide_rdma_but_not_nvlink(epsim):
    times = "--attention-us", 500, "--expert-us", 500, "--framework", "vllm"
    where = "--topology", "h100-ib", "--topology", "nvl72", "--library", "deepep-v1", "--mode", "low_latency"
    rows = {each["topology"]: each for each in candidates(epsim(*PLAN_V3, *where, "--ep", 16, *times, "--json"))}
    assert rows["h100-ib"]["tpot_overlapped_ms"] < 0.9 * rows["h100-ib"]["tpot_plain_ms"]
    assert rows["nvl72"]["tpot_overlapped_ms"] > 0.99 * rows["nvl72"]["tpot_plain_ms"]


def test_a_crossover_lies_where_the_gain_is_zero():
    assert list(find_crossovers({16: -10, 32: 30, 64: 10, 128: -30})) == [(20, True), (80, False)]


def test_a_plain_all_to_all_is_faster_where_fixed_costs_dominate(epsim):
    """Across nodes hybrid-ep has a high fixed cost, but it sends a token once per node instead of once per expert."""
    where = "--topology", "h100-ib", "--ep", 16, "--library", "hybrid-ep,nccl"
    out = epsim(*PLAN_V3, *where, "--tokens", "16,2048", "--communication-only", "-v")[1]
    assert re.search(r"^h100-ib +16 +0\.\d\d +[1-9]\.\d\d +nccl is faster below \d+$", out, re.MULTILINE)


def test_ep_sizes_that_do_not_divide_the_experts_get_redundant_experts(epsim):
    where = "--topology", "h800-ib", "--library", "deepep-v1", "--mode", "low_latency", "--tokens", 8
    rows = candidates(epsim(*PLAN_V3, *where, "--ep", "32,48,72,144", "--json"))
    assert {each["ep"]: each["redundant_experts"] for each in rows} == {32: 0, 48: 32, 72: 32, 144: 32}
    assert all(each["works"] for each in rows)


def test_default_ep_sizes_follow_the_budget_and_the_hardware(epsim):
    where = "--topology", "nvl72", "--topology", "h100-no-nic", "--library", "trtllm", "--tokens", 1
    rows = candidates(epsim(*PLAN_V3, *where, "--gpus", 82, "--json"))
    assert sorted(each["ep"] for each in rows if each["topology"] == "nvl72") == [8, 16, 32, 64, 72, 80]
    assert sorted(each["ep"] for each in rows if each["topology"] == "h100-no-nic") == [8, 16, 32, 64, 80]


def test_experts_that_do_not_fit_rule_a_candidate_out(epsim):
    request = *PLAN_V3, "--topology", "h100-ib", "--library", "nccl", "--ep", 8, "--json"
    (candidate,) = candidates(call := epsim(*request))
    assert candidate["weight_bytes"] == (32 + 1) * 58 * 3 * 7168 * 2048
    assert (call[0], candidate["outcome"], candidate["works"]) == (1, "ok", False)
    assert epsim(*request, "--weight-bits", 4)[0] == epsim(*request, "--reserve-gib", 1, "--communication-only")[0] == 0
    assert epsim(*request, "--weight-bits", 4, "--reserve-gib", 41)[0] == 1


def test_memory_reports_the_largest_max_tokens_that_the_library_accepts(epsim):
    """As in vLLM issue 57894, with hidden 5120 and 448 experts, 1840 tokens take 31.94 GiB, and the limit is 32."""
    sizes = "--set", "workload.hidden=5120", "--set", "workload.experts=448"
    where = "--topology", "b200-ib", "--library", "deepep-v1", "--mode", "low_latency", "--ep", 16
    assert re.search(r" 1,840 +31\.94 +buffer-too-large", epsim(*PLAN_V3, *sizes, *where, "--memory")[1])


def test_nodes_without_nics_can_be_planned_with_tcp(epsim):
    rows = candidates(epsim(*PLAN_V3, "--topology", "h100-no-nic", "--ep", 16, "--tokens", 8, "--json"))
    assert {each["library"] for each in rows if each["works"]} == {"nccl", "nccl-agrs"}


def test_the_output_fits_100_columns_and_says_what_fails(epsim):
    request = *PLAN_V3, "--topology", "l20-pcie", "--topology", "nvl72", "--ep", 32, "--tokens", 2
    status, out, _ = epsim(*request, "-v")
    assert status == 0
    assert max(map(len, out.splitlines())) <= 100
    assert re.search(r"^l20-pcie +32 +nccl(-agrs)? .* extrapolated$", out, re.MULTILINE)
    assert re.search(r"needs-sm90\)\n +why .*sm_89\n +fix +Use nccl", out)
    rows = candidates(epsim(*request, "--json"))
    keys = {"topology", "library", "mode", "ep", "tokens", "outcome", "phases", "evidence", "buffer_bytes", "findings"}
    assert all(each.keys() >= keys for each in rows)
    assert [each["works"] for each in rows] == sorted((each["works"] for each in rows), reverse=True)
    working = {each["library"] for each in rows if each["works"] and each["topology"] == "l20-pcie"}
    assert working == {"nccl", "nccl-agrs", "uccl-ep"}
    assert "mori" not in {each["library"] for each in rows}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --gpus"),
        ("--gpus 0", "--gpus 0: expected 1 to"),
        ("--gpus 8 --ep 16", "the number of --gpus"),
        ("--gpus 8 --tokens 128 --max-batch 64", "--tokens 128 is above --max-batch 64"),
        ("--gpus 8 --tokens 1e3", "expected whole numbers"),
        ("--gpus 8 --topology nvl27", "Did you mean 'nvl72'"),
        ("--gpus 8 --library deepep", "Did you mean"),
        ("--ep 16 --topology h100-no-nic --set cluster.nodes=1", "has only 8 GPUs"),
        ("--gpus 8 --attention-us 100 --communication-only", "remove --attention-us"),
        ("--gpus 8 --context 0", "--context 0: expected 1 to"),
        ("--gpus 8 --phase prefil", "Did you mean 'prefill'"),
        ("--gpus 8 --phase training --price 1", "remove --price"),
        ("--gpus 8 --weights int4", "not a known format"),
        ("--gpus 8 --weights fp8 --weight-bits 8", "either --weights or --weight-bits"),
        ("--gpus 8 --kv-dtype nvfp4", "not a known format"),
        ("--gpus 8 --attention-tp 3", "does not divide the model's 128 heads"),
        ("--ep 12 --attention-tp 8", "does not divide the EP size 12"),
        ("--gpus 8 --mtp-draft-tokens 2", "needs --mtp-accepted"),
        ("--gpus 8 --mtp-draft-tokens 2 --mtp-accepted 3.5", "expected 1 to one more"),
        ("--gpus 8 --framework trt", "--framework 'trt'"),
        ("--requests-per-s 5 --input-tokens 9", "also needs --output-tokens, --ttft-ms, --target-ms"),
        ("--requests-per-s nan --input-tokens 9 --output-tokens 9 --ttft-ms 9 --target-ms 9", "--requests-per-s"),
        (
            "--requests-per-s 5 --input-tokens 9 --output-tokens 9 --ttft-ms 9 --target-ms 9 --context 9",
            "remove --context",
        ),
        ("--gpus 8 --tokens 8,16 --attention-us 100 --expert-us 100", "at which batch"),
        ("--gpus 8 --price nvl72=3", "must name exactly one --topology"),
        ("--gpus 8 --topology nvl72 --price nvl72=3", "missing for h100-ib"),
        ("--gpus 8 --price nan", "not a number above zero"),
        ("--gpus 8 --target-ms -1", "not a number above zero"),
        ("--gpus 8 --set workload.ep=8", "use --ep"),
        ("--gpus 8 --set stack.options.num_sms=8", "not every library has"),
        ("--gpus 8 --report missing/plan.html", "cannot be written"),
    ],
)
def test_bad_input_exits_2_before_any_work(epsim, monkeypatch, arguments, message):
    monkeypatch.delattr("epsim.studies.simulation_pool.SimulationPool.run")
    status, out, err = epsim(*PLAN_V3, "--topology", "h100-ib", *arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_a_hang_that_was_looked_up_is_marked_as_a_known_failure(epsim):
    arguments = "plan --model qwen3-30b-a3b --topology l20-pcie --ep 8 --library deepep-v1 --mode normal --tokens 8 -v"
    _, out, _ = epsim(*arguments.split())
    assert re.search(r"peer-atomic-lost.* note This is a known failure", " ".join(out.split()))

import json
import re

import pytest
import tomli_w

from epsim.job.workload.model_presets import Model
from epsim.report.plan_crossovers import crossings
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.step_time import ComputeProfile, LayerTime, StepTime, with_two_batch_overlap, without_overlap
from epsim.studies.run_summary import Estimate

GIB = 2**30
V3 = ["plan", "--model", "deepseek-v3"]
SERVING = ["--tokens", 100, "--attention-us", 400, "--expert-us", 222]


@pytest.fixture
def paper(epsim, tmp_path):
    """Plans for the setting of arXiv 2505.09343's bound, on switches named after their GB/s.

    The paper sends each token to 9 remote experts, as 7000 bytes out and 14000 back, and counts nothing else.
    trtllm sends just that, with no header or scales, if ten ranks hold an expert each and a token selects all ten.
    The calibration turns the fixed costs off. So on the 50 GB/s switch a token costs 3.78 us a layer.
    """
    config = {"hidden_size": 7000, "num_experts": 10, "num_experts_per_tok": 10, "num_hidden_layers": 61}
    (tmp_path / "config.json").write_text(json.dumps(config))
    costs = ["gpu.launch_us", "gpu.straggle_us.hopper", "trtllm.dispatch.token_us"]
    costs += [f"trtllm.{phase}.{cost}" for phase in ("dispatch", "combine") for cost in ("start_us", "copy_us")]
    constants = dict.fromkeys(costs, 1e-9) | {"nvlink.efficiency.hopper": 1, "hbm.efficiency": 1}
    (tmp_path / "ideal.json").write_text(json.dumps({"constants": constants}))

    def plan(*arguments, rates=(50,)):
        topologies = []
        for gbytes_s in rates:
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


def words(call):
    return " ".join(call[1].split())


@pytest.mark.parametrize(("gbytes_s", "layer_us", "tpot_ms"), [(50, 120.96, 14.76), (900, 6.72, 0.82)])
def test_without_fixed_costs_the_papers_bound_comes_out(paper, gbytes_s, layer_us, tpot_ms):
    """The paper's step is two micro-batches of 32 tokens, whose compute is hidden or nil."""
    nil = "--attention-us", "1e-6@64", "--expert-us", "1e-6@64"
    micro, step = candidates(paper("--tokens", "32,64", *nil, "--json", rates=[gbytes_s]))
    assert round(sum(phase["time_us"] for phase in micro["phases"].values()), 2) == layer_us
    assert round(step["communication_ms"], 2) == round(step["tpot_overlapped_ms"], 2) == tpot_ms


def test_a_step_its_throughput_and_its_cost(paper):
    (found,) = candidates(paper(*SERVING, "--price", 3.6, "--json"))
    # 61 x (400 + 222 + 378) us. trtllm holds every SM, so overlap hides nothing.
    assert (found["tpot_plain_ms"], found["tpot_overlapped_ms"]) == pytest.approx((61, 61))
    assert found["exposed_us"] == pytest.approx(378)
    assert found["tokens_s_gpu"] == pytest.approx(100 / 0.061)
    assert found["cost_per_million_tokens"] == pytest.approx(0.61)
    # An extrapolated time may be off by a factor of 2, and the compute is not.
    assert found["tpot_range_ms"] == pytest.approx([0.061 * (622 + 189), 0.061 * (622 + 756)])


def test_without_compute_times_it_is_a_floor(paper):
    (found,) = candidates(paper("--json"))
    assert (found["is_floor"], found["tpot_ms"], found["tokens_s_gpu"]) == (True, None, None)
    assert "communication floor" in words(paper())


@pytest.mark.parametrize(("target_ms", "largest"), [(6.2, 10), (14.7, 24), (1000, 64)])
def test_the_largest_batch_within_a_target(paper, target_ms, largest):
    """A token adds 61 x 10 us. The search stops at four times the batch asked for."""
    times = "--attention-us", "4@1", "--expert-us", "2.22@1"
    (found,) = candidates(paper("--tokens", 16, *times, "--target-ms", target_ms, "--json"))
    assert (found["largest_batch"], found["meets_target"]) == (largest, largest >= 16)


def test_a_target_that_no_batch_meets_exits_1(paper):
    status, out, _ = paper("--tokens", 4, "--target-ms", 0.2)
    assert status == 1
    assert out.startswith("Nothing meets 0.2 ms")


@pytest.mark.parametrize(("target_ms", "cheapest"), [(70, "50"), (50, "900")])
def test_the_cheapest_that_meets_the_target_wins(paper, target_ms, cheapest):
    """The slow switch takes 61 ms at a price of 1, and the fast one 39 ms at a price of 2."""
    out = paper(*SERVING, "--price", 1, "--price", "900=2", "--target-ms", target_ms, rates=(50, 900))[1]
    assert out.startswith(f"{cheapest} with trtllm at EP10 is the cheapest within {target_ms} ms")


def test_only_candidates_whose_ranges_overlap_cannot_be_told_apart(paper):
    """Each range is a factor of 2 either way, so rates must differ by more than 4."""
    found = candidates(paper("--json", rates=(50, 150, 900)))
    assert [each["indistinguishable_from"] for each in found] == [[], [2], [1]]
    assert "cannot be told apart: 1 from 2-3; 2 from 3-4; 3 from 4." in words(paper(rates=(50, 100, 150, 300, 10)))


def test_a_tie_with_a_library_that_the_table_hides_is_told(epsim):
    out = words(epsim(*V3, "--topology", "h100-ib", "--ep", 16, "--library", "deepep-v2,nccl", "--tokens", 16))
    assert "On the same GPUs, deepep-v2 cannot be told apart from nccl." in out


@pytest.mark.parametrize(("target_ms", "verdict"), [(45, "misses"), (55, "may meet"), (70, "may miss"), (90, "meets")])
def test_a_target_within_the_range_gets_no_plain_yes_or_no(paper, target_ms, verdict):
    """A step takes 61 x (622 + 189 to 756) us: 49.5 to 84.1 ms."""
    out = paper(*SERVING, "--target-ms", target_ms, "--max-batch", 100)[1]
    assert re.search(rf"49\.5-84\.1 .* {verdict}$", out, re.MULTILINE)
    assert ("its likely range reaches 84.1 ms" in out) == (verdict == "may miss")


def test_a_floor_never_meets_a_target_for_certain(paper):
    out = paper("--tokens", 4, "--target-ms", 1000, "--max-batch", 4)[1]
    assert (bool(re.search(" may miss$", out, re.MULTILINE)), " meets\n" in out) == (True, False)


def test_the_answer_counts_the_budget_and_a_losers_own_batch(paper):
    """The fast switch takes 61 x (622 + 21) us, or 39.2 ms. The slow one takes 0.61 ms a token, at 1 an hour."""
    out = words(paper(*SERVING, "--gpus", 25, "--price", 1, "--target-ms", 40, rates=(50, 900)))
    assert "The 25 GPUs hold 2 such groups, with 5 left over, for 50,990 tokens/s." in out
    assert "trtllm at EP10 does at 65 tokens a GPU and 0.169 for a million tokens" in out


def test_each_end_of_a_range_takes_the_schedule_that_is_faster_there():
    candidate = Candidate(*[None] * 4)
    vars(candidate).update(plain=StepTime(Estimate(50, 45, 61), 0), two_batch=StepTime(Estimate(57, 56, 58), 0))
    assert candidate.step_ms == (50, 45, 58)


def test_what_was_assumed_of_a_pasted_listing_is_said(epsim, tmp_path):
    (listing := tmp_path / "topo.txt").write_text("\tGPU0\tGPU1\nGPU0\t X \tNV18\nGPU1\tNV18\t X \n")
    where = "--model", "qwen3-30b-a3b", "--topology", listing, "--ep", 2, "--library", "nccl"
    for call in epsim("plan", *where), epsim("sweep", *where, "--vary", "workload.tokens=1,2"):
        assert "gpu: h100, since the model is not stated" in words(call)


def test_failures_name_only_the_candidates_that_fail(epsim):
    """On H100 nothing fits at EP8, and at EP16 only low latency's 28 GiB of buffers for 2048 tokens do not."""
    where = "--topology", "h100-ib", "--ep", "8,16", "--library", "deepep-v1", "--tokens", "8,2048"
    out = words(epsim(*V3, *where))
    assert "what every library at EP8; deepep-v1 LL at EP16 and 2048 tokens (does-not-fit)" in out
    # An expert takes 2.38 GiB over 58 layers, so 60 GiB hold the shared one and 24 of the 256.
    assert "The experts need 11 GPUs or more." in out


def test_a_prefill_table_keeps_each_row_on_one_line(epsim):
    where = "--topology", "h20-roce", "--ep", 16, "--tokens", 4096, "--library", "deepep-v1"
    out = epsim(*V3, *where, "--mode", "normal", "--set", "cluster.nic_gbit=25")[1]
    assert re.search(r"^1 +h20-roce +16 +deepep-v1 normal +\d+ \+ \d+ .* extrapolated$", out, re.MULTILINE)


@pytest.mark.parametrize("command", ["plan", "run", "sweep --vary workload.seed=0,1"])
def test_no_output_replaces_an_input(epsim, tmp_path, command):
    text = json.dumps({"hidden_size": 2048, "num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 1})
    (config := tmp_path / "config.json").write_text(text)
    status, _, err = epsim(*command.split(), "--model", config, "--topology", "nvl72", "--ep", 8, "--csv", config)
    assert (status, "this is the input" in err, config.read_text()) == (2, True, text)


@pytest.mark.parametrize(
    ("half", "layer_us", "exposed_us"),
    [
        pytest.param({"compute_us": 60, "gpu_us": 0}, 120, 0, id="all hidden"),
        pytest.param({"compute_us": 60, "gpu_us": 10}, 140, 20, id="the SMs that it holds show"),
        pytest.param({"compute_us": 30, "gpu_us": 10}, 100, 40, id="the fabric is the busier"),
    ],
)
def test_two_batch_overlap(half, layer_us, exposed_us):
    model = Model(hidden=1, experts=1, topk=1, moe_layers=10, num_layers=12)
    whole = LayerTime(communication_us=Estimate(90, 80, 100), gpu_us=0, compute_us=100)
    schedule = with_two_batch_overlap(model, whole, LayerTime(communication_us=Estimate(50, 40, 60), **half))
    assert (schedule.step_ms.value, schedule.exposed_us) == pytest.approx(((10 * layer_us + 200) / 1e3, exposed_us))
    assert without_overlap(model, whole).step_ms == pytest.approx((2.1, 2.0, 2.2))


def test_a_receive_hook_lets_overlap_hide_rdma_but_not_nvlink(epsim):
    times = "--attention-us", 500, "--expert-us", 500
    where = "--topology", "h100-ib", "--topology", "nvl72", "--library", "deepep-v1", "--mode", "low_latency"
    found = {each["topology"]: each for each in candidates(epsim(*V3, *where, "--ep", 16, *times, "--json"))}
    assert found["h100-ib"]["tpot_overlapped_ms"] < 0.9 * found["h100-ib"]["tpot_plain_ms"]
    assert found["nvl72"]["tpot_overlapped_ms"] > 0.99 * found["nvl72"]["tpot_plain_ms"]


def test_a_profile_is_straight_between_and_beyond_its_batches():
    assert [ComputeProfile({32: 100, 64: 132, 128: 260}).at(tokens) for tokens in (16, 48, 256)] == [84, 116, 516]
    assert [ComputeProfile({100: 50}).at(tokens) for tokens in (10, 200)] == [5, 100]
    assert ComputeProfile({10: 10, 20: 100}).at(5) == 5


def test_a_crossover_lies_where_the_margin_is_zero():
    assert list(crossings({16: -10, 32: 30, 64: 10, 128: -30})) == [(20, True), (80, False)]


def test_a_plain_all_to_all_wins_where_fixed_costs_rule(epsim):
    """Across nodes hybrid-ep starts slowly, and then sends a token once to a node and not once to each expert."""
    out = epsim(*V3, "--topology", "h100-ib", "--ep", 16, "--library", "hybrid-ep,nccl", "--tokens", "16,2048")[1]
    assert re.search(r"^h100-ib +16 +0\.\d\d +[1-9]\.\d\d +nccl wins below \d+$", out, re.MULTILINE)


def test_wide_eps_get_redundant_experts(epsim):
    where = "--topology", "h800-ib", "--library", "deepep-v1", "--mode", "low_latency", "--tokens", 8
    found = candidates(epsim(*V3, *where, "--ep", "32,48,72,144", "--json"))
    assert {each["ep"]: each["redundant_experts"] for each in found} == {32: 0, 48: 32, 72: 32, 144: 32}
    assert all(each["works"] for each in found)


def test_widths_follow_the_budget_and_the_hardware(epsim):
    where = "--topology", "nvl72", "--topology", "h100-no-nic", "--library", "trtllm", "--tokens", 1
    found = candidates(epsim(*V3, *where, "--gpus", 82, "--json"))
    assert sorted(each["ep"] for each in found if each["topology"] == "nvl72") == [8, 16, 32, 64, 72, 80]
    assert [each["ep"] for each in found if each["topology"] == "h100-no-nic"] == [8]


def test_experts_that_do_not_fit_rule_a_candidate_out(epsim):
    request = *V3, "--topology", "h100-ib", "--library", "nccl", "--ep", 8, "--json"
    (found,) = candidates(call := epsim(*request))
    assert found["weight_bytes"] == (32 + 1) * 58 * 3 * 7168 * 2048
    assert (call[0], found["outcome"], found["works"]) == (1, "ok", False)
    assert epsim(*request, "--weight-bits", 4)[0] == epsim(*request, "--reserve-gib", 1)[0] == 0


def test_the_largest_legal_buffer(epsim):
    """vLLM issue 57894: with hidden 5120 and 448 experts, 1840 tokens take 31.94 GiB, and the limit is 32."""
    sizes = "--set", "workload.hidden=5120", "--set", "workload.experts=448"
    where = "--topology", "b200-ib", "--library", "deepep-v1", "--mode", "low_latency", "--ep", 16
    assert re.search(r" 1,840 +31\.94 +buffer-too-large", epsim(*V3, *sizes, *where, "--memory")[1])


def test_a_buyers_table_fits_100_columns_and_says_what_fails(epsim):
    request = *V3, "--topology", "l20-pcie", "--topology", "nvl72", "--ep", 32, "--tokens", 32
    status, out, _ = epsim(*request)
    assert status == 0
    assert max(map(len, out.splitlines())) <= 100
    assert re.search(r"^2 +l20-pcie +32 +nccl .* NIC .* extrapolated$", out, re.MULTILINE)
    assert re.search(r"needs-sm90\)\n +why .*sm_89\n +fix +Use nccl", out)
    found = candidates(epsim(*request, "--json"))
    keys = {"topology", "library", "mode", "ep", "tokens", "outcome", "phases", "evidence", "buffer_bytes", "findings"}
    assert all(each.keys() >= keys for each in found)
    assert [each["works"] for each in found] == [True] * 7 + [False] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --gpus"),
        ("--gpus 0", "--gpus 0: expected 1 to"),
        ("--gpus 8 --ep 16", "the number of --gpus"),
        ("--gpus 8 --target-ms 50 --max-batch 64", "--tokens 128 is above --max-batch 64"),
        ("--gpus 8 --tokens 1e3", "expected whole numbers"),
        ("--gpus 8 --topology nvl27", "Did you mean 'nvl72'"),
        ("--gpus 8 --library deepep", "Did you mean"),
        ("--ep 16 --topology h100-no-nic", "has only 8 GPUs"),
        ("--gpus 8 --attention-us 100", "need each other"),
        ("--gpus 8 --tokens 8,16 --attention-us 100 --expert-us 100", "at which batch"),
        ("--gpus 8 --price nvl72=3", "not one --topology"),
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
    status, out, err = epsim(*V3, "--topology", "h100-ib", *arguments.split())
    assert (status, out) == (2, "")
    assert message in err

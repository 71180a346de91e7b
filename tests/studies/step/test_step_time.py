"""Tests that a step obeys physics, and how its errors combine."""

import math
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsim import Scenario
from epsim.formats.result import Phase, Result
from epsim.job.compute.number_formats import BF16, FP8, MXFP4, NVFP4
from epsim.job.compute.step_shape import StepShape
from epsim.job.topology.part_catalogue import load_gpu
from epsim.job.workload.model_presets import MODEL_PRESETS
from epsim.studies.run_summary import RunSummary
from epsim.studies.step.call_profile import CallProfile
from epsim.studies.step.error_sources import Reach, ratio_with_range, with_range
from epsim.studies.step.own_times import ComputeProfile
from epsim.studies.step.simulated_batch import SimulatedBatch
from epsim.studies.step.step_evidence import StepEvidence
from epsim.studies.step.step_setup import StepSetup
from epsim.studies.step.step_time import SimulatedStep

# These are the attention weights per layer, the BF16 KV bytes per token and the FLOPs per query and key of all layers.
# Only layers with full attention are counted, and sparse attention is left out.
BY_HAND = {
    "deepseek-v3": (187.1e6, 70_272, 61 * 2 * 128 * 320),
    "kimi-k2": (101.1e6, 70_272, 61 * 2 * 64 * 320),
    "qwen3-235b-a22b": (71.3e6, 192_512, 94 * 4 * 64 * 128),
    "gpt-oss-120b": (26.5e6, 36_864, 18 * 4 * 64 * 64),
}


@cache
def instant_run():
    """Communication that takes no time and few SMs leaves only the compute, which makes the bounds tight."""
    names = ("dispatch", "combine")
    phases = dict.fromkeys(names, Phase(time_us=1e-6, range_us=(1e-6, 1e-6)))
    result = Result(outcome="ok", evidence="calibrated", phases=phases)
    return RunSummary(result=result, calls=dict.fromkeys(names, CallProfile.of_one_kernel(1, 1e-6)))


def step_of(model, gpu, ep, shape, **own_times):
    cluster, workload = {"topology": "h100-ib", "gpu": gpu}, {"model": model, "ep": ep}
    scenario = Scenario.parse({"cluster": cluster, "stack": {"library": "nccl"}, "workload": workload})
    setup = StepSetup(scenario=scenario, model=MODEL_PRESETS[model], shape=shape, overlaps=("none", "tbo"), **own_times)
    return SimulatedStep(SimulatedBatch(setup, instant_run()), SimulatedBatch(setup.second, instant_run()))


shapes = st.builds(
    StepShape,
    phase=st.sampled_from(["decode", "prefill"]),
    batch=st.sampled_from([1, 2, 7, 64, 500, 4096, 16384]),
    context=st.sampled_from([1, 300, 4096, 131072]),
    weights=st.sampled_from([BF16, FP8, NVFP4, MXFP4]),
    kv=st.sampled_from([BF16, FP8]),
    draft_tokens=st.sampled_from([0, 0, 3]),
)
gpus = st.sampled_from(["a100", "l20", "h20", "h100", "h200", "b200", "gb300", "mi300x", "mi355x", "rtx-pro-6000"])


@settings(max_examples=80)
@given(st.sampled_from(sorted(BY_HAND)), gpus, st.sampled_from([2, 8, 16]), shapes, st.booleans())
def test_no_step_beats_reading_its_weights_and_kv_cache_or_its_flops_at_peak(name, gpu, ep, shape, has_own_times):
    model, part, (attention_weights, kv_bytes, key_flops) = MODEL_PRESETS[name], load_gpu(gpu), BY_HAND[name]
    expert_weights, local_experts = 3 * model.hidden * model.moe_intermediate_size, model.experts // ep
    experts_read = local_experts * (1 - math.exp(-shape.rows * model.topk / local_experts)) + model.shared_experts
    weights = model.num_layers * attention_weights + model.moe_layers * experts_read * expert_weights
    read_bytes, keys = weights * shape.weights.size_bytes, shape.context / 2
    if shape.phase == "decode":
        read_bytes, keys = read_bytes + shape.batch * shape.context * kv_bytes * shape.kv.size_bytes / 2, shape.context
    active = (
        model.num_layers * attention_weights + model.moe_layers * (model.topk + model.shared_experts) * expert_weights
    )
    eight_bit = part.fp8_tflops or part.bf16_tflops
    product_tflops = part.bf16_tflops if shape.weights is BF16 else eight_bit if shape.weights is FP8 else 0
    flops_ms = (
        shape.rows
        * (2 * active / (product_tflops or max(eight_bit, part.fp4_tflops)) + keys * key_flops / eight_bit)
        / 1e9
    )
    impossible = ComputeProfile({1: 1e-3})
    own_times = {"attention_profile": impossible, "expert_profile": impossible} if has_own_times else {}
    low_ms = StepEvidence(step_of(name, gpu, ep, shape, **own_times)).step_ms.low
    assert low_ms >= 0.999 * max(read_bytes / part.hbm_gbytes_s / 1e6, flops_ms)


def test_the_experts_take_longer_in_a_narrower_group():
    shape = StepShape(phase="decode", batch=64, context=2048)
    stages = [step_of("deepseek-v3", "h200", ep, shape).whole.stage_us() for ep in (8, 32)]
    narrow_us, wide_us = (each["experts up"] + each["experts down"] for each in stages)
    # An H200 reads 32 experts of 44 MB in 294 us, and 8 in 73 us.
    assert 294 < narrow_us < 1.5 * 294
    assert 73 < wide_us < narrow_us / 2


def test_a_draft_adds_one_layer_and_the_head_at_one_token_per_request():
    drafted = step_of("deepseek-v3", "h200", 16, StepShape(phase="decode", batch=8, context=99, draft_tokens=2))
    single = step_of("deepseek-v3", "h200", 16, StepShape(phase="decode", batch=8, context=99))
    stage_us, host = drafted.whole.stage_us(), drafted.whole.calibration.step
    verify_us = 58 * drafted.plain.layer_us + 3 * (stage_us["projections"] + stage_us["attention"] + stage_us["dense"])
    drafts_us = 2 * (single.plain.layer_us + single.whole.stage_us()["head"])
    expected_us = verify_us + stage_us["head"] + drafts_us + host.overhead_us + 8 * host.request_us
    assert drafted.plain.step_ms == pytest.approx(expected_us / 1e3)


def test_a_compute_profile_is_linear_between_and_beyond_its_batches():
    profile = ComputeProfile({32: 100, 64: 132, 128: 260})
    assert [profile.interpolate_us(tokens) for tokens in (16, 48, 256)] == [84, 116, 516]
    assert [ComputeProfile({100: 50}).interpolate_us(tokens) for tokens in (10, 200)] == [5, 100]
    assert ComputeProfile({10: 10, 20: 100}).interpolate_us(5) == 5


def test_independent_errors_add_in_quadrature_and_shared_ones_cancel():
    one, other = {"shared": Reach(0.4, 0.4), "own": Reach(0, 0.3)}, {"shared": Reach(0.4, 0.4)}
    assert with_range(2, one) == pytest.approx((2, 2 / math.exp(0.4), 2 * math.exp(0.5)))
    assert ratio_with_range(2, one, other) == pytest.approx((2, 2, 2 * math.exp(0.3)))
    assert ratio_with_range(0.5, other, one) == pytest.approx((0.5, 0.5 / math.exp(0.3), 0.5))
    assert ratio_with_range(1, {"shared": Reach(0.1, 0.1)}, other) == pytest.approx((1, math.exp(-0.3), math.exp(0.3)))

"""Tests the compute model's FLOPs and bytes against hand arithmetic from the models' configs."""

import pytest

from epsim.job.compute.attention import AttentionBatch, attention_kernels, grouped_query_core, latent_core
from epsim.job.compute.kernel_work import KernelWork, experts_with_rows
from epsim.job.compute.layer import ExpertShare, expected_max_over_mean_load, layer_kernels
from epsim.job.compute.memory import expert_weight_bytes, kv_cache_bytes, other_weight_bytes
from epsim.job.compute.number_formats import BF16, FP8, MXFP4, NVFP4
from epsim.job.compute.roofline import KernelConstants, find_peaks, kernels_us
from epsim.job.compute.step_shape import StepShape
from epsim.job.topology.part_catalogue import load_gpu
from epsim.job.workload.model_presets import MODEL_PRESETS

V3 = MODEL_PRESETS["deepseek-v3"]


def attention_of(name):
    return MODEL_PRESETS[name].architecture.attention


def decode(**changes):
    return StepShape(**{"phase": "decode", "batch": 1, "context": 1000} | changes)


@pytest.mark.parametrize(
    ("name", "million_weights"),
    [("deepseek-v3", 187.1), ("kimi-k2", 101.1), ("qwen3-235b-a22b", 71.3), ("gpt-oss-120b", 26.5)],
)
@pytest.mark.parametrize("is_prefill", [False, True])
def test_attention_has_the_weights_of_its_config(name, million_weights, is_prefill):
    batch = AttentionBatch(is_prefill=is_prefill, tokens=1, context=1)
    kernels = attention_kernels(attention_of(name), MODEL_PRESETS[name].hidden, batch, BF16)
    products = [each for each in kernels.projections + kernels.core if each.kind == "gemm"]
    assert round(sum(each.flops for each in products) / 2e6, 1) == million_weights


@pytest.mark.parametrize(
    ("name", "changes", "size_bytes"),
    [
        ("deepseek-v3", {}, 61 * 576 * 2 * 1000),
        ("deepseek-v3", {"kv": FP8, "batch": 3}, 61 * 576 * 3000),
        ("deepseek-v3", {"attention_tp": 8}, 8 * 61 * 576 * 2 * 1000),  # Every GPU of the group has a copy.
        ("deepseek-v3", {"draft_tokens": 3}, 62 * 576 * 2 * 1000),
        ("deepseek-v3", {"phase": "prefill", "batch": 4000}, 61 * 576 * 2 * 4000),
        ("deepseek-v3.2", {}, 61 * (576 * 2 + 132) * 1000),
        ("qwen3-235b-a22b", {}, 192_512 * 1000),
        ("qwen3-235b-a22b", {"attention_tp": 4}, 192_512 * 1000),
        ("qwen3-235b-a22b", {"attention_tp": 8}, 2 * 192_512 * 1000),  # It has only 4 KV heads.
        ("gpt-oss-120b", {}, 36_864 * (1000 + 128)),
    ],
)
def test_the_size_of_the_kv_cache(name, changes, size_bytes):
    assert kv_cache_bytes(MODEL_PRESETS[name], decode(**changes)) == size_bytes


@pytest.mark.parametrize(
    ("name", "billions"),
    [("deepseek-v3", 671), ("kimi-k2", 1026), ("qwen3-235b-a22b", 235), ("gpt-oss-120b", 117), ("mixtral-8x7b", 47)],
)
def test_the_weights_add_up_to_the_size_on_the_model_card(name, billions):
    model, shape = MODEL_PRESETS[name], decode(weights=BF16)
    assert (
        round((expert_weight_bytes(model, shape, model.experts) + other_weight_bytes(model, shape)) / 2e9) == billions
    )


def test_the_cores_have_the_flops_of_their_formulas():
    one_query, prompt = (AttentionBatch(is_prefill=each, tokens=4096**each, context=4096) for each in (False, True))
    (absorbed,), (expanded,) = (latent_core(attention_of("deepseek-v3"), batch) for batch in (one_query, prompt))
    assert (absorbed.flops, absorbed.stored_bytes) == (2 * 128 * 4096 * (2 * 512 + 64), 4096 * 576 * 2)
    assert expanded.flops == 128 * 4096**2 * (128 + 64 + 128)
    assert latent_core(attention_of("deepseek-v3.2"), one_query)[0].flops == absorbed.flops / 2
    full, windowed = grouped_query_core(attention_of("gpt-oss-120b"), prompt)
    assert (full.flops, windowed.flops) == (2 * 64 * 64 * 4096**2, 4 * 64 * 64 * (4096 * 128 - 128**2 / 2))
    assert full.count == windowed.count == 0.5


def test_drafts_multiply_the_flops_but_read_the_kv_cache_once():
    plain, drafted = (
        next(each for each in kernels["attention"] if each.kind == "latent_attention")
        for drafts in (0, 2)
        for kernels in [layer_kernels(V3, decode(draft_tokens=drafts), ExpertShare(local_experts=4))]
    )
    assert (drafted.flops, drafted.stored_bytes) == (3 * plain.flops, plain.stored_bytes)


def test_a_rank_reads_only_the_experts_that_get_tokens():
    assert experts_with_rows(32, 32) == pytest.approx(32 * 0.632, rel=1e-3)
    kernels = layer_kernels(V3, decode(batch=512), ExpertShare(local_experts=32))
    experts = kernels["experts up"] + kernels["experts down"]
    assert sum(each.stored_bytes for each in experts) == pytest.approx(32 * 3 * 7168 * 2048)
    assert sum(each.flops for each in experts) == pytest.approx(2 * 512 * 8 * 3 * 7168 * 2048)


def test_the_busiest_rank_is_busier_in_a_wider_group():
    """The expected maximum of 8 standard normal variables is 1.4236, and that of 64 is 2.3437."""
    loads = [expected_max_over_mean_load(100, ep, local_experts=4, popularity_spread=0) for ep in (1, 8, 64)]
    assert loads == pytest.approx([1, 1.14236, 1.23437], abs=2e-3)


def test_the_roofline_by_hand():
    """On an H100, 989 GFLOP take 1,000 us at peak, and so do 3.35 GB."""
    constants = KernelConstants(gemm_floor_us=5, gemm_flops_share=0.25, hbm_share=1 / 3)
    work, h100 = KernelWork("gemm", flops=989e9, stored_bytes=3.35e9), find_peaks(load_gpu("h100"))
    assert kernels_us([work], h100, constants) == pytest.approx(5 + 5000)
    assert kernels_us([work], h100, constants, sm_share=0.5) == pytest.approx(5 + (8000**2 + 3000**2) ** 0.5)
    assert h100.bound_us([work, work]) == pytest.approx(2000)


@pytest.mark.parametrize(
    ("gpu", "weights", "tflops"),
    [("a100", FP8, 312), ("h100", NVFP4, 989), ("h100", MXFP4, 989), ("b200", MXFP4, 4500), ("b200", NVFP4, 9000)],
)
def test_a_gpu_without_a_precision_multiplies_in_bf16(gpu, weights, tflops):
    peaks = find_peaks(load_gpu(gpu))
    assert peaks.tflops[peaks.precision(KernelWork("gemm", precision=weights.precision))] == tflops


def test_a_gpu_file_without_peaks_takes_those_of_its_name_or_has_none():
    older = load_gpu("h200").model_copy(update={"bf16_tflops": 0, "fp8_tflops": 0})
    assert find_peaks(older).tflops == {"bf16": 989, "fp8": 1979}
    assert find_peaks(older.model_copy(update={"name": "A new GPU"})) is None

"""From vLLM's launch lines to its calls. The expected values are worked out by hand from its source."""

import pytest

WIDE = "vllm serve deepseek-ai/DeepSeek-R1 -dp 16 --data-parallel-size-local 8 --enable-expert-parallel"
LOW_LATENCY = f"{WIDE} --all2all-backend deepep_low_latency"
GIB = 2**30


def test_the_low_latency_backend_serves_both_phases_with_256_tokens(launch):
    read = launch(f"{LOW_LATENCY} --max-num-seqs 64 --speculative-config '{{\"num_speculative_tokens\": 1}}'")
    assert read.calls("prefill") == ("deepep-v1", "low_latency", 16, 256, 256)
    assert read.calls("decode") == ("deepep-v1", "low_latency", 16, 64 * 2, 256)
    options = read.job("decode").options
    rdma_bytes = 4 * 256 * 256 * (2 * 7168 + 4 * 56) + 2 * 4 * 256 + 128
    assert (options.num_nvl_bytes, options.num_rdma_bytes, options.num_qps_per_rank) == (GIB, rdma_bytes, 16)
    assert read.failure("decode") is None


def test_the_high_throughput_backend_has_buffers_of_a_fixed_size(launch):
    read = launch(f"{WIDE} --all2all-backend deepep_high_throughput -tp 2 -dp 8 -dpl 4 --max-num-batched-tokens 4K")
    assert read.calls("prefill") == ("deepep-v1", "normal", 16, 4096 // 2, 2048)
    options = read.job("decode").options
    assert (options.num_nvl_bytes, options.num_rdma_bytes, options.num_qps_per_rank) == (GIB, GIB, 10)
    small = launch(f"VLLM_DEEPEP_BUFFER_SIZE_MB=64 {WIDE} --all2all-backend deepep_high_throughput", version="0.20.2")
    assert "VLLM_DEEPEP_BUFFER_SIZE_MB" in small.failure("prefill")[1]


def test_a_variable_chooses_the_backend_only_in_old_versions(launch):
    line = f"VLLM_ALL2ALL_BACKEND=deepep_low_latency VLLM_MOE_DP_CHUNK_SIZE=384 {WIDE}"
    assert launch(line).calls("prefill") == ("deepep-v1", "low_latency", 16, 384, 384)
    later = launch(line, version="0.20.2")
    assert later.calls("prefill")[0] == "nccl-agrs"
    assert "variable-ignored" in later.findings


def test_vllm_leaves_the_queue_depth_to_its_user(launch):
    line = f"{LOW_LATENCY} --max-num-batched-tokens 512"
    assert launch(line, version="0.36.0").failure("decode")[1].startswith("Set NVSHMEM_QP_DEPTH=1026")
    assert launch(f"NVSHMEM_QP_DEPTH=1026 {line}", version="0.36.0").failure("decode") is None


@pytest.mark.parametrize(
    ("topology", "version", "calls"),
    [
        ("h200-ib", "0.36.0", ("nccl-agrs", "normal", 8, 8192, 8192)),
        ("b200-ib", "0.36.0", ("trtllm", "normal", 8, 16384, 16384)),
        ("b200-ib", "0.20.2", ("nccl-agrs", "normal", 8, 8192, 8192)),
        ("a100-ib", "0.36.0", ("nccl-agrs", "normal", 8, 2048, 2048)),
    ],
)
def test_the_default_backend_and_batch_follow_the_gpu(launch, topology, version, calls):
    assert launch("vllm serve Qwen/Qwen3-30B-A3B -dp 8 -ep", topology, version=version).calls("prefill") == calls


def test_without_chunked_prefill_the_buffer_holds_a_whole_prompt(launch):
    assert launch(f"{LOW_LATENCY} --no-enable-chunked-prefill --max-model-len 4096", None).calls("prefill")[4] == 4096


def test_mixtral_does_not_split_its_tokens_over_tp(launch):
    assert launch("vllm serve Mixtral-8x7B -tp 4 -dp 2 -ep", None).calls("prefill")[3] == 8192


def test_overlap_is_checked_against_the_flag_and_not_the_backend_in_use(launch):
    read = launch("vllm serve DeepSeek-V3 -dp 8 --enable-dbo --all2all-backend deepep_low_latency")
    assert "overlap-not-supported" not in read.findings


def test_an_old_log_shows_its_backend_in_another_line(launch):
    log = (
        "vLLM API server version 0.11.0\nnon-default args: {'data_parallel_size': 8, 'enable_expert_parallel': True}\n"
    )
    assert "backend-unseen" in launch(log).findings
    read = launch(f"{log}Using DeepEP Low-Latency all2all manager.\n", workload__model="deepseek-v3")
    assert read.calls("decode")[:2] == ("deepep-v1", "low_latency")


def test_hidden_is_padded_to_a_compiled_size(launch):
    job = launch("vllm serve openai/gpt-oss-120b -dp 8 -ep --all2all-backend deepep_low_latency", None).job("decode")
    assert (job.workload.hidden, job.workload.dispatch_dtype) == (3072, "bf16")


def test_v2_has_vllms_own_defaults(launch):
    read = launch(f"VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE=0 {WIDE} --all2all-backend deepep_v2 --max-num-seqs 32", None)
    assert read.calls("decode") == ("deepep-v2", "low_latency", 16, 32, 8192)
    options = read.job("decode").options
    assert (options.num_allocated_qps, options.allow_multiple_reduction) == (9, False)


def test_redundant_experts_and_microbatches(launch):
    flags = "-dp 72 --enable-eplb --eplb-config.num_redundant_experts=32 --enable-dbo --max-num-seqs 64"
    job = launch(f"{LOW_LATENCY} {flags}", None).job("decode")
    assert (job.workload.experts, job.options.num_qps_per_rank, job.workload.tokens) == (288, 4, 32)


@pytest.mark.parametrize(
    ("line", "finding", "fix"),
    [
        ("vllm serve DeepSeek-V3 -tp 8 -ep --all2all-backend deepep_low_latency", "no-dispatch", "-parallel-size 8"),
        ("vllm serve DeepSeek-V3 -dp 8 --all2all-backend deepep_low_latency", "backend-ignored", "--enable-expert"),
        ("vllm serve DeepSeek-V3 -dp 16 -ep", "too-few-gpus-per-node", "--data-parallel-size-local 8 on each of 2"),
        ("vllm serve DeepSeek-V3 -dp 4 -ep", "weights-exceed-memory", "more GPUs"),
        (f"{WIDE} --enable-dbo", "overlap-not-supported", "--all2all-backend deepep_low_latency"),
        (
            f"{WIDE} --eplb-config '{{\"num_redundant_experts\": 16}}'",
            "redundant-experts-without-eplb",
            "--enable-eplb",
        ),
        (f"{LOW_LATENCY} --max-num-seqs 512", "more-requests-than-tokens", "--max-num-seqs 256"),
        (f"{WIDE} --enable-expert-paralel", "flag-misspelt", "--enable-expert-parallel"),
    ],
)
def test_vllms_own_checks(launch, line, finding, fix):
    assert fix in launch(line, version="0.36.0").findings[finding].fix

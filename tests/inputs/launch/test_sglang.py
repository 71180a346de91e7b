"""From SGLang's launch lines to its calls. The expected values are worked out by hand from its source."""

import pytest

SERVE = "python3 -m sglang.launch_server --model-path deepseek-ai/DeepSeek-V3"
WIDE = f"{SERVE} --tp 16 --dp 16 --enable-dp-attention --nnodes 2 --moe-a2a-backend deepep"
LIMIT = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
# A combine slot is 2 x 7168 + 4 x 56 bytes. There are two send and two receive areas of 256 x 128 slots.
LOW_LATENCY_BYTES = 4 * 256 * 128 * 14_560 + 2 * 4 * 256 + 128


def test_auto_mode_runs_prefill_and_decode_on_one_buffer(launch):
    read = launch(f"{WIDE} --chunked-prefill-size 65536 --max-running-requests 2048 --cuda-graph-max-bs 128")
    assert read.calls("prefill") == ("deepep-v1", "normal", 16, 65536 // 16, 4096)
    assert read.calls("decode") == ("deepep-v1", "low_latency", 16, 2048 // 16, 128)
    # The NVLink hint has 10 channels x 8 peers of a ring with 288 slots, each of 14,336 + 1,536 + 512 + 8 bytes.
    nvl_bytes = -(-80 * (28 + 288 * 16_392) // 128) * 128
    for phase in read.phases:
        options = read.job(phase).options
        assert (options.num_nvl_bytes, options.num_rdma_bytes) == (nvl_bytes, LOW_LATENCY_BYTES)
        assert options.num_qps_per_rank == 20  # The 20 SMs are more than the 16 local experts.
        assert read.failure(phase) is None


def test_an_old_line_has_too_few_qps_for_prefill(launch):
    """SGLang PR 6832 launches this way. Before 0.5.3, auto mode has one QP per local expert."""
    read = launch(f"{SERVE} --tp-size 32 --nnodes 4 --chunked-prefill-size -1 --disable-cuda-graph --enable-deepep-moe")
    assert (read.server.version, read.launch.scenario.cluster.nodes) == ("0.5.2", 4)
    assert read.calls("prefill") == ("deepep-v1", "normal", 32, 16384 // 32, 512)
    assert read.job("prefill").options.num_qps_per_rank == 256 // 32
    assert read.failure("prefill")[0] == "too-few-qps"


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("", 512),  # The default CUDA graph of an H200.
        ("--cuda-graph-bs 8 96 32", 96),
        ("--max-running-requests 1024 --enable-two-batch-overlap", 1024 // 16 // 2),
        ("--max-running-requests 1024 --speculative-algorithm EAGLE --speculative-num-draft-tokens 3", 64 * 3),
        ("--speculative-algorithm EAGLE", 48 // 16 * 4),
        ("--dp 4 --max-running-requests 1024", 1024 // 4 // 4),
    ],
)
def test_decode_tokens_per_rank(launch, flags, tokens):
    assert launch(f"{WIDE} {flags}", None).calls("decode")[3] == tokens


def test_the_default_graph_overflows_the_default_buffer_and_either_fix_mends_it(launch):
    failure, fix = launch(WIDE, version="0.5.12").failure("decode")
    assert failure == "tokens-exceed-max"
    assert fix.startswith(f"Pass --max-running-requests 2048, or set {LIMIT}=512 and NVSHMEM_QP_DEPTH=1026. It fails")
    assert launch(WIDE, version="0.5.12", additions=["--max-running-requests 2048"]).failure("decode") is None
    assert launch(WIDE, version="0.5.19", additions=[f"{LIMIT}=512"]).failure("decode") is None


def test_a_batch_that_nothing_limits_gets_a_warning(launch):
    read = launch(f"{WIDE} --cuda-graph-max-bs 128 --disaggregation-mode decode")
    assert (read.phases, read.failure("decode")) == (["decode"], None)
    assert [each.fix for each in read.server.calls_by_case["decode"].findings] == ["Pass --max-running-requests 2048."]


def test_only_later_versions_deepen_the_queues_and_an_unstated_version_says_so(launch):
    line = f"{LIMIT}=512 {WIDE}"
    assert launch(line, version="0.5.12").failure("decode") == (
        "qp-depth-too-small",
        "Set NVSHMEM_QP_DEPTH=1026, or use SGLang 0.5.19 or later.",
    )
    unstated = launch(line)
    assert unstated.job("decode").stack.env["NVSHMEM_QP_DEPTH"] == "1026"
    assert "With SGLang 0.5.18, it fails" in unstated.findings["version-matters"].message


def test_the_published_nvl72_recipes_need_no_queue_depth(launch):
    """InferenceX runs SGLang 0.5.12 this way on GB200."""
    line = f"{LIMIT}=1024 {WIDE} --nnodes 4 --deepep-mode low_latency --disaggregation-mode decode"
    assert launch(line, "nvl72", version="0.5.12").failure("decode") is None


def test_abbreviated_flags_count(launch):
    flags = launch(f"{SERVE} --tensor-parallel 8 --max-running-request 64 --cuda-graph-max 8").flags
    assert (flags.tp_size, flags.max_running_requests, flags.cuda_graph_max_bs) == (8, 64, None)


def test_low_latency_mode_also_serves_prefill(launch):
    read = launch(f"{WIDE} --deepep-mode low_latency --max-running-requests 256", version="0.5.12")
    assert read.calls("prefill") == ("deepep-v1", "low_latency", 16, 8192 // 16, 128)
    assert read.job("decode").options.num_qps_per_rank == 16
    assert read.failure("prefill")[1].startswith("Pass --chunked-prefill-size 2048")


def test_a_deepep_config_sets_the_sms_and_chunks(launch, tmp_path):
    config = (
        '{"normal_dispatch": {"num_sms": 24, "num_max_nvl_chunked_send_tokens": 16}, "normal_combine": {"num_sms": 24}}'
    )
    (tmp_path / "tuned.json").write_text(config)
    for value in (f"'{config}'", "/configs/tuned.json"):
        options = launch(f"{WIDE} --deepep-mode normal --deepep-config {value}", None).job("prefill").options
        assert (options.num_sms, options.num_qps_per_rank) == (24, 24)
        assert list(options.dispatch.model_dump().values()) == [16, 256, 6, 256]


def test_the_memory_fraction_decides_whether_the_buffer_fits(launch):
    """SGLang issue 29942: a buffer of 21.3 GiB did not fit beside the KV cache."""
    line = (
        f"{LIMIT}=1024 sglang serve moonshotai/Kimi-K2-Instruct --tp 8 --moe-a2a-backend deepep --mem-fraction-static"
    )
    assert launch(f"{line} 0.93", "b300-ib", version="0.5.19").failure("decode") == (
        "out-of-gpu-memory",
        f"Lower --mem-fraction-static, or {LIMIT}.",
    )
    assert launch(f"{line} 0.8", "b300-ib", version="0.5.19").failure("decode") is None


def test_v2_sizes_one_buffer_for_both_phases(launch):
    line = f"{SERVE} --tp-size 16 --attn-dp-size 16 --nnodes 2 --moe-a2a-backend deepep_v2 --deepep-v2-mode hybrid"
    assert launch(line).failure("prefill") == (
        "tokens-exceed-max",
        "Set SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK=512.",
    )
    read = launch(f"SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK=512 {line} --max-running-requests 1024")
    assert read.calls("decode") == ("deepep-v2", "low_latency", 16, 64, 512)
    options = read.job("decode").options
    assert (options.num_sms >= 64, options.do_expand, options.do_cpu_sync, read.failure("decode")) == (
        True,
        True,
        False,
        None,
    )


@pytest.mark.parametrize(
    ("flags", "topology", "prefill"),
    [
        ("--tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend mori", "mi355x-roce", ("mori", 8, 2048, 4096)),
        (
            "--tp 8 --attn-dp-size 8 --nnodes 2 --moe-a2a-backend flashinfer_nvlink_one_sided",
            "nvl72",
            ("trtllm", 8, 2048, 4096),
        ),
        ("--tp 8 --dp 8 --enable-dp-attention --ep 8", "h200-ib", ("nccl-agrs", 8, 1024, 1024)),
    ],
)
def test_the_other_backends(launch, flags, topology, prefill):
    read = launch(f"{SERVE} {flags}", topology)
    library, _, *sizes = read.calls("prefill")
    assert ((library, *sizes), read.failure("prefill")) == (prefill, None)


@pytest.mark.parametrize(
    ("line", "version", "failure", "fix"),
    [
        (f"{LIMIT}=2048 {WIDE}", "0.5.12", "max-tokens-above-1024", f"{LIMIT}=1024"),
        (WIDE, "1.0.1", "flag-not-in-version", "--attn-dp-size"),
        (f"{WIDE} --nnodes 1", "0.5.12", "too-few-gpus-per-node", "--nnodes 2"),
        (f"{WIDE} --nnodes 3", "0.5.12", "ranks-not-divisible", "--nnodes"),
        (f"{SERVE} --tp 8 --dp 8", "0.5.12", "replicas-exceed-node", "--enable-dp-attention"),
        (f"{SERVE} --tp 8 --ep 32", "0.5.12", "tp-not-divisible", "--ep-size 8"),
        (f"{SERVE} --model Qwen3-235B-A22B-FP8 --tp 8", "0.5.12", "slices-split-fp8-blocks", "--ep-size 8"),
        (f"{WIDE} --model Qwen3-30B-A3B", "0.5.12", "bf16-experts-in-normal-mode", "FP8"),
        (f"{WIDE} --deepep-config /etc/absent.json", "0.5.12", "file-not-read", "beside"),
        (f"{WIDE} --dp 3", "0.5.12", "tp-not-divisible", "divisor"),
        (f"{WIDE} --tp 72 --dp 72 --nnodes 9", "0.5.12", "experts-not-divisible", "--ep-num-redundant-experts 32"),
        (f"{SERVE} --tp 8 --enable-two-batch-overlap", "0.5.12", "overlap-not-supported", "--moe-a2a-backend deepep"),
        (f"{SERVE} --tp 8 --moe-a2a-backend mori", "0.5.12", "tokens-exceed-max", "--chunked-prefill-size 4096"),
        (f"{SERVE} --tp 8 --moe-a2a-backend flashinfer_nvlink_one_sided", "1.0.1", "needs-dp-attention", "-size 8"),
        (
            f"{SERVE} --tp 16 --nnodes 2 --moe-a2a-backend deepep_v2 --chunked-prefill-size 64",
            "1.0.1",
            "direct-mode-across-domains",
            "--deepep-v2-mode hybrid",
        ),
    ],
)
def test_sglangs_own_checks(launch, line, version, failure, fix):
    assert fix in launch(line, version=version).findings[failure].fix


def test_a_backend_that_is_not_modelled_has_no_scenario(launch):
    read = launch(f"{WIDE} --moe-a2a-backend mooncake")
    assert read.launch.scenario is None
    assert "mooncake" in read.launch.not_modelled[0]

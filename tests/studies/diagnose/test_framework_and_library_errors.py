"""The error files of the frameworks, FlashInfer, UCCL-EP, pplx and MORI. The logs were written for these tests."""

import pytest

SGLANG_START = """\
[2026-03-02 10:00:01] server_args=ServerArgs(model_path='/m', moe_a2a_backend='deepep', watchdog_timeout=300)
[2026-03-02 10:00:02] DeepEP MoE is enabled. The expert parallel size is adjusted to be the same as [16].
[2026-03-02 10:00:09 DP0 TP0 EP0] Init torch distributed ends. mem usage=1.20 GB
[2026-03-02 10:03:00 DP0 TP0 EP0] Capture cuda graph begin. This can take up to several minutes. avail mem=11.02 GB
[2026-03-02 10:03:01 DP0 TP0 EP0] Only use 20 SMs for DeepEP communication. This may result in highly suboptimal \
performance.
"""
SGLANG_COMPILES = "[2026-03-02 10:03:02 DP0 TP0 EP0] Try DeepGEMM JIT Compiling for <GEMM_NT_F8F8BF16> N=2112, K=7168\n"
SGLANG_READY = "[2026-03-02 10:09:00] The server is fired up and ready to roll!\n"
VLLM_START = """\
(EngineCore_DP0 pid=71) INFO 03-02 10:00:01 [core.py:77] Initializing a V1 LLM engine (v0.20.2) with config: model='/m'
(Worker_DP0_EP0 pid=90) INFO 03-02 10:00:09 [cuda_communicator.py:180] Using DeepEP{}All2AllManager all2all manager.
(Worker_DP0_EP0 pid=90) DEBUG 03-02 10:00:10 [fp8.py:300] FP8 MoE backend AITER does not support the deployment \
configuration since kernel does not support current device.
(EngineCore_DP0 pid=71) INFO 03-02 10:02:00 [shm_broadcast.py:540] No available shared memory broadcast block found in \
60 seconds.
"""
VLLM_LOW_LATENCY, VLLM_NORMAL = VLLM_START.format("LL"), VLLM_START.format("HT")
MEGATRON_START = """\
using world size: 64, data-parallel size: 8, context-parallel size: 1
  moe_token_dispatcher_type ....................... flex
  error_injection_type ............................ transient_error
DeepEP only supports float32 probs, please set --moe-router-dtype=fp32
 [2026-03-02 10:05:00] iteration        2/     100 | elapsed time per iteration (ms): 5100.2 | nan iterations: 0 |
"""
CPU_TIMEOUT = "RuntimeError: DeepEP error: timeout (dispatch CPU)\n"
MORI_ERROR = "[2026-03-02 10:00:00.120] [411] [application] [error] "


def raised(path, error, statement="call()"):
    return f'Traceback (most recent call last):\n  File "/venv/{path}", line 9, in run\n    {statement}\n{error}\n'


def deepep_check(condition):
    return raised(
        "deep_ep/buffer.py", f"RuntimeError: Failed: Assertion error /DeepEP/csrc/deep_ep.cpp:9 '{condition}'"
    )


def failed_assert(path, condition):
    return raised(path, "AssertionError", f"assert {condition}")


def ids(diagnosis):
    return [cause.id for cause in diagnosis.causes]


TOO_MANY_TOKENS = deepep_check("x.size(0) == topk_idx.size(0) and x.size(0) <= num_max_dispatch_tokens_per_rank")
QP_DEPTH = failed_assert("deep_ep/buffer.py", "self.nvshmem_qp_depth >= (num_max_dispatch_tokens_per_rank + 1) * 2")
RDMA_BUFFER = deepep_check("(rdma_clean_meta.first + rdma_clean_meta.second) * sizeof(int) <= num_rdma_bytes")
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.75 GiB.\n"
UNSUPPORTED_RANKS = "AssertionError: Unsupported number of EP ranks: 12\n"
NOT_DIVISIBLE = "= 96 is not divisible by weight quantization block_n = 128.\n"
DENSE_BLOCK = f"ValueError: Weight output_partition_size {NOT_DIVISIBLE}"

FIRST_CAUSES = {
    "expert-tp-too-wide": f"ValueError: The output_size of gate's and up's weight {NOT_DIVISIBLE}",
    "ep-dependency-not-on-path": "ImportError: libnvshmem_host.so.3: cannot open shared object file",
    "shared-library-missing": "./a.out: error while loading shared libraries: libx.so: cannot open shared object file",
    "build-lacks-rdma-core": "/a/b.h:3:10: fatal error: infiniband/verbs.h: No such file or directory",
    "build-lacks-nvshmem": "/usr/bin/ld: cannot find -l:libnvshmem_host.so: No such file or directory",
    "build-lacks-cuda-headers": "b.cu:3:10: fatal error: cuda/std/tuple: No such file or directory",
    "build-lacks-file": "b.cpp:3:10: fatal error: numa.h: No such file or directory",
    "sglang-token-limit-above-1024": failed_assert(
        "sglang/srt/layers/moe/token_dispatcher/deepep.py", "self.num_max_dispatch_tokens_per_rank <= 1024"
    ),
    "sglang-no-memory-for-kv-cache": "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
    "sglang-rank-out-of-step": "[TP3] Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)",
    "vllm-experts-not-divisible": "ValueError: n_physical_experts=256 must be divisible by ep_size=3.",
    "vllm-option-needs-eplb": "  Value error, num_redundant_experts is set to 32 but EPLB is not enabled. [type=x]",
    "vllm-rank-out-of-step": VLLM_NORMAL + "TimeoutError: RPC call to sample_tokens timed out.",
    "megatron-flex-needs-several-ranks": "[rank0]: AssertionError: DeepEP dispatcher requires TPxEP > 1",
    "ep-library-not-installed": "ImportError: DeepEP is not installed. Please install DeepEP package from GitHub.",
    "flashinfer-workspace-too-small": "RuntimeError: workspace size per rank insufficient, need 9 bytes but has 8",
    "flashinfer-no-nvlink-between-hosts": "RuntimeError: [MNNVL] memory shared across hosts needs FABRIC handles",
    "uccl-no-roce-path": "12: Failed to modify QP to RTR: Connection timed out",
    "uccl-queue-creation-failed": "Failed to create QP: Operation not supported",
    "uccl-no-gpudirect": "RDMA buffer MR registration failed: Bad address",
    "uccl-efa-layout-unknown": "python3: src/rdma.cpp:564: void init(ProxyCtx&): Assertion `num_efas == 8' failed.",
    "pplx-cannot-share-memory": "ValueError: Failed to deserialize CUMemExportHandle: failed to open import handle: -1",
    "pplx-peer-unroutable": "RuntimeError: VerbsError: code ENETUNREACH, context: ibv_modify_qp: rc_init_to_rtr",
    "mori-bootstrap-timeout": f"{MORI_ERROR}Rank 9 failed to connect to root after 1500 retries\n"
    f"{MORI_ERROR}Rank 9: PhoneHomeProtocol failed",
    "mori-nic-software-unsuitable": "python3: /app/mori/src/application/transport/rdma/providers/bnxt/bnxt.cpp:354: "
    "mori::application::BnxtQpContainer::BnxtQpContainer(ibv_context*): Assertion `!ret' failed.",
    "mori-qp-not-connected": "python3: /app/mori/src/application/transport/rdma/providers/bnxt/bnxt.cpp:450: "
    "void mori::application::BnxtQpContainer::ModifyInit2Rtr(int): Assertion `!status' failed.",
}


@pytest.mark.parametrize("cause", FIRST_CAUSES)
def test_a_line_gives_its_cause_first(diagnose_text, cause):
    assert ids(diagnose_text(FIRST_CAUSES[cause] + "\n"))[0] == cause


@pytest.mark.parametrize(
    ("log", "cause", "fix"),
    [
        (SGLANG_START + TOO_MANY_TOKENS, "tokens-exceed-max", "Raise SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"),
        (VLLM_LOW_LATENCY + TOO_MANY_TOKENS, "tokens-exceed-max", "Raise that limit, or lower --max-num-seqs"),
        (VLLM_LOW_LATENCY + QP_DEPTH, "qp-depth-too-small", "Lower --max-num-batched-tokens"),
        (SGLANG_START + QP_DEPTH, "qp-depth-too-small", "Set NVSHMEM_QP_DEPTH=2048"),
        (QP_DEPTH, "qp-depth-too-small", "Set NVSHMEM_QP_DEPTH to at least"),
        (SGLANG_START + deepep_check("layout.total_bytes <= num_rdma_bytes"), "buffer-too-small", "Give the draft"),
        (MEGATRON_START + UNSUPPORTED_RANKS, "no-default-config", "Pass --expert-tensor-parallel-size 1"),
        (SGLANG_START + OUT_OF_MEMORY, "gpu-memory-too-full", "Lower --mem-fraction-static"),
        (MEGATRON_START + OUT_OF_MEMORY, "gpu-memory-too-full", "Lower --micro-batch-size"),
        (VLLM_NORMAL + OUT_OF_MEMORY, "gpu-memory-too-full", "Lower --max-num-batched-tokens"),
        (f"{VLLM_NORMAL}Available KV cache memory: 9.1 GiB\n{OUT_OF_MEMORY}", "gpu-memory-too-full", "Lower --gpu-mem"),
        (SGLANG_START + DENSE_BLOCK, "dense-tp-too-wide", "Pass --moe-dense-tp-size 1"),
        (VLLM_NORMAL + DENSE_BLOCK, "dense-tp-too-wide", "Lower the TP size"),
    ],
    ids=range(13),
)
def test_one_cause_keeps_its_id_and_leads_with_the_flags_of_the_framework_that_ran(diagnose_text, log, cause, fix):
    diagnosis = diagnose_text(log)
    assert {each.id: each.fix for each in diagnosis.causes}[cause].startswith(fix)
    assert [each for each in ids(diagnosis) if each.startswith(("sglang-", "vllm-", "megatron-"))] == []


@pytest.mark.parametrize(
    ("framework", "causes"), [(VLLM_NORMAL, ["vllm-fixed-buffer-too-small"]), (SGLANG_START, [])], ids=["own", "other"]
)
def test_only_the_framework_that_ran_explains_a_librarys_error(diagnose_text, framework, causes):
    assert [cause for cause in ids(diagnose_text(framework + RDMA_BUFFER)) if cause.startswith("vllm-")] == causes


@pytest.mark.parametrize(("later_lines", "is_likeliest"), [("", True), (SGLANG_READY, False)], ids=["stuck", "went-on"])
def test_compilation_explains_a_timeout_only_if_no_progress_follows(diagnose_text, later_lines, is_likeliest):
    summary = diagnose_text(SGLANG_START + SGLANG_COMPILES + later_lines + CPU_TIMEOUT).summary
    assert ("compiling DeepGEMM" in summary) == is_likeliest


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "[TP0] Scheduler hit an exception: ",
            "Received sigquit from a child process. It usually means the child failed.",
        ),
        (
            "ERROR EngineCore failed to start.\n",
            "RuntimeError: Engine core initialization failed. See root cause above.",
        ),
    ],
    ids=["sglang", "vllm"],
)
def test_a_line_that_relays_a_failure_never_hides_the_real_one(diagnose_text, before, after):
    assert ids(diagnose_text(before + TOO_MANY_TOKENS + after))[0] == "tokens-exceed-max"
    unknown = diagnose_text(before + raised("model.py", "KeyError: 'w13_scale'") + after)
    assert (unknown.verdict, unknown.causes) == ("unknown", ())
    assert "KeyError: 'w13_scale'" in unknown.summary


@pytest.mark.parametrize(
    "wording",
    [
        "dispatch: ---Rank {} timed out waiting for completion flag from rank 2",
        "combine(cft): rank {} timed out waiting for rank 2 flag=6 expected=7",
    ],
)
def test_one_sided_timeouts_name_the_silent_rank(diagnose_text, wording):
    diagnosis = diagnose_text("\n".join(wording.format(rank) for rank in (0, 1, 3)))
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((0, 1, 3), (2,))
    assert ids(diagnosis)[0] == "peer-never-signalled"


@pytest.mark.parametrize(
    "log",
    [
        SGLANG_START + SGLANG_COMPILES + SGLANG_READY,
        VLLM_LOW_LATENCY,
        MEGATRON_START,
        "[RDMA] GPU atomic buffer probe failed on NIC rdma0 (bytes=4096, errno=14: Bad address)\n",
    ],
    ids=["sglang", "vllm", "megatron", "uccl-ep"],
)
def test_a_healthy_run_gets_no_cause(diagnose_text, log):
    diagnosis = diagnose_text(log)
    assert (diagnosis.verdict, diagnosis.causes) == ("warnings", ())


def test_another_programs_rdma_error_is_not_taken_for_uccls(diagnose_text):
    line = "E0302 10:00:00.1 411 rdma_endpoint.cpp:77] Failed to create QP: Cannot allocate memory [12]\n"
    assert ids(diagnose_text(line)) == []

"""From the launch lines of TensorRT-LLM and Megatron-LM to their calls, worked out by hand."""

import pytest

from epsim import InputError

TRTLLM = """cat > extra.yml <<EOF
enable_attention_dp: true
speculative_config:
  decoding_type: MTP
  num_nextn_predict_layers: 1
EOF
mpirun -n 1 trtllm-serve nvidia/DeepSeek-R1-FP4 --tp_size 16 --ep_size=16 --max_batch_size 64 --max_num_tokens 256 \\
  --extra_llm_api_options extra.yml"""

MEGATRON = """torchrun --nnodes 8 --nproc_per_node 8 pretrain_gpt.py --hidden-size 7168 --num-experts 256 \\
  --moe-router-topk 8 --moe-router-num-groups 8 --moe-router-group-topk 4 --seq-length 4096 --micro-batch-size 2 \\
  --tensor-model-parallel-size 2 --sequence-parallel --expert-model-parallel-size 16"""
FLEX = f"{MEGATRON} --expert-tensor-parallel-size 1 --moe-token-dispatcher-type flex"


def test_trtllm_takes_the_one_sided_kernels_in_one_nvlink_domain(launch):
    read = launch(TRTLLM, "nvl72")
    assert read.calls("prefill") == ("trtllm", "normal", 16, 256, 256)
    assert read.calls("decode") == ("trtllm", "low_latency", 16, 64 * 2, 256)
    assert (read.job("decode").workload.dispatch_dtype, read.findings) == ("nvfp4", {})


def test_trtllm_falls_through_to_the_next_strategy_and_says_that_this_is_inferred(launch):
    read = launch(TRTLLM, "b200-ib")
    assert read.calls("decode")[:2] == ("nccl-ep", "low_latency")
    assert "strategy-inferred" in read.findings
    assert launch(TRTLLM, "h100-no-nic").calls("decode")[0] == "nccl-agrs"


def test_an_added_flag_replaces_the_config_files_value(launch):
    script = TRTLLM.replace("enable_attention_dp", "max_num_tokens: 512\nenable_attention_dp")
    assert [launch(script, additions=each).flags.max_num_tokens for each in ([], ["--max_num_tokens 64"])] == [512, 64]


def test_trtllm_overwrites_the_queue_depth_of_deepep(launch):
    job = launch(f"export TRTLLM_FORCE_COMM_METHOD=DEEPEPLOWLATENCY NVSHMEM_QP_DEPTH=64\n{TRTLLM}").job("decode")
    assert job.stack.env["NVSHMEM_QP_DEPTH"] == str(2 * (256 + 1))
    assert job.options.num_rdma_bytes == 4 * 256 * 256 * (2 * 7168 + 4 * 56) + 2 * 4 * 256 + 128


def test_trtllm_dispatches_only_with_attention_dp_and_whole_experts(launch):
    assert "no-dispatch" in launch(TRTLLM.replace("true", "false")).findings
    assert launch(f"{TRTLLM} --ep_size 4").calls("prefill") == ("nccl-agrs", "normal", 16, 256, 256)
    with pytest.raises(InputError, match=r"names extra\.yml, which decides the dispatch"):
        launch(TRTLLM.partition("EOF\nmpirun")[2])


def test_megatrons_flex_dispatcher_uses_deepeps_defaults(launch):
    read = launch(FLEX)
    assert read.calls("training") == ("deepep-v1", "normal", 16, 2 * 4096 // 2, 4096)
    job = read.job("training")
    assert (job.workload.dispatch_dtype, job.workload.topk_groups, job.options.num_qps_per_rank) == ("bf16", 4, 24)
    # The RDMA hint has 10 channels x 2 nodes of two rings. Dispatch's 128 slots round up to 7 chunks of 20, and
    # combine's to 11 chunks of 12. A slot has 14,336 + 1,536 + 512 + 8 + 16 bytes.
    assert job.options.num_rdma_bytes == -(-20 * (144 + 2 * 140 * 16_408) // 128) * 128
    assert launch(f"{FLEX} --moe-deepep-num-sms 32").failure("training") == (
        "too-few-qps",
        "Pass --moe-deepep-num-sms 24.",
    )


@pytest.mark.parametrize(
    ("line", "calls", "nodes", "experts"),
    [
        (MEGATRON, ("nccl-agrs", 32), 4, 256),
        (f"{MEGATRON} --moe-token-dispatcher-type alltoall", ("nccl", 16), 4, 256),
        (f"{MEGATRON} --moe-token-dispatcher-type flex", ("deepep-v1", 32), 4, 512),
        (f"{FLEX} --moe-flex-dispatcher-backend hybridep", ("hybrid-ep", 16), 2, 256),
        (f"{FLEX} --moe-flex-dispatcher-backend ncclep", ("nccl-ep", 16), 2, 256),
    ],
)
def test_expert_tp_defaults_to_tp_and_widens_the_group(launch, line, calls, nodes, experts):
    job = launch(line).job("training")
    assert ((job.stack.library, job.workload.ep), job.topology.num_nodes, job.workload.experts) == (
        calls,
        nodes,
        experts,
    )


@pytest.mark.parametrize(
    ("line", "finding"),
    [
        (f"{MEGATRON} --moe-enable-deepep", "needs-flex-dispatcher"),
        (f"{FLEX} --moe-pad-expert-input-to-capacity", "padding-not-supported"),
        (f"{FLEX} --expert-model-parallel-size 1", "one-rank"),
        (f"{FLEX} --num-experts 200", "experts-not-divisible"),
        (f"{MEGATRON} --pipeline-model-parallel-size 4", "ranks-not-divisible"),
        ("#SBATCH --nodes=2\nsrun python pretrain_gpt.py" + MEGATRON.partition(".py")[2], "ranks-not-divisible"),
        (FLEX.replace("--sequence-parallel", ""), "needs-sequence-parallelism"),
    ],
)
def test_megatrons_own_checks(launch, line, finding):
    assert launch(line).failure("training")[0] == finding

"""How Megatron-LM's token dispatchers call a library in the forward pass. The backward pass repeats both calls."""

from epsim._util.errors import InputError
from epsim._util.units_and_rounding import ceil_div, round_up
from epsim.libraries.frameworks import shared_calls
from epsim.libraries.frameworks.deployment import ScenarioKeys
from epsim.libraries.frameworks.megatron.flags import MegatronDeployment

_NCCL_EP_CHUNK_TOKENS = 64


def deploy(deployment: MegatronDeployment) -> None:
    flags = deployment.flags
    if not (flags.hidden_size and flags.num_experts and flags.micro_batch_size and flags.seq_length):
        sizes = ("hidden_size", "num_experts", "micro_batch_size", "seq_length")
        missing = [f"--{name.replace('_', '-')}" for name in sizes if not getattr(flags, name)]
        raise InputError(f"the command does not give {', '.join(missing)}. Add what is missing with --with")
    expert_tp = flags.expert_tensor_parallel_size or flags.tensor_model_parallel_size
    dispatcher = flags.moe_token_dispatcher_type
    _place_ranks(deployment, expert_tp)
    _check_flags(deployment, flags.num_experts)

    # The flex dispatcher sends a token to every slice of an expert, as if each slice were an expert.
    slices = expert_tp if dispatcher == "flex" else 1
    deployment.keys |= {
        "workload.hidden": flags.moe_latent_size or flags.hidden_size,
        "workload.experts": flags.num_experts * slices,
        "workload.topk": flags.moe_router_topk * slices,
        "workload.dispatch_dtype": "bf16",
    }
    if flags.moe_router_num_groups and flags.moe_router_group_topk:
        deployment.keys["workload.groups"] = flags.moe_router_num_groups
        deployment.keys["workload.topk_groups"] = flags.moe_router_group_topk
    if slices > 1:
        deployment.assumed.append("a token's copies for the slices of one expert are routed independently")
    sequence_shards = flags.context_parallel_size * (flags.tensor_model_parallel_size if flags.sequence_parallel else 1)
    tokens = ceil_div(flags.micro_batch_size * flags.seq_length, sequence_shards)

    if dispatcher == "flex":
        deployment.other_backend = "To use NCCL, pass --moe-token-dispatcher-type alltoall."
        keys = _flex_keys(deployment, tokens)
    elif dispatcher == "allgather":
        keys = shared_calls.library_keys("nccl-agrs")
        if expert_tp > 1:
            keys["stack.unchecked"] = ["experts-not-divisible"]
    else:
        keys = shared_calls.library_keys("nccl")
    sms_flag = "--moe-deepep-num-sms" if flags.moe_deepep_num_sms else "--moe-flex-dispatcher-num-sms"
    fixes = dict.fromkeys(("odd-sm-count", "too-many-sms", "too-few-sms", "too-few-qps"), f"Pass {sms_flag} 24.")
    fixes |= dict.fromkeys(("out-of-gpu-memory", "too-many-tokens-across-domains"), "Lower --micro-batch-size.")
    fixes["token-reaches-too-many-nodes"] = "Limit routing with --moe-router-num-groups and --moe-router-group-topk."
    shared_calls.add_phases(deployment, {"training": tokens}, keys, fixes)


def _place_ranks(deployment: MegatronDeployment, expert_tp: int) -> None:
    flags, gpus_per_node = deployment.flags, deployment.hardware.gpus_per_node
    group = flags.expert_model_parallel_size * expert_tp
    ranks_per_node = flags.nproc_per_node or gpus_per_node
    world = flags.world_size or (flags.nnodes * ranks_per_node if flags.nnodes else None)
    attention_ranks = flags.tensor_model_parallel_size * flags.context_parallel_size
    for name, ranks in (("TP x CP x PP", attention_ranks), ("expert TP x EP x PP", group)):
        if world and world % (size := ranks * flags.pipeline_model_parallel_size):
            deployment.refuse(
                "ranks-not-divisible",
                f"the job has {world} ranks, which is no multiple of {name} = {size}",
                fix=f"Run it on a multiple of {size} GPUs. --expert-tensor-parallel-size defaults to the TP size.",
                signature="is not divisible by",
            )
    nodes = ceil_div(group, ranks_per_node)
    fix = f"Pass --nproc_per_node {gpus_per_node} to torchrun."
    deployment.spread_ranks(ep=group, world=nodes * ranks_per_node, nodes=nodes, fix=lambda _: fix)
    if flags.moe_token_dispatcher_type.startswith("alltoall") and expert_tp > 1:
        # The all-to-all joins every `expert_tp`-th rank, so a node holds fewer of its ranks.
        ep, per_node = flags.expert_model_parallel_size, max(min(ranks_per_node, gpus_per_node) // expert_tp, 1)
        deployment.keys["workload.ep"] = ep
        if deployment.crosses_nodes:
            deployment.keys["cluster.gpus_per_node"] = per_node
        deployment.assumed.append("the times leave out the gather over each expert's TP ranks")


def _check_flags(deployment: MegatronDeployment, experts: int) -> None:
    flags = deployment.flags
    is_flex = flags.moe_token_dispatcher_type == "flex"
    if experts % flags.expert_model_parallel_size:
        deployment.refuse(
            "experts-not-divisible",
            f"{experts} experts cannot be divided evenly among {flags.expert_model_parallel_size} ranks",
            fix="Make --expert-model-parallel-size a divisor of --num-experts.",
            signature="AssertionError: Number of experts should be a multiple of expert model parallel_size.",
        )
    if flags.moe_enable_deepep and not is_flex:
        deployment.refuse(
            "needs-flex-dispatcher",
            f"--moe-enable-deepep is set, and the dispatcher is {flags.moe_token_dispatcher_type}",
            fix="Pass --moe-token-dispatcher-type flex.",
            signature="ValueError: DeepEP backend is only supported with flex token dispatcher.",
        )
    if flags.moe_enable_deepep and flags.moe_flex_dispatcher_backend == "hybridep":
        deployment.refuse(
            "two-backends",
            "the flags ask for both DeepEP and hybrid-ep",
            fix="Remove --moe-enable-deepep.",
            signature="ValueError: Only one backend is supported for flex token dispatcher.",
        )
    if is_flex and flags.moe_flex_dispatcher_backend == "deepep" and flags.moe_pad_expert_input_to_capacity:
        deployment.refuse(
            "padding-not-supported",
            "DeepEP cannot pad the experts' inputs to their capacity",
            fix="Remove --moe-pad-expert-input-to-capacity.",
            signature="ValueError: Flex token dispatcher with deepep backend does not support",
        )
    if is_flex and flags.moe_flex_dispatcher_backend != "hybridep" and deployment.ep == 1:
        deployment.refuse(
            "one-rank",
            "the flex dispatcher has only one rank",
            fix="Raise --expert-model-parallel-size.",
            signature="dispatcher requires TPxEP > 1",
        )
    if flags.tensor_model_parallel_size > 1 and not flags.sequence_parallel:
        deployment.refuse(
            "needs-sequence-parallelism",
            "an MoE layer with tensor parallelism trains only with sequence parallelism",
            fix="Pass --sequence-parallel.",
            signature="ValueError: During training, performance may degrade if MoE and tensor parallelism",
        )


def _flex_keys(deployment: MegatronDeployment, tokens: int) -> ScenarioKeys:
    flags = deployment.flags
    backend = "deepep" if flags.moe_enable_deepep else flags.moe_flex_dispatcher_backend
    # Older versions print both of the older flags in their logs, each with its own default.
    older_flag = flags.moe_hybridep_num_sms if backend == "hybridep" else flags.moe_deepep_num_sms
    num_sms = flags.moe_flex_dispatcher_num_sms or older_flag
    if backend == "hybridep":
        return shared_calls.library_keys("hybrid-ep", num_sms=num_sms) | {"workload.max_tokens": tokens}
    if backend == "ncclep":
        max_tokens = round_up(tokens, _NCCL_EP_CHUNK_TOKENS)
        return shared_calls.library_keys("nccl-ep", num_sms=num_sms) | {"workload.max_tokens": max_tokens}
    # Megatron passes `Buffer` only the two sizes, so the rest has DeepEP's defaults.
    return shared_calls.library_keys("deepep-v1", num_sms=num_sms or 20, num_qps_per_rank=24, allow_mnnvl=False)

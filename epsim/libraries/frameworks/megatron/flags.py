"""The flags of Megatron-LM and of torchrun that decide a dispatch."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from epsim.formats.validation import PositiveInt
from epsim.libraries.frameworks.deployment import FrameworkDeployment
from epsim.libraries.frameworks.settings import LaunchFlags, LaunchVariables, RankCount, TokenCount


def _number_or_none(value: object) -> object:
    """torchrun also takes a range of nodes, and "gpu" or "auto" for one process per GPU."""
    return value if str(value).isdecimal() else None


class MegatronFlags(LaunchFlags):
    nnodes: Annotated[PositiveInt | None, BeforeValidator(_number_or_none)] = None
    nproc_per_node: Annotated[RankCount | None, BeforeValidator(_number_or_none)] = None
    world_size: PositiveInt | None = None
    tensor_model_parallel_size: RankCount = 1
    pipeline_model_parallel_size: RankCount = 1
    context_parallel_size: RankCount = 1
    expert_model_parallel_size: RankCount = 1
    expert_tensor_parallel_size: RankCount | None = None
    sequence_parallel: bool = False

    hidden_size: PositiveInt | None = None
    moe_latent_size: PositiveInt | None = None
    num_experts: PositiveInt | None = None
    moe_router_topk: PositiveInt = 2
    moe_router_num_groups: PositiveInt | None = None
    moe_router_group_topk: PositiveInt | None = None
    micro_batch_size: TokenCount | None = None
    seq_length: TokenCount | None = None

    moe_token_dispatcher_type: Literal["allgather", "alltoall", "alltoall_seq", "flex"] = "allgather"
    moe_flex_dispatcher_backend: Literal["deepep", "hybridep", "ncclep"] = "deepep"
    moe_enable_deepep: bool = False
    moe_flex_dispatcher_num_sms: PositiveInt | None = None
    moe_deepep_num_sms: PositiveInt | None = None
    moe_hybridep_num_sms: PositiveInt | None = None
    moe_pad_expert_input_to_capacity: bool = False


MegatronDeployment = FrameworkDeployment[MegatronFlags, LaunchVariables]

ALIASES = {"encoder_seq_length": "seq_length"}

UNRELATED_FLAGS = (
    r"\w*(?:lr|log|eval|save|load|tensorboard|wandb|tokenizer|data|vocab|ckpt|dropout|rotary|adam|recompute)(?:_\w+)?"
    r"|bf16|fp8_\w+|seed|split|swiglu|weight_decay|clip_grad|init_method_std|normalization|norm_epsilon|num_layers"
    r"|train_(?:iters|samples)|global_batch_size|\w*ffn_hidden_size|num_attention_heads|num_query_groups|kv_channels"
    r"|group_query_attention|multi_latent_attention|(?:q|kv)_lora_rank|\w+_head_dim|\w*position_embedding\w*"
    r"|use_(?:mcore_models|flash_attn|distributed_optimizer)|overlap_(?:param_gather|grad_reduce)|disable_bias_linear"
    r"|untie_embeddings_and_output_weights|\w+_fusion|transformer_impl|distributed_timeout_minutes"
    r"|moe_(?:aux_loss_coeff|grouped_gemm|layer_freq|shared_expert_intermediate_size)"
    r"|moe_router_(?:load_balancing_type|dtype|score_function|topk_scaling_factor|enable_expert_bias|bias_update_rate)"
)

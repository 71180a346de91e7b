"""The flags, configuration keys and environment variables of `trtllm-serve` that decide its dispatch."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from epsim.libraries.frameworks.deployment import FrameworkDeployment
from epsim.libraries.frameworks.settings import (
    LaunchFlags,
    LaunchVariables,
    NestedSettings,
    RankCount,
    SmallCount,
    TokenCount,
)

_OptionalRanks = Annotated[RankCount | None, BeforeValidator(lambda value: None if str(value) == "-1" else value)]


class MoeSettings(NestedSettings):
    backend: str = ""
    max_num_tokens: TokenCount | None = None
    use_low_precision_moe_combine: bool = False
    load_balancer: object = None


class DraftSettings(NestedSettings):
    max_draft_len: SmallCount | None = None
    num_nextn_predict_layers: SmallCount | None = None


class TrtllmFlags(LaunchFlags):
    tp_size: RankCount = 1
    pp_size: RankCount = 1
    ep_size: _OptionalRanks = None
    moe_tensor_parallel_size: _OptionalRanks = None
    gpus_per_node: RankCount | None = None
    enable_attention_dp: bool = False
    max_num_tokens: TokenCount = 8192
    max_batch_size: TokenCount = 2048
    moe_config: MoeSettings = Field(default_factory=MoeSettings)
    speculative_config: DraftSettings = Field(default_factory=DraftSettings)


class TrtllmVariables(LaunchVariables):
    TRTLLM_FORCE_COMM_METHOD: str = ""
    TRTLLM_CAN_USE_DEEP_EP: bool = True
    TRTLLM_DEEP_EP_TOKEN_LIMIT: TokenCount | None = None
    TRTLLM_MOE_POST_QUANT_ALLTOALLV: bool = True


TrtllmDeployment = FrameworkDeployment[TrtllmFlags, TrtllmVariables]

ALIASES = {
    "model_path": "model",
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "moe_expert_parallel_size": "ep_size",
    "expert_parallel_size": "ep_size",
    "extra_llm_api_options": "config",
    "extra_engine_args": "config",
}

UNRELATED_FLAGS = (
    r"host|port|backend|trust_remote_code|max_seq_len|max_beam_width|log_level|num_postprocess_workers|stream_interval"
    r"|print_iter_log|enable_chunked_prefill|disable_overlap_scheduler|return_perf_metrics|\w*tokenizer\w*|\w+_parser"
    r"|kv_cache_\w+|(?:cuda_graph|attention_dp|cache_transceiver|scheduler|torch_compile)_config"
)

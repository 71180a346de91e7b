"""SGLang's flags and environment variables that decide its dispatch, and the versions that have them."""

from typing import Annotated, Literal

from pydantic import Field

from epsim.formats.scenario import MAX_TOKENS
from epsim.formats.validation import PositiveInt, one_of
from epsim.libraries.deepep_v1.options_and_features import ChunkOptions
from epsim.libraries.frameworks.deployment import FrameworkDeployment
from epsim.libraries.frameworks.framework import FlagLifetime
from epsim.libraries.frameworks.settings import (
    BatchSizes,
    Fraction,
    LaunchFlags,
    LaunchVariables,
    NestedSettings,
    RankCount,
    SmallCount,
    TokenCount,
    from_json,
)

_BACKENDS = (
    *("none", "deepep", "deepep_v2", "mori", "flashinfer", "flashinfer_nvlink_one_sided", "pplx", "mooncake", "nixl"),
    *("megamoe", "flashinfer_megamoe", "ascend_fuseep", "ascend_ops"),
)


class NormalKernelConfig(ChunkOptions):
    """The arguments of DeepEP's `Config`."""

    num_sms: PositiveInt


class DeepepConfigs(NestedSettings):
    normal_dispatch: NormalKernelConfig
    normal_combine: NormalKernelConfig


class DecodeGraphs(NestedSettings):
    backend: str | None = None
    max_bs: TokenCount | None = None
    bs: BatchSizes | None = None


class GraphsByPhase(NestedSettings):
    decode: DecodeGraphs = Field(default_factory=DecodeGraphs)


class SglangFlags(LaunchFlags):
    tp_size: RankCount = 1
    pp_size: RankCount = 1
    dp_size: RankCount = 1
    attn_dp_size: RankCount = 1
    enable_dp_attention: bool = False
    ep_size: RankCount = 1
    enable_ep_moe: bool = False
    ep_num_redundant_experts: SmallCount = 0
    enable_eplb: bool = False
    use_ray: bool = False

    moe_a2a_backend: Annotated[str, one_of(*_BACKENDS)] = "none"
    enable_deepep_moe: bool = False
    moe_runner_backend: str = "auto"
    deepep_mode: Annotated[str, one_of("auto", "normal", "low_latency")] = "auto"
    deepep_v2_mode: Literal["direct", "hybrid"] = "direct"
    deepep_config: Annotated[DeepepConfigs, from_json] | None = None
    deepep_dispatcher_output_dtype: str = "auto"
    enable_two_batch_overlap: bool = False
    enable_single_batch_overlap: bool = False

    disaggregation_mode: Literal["null", "prefill", "decode"] = "null"
    chunked_prefill_size: Annotated[int, Field(le=64 * MAX_TOKENS)] | None = None
    max_prefill_tokens: PositiveInt = 16384
    max_running_requests: PositiveInt | None = None
    mem_fraction_static: Fraction | None = None
    speculative_algorithm: str = ""
    speculative_num_steps: SmallCount | None = None
    speculative_num_draft_tokens: SmallCount | None = None

    disable_cuda_graph: bool = False
    disable_decode_cuda_graph: bool = False
    cuda_graph_backend_decode: str = ""
    cuda_graph_max_bs: TokenCount | None = None
    cuda_graph_max_bs_decode: TokenCount | None = None
    cuda_graph_bs: BatchSizes | None = None
    cuda_graph_bs_decode: BatchSizes | None = None
    cuda_graph_config: Annotated[GraphsByPhase, from_json] = Field(default_factory=GraphsByPhase)

    @property
    def attention_groups(self) -> int:
        """The number of groups of ranks that each serve their own requests."""
        return max(self.attn_dp_size, self.dp_size if self.enable_dp_attention else 1)

    @property
    def attention_tp(self) -> int:
        return max(self.tp_size // self.attention_groups, 1)


class SglangVariables(LaunchVariables):
    SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK: TokenCount | None = None
    SGLANG_DEEPEP_BF16_DISPATCH: bool = False
    SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK: TokenCount | None = None
    SGLANG_DEEPEP_V2_NUM_SMS: SmallCount = 0
    SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK: TokenCount | None = None
    SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD: SmallCount = 256
    SGLANG_MORI_DISPATCH_DTYPE: str = "auto"
    SGLANG_MORI_PREALLOC_MAX_RECV_TOKENS: SmallCount = 0
    SGLANG_MORI_EP_V2: bool = False
    SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK: TokenCount | None = None
    SGLANG_MOE_NVFP4_DISPATCH: bool | None = None


SglangDeployment = FrameworkDeployment[SglangFlags, SglangVariables]

ALIASES = {
    "model_path": "model",
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "pp": "pp_size",
    "pipeline_parallel_size": "pp_size",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "attention_data_parallel_size": "attn_dp_size",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
}

LIFETIMES = (
    FlagLifetime("enable_deepep_moe", "<0.5.3", "--moe-a2a-backend deepep"),
    FlagLifetime("enable_ep_moe", "<0.5.3", "--ep-size"),
    FlagLifetime("moe_a2a_backend", ">=0.4.10.post2", "--enable-deepep-moe"),
    FlagLifetime("enable_dp_attention", "<1", "--attn-dp-size in place of --dp-size and --enable-dp-attention"),
    FlagLifetime("attn_dp_size", ">=0.5.22", "--dp-size with --enable-dp-attention"),
    FlagLifetime("disable_cuda_graph", "<1", "--disable-decode-cuda-graph --disable-prefill-cuda-graph"),
    FlagLifetime("disable_decode_cuda_graph", ">=0.5.14", "--disable-cuda-graph"),
    FlagLifetime("cuda_graph_max_bs", "<0.5.20", "--cuda-graph-max-bs-decode"),
    FlagLifetime("cuda_graph_bs", "<0.5.20", "--cuda-graph-bs-decode"),
    FlagLifetime("cuda_graph_max_bs_decode", ">=0.5.14", "--cuda-graph-max-bs"),
    FlagLifetime("cuda_graph_bs_decode", ">=0.5.14", "--cuda-graph-bs"),
    FlagLifetime("deepep_dispatcher_output_dtype", ">=0.5.13", "SGLANG_DEEPEP_BF16_DISPATCH=1"),
    FlagLifetime("moe_a2a_backend=deepep_v2", ">=0.5.19", "--moe-a2a-backend deepep"),
    FlagLifetime("moe_a2a_backend=mori", ">=0.5.9", "a later SGLang"),
    FlagLifetime("moe_a2a_backend=flashinfer", ">=0.5.9,<1", "--moe-a2a-backend flashinfer_nvlink_one_sided"),
    FlagLifetime("moe_a2a_backend=flashinfer_nvlink_one_sided", ">=1", "--moe-a2a-backend flashinfer"),
)

UNRELATED_FLAGS = (
    r"host|port|node_rank|dist_init_addr|nccl_init_addr|dist_timeout|watchdog_timeout|trust_remote_code|api_key"
    r"|random_seed|download_dir|revision|load_format|model_loader_extra_config|context_length|page_size|kv_cache_dtype"
    r"|stream_interval|load_balance_method|prefill_round_robin_balance|scheduler?_\w+|enable_metrics|enable_cache_report"
    r"|disable_radix_cache|disable_chunked_prefix_cache|enable_dp_lm_head|moe_dense_tp_size|chat_template"
    r"|(?:decode_)?log_\w+|\w*tokenizer\w*|\w+_parser|\w*attention_backend|(?:nsa|dsa|mamba|hicache|eplb)_\w+"
    r"|disaggregation_\w+|speculative_(?:eagle_topk|draft_model_path)|disable_prefill_cuda_graph|max_total_tokens"
)

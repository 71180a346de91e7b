"""vLLM's flags and environment variables that decide its dispatch, and the versions that have them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from epsim.formats.validation import one_of
from epsim.libraries.frameworks.deployment import FrameworkDeployment
from epsim.libraries.frameworks.framework import FlagLifetime
from epsim.libraries.frameworks.settings import (
    LaunchFlags,
    LaunchVariables,
    NestedSettings,
    RankCount,
    SmallCount,
    TokenCount,
    from_json,
)


def _parse_thousands(value: object) -> object:
    """vLLM reads 8k as 8,000, and 8K as 8,192."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kK])", value)):
        return int(float(match[1]) * (1000 if match[2] == "k" else 1024))
    return value


Backend = Annotated[
    str,
    one_of(
        *("auto", "allgather_reducescatter", "naive", "pplx", "deepep_high_throughput", "deepep_low_latency"),
        *("deepep_v2", "mori", "mori_high_throughput", "mori_low_latency", "flashinfer_nvlink_one_sided"),
        *("flashinfer_nvlink_two_sided", "flashinfer_all2allv", "nixl_ep", "mooncake_ep", "moonep"),
        *("alltoall_batched", "passthrough"),
    ),
]


class EplbSettings(NestedSettings):
    num_redundant_experts: SmallCount | None = None


class SpeculativeSettings(NestedSettings):
    num_speculative_tokens: SmallCount | None = None


class KvTransferSettings(NestedSettings):
    kv_role: str | None = None


class VllmFlags(LaunchFlags):
    tensor_parallel_size: RankCount = 1
    pipeline_parallel_size: RankCount = 1
    prefill_context_parallel_size: RankCount = 1
    data_parallel_size: RankCount = 1
    data_parallel_size_local: SmallCount | None = None
    data_parallel_rank: str | int | None = None
    data_parallel_backend: str = "mp"
    distributed_executor_backend: str = ""

    enable_expert_parallel: bool = False
    all2all_backend: Backend | None = None
    moe_backend: str = "auto"
    enable_elastic_ep: bool = False
    enable_eplb: bool = False
    eplb_config: Annotated[EplbSettings, from_json] = Field(default_factory=EplbSettings)
    num_redundant_experts: SmallCount = 0
    enable_dbo: bool = False
    dbo_decode_token_threshold: SmallCount = 32
    dbo_prefill_token_threshold: SmallCount = 512

    max_num_batched_tokens: Annotated[TokenCount, BeforeValidator(_parse_thousands)] | None = None
    enable_chunked_prefill: bool = True
    max_model_len: Annotated[int | str, BeforeValidator(_parse_thousands)] | None = None
    max_num_seqs: TokenCount | None = None
    performance_mode: str = "balanced"
    speculative_config: Annotated[SpeculativeSettings, from_json] = Field(default_factory=SpeculativeSettings)
    kv_transfer_config: Annotated[KvTransferSettings, from_json] = Field(default_factory=KvTransferSettings)

    @property
    def ranks_per_replica(self) -> int:
        """The number of ranks that share one data-parallel batch in one pipeline stage."""
        return self.tensor_parallel_size * self.prefill_context_parallel_size


class VllmVariables(LaunchVariables):
    VLLM_ALL2ALL_BACKEND: Backend | None = None
    VLLM_MOE_DP_CHUNK_SIZE: TokenCount = 256
    VLLM_DEEPEP_BUFFER_SIZE_MB: SmallCount = 1024
    VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE: bool = False
    VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL: bool = False
    VLLM_DEEPEPLL_NVFP4_DISPATCH: bool = False
    VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE: bool = True
    VLLM_DEEPEP_V2_PREFER_OVERLAP: bool = False
    VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION: bool = False
    VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD: SmallCount = 256
    VLLM_MORI_EP_V2: bool = False
    VLLM_DBO_COMM_SMS: SmallCount = 20


VllmDeployment = FrameworkDeployment[VllmFlags, VllmVariables]

ALIASES = {
    "model_tag": "model",
    "q": "quantization",
    "n": "nnodes",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpn": "data_parallel_rank",
    "dpb": "data_parallel_backend",
    "ep": "enable_expert_parallel",
    "sc": "speculative_config",
}

LIFETIMES = (
    FlagLifetime("VLLM_ALL2ALL_BACKEND", "<0.15", "--all2all-backend"),
    FlagLifetime("VLLM_MOE_DP_CHUNK_SIZE", "<0.20", "--max-num-batched-tokens"),
    FlagLifetime("all2all_backend", ">=0.11.1", "VLLM_ALL2ALL_BACKEND"),
    FlagLifetime("num_redundant_experts", "<0.12", "--eplb-config.num_redundant_experts"),
    FlagLifetime("enable_dbo", ">=0.11", "a later vLLM"),
    FlagLifetime("all2all_backend=deepep_v2", ">=0.24", "--all2all-backend deepep_low_latency"),
    FlagLifetime("all2all_backend=flashinfer_nvlink_one_sided", ">=0.18", "a later vLLM"),
    FlagLifetime("all2all_backend=mori_low_latency", ">=0.23", "--all2all-backend mori"),
    FlagLifetime("all2all_backend=mori_high_throughput", ">=0.23", "--all2all-backend mori"),
)

UNRELATED_FLAGS = (
    r"host|port|r|node_rank|master_(?:addr|port)|headless|api_key|api_server_count|trust_remote_code|seed|revision"
    r"|download_dir|load_format|block_size|kv_cache_dtype|gpu_memory_utilization|enforce_eager|cc"
    r"|compilation_config|max_cudagraph_capture_size|async_scheduling|(?:no_)?enable_prefix_caching|stream_interval"
    r"|enable_auto_tool_choice|chat_template|attention_(?:backend|config)|dp[aphr]|\w+_parser|\w*tokenizer\w*|\w*log_\w+"
    r"|data_parallel_(?:address|rpc_port|start_rank|hybrid_lb|external_lb)|ssl_\w+"
)

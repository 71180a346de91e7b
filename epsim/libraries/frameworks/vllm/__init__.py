"""vLLM. The model follows its wheels from 0.9.2 to 0.36.0: `arg_utils.py`, `config`, `all2all.py` and `fused_moe`."""

from epsim.libraries.frameworks.framework import Framework, LoggedArguments
from epsim.libraries.frameworks.vllm.backends import deploy
from epsim.libraries.frameworks.vllm.flags import ALIASES, LIFETIMES, UNRELATED_FLAGS, VllmFlags, VllmVariables

FRAMEWORK = Framework(
    name="vllm",
    title="vLLM",
    programs=(
        "vllm serve",
        r"vllm\.entrypoints\.cli\.main serve",
        r"vllm\.entrypoints\.\w*\.?api_server",
        r"dynamo\.vllm",
    ),
    image=r"vllm-openai[\w-]*(?:[:@]\S+)?",
    logged_arguments=(LoggedArguments(r"non-default args: \{"), LoggedArguments(r"\] args: Namespace\(")),
    logged_variables={
        "Using DeepEP Low-Latency all2all manager": ("VLLM_ALL2ALL_BACKEND", "deepep_low_latency"),
        "Using DeepEP High-Throughput all2all manager": ("VLLM_ALL2ALL_BACKEND", "deepep_high_throughput"),
        "Using PPLX all2all manager": ("VLLM_ALL2ALL_BACKEND", "pplx"),
    },
    version_patterns=(
        r"vllm-openai[\w-]{0,20}:v",
        r"vllm(?:\[\w+\])?==",
        r"vLLM (?:API )?server version ",
        r"LLM engine \(v",
        r"vLLM Version *: ",
    ),
    versions=(
        *("0.9.2", "0.10.2", "0.11.0", "0.11.2", "0.14.0", "0.16.0", "0.19.0", "0.22.0", "0.27.0", "0.34.0", "0.35.0"),
        "0.36.0",
    ),
    lifetimes=LIFETIMES,
    flags=VllmFlags,
    aliases=ALIASES,
    takes_abbreviations=True,
    optional_flags=("max_model_len",),
    unrelated_flags=UNRELATED_FLAGS,
    offloading_flags=("cpu_offload_gb", "offload_group_size"),
    variables=VllmVariables,
    variable_prefixes=("VLLM_DEEPEP", "VLLM_MORI", "VLLM_MOE", "VLLM_DBO", "VLLM_ALL2ALL", "VLLM_USE_FLASHINFER_MOE"),
    deploy=deploy,
)

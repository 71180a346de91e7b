"""TensorRT-LLM's server.

The order of its communication strategies follows an account of `communication_factory.py` at commit 03c36d6. Its
source was not at hand, so the flags come from public launch scripts, and its defaults are inferred.
"""

from epsim.libraries.frameworks.framework import Framework, LoggedArguments
from epsim.libraries.frameworks.trtllm_serve.flags import ALIASES, UNRELATED_FLAGS, TrtllmFlags, TrtllmVariables
from epsim.libraries.frameworks.trtllm_serve.strategies import deploy

FRAMEWORK = Framework(
    name="trtllm",
    title="TensorRT-LLM",
    programs=("trtllm-serve serve", "trtllm-serve", r"dynamo\.trtllm"),
    logged_arguments=(LoggedArguments(r"LLM Args:\s{0,4}"),),
    flags=TrtllmFlags,
    flag_separator="_",
    aliases=ALIASES,
    config_overrides_flags=True,
    unrelated_flags=UNRELATED_FLAGS,
    variables=TrtllmVariables,
    variable_prefixes=("TRTLLM_MOE", "TRTLLM_DEEP_EP", "TRTLLM_FORCE", "TRTLLM_NCCL_EP"),
    deploy=deploy,
)

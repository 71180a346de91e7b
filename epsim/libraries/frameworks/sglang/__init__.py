"""SGLang. The model follows its wheels from 0.4.5 to 1.0.1: `server_args.py`, `arg_groups` and `token_dispatcher`."""

from epsim.libraries.frameworks.framework import Framework, LoggedArguments
from epsim.libraries.frameworks.sglang.backends import deploy
from epsim.libraries.frameworks.sglang.flags import ALIASES, LIFETIMES, UNRELATED_FLAGS, SglangFlags, SglangVariables

FRAMEWORK = Framework(
    name="sglang",
    title="SGLang",
    programs=(r"sglang\.launch_server", r"launch_server\.py", "sglang serve", r"dynamo\.sglang"),
    logged_arguments=(LoggedArguments(r"server_args=(?:ServerArgs\(|\{)"),),
    version_patterns=(r"sglang:v", r"sglang(?:\[\w+\])?==", r"\bsglang: "),
    versions=(
        *("0.4.5", "0.4.8", "0.4.9", "0.5.2", "0.5.3", "0.5.7", "0.5.10", "0.5.13", "0.5.14", "0.5.18", "0.5.19"),
        *("0.5.21", "0.5.23", "1.0.1"),
    ),
    lifetimes=LIFETIMES,
    flags=SglangFlags,
    aliases=ALIASES,
    takes_abbreviations=True,
    unrelated_flags=UNRELATED_FLAGS,
    offloading_flags=("cpu_offload_gb", "offload_group_size", "kt_weight_path", "kt_amx_weight_path"),
    variables=SglangVariables,
    variable_prefixes=("SGLANG_DEEPEP", "SGLANG_MORI", "SGLANG_MOE", "SGLANG_FLASHINFER", "SGLANG_TBO"),
    deploy=deploy,
)

"""Megatron-LM. The model follows commit d98e8a6: `arguments.py`, `transformer_config.py` and `token_dispatcher.py`."""

from epsim.libraries.frameworks.framework import Framework, LoggedArguments
from epsim.libraries.frameworks.megatron.dispatchers import deploy
from epsim.libraries.frameworks.megatron.flags import ALIASES, UNRELATED_FLAGS, MegatronFlags
from epsim.libraries.frameworks.settings import LaunchVariables

FRAMEWORK = Framework(
    name="megatron",
    title="Megatron-LM",
    programs=(r"[\w.-]+\.py",),
    telling_flags=("expert_model_parallel_size", "moe_token_dispatcher_type", "moe_router_topk"),
    logged_arguments=(LoggedArguments(r"-{8} arguments -{8}", "table"),),
    flags=MegatronFlags,
    aliases=ALIASES,
    launcher_flags=("nnodes", "nproc_per_node"),
    unrelated_flags=UNRELATED_FLAGS,
    variables=LaunchVariables,
    deploy=deploy,
)

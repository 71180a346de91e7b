"""The checks on the arguments of dispatch and combine that every kernel path of normal mode makes."""

from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.rules.normal_config import is_normal_mode
from epsim.libraries.rule import Rules
from epsim.libraries.shared import gpu_rules, workload_rules
from epsim.libraries.shared.deepep_errors import cuda_error, device_assert, host_assert

rules = Rules[V1Job]("Normal mode: every path", source="DeepEP dd758ca, csrc/legacy/buffer.hpp", applies=is_normal_mode)


@rules.add(
    "token-not-multiple-of-16-bytes",
    host_assert,
    "(x.size(1) * x.element_size()) % sizeof(int4) == 0",
    fix="Pad the hidden size.",
)
def check_token_is_multiple_of_16_bytes(job: V1Job) -> str | None:
    """A token's values take a multiple of 16 bytes."""
    size_bytes = job.workload.hidden_bytes
    return f"a token has {size_bytes} bytes, which is no multiple of 16" if size_bytes % 16 else None


rules.add_shared(
    workload_rules.check_ep_divides_experts, host_assert, "num_tokens_per_expert->size(0) % num_ranks == 0"
)


@rules.add(
    "too-many-local-experts",
    host_assert,
    "num_tokens_per_expert->size(0) / num_ranks <= NUM_MAX_LOCAL_EXPERTS",
    fix="Raise ep.",
)
def check_local_experts_are_at_most_1024(job: V1Job) -> str | None:
    """A rank has at most 1024 experts."""
    count = job.workload.local_experts
    return f"{count} experts on a rank are above the limit of 1024" if count > 1024 else None


def add_dispatch_launch_rules(path_rules: Rules[V1Job]) -> None:
    """Adds the checks that every path makes when it launches dispatch, which follow its own checks on the host."""
    path_rules.add_shared(
        gpu_rules.check_num_sms_fits_gpu, cuda_error, "too many blocks in cooperative launch", inferred=True
    )
    path_rules.add_shared(workload_rules.check_topk_is_at_most_32, device_assert, "num_topk <= 32")

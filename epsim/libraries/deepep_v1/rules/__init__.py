"""DeepEP V1's rules, in the order in which the library checks them."""

from epsim.libraries.deepep_v1.rules import (
    buffer_constructor,
    build,
    kernel_launch,
    known_bugs,
    low_latency,
    normal_arguments,
    normal_config,
    normal_internode,
    normal_intranode,
    normal_pcie,
    nvlink_check,
    nvshmem_init,
)

RULES = [
    *build.rules,
    *normal_config.rules,
    *nvlink_check.rules,
    *buffer_constructor.rules,
    *nvshmem_init.rules,
    *kernel_launch.rules,
    *low_latency.rules,
    *normal_arguments.rules,
    *normal_intranode.rules,
    *normal_internode.rules,
    *normal_pcie.rules,
    *known_bugs.nvshmem_bugs,
    *known_bugs.bugs,
]

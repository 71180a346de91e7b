"""DeepEP V1's checks, in the order in which a job meets them."""

from epsim.libraries.deepep_v1.rules import buffer, build, config, internode, intranode, low_latency, pcie, startup

RULES = [
    *build.rules,
    *config.rules,
    *buffer.nvlink_check,
    *buffer.rules,
    *startup.rules,
    *build.launch,
    *low_latency.rules,
    *config.arguments,
    *intranode.rules,
    *internode.rules,
    *pcie.rules,
]

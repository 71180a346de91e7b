"""DeepEP V1's checks, in the order in which a job meets them."""

from epsim.libraries.deepep_v1.rules import buffer, low_latency, startup

RULES = [*buffer.rules, *startup.rules, *low_latency.rules]

"""DeepEP V2's checks, in the order in which a job meets them."""

from epsim.libraries.deepep_v2.rules import calls, startup

RULES = [*startup.rules, *calls.rules, *calls.tokens, *calls.direct, *calls.hybrid]

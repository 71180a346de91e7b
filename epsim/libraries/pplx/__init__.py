"""Perplexity's pplx-garden (`P2PAllToAll`) at 2446003. It is unrelated to the older pplx-kernels."""

from epsim.libraries.library import Library
from epsim.libraries.pplx import dispatch_combine
from epsim.libraries.pplx.buffer_sizes import buffer_bytes
from epsim.libraries.pplx.defaults import VERSIONS, apply_defaults
from epsim.libraries.pplx.options_and_features import BENCHMARK_PRIVATE_TOKENS, Features, Options
from epsim.libraries.pplx.rules import RULES
from epsim.libraries.pplx.unmeasured_settings import why_extrapolated

LIBRARY = Library(
    name="pplx",
    title="Perplexity's pplx-garden, for ConnectX and EFA",
    versions=VERSIONS,
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=RULES,
    ep_limit_rule_ids=("too-many-ranks",),
    gpu_rings_doorbell=False,
    variants={"pplx-garden": {"options": {"max_private_tokens": BENCHMARK_PRIVATE_TOKENS}}},
    unmodelled_rule_ids=("experts-not-divisible",),
    buffer_bytes=buffer_bytes,
    modes_share_kernels=True,
    has_receive_hook=True,
    sorts_by_expert=("low_latency", "normal"),
    protocols={"normal": dispatch_combine.build_protocol, "low_latency": dispatch_combine.build_protocol},
    why_extrapolated=why_extrapolated,
)

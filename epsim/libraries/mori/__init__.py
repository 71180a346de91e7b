"""AMD's MORI-EP, from ROCm/mori at 624002c, which is 62 commits after version 1.2.2."""

from epsim.libraries.library import Library
from epsim.libraries.mori import buffer_sizes
from epsim.libraries.mori.defaults import apply_defaults
from epsim.libraries.mori.dispatch_combine import build_protocol
from epsim.libraries.mori.options_and_features import Features, Options
from epsim.libraries.mori.rules import RULES
from epsim.libraries.mori.unmeasured_settings import why_extrapolated

_ZERO_COPY = {"use_external_inp_buf": False}

LIBRARY = Library(
    name="mori",
    title="AMD's MORI-EP, over xGMI and RDMA",
    versions=("1.2.2",),
    vendors=("amd",),
    options=Options,
    features=Features,
    apply_defaults=apply_defaults,
    rules=RULES,
    ep_limit_rule_ids=("unequal-nodes", "intranode-kernel-across-nodes"),
    env_variables=(buffer_sizes.HEAP_SIZE, buffer_sizes.HEAP_MODE),
    env_prefixes=("MORI_",),
    python_package="amd_mori",
    variants={
        # Rows without a variant come from MORI's benchmark, which combines with zero copy unless it is told not to.
        "": {"options": _ZERO_COPY},
        "intranode": {"options": {"kernel_type": "IntraNode"}},
        "intranode-zero-copy": {"options": {"kernel_type": "IntraNode", **_ZERO_COPY}},
        "intranodell": {"options": {"kernel_type": "IntraNodeLL"}},
        "intranodell-zero-copy": {"options": {"kernel_type": "IntraNodeLL", **_ZERO_COPY}},
        "internodev1": {"options": {"kernel_type": "InterNodeV1"}},
        "internodev1ll": {"options": {"kernel_type": "InterNodeV1LL"}},
    },
    buffer_bytes=buffer_sizes.buffer_bytes,
    protocols={"normal": build_protocol, "low_latency": build_protocol},
    why_extrapolated=why_extrapolated,
)

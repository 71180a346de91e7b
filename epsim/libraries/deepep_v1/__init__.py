"""DeepEP's first generation, `Buffer`, over NVSHMEM: tag v1.2.1 (9af0e0d), and the legacy code in 2.1.0 (dd758ca)."""

from epsim.libraries.deepep_v1 import low_latency, normal
from epsim.libraries.deepep_v1.buffers import buffer_bytes
from epsim.libraries.deepep_v1.defaults import complete
from epsim.libraries.deepep_v1.rules import RULES
from epsim.libraries.deepep_v1.settings import Features, Options
from epsim.libraries.library import Library

LIBRARY = Library(
    name="deepep-v1",
    title="DeepEP V1, over NVSHMEM",
    versions=("1.2.1", "2.1.0"),
    default_version=lambda gpu: "2.1.0" if gpu.sm_version >= 90 else "1.2.1",
    options=Options,
    features=Features,
    complete=complete,
    rules=RULES,
    buffer_bytes=buffer_bytes,
    protocols={"normal": normal.protocol, "low_latency": low_latency.protocol},
)

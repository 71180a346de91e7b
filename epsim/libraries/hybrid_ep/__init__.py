"""NVIDIA's `HybridEPBuffer`, from DeepEP's hybrid-ep branch at 94a9f8f. It is unrelated to V2's hybrid mode."""

from epsim.libraries.hybrid_ep import program
from epsim.libraries.hybrid_ep.buffers import buffer_bytes
from epsim.libraries.hybrid_ep.defaults import complete
from epsim.libraries.hybrid_ep.rules import RULES
from epsim.libraries.hybrid_ep.settings import Features, Options
from epsim.libraries.library import Library

LIBRARY = Library(
    name="hybrid-ep",
    title="NVIDIA's HybridEP, a branch of DeepEP",
    versions=("1.2.1",),
    options=Options,
    features=Features,
    complete=complete,
    rules=RULES,
    buffer_bytes=buffer_bytes,
    protocols={"normal": program.protocol, "low_latency": program.protocol},
)

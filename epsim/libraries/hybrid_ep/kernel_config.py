"""How hybrid-ep configures its kernels: the rank groups and the chunk sizes (`deep_ep/hybrid_ep_buffer.py`)."""

from epsim._util.arrays import Ints
from epsim._util.errors import InputError
from epsim._util.units_and_rounding import round_up
from epsim.libraries.hybrid_ep.options_and_features import HybridJob
from epsim.libraries.shared import connectivity

DOMAIN_OVERRIDE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
_MIN_TOKENS = 512


def uses_fabric_handles(job: HybridJob) -> bool:
    """Returns whether hybrid-ep shares memory by fabric handles, rather than by CUDA IPC.

    Without the fallback, it trusts the device attribute, which does not say whether this process may use them.
    """
    if not job.features.fabric_fallback:
        return True
    return job.topology.hosts.imex_channel and job.stack.env_flag("USE_MNNVL", default=True)


def detected_domains(job: HybridJob) -> Ints:
    """Returns the id of the NVLink domain that hybrid-ep detects for each rank.

    Ranks with the same id can import each other's fabric handles, or under CUDA IPC have the same hostname.
    """
    topology = job.topology
    return topology.nvlink_domain if uses_fabric_handles(job) and topology.nvlink_spans_nodes else topology.node


def domain_size(job: HybridJob) -> int:
    """Returns the number of ranks per NVLink domain, which hybrid-ep calls a node."""
    return _read_positive_int(job, DOMAIN_OVERRIDE, default=connectivity.group_sizes(detected_domains(job))[0])


def spans_domains(job: HybridJob) -> bool:
    return domain_size(job) < job.workload.ep


def chunk_tokens(job: HybridJob, phase: str) -> int:
    """Returns the number of tokens per chunk in this phase."""
    return _read_positive_int(job, f"NUM_OF_TOKENS_PER_CHUNK_{phase.upper()}_API", default=64)


def padded_tokens(job: HybridJob) -> int:
    """Returns the number of token slots that the buffers keep per rank."""
    return round_up(max(job.workload.max_tokens, _MIN_TOKENS), chunk_tokens(job, "dispatch"))


def _read_positive_int(job: HybridJob, variable: str, *, default: int) -> int:
    """Returns the value of an environment variable. Raises `InputError` unless it is a whole number above 0."""
    if not (count := job.stack.env_int(variable, default=default)):
        raise InputError(f"stack.env.{variable} = {job.stack.env[variable]!r}: expected 1 or more")
    return count

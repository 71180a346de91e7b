"""The rule that libibverbs can load the NICs' provider library, which an image with two copies of rdma-core breaks."""

from packaging.version import Version

from epsim.job.job import AnyJob
from epsim.libraries.rule import Rules, verbatim

_PRIVATE_ABIS = (15, 16, 17, 18, 19, 20, 21, 22, 25, 33, 34, 57, 59, 64, 65)
"""The values that `IBVERBS_PABI_VERSION` has had. Each is the number of the release that introduced it."""
_LONGEST_LIVED_ABI = 34
_FIX = (
    "Install libibverbs and its providers from one rdma-core, and check that ibv_devinfo lists the NICs in the image."
)

rules = Rules[AnyJob]("rdma-core", source="llm-d PR 675 and PR 741; rdma-core 65.0, CMakeLists.txt")


def mismatch(job: AnyJob) -> str | None:
    """Returns why libibverbs cannot load the provider, or None if it can or if either version is unknown."""
    library, provider = job.stated.stack.rdma_core, job.stated.stack.rdma_core_provider
    if not (library and provider) or _private_abi(library) == _private_abi(provider):
        return None
    return f"libibverbs of rdma-core {library} cannot load a provider of rdma-core {provider}, and so finds no NIC"


def _private_abi(version: str) -> int:
    return max((abi for abi in _PRIVATE_ABIS if abi <= Version(version).major), default=0)


def _needs_verbs(job: AnyJob) -> bool:
    topology = job.topology
    return bool(topology.peer_domain.any() and all(topology.nics) and topology.network.rdma)


@rules.add("rdma-core-mismatch", verbatim, "", fix=_FIX, inferred=True)
def check_provider_has_same_abi(job: AnyJob) -> str | None:
    """Where RDMA is needed, `rdma_core` and `rdma_core_provider` have the same private ABI."""
    return mismatch(job) if _needs_verbs(job) else None


@rules.add(
    "rdma-core-may-mismatch",
    verbatim,
    "",
    fix=f"{_FIX} State the provider's version as stack.rdma_core_provider.",
    severity="warning",
)
def check_provider_version_is_known(job: AnyJob) -> str | None:
    """Where RDMA over ConnectX is needed, an `rdma_core` of 57 or later comes with `rdma_core_provider`."""
    stated = job.stated.stack
    if not stated.rdma_core or stated.rdma_core_provider or _private_abi(stated.rdma_core) <= _LONGEST_LIVED_ABI:
        return None
    if not (_needs_verbs(job) and job.topology.network.mlx5_queues):
        return None
    return (
        f"libibverbs of rdma-core {stated.rdma_core} cannot load a libmlx5 of rdma-core 56 or older. If an installer,"
        " such as that of EFA, left both in the image, it finds no NIC. With its own libmlx5, this does not happen"
    )

"""Chooses the versions of the library, NCCL and NVSHMEM for a scenario's `[stack]` table."""

from packaging.version import Version

from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.formats.scenario import Stack
from epsim.inputs.resolve.ignored_settings import warn_of_ignored_variables
from epsim.job.job import SoftwareStack
from epsim.job.topology.part_catalogue import Gpu
from epsim.libraries.library import AnyLibrary

DEFAULT_NCCL, DEFAULT_NVSHMEM = "2.30.7", "3.4.5"
NEWEST_KNOWN_VERSIONS = {"nccl": "2.32.7", "nvshmem": "3.9.1", "torch": "2.16.0"}
"""The newest release of each dependency that epsim's model is based on, by `[stack]` key."""


# These are the NCCL and NVSHMEM versions that each torch release pins in its wheel metadata.
# torch 2.8 pins no NVSHMEM. The pins of 2.15 come from DeepEP issue 774 and public lock files.
TORCH_PINS = {
    "2.8": ("2.27.3", DEFAULT_NVSHMEM),
    "2.9": ("2.27.5", "3.3.20"),
    "2.10": ("2.27.5", "3.4.5"),
    "2.11": ("2.28.9", "3.4.5"),
    "2.12": ("2.29.7", "3.4.5"),
    "2.13": ("2.29.7", "3.4.5"),
    "2.14": ("2.30.7", "3.4.5"),
    "2.15": ("2.30.7", "3.7.2"),
    "2.16": ("2.32.3", "3.8.0"),
}


def resolve_software(stack: Stack, library: AnyLibrary, gpu: Gpu) -> tuple[SoftwareStack, tuple[Finding, ...]]:
    """Returns the versions to simulate, with warnings for unknown versions and ignored environment variables."""
    if stack.rdma_core_provider and not stack.rdma_core:
        raise InputError("stack.rdma_core_provider is compared with stack.rdma_core, which is missing")
    nccl, nvshmem = _find_torch_pins(stack.torch) if stack.torch else (DEFAULT_NCCL, DEFAULT_NVSHMEM)
    default = library.default_version(gpu) if library.default_version else library.versions[-1]
    version = _without_build_tag(stack.version or default)
    not_newer = sorted(known for known in map(Version, library.versions) if known <= version)
    if not not_newer:
        raise InputError(f"stack.version = {stack.version!r}: {library.name} is modelled from {library.versions[0]} on")
    warnings = [
        _warn_of_unknown_version(name, stated, newest)
        for name, newest in NEWEST_KNOWN_VERSIONS.items()
        if (stated := getattr(stack, name)) and _without_build_tag(stated) > Version(newest)
    ]
    if not_newer[-1] != version:
        warnings.append(_warn_of_unknown_version(library.name, str(version), str(not_newer[-1])))
    software = SoftwareStack(
        library=library.name,
        version=not_newer[-1],
        nvshmem=Version(stack.nvshmem or nvshmem),
        nccl=Version(stack.nccl or nccl),
        env=stack.env,
    )
    return software, (*warnings, *warn_of_ignored_variables(stack.env, library))


def _without_build_tag(version: str) -> Version:
    """Drops a tag such as `+cu130`, which would make a known release look newer than itself."""
    return Version(Version(version).public)


def _find_torch_pins(torch: str) -> tuple[str, str]:
    """Returns the NCCL and NVSHMEM versions of the newest known torch release that is not newer than `torch`."""
    earlier = [pins for release, pins in TORCH_PINS.items() if Version(release).release <= Version(torch).release]
    if not earlier:
        raise InputError(
            f"stack.torch = {torch!r}: epsim knows the versions that torch pins only from 2.8 on; "
            "give stack.nccl and stack.nvshmem instead"
        )
    return earlier[-1]


def _warn_of_unknown_version(name: str, stated: str, nearest: str) -> Finding:
    message = f"{name} {stated} is newer than the nearest version that epsim knows, and is taken to act as {nearest}"
    fix = "Check its release notes, and set stack.features for any fix that it has."
    if name == "torch":
        message += ", which pins NCCL {} and NVSHMEM {}".format(*_find_torch_pins(nearest))
        fix = "Set stack.nccl and stack.nvshmem to the versions that it installs."
    return Finding(id="unknown-version", severity="warning", message=message, fix=fix)

"""Resolves a scenario's `[stack]` table: chooses the software versions, and warns of settings that have no effect."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from packaging.version import Version

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.formats.scenario import Stack
from epsim.job.job import SoftwareStack
from epsim.job.topology.part_catalogue import Gpu
from epsim.job.topology.rank_placement import Topology
from epsim.libraries.library import AnyLibrary

DEFAULT_NCCL, DEFAULT_NVSHMEM = "2.30.7", "3.4.5"
NEWEST_KNOWN_VERSIONS = {"nccl": "2.32.7", "nvshmem": "3.9.1", "torch": "2.15.0"}
"""The newest release of each dependency that epsim's model is based on, by `[stack]` key."""

_TRANSPORT_ENV_PREFIXES = ("NCCL_", "NVSHMEM_")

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
}


def resolve_software(stack: Stack, library: AnyLibrary, gpu: Gpu) -> tuple[SoftwareStack, tuple[Finding, ...]]:
    """Returns the versions to simulate, with warnings for unknown versions and ignored environment variables."""
    nccl, nvshmem = _find_torch_pins(stack.torch) if stack.torch else (DEFAULT_NCCL, DEFAULT_NVSHMEM)
    default = library.default_version(gpu) if library.default_version else library.versions[-1]
    version = Version(stack.version or default)
    not_newer = [known for known in map(Version, library.versions) if known <= version]
    if not not_newer:
        raise InputError(f"stack.version = {stack.version!r}: {library.name} is modelled from {library.versions[0]} on")
    warnings = [
        _warn_of_unknown_version(name, stated, newest)
        for name, newest in NEWEST_KNOWN_VERSIONS.items()
        if (stated := getattr(stack, name)) and Version(stated) > Version(newest)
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
    return software, (*warnings, *_warn_of_ignored_variables(stack.env, library))


def warn_of_ignored_settings(stack: Stack, library: AnyLibrary, mode: str, topology: Topology) -> Iterator[Finding]:
    """Yields a warning for options of another mode, and for a `CUDA_VISIBLE_DEVICES` that hides GPUs in use."""
    for other_mode, names in library.mode_only_options.items():
        if other_mode != mode and (ignored := [name for name in stack.options if name in names]):
            yield Finding(
                id="option-ignored",
                severity="warning",
                message=f"this is {mode} mode, and only {other_mode} mode has {', '.join(ignored)}",
                fix=f"Set workload.mode to {other_mode}, or remove those options.",
            )
    visible = stack.env.get("CUDA_VISIBLE_DEVICES", "")
    num_used = int((topology.node == topology.node[0]).sum()) // topology.ranks_per_gpu
    if visible and (num_visible := len(visible.split(","))) < num_used:
        yield Finding(
            id="env-ignored",
            severity="warning",
            message=f"CUDA_VISIBLE_DEVICES leaves {num_visible} GPUs a node, and the prediction uses {num_used}",
            fix=f"Set cluster.gpus_per_node to {num_visible}.",
        )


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
    return Finding(
        id="unknown-version",
        severity="warning",
        message=f"{name} {stated} is newer than the nearest version that epsim knows, and is taken to act as {nearest}",
        fix="Check its release notes, and set stack.features for any fix that it has.",
    )


def _warn_of_ignored_variables(names: Iterable[str], library: AnyLibrary) -> list[Finding]:
    """Warns and does not raise, because a pasted environment has many variables that do not affect a prediction."""
    ignored, suggestions = [], []
    for name in sorted(set(names) - set(library.env_variables)):
        intended = next((known for known in library.env_variables if _is_typo(name, known)), None)
        if intended:
            suggestions.append(f"For {name}, did you mean {intended}?")
        if intended or is_tuning_variable(name.upper()):
            ignored.append(name)
    if not ignored:
        return []
    message = f"the prediction ignores {', '.join(ignored)}, which epsim does not model for {library.name}"
    fix = " ".join(suggestions) or f"It models {', '.join(library.env_variables) or 'none'}."
    return [Finding(id="env-ignored", severity="warning", message=message, fix=fix)]


def _is_typo(typed: str, known: str) -> bool:
    """Returns whether the names differ by at most two inserted or deleted letters.

    A looser match would confuse real variables, such as DISABLE_NVLS and DISABLE_MNNVL.
    """
    num_matching = sum(block.size for block in SequenceMatcher(None, typed.upper(), known).get_matching_blocks())
    return len(typed) + len(known) - 2 * num_matching <= 2


def is_tuning_variable(name: str) -> bool:
    """Returns whether an environment variable has the prefix of NCCL, of NVSHMEM or of a library."""
    return name.startswith(_TRANSPORT_ENV_PREFIXES) or any(
        name.startswith(tuple(library.env_prefixes)) for library in libraries.find_all()
    )

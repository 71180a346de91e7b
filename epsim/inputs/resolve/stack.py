"""The scenario's library and versions."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from packaging.version import Version

from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.formats.scenario import Stack
from epsim.job.job import Software
from epsim.job.topology.part_catalogue import Gpu
from epsim.job.topology.rank_placement import Topology
from epsim.libraries.library import AnyLibrary

DEFAULT_NCCL, DEFAULT_NVSHMEM = "2.30.7", "3.4.5"
NEWEST_READ = {"nccl": "2.32.7", "nvshmem": "3.9.1", "torch": "2.15.0"}
_TUNING_PREFIXES = ("NCCL_", "NVSHMEM_", "EP_", "HYBRID_EP_")

# NCCL and NVSHMEM, from each release's wheel metadata. 2.8 pins no NVSHMEM, and 2.15's pins are reported.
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


def choose_software(stack: Stack, library: AnyLibrary, gpu: Gpu) -> tuple[Software, tuple[Finding, ...]]:
    """The versions, and a warning for each that epsim has not read and for variables that it ignores."""
    nccl, nvshmem = _pins(stack.torch) if stack.torch else (DEFAULT_NCCL, DEFAULT_NVSHMEM)
    default = library.default_version(gpu) if library.default_version else library.versions[-1]
    version = Version(stack.version or default)
    known = [read for read in map(Version, library.versions) if read <= version]
    if not known:
        raise InputError(f"stack.version = {stack.version!r}: {library.name} is modelled from {library.versions[0]} on")
    warnings = [
        _unread(name, stated, newest)
        for name, newest in NEWEST_READ.items()
        if (stated := getattr(stack, name)) and Version(stated) > Version(newest)
    ]
    if known[-1] != version:
        warnings.append(_unread(library.name, str(version), str(known[-1])))
    software = Software(
        library=library.name,
        version=known[-1],
        nvshmem=Version(stack.nvshmem or nvshmem),
        nccl=Version(stack.nccl or nccl),
        env=stack.env,
    )
    return software, (*warnings, *_ignored_variables(stack.env, library))


def without_effect(stack: Stack, library: AnyLibrary, mode: str, topology: Topology) -> Iterator[Finding]:
    """Warns of stated settings that the prediction does not follow."""
    for other, names in library.options_of_mode.items():
        if other != mode and (idle := [name for name in stack.options if name in names]):
            yield Finding(
                id="option-ignored",
                severity="warning",
                message=f"this is {mode} mode, and only {other} mode has {', '.join(idle)}",
                fix=f"Set workload.mode to {other}, or leave that out.",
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


def _pins(torch: str) -> tuple[str, str]:
    earlier = [pins for release, pins in TORCH_PINS.items() if Version(release).release <= Version(torch).release]
    if not earlier:
        raise InputError(
            f"stack.torch = {torch!r}: pins are known from 2.8 on; give stack.nccl and stack.nvshmem instead"
        )
    return earlier[-1]


def _unread(name: str, stated: str, nearest: str) -> Finding:
    return Finding(
        id="unknown-version",
        severity="warning",
        message=f"{name} {stated} is newer than the nearest version that epsim knows, and is taken to act as {nearest}",
        fix="Check its release notes, and set stack.features for any fix that it has.",
    )


def _ignored_variables(names: Iterable[str], library: AnyLibrary) -> list[Finding]:
    """A warning and no refusal, since a pasted environment has many that change nothing here."""
    ignored, guesses = [], []
    for name in sorted(set(names) - set(library.variables)):
        meant = [known for known in library.variables if _is_a_slip(name, known)]
        guesses += [f"For {name}, did you mean {known}? " for known in meant[:1]]
        if meant or name.upper().startswith(_TUNING_PREFIXES):
            ignored.append(name)
    if not ignored:
        return []
    message = f"the prediction ignores {', '.join(ignored)}, which epsim does not model for {library.name}"
    fix = "".join(guesses).strip() or f"It models {', '.join(library.variables) or 'none'}."
    return [Finding(id="env-ignored", severity="warning", message=message, fix=fix)]


def _is_a_slip(typed: str, known: str) -> bool:
    """Of a letter or two. Real variables are too much alike for a looser match, as DISABLE_NVLS and DISABLE_MNNVL."""
    shared = sum(block.size for block in SequenceMatcher(None, typed.upper(), known).get_matching_blocks())
    return len(typed) + len(known) - 2 * shared <= 2

"""Warns of the options and environment variables in `[stack]` that have no effect on the prediction."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from epsim import libraries
from epsim.formats.result import Finding
from epsim.formats.scenario import Stack
from epsim.job.topology.rank_placement import Topology
from epsim.libraries.library import AnyLibrary

_TRANSPORT_ENV_PREFIXES = ("NCCL_", "NVSHMEM_")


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
            message=f"CUDA_VISIBLE_DEVICES leaves {num_visible} GPUs per node, and the prediction uses {num_used}",
            fix=f"Set cluster.gpus_per_node to {num_visible}.",
        )


def warn_of_ignored_variables(names: Iterable[str], library: AnyLibrary) -> list[Finding]:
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

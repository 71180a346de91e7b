"""What the GPU backend must know to run a library itself, as it is installed on this machine."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from epsim.job.job import AnyJob


@dataclass(frozen=True, kw_only=True)
class InstalledLibrary:
    adapter: str
    """Its `epsim.adapter.Adapter`, as "module:Name". Only the ranks import it, so it may import torch."""
    find: Callable[[], Mapping[str, object]]
    """Returns the scenario settings that describe the install, by dotted key, without importing it.

    It raises `UnavailableError`, with what to install, if the library is missing.
    """
    adapter_options: Callable[[AnyJob], dict[str, Any]] = lambda job: {}
    """Returns what the adapter needs besides the job's options."""
    why_unsupported: Callable[[AnyJob], str | None] = lambda job: None
    """Returns the reason why the adapter cannot follow one of the job's settings, if there is one."""
    takes_software_nic: bool = False
    failures_needing_real_hosts: Collection[str] = ()
    """The ids of the rules about hosts and NICs, whose failures do not occur between emulated nodes."""
    emulated_features: Collection[str] = ()
    """The features that may differ from the install's, because the software NIC acts out their effect."""

"""A job as it runs on this machine, with the kernels that run it and the simulator's prediction of it."""

from dataclasses import dataclass

import numpy as np

from epsim import libraries
from epsim._util.arrays import Ints
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.kernel_choice import Kernels
from epsim.backends.gpu.machine import Machine
from epsim.engine.world import World
from epsim.formats.result import Result
from epsim.job.job import AnyJob
from epsim.libraries.gpu_backend_settings import GpuBackendSettings, Startup
from epsim.libraries.installed_library import InstalledLibrary

_NO_LIBRARY_STEPS = GpuBackendSettings(startup=lambda job: Startup(nvshmem=None))


@dataclass(frozen=True, kw_only=True)
class GpuJob:
    job: AnyJob
    machine: Machine
    kernels: Kernels
    world: World
    """The devices that the prediction ran on."""
    predicted: Result
    why_not_compared: str = ""
    """If the prediction says nothing about this run, the reason. epsim's kernels then skip the library's checks."""
    unverified_features: tuple[str, ...] = ()
    """The features that the scenario claims for the installed library, and that its files do not show."""

    @property
    def settings(self) -> GpuBackendSettings:
        return backend_settings(self.job, self.kernels)

    @property
    def is_fetch(self) -> bool:
        """Whether the job is a fetch, which runs in one process, and not a dispatch and combine."""
        return self.job.workload.mode == "engram"

    @property
    def p2p_groups(self) -> Ints:
        return self.settings.p2p_groups(self.job)

    @property
    def has_remote_peers(self) -> bool:
        return bool(np.ptp(self.p2p_groups))

    @property
    def emulates_nics(self) -> bool:
        """Whether the job has NICs that this machine lacks, so that software NICs must take their place."""
        topology, machine = self.job.topology, self.machine
        return all(topology.nics) and (not machine.num_nics or topology.num_nodes != machine.num_hosts)

    @property
    def crosses_software_nics(self) -> bool:
        return self.emulates_nics and (self.has_remote_peers or self.is_fetch)

    @property
    def has_real_nics(self) -> bool:
        """Whether the machine has NICs, and no software NICs take their place."""
        return bool(self.machine.num_nics) and not self.emulates_nics


def backend_settings(job: AnyJob, kernels: Kernels = "epsim") -> GpuBackendSettings:
    """Returns how the job's library starts. Raises `UnavailableError` if epsim's kernels cannot take its place."""
    library = libraries.find(job.stack.library)
    if library.gpu or kernels != "epsim":
        return library.gpu or _NO_LIBRARY_STEPS
    supported = ", ".join(library.name for library in libraries.find_all() if library.gpu)
    way_on = " Use --kernels installed to run the library itself." if library.installed else ""
    raise UnavailableError(f"epsim has GPU kernels for {supported}, and not for {library.name}.{way_on}")


def installed_library(name: str) -> InstalledLibrary:
    """Raises `UnavailableError` if the library has no adapter."""
    if installed := libraries.find(name).installed:
        return installed
    supported = " and ".join(library.name for library in libraries.find_all() if library.installed)
    raise UnavailableError(
        f"epsim has adapters for the dispatch and combine of {supported}, and not of {name}. "
        "Write one, and pass it as --kernels package.module:Name."
    )

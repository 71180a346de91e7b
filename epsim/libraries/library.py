"""The `Library` class, which holds everything that the rest of epsim knows about one communication library."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from epsim.formats.calibration import ANY_MODE
from epsim.job.job import AnyJob, FeaturesT, Job, OptionsT
from epsim.job.topology.part_catalogue import Gpu
from epsim.libraries.benchmark_format import BenchmarkFormat
from epsim.libraries.gpu_backend_settings import GpuBackendSettings
from epsim.libraries.installed_library import InstalledLibrary
from epsim.libraries.log_patterns import LogPatterns
from epsim.libraries.rule import Rule
from epsim.protocol import Protocol, World


@dataclass(frozen=True, kw_only=True)
class Library(Generic[OptionsT, FeaturesT]):
    """One communication library. Each library's `__init__.py` defines one, named `LIBRARY`."""

    name: str
    """The value of `stack.library` that selects it. It is the folder's name, with hyphens for underscores."""
    title: str
    """A short description for listings and the manual."""
    versions: Sequence[str]
    """The versions that epsim models, oldest first."""
    vendors: Collection[str] = ("nvidia",)
    """The vendors on whose GPUs it runs. On any other, none of its rules is checked."""
    default_version: Callable[[Gpu], str] | None = None
    """Chooses the version for a GPU when the scenario states none. If this is None, the newest is used."""
    options: type[OptionsT]
    """The model of `stack.options`: the library's own arguments, under its own names."""
    features: type[FeaturesT]
    """The model of `stack.features`: build switches and upstream fixes. A version selects these, never an outcome."""
    apply_defaults: Callable[[Job[OptionsT, FeaturesT]], Job[OptionsT, FeaturesT]]
    """Fills in the options, features and data type that depend on the rest of the job."""
    rules: Sequence[Rule[Job[OptionsT, FeaturesT]]]
    """The checks that the real library makes, in the order in which it makes them."""
    ep_limit_rule_ids: Collection[str] = ()
    """The ids of the rules that limit the EP size. If a scenario states no `ep`, epsim picks one that passes them."""
    mode_limit_rule_ids: Collection[str] = ()
    """The ids of the rules that limit the mode. If a scenario states no `mode`, epsim picks one that passes them."""
    unmodelled_rule_ids: Collection[str] = ()
    """The ids of the rules that are limits of what epsim knows.

    A fatal one makes the answer unknown. A plan ranks a job with such a warning after those that are known to run.
    """
    mode_only_options: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each mode, the options that have an effect only in that mode."""
    env_variables: Collection[str] = ()
    """The environment variables in `stack.env` that epsim's model of the library reads."""
    env_prefixes: Collection[str] = ()
    """The prefixes of its own environment variables. A user is told if the prediction ignores such a variable."""
    other_host_variables: Collection[str] = ()
    """The variables without such a prefix that `epsim probe` also copies from a host's environment."""
    python_package: str | None = None
    """The installed package whose version `epsim probe` reports."""
    gpu_rings_doorbell: bool = True
    """Whether its kernels post to the NIC themselves, which the host's driver must allow."""
    has_receive_hook: bool = False
    """Whether a low-latency call can free its SMs while the NICs work."""
    has_single_batch_overlap: bool = False
    """Whether SGLang can run its low-latency combine on a few SMs, beside the compute of the same batch."""
    sorts_by_expert: Collection[str] = ()
    """The modes in which dispatch leaves the tokens sorted by expert, so that the experts need no permutation."""
    variants: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """The values of the `variant` column in a table of measurements, each with the `[stack]` that it stands for."""
    casts_tokens: Callable[[Job[OptionsT, FeaturesT]], bool] = lambda job: False
    """Returns whether its dispatch kernel casts BF16 tokens to FP8 itself, so that the caller need not."""
    buffer_bytes: Callable[[Job[OptionsT, FeaturesT]], int]
    """Returns the GPU memory that the library takes per rank. It must also work for a job that breaks a rule."""
    protocols: Mapping[str, Callable[[Job[OptionsT, FeaturesT], World], Protocol]]
    """For each mode that the library supports, the function that builds the protocol to simulate."""
    modes_share_kernels: bool = False
    """Whether normal and low-latency mode run the same kernels, so that a measurement of one counts for both."""
    ignores_routing: bool = False
    """Whether its times are the same for any top-k and any routing."""
    why_extrapolated: Callable[[Job[OptionsT, FeaturesT]], Iterable[str]] = lambda job: ()
    """Gives the reasons, besides the general ones, why no measurement covers a job's times."""
    log_patterns: LogPatterns = field(default_factory=LogPatterns)
    """What `epsim diagnose` looks for in its failure logs, besides the texts of its rules."""
    benchmarks: BenchmarkFormat | None = None
    """How to read the output of its benchmark scripts. It is None if epsim reads none."""
    gpu: GpuBackendSettings | None = None
    """How the GPU backend runs epsim's kernels in place of this library's. It is None if it cannot."""
    installed: InstalledLibrary | None = None
    """How the GPU backend runs the library itself. It is None if there is no adapter."""

    def measured_mode(self, mode: str) -> str:
        """Returns the mode under which a calibration records such a run."""
        return ANY_MODE if self.modes_share_kernels and mode != "engram" else mode

    def has_option(self, name: str, mode: str) -> bool:
        """Returns whether the option exists, and has an effect in that mode."""
        other_modes = (names for other, names in self.mode_only_options.items() if other != mode)
        return name in self.options.model_fields and not any(name in names for names in other_modes)


ProtocolFactory = Callable[[AnyJob, World], Protocol]
AnyLibrary = Library[Any, Any]

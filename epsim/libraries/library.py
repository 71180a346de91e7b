"""The `Library` class, which holds everything that the rest of epsim knows about one communication library."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from epsim.job.job import AnyJob, FeaturesT, Job, OptionsT
from epsim.job.topology.part_catalogue import Gpu
from epsim.libraries.benchmark_format import BenchmarkFormat
from epsim.libraries.gpu_support import GpuSupport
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
    mode_only_options: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each mode, the options that have an effect only in that mode."""
    env_variables: Collection[str] = ()
    """The environment variables in `stack.env` that epsim's model of the library reads."""
    buffer_bytes: Callable[[Job[OptionsT, FeaturesT]], int]
    """Returns the GPU memory that the library takes per rank. It must also work for a job that breaks a rule."""
    protocols: Mapping[str, Callable[[Job[OptionsT, FeaturesT], World], Protocol]]
    """For each mode that the library supports, the function that builds the protocol to simulate."""
    log_patterns: LogPatterns = field(default_factory=LogPatterns)
    """What `epsim diagnose` looks for in its failure logs, besides the texts of its rules."""
    benchmarks: BenchmarkFormat | None = None
    """How to read the output of its benchmark scripts. It is None if epsim reads none."""
    gpu: GpuSupport | None = None
    """How the GPU backend runs epsim's kernels in place of this library's. It is None if it cannot."""


ProtocolFactory = Callable[[AnyJob, World], Protocol]
AnyLibrary = Library[Any, Any]

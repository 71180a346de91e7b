"""What epsim must know about a communication library."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from epsim.job.job import AnyJob, FeaturesT, Job, OptionsT
from epsim.job.topology.part_catalogue import Gpu
from epsim.libraries.gpu_support import GpuSupport
from epsim.libraries.rule import Rule
from epsim.protocol import Protocol, World


@dataclass(frozen=True, kw_only=True)
class Library(Generic[OptionsT, FeaturesT]):
    name: str
    title: str
    versions: Sequence[str]
    """The versions that were read, oldest first."""
    default_version: Callable[[Gpu], str] | None = None
    """Where the newest does not suit every GPU."""
    options: type[OptionsT]
    """The library's own arguments, by its own names."""
    features: type[FeaturesT]
    """Build switches and upstream fixes. A version selects these, and never an outcome."""
    apply_defaults: Callable[[Job[OptionsT, FeaturesT]], Job[OptionsT, FeaturesT]]
    """Fills in the options, features and data type that depend on the rest of the job."""
    rules: Sequence[Rule[Job[OptionsT, FeaturesT]]]
    """In the order in which the real library would trip over them."""
    limits_ep: Collection[str] = ()
    """Ids of the rules that refuse a width. Where `ep` is not stated, it is one that keeps them."""
    limits_mode: Collection[str] = ()
    """The same for `mode`."""
    options_of_mode: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The options that act in one mode alone."""
    variables: Collection[str] = ()
    """The environment variables that its model reads."""
    buffer_bytes: Callable[[Job[OptionsT, FeaturesT]], int]
    """GPU memory taken on each rank. Also asked of jobs that break rules."""
    protocols: Mapping[str, Callable[[Job[OptionsT, FeaturesT], World], Protocol]]
    """By mode."""
    gpu: GpuSupport | None = None
    """How epsim's kernels stand in for this library on a GPU. It is None if they cannot."""


ProtocolFactory = Callable[[AnyJob, World], Protocol]
AnyLibrary = Library[Any, Any]

"""What the GPU backend must know to compile a library's own Engram kernels from the headers in its wheel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HeaderWheel:
    """A wheel that ships the kernels of one version of a library as headers, in its package's `include` folder."""

    name: str
    """The name that `epsim fetch` takes."""
    title: str
    version: str
    """The package's `__version__`, which need not be the wheel's."""
    requirement: str
    python_version: str
    """A Python version that the wheel is published for. Only headers are taken from it, so any host can use it."""
    platform: str
    packages: Sequence[str]
    """The names that this version may be installed under. The wheel's own comes first."""
    header: str
    """A header that the kernels need, relative to `include`."""


@dataclass(frozen=True, kw_only=True)
class InstalledFetch:
    """How to compile the library's fetch and wait kernels for one job."""

    wheel: HeaderWheel
    source: str
    """The file in `kernels/engram` that launches them."""
    macros: Mapping[str, int]
    """The macros from which that file takes the kernels' template arguments."""
    max_slot_shift: int
    """By how many slots a race between warps can move the last get that rings a QP's doorbell."""
    why_unsupported: str | None
    """The reason why these kernels cannot follow one of the job's settings, if there is one."""

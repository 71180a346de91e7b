"""The `Framework` class, which holds all that the rest of epsim knows about a program that calls an EP library."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple

from epsim.libraries.frameworks.deployment import FrameworkDeployment
from epsim.libraries.frameworks.settings import FlagsT, VariablesT

CONFIG_FLAG = "config"
"""The flag that names a YAML file of more settings. A framework's other names for it are aliases."""


class LoggedArguments(NamedTuple):
    """How a framework prints its arguments in its log."""

    start: str
    """A pattern for the text just before the first argument."""
    layout: Literal["repr", "table"] = "repr"
    """A `repr` is one line of Python values by name. A `table` has a line per argument, with dots before the value."""


class FlagLifetime(NamedTuple):
    """The versions that accept a flag, or one value of it."""

    setting: str
    """A field of the flags or of the variables, or `field=value`."""
    versions: str
    """A range such as ">=0.5.14"."""
    otherwise: str
    """What to type in the other versions."""


@dataclass(frozen=True, kw_only=True)
class Framework(Generic[FlagsT, VariablesT]):
    """One serving or training framework."""

    name: str
    title: str
    programs: Sequence[str]
    """Patterns for the words that start its command. A space separates the patterns of consecutive words."""
    telling_flags: Collection[str] = ()
    """If its programs can have any name, a command is its own only with one of these flags."""
    image: str = ""
    """A pattern for the container images that run it, so that their arguments need name no program."""
    logged_arguments: Sequence[LoggedArguments]
    logged_variables: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Maps a text of its log to the variable and value that the text shows, if the arguments name no such setting."""
    version_patterns: Sequence[str] = ()
    """Patterns for the text before its version, in an image's tag, a pip requirement or a log."""
    versions: Sequence[str] = ()
    """The oldest version that was read, each later one at which the model changes, and the newest.

    It is empty if epsim does not tell versions apart.
    """
    lifetimes: Sequence[FlagLifetime] = ()
    flags: type[FlagsT]
    """The flags that decide its dispatch, with underscores for hyphens."""
    flag_separator: Literal["-", "_"] = "-"
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps other names of those flags to the fields."""
    takes_abbreviations: bool = False
    """Whether it takes the start of a flag's name for the flag, as argparse does."""
    optional_flags: Collection[str] = ()
    """The fields that are left out if only running the script would give their values."""
    launcher_flags: Collection[str] = ()
    """The fields that are read from the words before the program, which are torchrun's."""
    config_overrides_flags: bool = False
    """Whether the YAML file of `CONFIG_FLAG` replaces the command's own flags."""
    unrelated_flags: str
    """A pattern for the flags that are known to have no effect on dispatch and combine."""
    offloading_flags: Collection[str] = ()
    """The flags that keep some of the weights in host memory."""
    variables: type[VariablesT]
    """Its own environment variables that decide its dispatch."""
    variable_prefixes: tuple[str, ...] = ()
    deploy: Callable[[FrameworkDeployment[FlagsT, VariablesT]], None]
    """Makes the framework's own checks, and adds the calls that it makes to the library."""

    def spell(self, field_name: str) -> str:
        """Returns a flag or a variable as a user types it."""
        return field_name if field_name.isupper() else "--" + field_name.replace("_", self.flag_separator)


AnyFramework = Framework[Any, Any]

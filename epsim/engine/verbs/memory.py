"""The verbs that use the rank's own flags and buffers."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.errors import InputError
from epsim.engine.argument_checks import check_integer, check_number, reject, to_int_array, to_int_or_array
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.network import Limit
from epsim.engine.devices.pipeline import Tails
from epsim.engine.devices.token_buffers import Buffer, Region, Slots, check_region
from epsim.engine.verbs.base import Deadline, Verb


@dataclass(slots=True)
class _FlagVerb(Verb):
    flags: Flags

    def _check(self) -> None:
        self._check_type("flags", Flags, "from world.flags()")

    def _subject(self) -> str:
        return self.flags.name


@dataclass(slots=True)
class Wait(_FlagVerb):
    """Waits until this rank's `words` of `flags`, by default all of them, have reached `at_least`."""

    words: Ints | None = None
    _: KW_ONLY
    at_least: Ints | int = 1
    consume: bool = False
    """Whether to subtract `at_least` afterwards. This models a kernel that expects a higher count in each call."""
    deadline: Deadline | None = None

    def _check(self) -> None:
        _FlagVerb._check(self)
        self._check_type("deadline", Deadline, optional=True)
        num_words = self.flags.num_words
        if self.words is not None:
            self.words = to_int_array(f"Wait's words of {self.flags.name!r}", self.words, below=num_words)
            num_words = len(self.words)
        self.at_least = to_int_or_array("Wait's at_least", self.at_least, num_words)


@dataclass(slots=True)
class Load(_FlagVerb):
    """Returns the value of one word to the program, or an array with the values of several, by default of all.

    The role then comes after the signals that have landed in those words, as it does after a `Wait`.
    """

    words: Ints | int | None = None

    def _check(self) -> None:
        _FlagVerb._check(self)
        name, num_words = f"Load's words of {self.flags.name!r}", self.flags.num_words
        if isinstance(self.words, int | np.integer):
            check_integer(name, self.words, minimum=0, below=num_words)
        elif self.words is not None:
            self.words = to_int_array(name, self.words, below=num_words)


@dataclass(slots=True)
class Read(_FlagVerb):
    """Uses this rank's words as data, such as token counts. The run is corrupt unless each holds exactly one signal."""

    _: KW_ONLY
    consume: bool = False
    """Whether to subtract the signal from each word afterwards."""


@dataclass(slots=True)
class Reset(Verb):
    """Zeroes this rank's flags or ring tails, or overwrites the data in its buffer."""

    memory: Flags | Tails | Region
    words: Ints | None = None
    """The words of the flags to zero, by default all."""

    def _check(self) -> None:
        if not isinstance(self.memory, Flags | Tails | Buffer | Slots):
            reject("Reset's memory", self.memory, "flags, a Buffer, slots of one, or Tails")
        if self.words is not None:
            if not isinstance(self.memory, Flags):
                raise InputError("Reset has words, so its memory must be flags. Select slots with buffer[slots]")
            self.words = to_int_array(f"Reset's words of {self.memory.name!r}", self.words, below=self.memory.num_words)

    def _subject(self) -> str:
        return self.memory.name


@dataclass(slots=True)
class Copy(Verb):
    """Copies or reduces data within the GPU's memory."""

    read_bytes: float
    written_bytes: float
    _: KW_ONLY
    source: Region | None = None
    """The memory that is read, with the tokens that have landed in it."""
    target: Region | None = None
    """The memory that is written."""
    limit: Limit | None = None
    """A cap on the rate at which bytes are read."""

    def _check(self) -> None:
        check_number("Copy's read_bytes", self.read_bytes)
        check_number("Copy's written_bytes", self.written_bytes)
        check_region("Copy's source", self.source, optional=True)
        check_region("Copy's target", self.target, optional=True)
        self._check_type("limit", Limit, optional=True)


@dataclass(slots=True)
class Consume(Verb):
    """Reads the tokens that have landed in `buffer`, and takes no time. It acts as `Copy(0, 0, source=buffer)`."""

    buffer: Region
    word = "copy"

    def _check(self) -> None:
        check_region("Consume's buffer", self.buffer)

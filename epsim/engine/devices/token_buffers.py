"""The GPU memory that tokens are written into, and the description of which tokens a transfer carries."""

from dataclasses import dataclass, field

from epsim._util.arrays import Ints
from epsim._util.errors import InputError
from epsim.engine.argument_checks import check_type, to_int_array

NO_CALL = -1
"""Takes the place of a call's token tag where no call read the tokens."""


@dataclass(eq=False)
class Buffer:
    """Symmetric memory that tokens are written into. A read takes all tokens that have landed since the last read."""

    name: str
    reads: list[tuple[int, float, int]] = field(default_factory=list, init=False)
    """The rank, time and token tag of each read. An entry with `NO_CALL` is a reset, which overwrites the tokens."""
    filled_in: dict[int, int] = field(default_factory=dict, init=False)
    """By rank, the token tag of the call that last filled the buffer for peers to `Get` from."""


@dataclass(slots=True)
class Payload:
    """The tokens that the messages of one verb carry, and the buffer that they land in."""

    buffer: Buffer
    tokens: Ints
    """The token ids."""
    carriers: Ints | None = None
    """For each token, the index of the message that carries it. With None, message i carries token i."""

    def __post_init__(self) -> None:
        check_type("Payload's buffer", self.buffer, Buffer)
        self.tokens = to_int_array("Payload's tokens", self.tokens)

    def check_fits(self, num_messages: int) -> None:
        """Raises `InputError` unless each token is carried by one of `num_messages` messages."""
        if self.carriers is not None:
            self.carriers = to_int_array("Payload's carriers", self.carriers, below=num_messages)
        length, noun = (num_messages, "messages") if self.carriers is None else (len(self.carriers), "carriers")
        if len(self.tokens) != length:
            raise InputError(f"Payload has {len(self.tokens)} tokens for {length} {noun}; give each token one carrier")


# This name was released, so users' protocols import it.
Cargo = Payload

"""The verbs that start a rank's roles and kernels, and that synchronise them with each other."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from epsim.engine.argument_checks import check_integer, check_number, check_program, reject
from epsim.engine.devices.local_sync import Event
from epsim.engine.verbs.base import Deadline, Program, Verb
from epsim.engine.verbs.memory import Wait
from epsim.engine.verbs.requests import Poll


@dataclass(slots=True)
class _NamedVerb(Verb):
    name: str

    def _check(self) -> None:
        self._check_type("name", str, "a string")

    def _subject(self) -> str:
        return self.name


@dataclass(slots=True)
class Compute(Verb):
    """Lets `time_us` pass, without using any device. It orders nothing, so under a schedule it has no effect."""

    time_us: float

    def _check(self) -> None:
        check_number("Compute's time_us", self.time_us)


@dataclass(slots=True)
class Launch(_NamedVerb):
    """Runs a kernel and waits for it. The kernel starts once `num_sms` SMs are free, and holds them until it ends."""

    roles: Sequence[Program] | dict[str, Program]
    """The programs that run concurrently within the kernel. In a list, each is named after its function."""
    _: KW_ONLY
    num_sms: int = 1
    main: bool = False
    """Whether the kernel's time counts towards the call's `kernel_us`."""

    @property
    def only_role(self) -> Program | None:
        """A single role without a name continues the thread of the program that launches it."""
        return self.roles[0] if isinstance(self.roles, list) and len(self.roles) == 1 else None

    def named_roles(self) -> list[tuple[str, Program]]:
        if isinstance(self.roles, dict):
            return [(str(name), role) for name, role in self.roles.items()]
        names = [getattr(role, "__name__", "").strip("_") for role in self.roles]
        return [
            (name if name.isidentifier() and names.count(name) == 1 else f"{name} {number}".strip(), role)
            for number, (name, role) in enumerate(zip(names, self.roles, strict=True))
        ]

    def _check(self) -> None:
        _NamedVerb._check(self)
        if not isinstance(self.roles, (list, dict, Sequence)):
            reject("Launch's roles", self.roles, "a list of generators, or a dictionary of them by name")
        check_integer("Launch's num_sms", self.num_sms)
        for role in self.roles.values() if isinstance(self.roles, dict) else self.roles:
            check_program("a role of Launch", role)


@dataclass(slots=True)
class Background(Verb):
    """Starts a program on another CUDA stream, and continues without waiting for it."""

    program: Program
    _: KW_ONLY
    stream: str = ""
    """The programs of a named stream run one after another. Without a name, the program has a stream to itself."""

    def _check(self) -> None:
        check_program("Background's program", self.program)
        self._check_type("stream", str, "a string")


@dataclass(slots=True)
class _EventVerb(Verb):
    event: Event

    def _check(self) -> None:
        self._check_type("event", Event, "an Event")

    def _subject(self) -> str:
        return self.event.name


@dataclass(slots=True)
class Record(_EventVerb):
    """Marks the event as reached on this rank."""


@dataclass(slots=True)
class WaitEvent(_EventVerb):
    """Waits until another program of this rank has recorded the event."""


@dataclass(slots=True)
class Lock(_NamedVerb):
    """Waits until this rank's lock of that name is free, and takes it."""


@dataclass(slots=True)
class Unlock(_NamedVerb):
    """Frees a lock that this role holds."""


@dataclass(slots=True)
class SyncRoles(_NamedVerb):
    """Waits until `num_roles` roles of this kernel, by default all, have reached a `SyncRoles` of the same name."""

    name: str = ""
    _: KW_ONLY
    num_roles: int | None = None

    def _check(self) -> None:
        _NamedVerb._check(self)
        if self.num_roles is not None:
            check_integer("SyncRoles' num_roles", self.num_roles)


Waitable = Wait | Poll | Lock


@dataclass(slots=True)
class Try(Verb):
    """Does a `Wait`, a `Poll` or a `Lock` only if it would not block, and returns whether it did."""

    verb: Waitable

    def _check(self) -> None:
        if not isinstance(self.verb, Waitable):
            reject("Try's verb", self.verb, "a Wait, a Poll or a Lock")

    def _subject(self) -> str:
        return self.verb.label


@dataclass(slots=True)
class WaitAny(Verb):
    """Waits until one of `verbs` would not block, does the first such, and returns its index."""

    verbs: Sequence[Waitable]
    _: KW_ONLY
    deadline: Deadline | None = None

    def _check(self) -> None:
        if not (isinstance(self.verbs, Sequence) and self.verbs and all(isinstance(v, Waitable) for v in self.verbs)):
            reject("WaitAny's verbs", self.verbs, "a list of one or more of Wait, Poll and Lock")
        self._check_type("deadline", Deadline, optional=True)


@dataclass(slots=True)
class Spin(Verb):
    """Never returns, and does not count as a blocked wait. A fault uses it for a kernel that keeps its SMs."""


@dataclass(slots=True)
class Die(Verb):
    """Stops the rank permanently, for a fault. Requests whose doorbell was already rung are still sent."""

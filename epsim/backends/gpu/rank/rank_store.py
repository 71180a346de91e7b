"""Barriers and messages between the ranks' hosts, through a key-value store: a file or, under a launcher, TCP."""

import math
import time
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from torch.distributed import FileStore, PrefixStore, Store, TCPStore

from epsim.backends.gpu.rank_messages import RunPlan

_CONNECT_TIMEOUT = timedelta(minutes=5)
_EXIT_TIMEOUT_S = 10.0
_POLL_S = 0.0005


def connect(plan: RunPlan, folder: Path, name: str, *, may_serve: bool = False) -> Store:
    """Opens a connection with keys of its own. A TCP connection serves one thread at a time."""
    if not (launcher := plan.launcher):
        store = FileStore(str(folder / f"{name}.store"), -1)
        store.set_timeout(_CONNECT_TIMEOUT)
        return store
    # A store that rank 0 serves ends with the run, so each run needs its own port.
    port = launcher.port if launcher.has_store else launcher.port + plan.run_idx
    is_server = may_serve and launcher.rank == 0 and not launcher.has_store
    store = TCPStore(launcher.address, port, is_master=is_server, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)
    return PrefixStore(f"epsim/{plan.run_idx}/{name}", store)


class RankStore:
    """Waits by polling, so that the watchdog's thread can use the store meanwhile."""

    def __init__(self, store: Store, *, rank: int, num_ranks: int) -> None:
        self.rank, self.num_ranks, self._store = rank, num_ranks, store
        self._trial_idx = 0
        self._uses = Counter[str]()
        self._awaited: dict[int, str] = {}

    def start_trial(self, trial_idx: int) -> None:
        self._trial_idx, self._uses = trial_idx, Counter()

    def gather(
        self, name: str, value: bytes = b"-", *, ranks: Iterable[int] | None = None, timeout_s: float = math.inf
    ) -> dict[int, bytes]:
        """Gives a value, and returns those of all `ranks` once they have arrived, or after the timeout those that have.

        The n-th use of a name in a trial meets the other ranks' n-th use of it.
        """
        keys = self._arrive(name, value, ranks, timeout_s)
        return {rank: self._store.get(key) for rank, key in keys.items() if self._store.check([key])}

    def barrier(self, name: str, *, ranks: Iterable[int] | None = None) -> None:
        self._arrive(name, b"-", ranks, math.inf)

    def wait_for_clients(self) -> None:
        """Says that this rank needs the store no more. Rank 0, which may serve it, waits until all have said so."""
        self._arrive("exit", b"-", None, _EXIT_TIMEOUT_S if self.rank == 0 else 0)

    def missing_ranks(self) -> list[int]:
        """Returns the ranks that this one is waiting for."""
        return [rank for rank, key in self._awaited.items() if not self._store.check([key])]

    def announce_failure(self) -> None:
        self._store.set("failed", b"-")

    def has_any_rank_failed(self) -> bool:
        return self._store.check(["failed"])

    def _arrive(self, name: str, value: bytes, ranks: Iterable[int] | None, timeout_s: float) -> dict[int, str]:
        self._uses[name] += 1
        prefix = f"{self._trial_idx}/{name}/{self._uses[name]}"
        self._store.set(f"{prefix}/{self.rank}", value)
        self._awaited = keys = {rank: f"{prefix}/{rank}" for rank in ranks or range(self.num_ranks)}
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not self._store.check(list(keys.values())):
            time.sleep(_POLL_S)
        self._awaited = {}
        return keys

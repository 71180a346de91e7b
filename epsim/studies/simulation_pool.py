"""Simulates many jobs side by side. Finished points stay on disk until the study ends, so that it can resume."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import astuple
from functools import cache, lru_cache
from pathlib import Path

from pydantic import ValidationError

from epsim._util import shipped_paths
from epsim._util.cache_dir import cache_dir
from epsim._util.errors import InputError
from epsim._util.files import write_text
from epsim.job.job import AnyJob
from epsim.job.topology.rank_placement import Topology
from epsim.studies.parallel import as_finished, workers
from epsim.studies.run_summary import RunSummary, simulate_and_summarise

_ABANDONED_S = 30 * 24 * 3600


class SimulationPool:
    def __init__(self, pool: Executor, folder: Path) -> None:
        self._pool, self._folder = pool, folder
        self._points: dict[Path, RunSummary] = {}
        self.num_resumed = 0

    def run(self, jobs: Sequence[AnyJob], description: str = "Simulating") -> list[RunSummary]:
        """Workers get whole jobs, so they need none of the user's files. No job is simulated twice."""
        paths = [self._folder / f"{_fingerprint(job)}.json" for job in jobs]
        missing = {path: job for path, job in zip(paths, jobs, strict=True) if not self._recall(path)}
        order = list(missing)
        for index, point in as_finished(self._pool, simulate_and_summarise, list(missing.values()), description):
            self._points[order[index]] = point
            # A cache that cannot be written costs only the resuming.
            with suppress(InputError):
                write_text(order[index], point.model_dump_json())
        return [self._points[path] for path in paths]

    @property
    def kept(self) -> list[Path]:
        return [path for path in self._points if path.is_file()]

    def _recall(self, path: Path) -> bool:
        if path not in self._points:
            with suppress(OSError, ValidationError):
                self._points[path] = RunSummary.model_validate_json(path.read_bytes())
                self.num_resumed += 1
        return path in self._points


@contextmanager
def simulation_pool(scheduler: str | None = None) -> Iterator[SimulationPool]:
    folder = cache_dir() / "points"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("*.json"):
            if time.time() - path.stat().st_mtime > _ABANDONED_S:
                path.unlink()
    with workers(scheduler) as pool:
        yield (study := SimulationPool(pool, folder))
    with suppress(OSError):
        for path in study.kept:
            path.unlink(missing_ok=True)


def _fingerprint(job: AnyJob) -> str:
    """Of what was read, not of file names: after a file or epsim itself has changed, no old point is taken."""
    parts = job.stated, astuple(job.workload), job.stack, job.options, job.features, job.calibration.model_dump_json()
    return _digest(_source_digest(), _topology_digest(job.topology), parts)


@lru_cache(maxsize=32)
def _topology_digest(topology: Topology) -> str:
    graph = topology.graph
    return _digest(graph.graph, list(graph.nodes(data=True)), list(graph.edges(data=True)))


@cache
def _source_digest() -> str:
    return _digest([path.read_bytes() for path in sorted(shipped_paths.PACKAGE.rglob("*.py"))])


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()

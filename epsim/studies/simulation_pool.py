"""Simulates many jobs in parallel, and saves each result until the study ends so that a stopped study can resume."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import astuple
from functools import cache, lru_cache
from pathlib import Path

import networkx as nx
from pydantic import ValidationError

from epsim._util import shipped_paths
from epsim._util.cache_dir import cache_dir
from epsim._util.errors import InputError
from epsim._util.write_output import write_text
from epsim.job.job import AnyJob
from epsim.studies.parallel import map_unordered, open_executor
from epsim.studies.run_summary import RunSummary, simulate_and_summarise

_MAX_CACHE_AGE_S = 30 * 24 * 3600


class SimulationPool:
    """Simulates the jobs of one study. `num_resumed` counts the results that it read from a stopped study's files."""

    # joblib.Memory is not used, because it saves a result in the process that computes it, and dask workers do not
    # share this disk. Working around that takes more code than these JSON files do.
    def __init__(self, executor: Executor, folder: Path) -> None:
        self._executor, self._folder = executor, folder
        self._summaries: dict[Path, RunSummary] = {}
        self.num_resumed = 0

    def run(self, jobs: Sequence[AnyJob], description: str = "Simulating") -> list[RunSummary]:
        """Returns the summary of each job, in order. `description` labels the progress bar.

        No job is simulated twice. The workers receive resolved jobs, so they need none of the user's files.
        """
        paths = [self._folder / f"{_cache_key(job)}.json" for job in jobs]
        missing = {path: job for path, job in zip(paths, jobs, strict=True) if not self._load(path)}
        missing_paths, missing_jobs = list(missing), list(missing.values())
        summaries = map_unordered(self._executor, simulate_and_summarise, missing_jobs, description) if missing else ()
        for index, summary in summaries:
            self._summaries[missing_paths[index]] = summary
            # The study can finish without the cache. It only cannot be resumed.
            with suppress(InputError):
                write_text(missing_paths[index], summary.model_dump_json())
        return [self._summaries[path] for path in paths]

    def saved_files(self) -> list[Path]:
        """Returns the cache files that hold this study's results so far."""
        return [path for path in self._summaries if path.is_file()]

    def _load(self, path: Path) -> bool:
        """Reads a saved result unless it is in memory already, and returns whether there is a valid one."""
        if path not in self._summaries:
            with suppress(OSError, ValidationError):
                self._summaries[path] = RunSummary.model_validate_json(path.read_bytes())
                self.num_resumed += 1
        return path in self._summaries


@contextmanager
def simulation_pool(scheduler: str | None = None) -> Iterator[SimulationPool]:
    """Opens a pool on this machine's cores, or on the dask scheduler at the given address.

    The study's cache files are deleted if the block ends without an exception.
    """
    folder = cache_dir() / "points"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # Nothing else deletes the files of a study that is never resumed.
        for path in folder.glob("*.json"):
            if time.time() - path.stat().st_mtime > _MAX_CACHE_AGE_S:
                path.unlink()
    with open_executor(scheduler) as executor:
        pool = SimulationPool(executor, folder)
        yield pool
    with suppress(OSError):
        for path in pool.saved_files():
            path.unlink(missing_ok=True)


def _cache_key(job: AnyJob) -> str:
    """Hashes the contents of the job's inputs and epsim's source, so that no result is reused after either changes."""
    parts = job.stated, astuple(job.workload), job.stack, job.options, job.features, job.calibration.model_dump_json()
    return _digest(_source_digest(), _graph_digest(job.topology.graph), parts)


@lru_cache(maxsize=32)
def _graph_digest(graph: nx.DiGraph) -> str:
    return _digest(graph.graph, list(graph.nodes(data=True)), list(graph.edges(data=True)))


@cache
def _source_digest() -> str:
    sources = (path.read_bytes() for path in sorted(shipped_paths.PACKAGE.rglob("*.py")))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()

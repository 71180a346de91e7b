"""Gathers each library's cases for the tests that hold for every library. Each library has a module here, with:

- `PROGRAMS`: a `ProgramCase` for each of its programs, on which `test_programs.py` checks the general properties.
- `SMALL_JOBS`: the scenario keys of a small job for each program, which is explored for races and mutated.
- `EQUIVALENT`: the steps that the small jobs can do without, and why. Each key lists the jobs that share their code,
  cheapest first, and a step is needed if any of them needs it.
- `BOUNDARIES`: by stage, the rows that `rule_boundaries.py` describes.
"""

from dataclasses import replace
from importlib import import_module

from epsim import libraries
from tests.libraries.small_jobs import TINY_MODEL

_MODULES = {name: import_module(f"{__name__}.{name.replace('-', '_')}") for name in libraries.names()}

PROGRAMS = {
    name: replace(case, keys={"library": library} | case.keys)
    for library, module in _MODULES.items()
    for name, case in module.PROGRAMS.items()
}
SMALL_JOBS = {
    name: TINY_MODEL | {"library": library} | keys
    for library, module in _MODULES.items()
    for name, keys in module.SMALL_JOBS.items()
}
EQUIVALENT = {jobs: steps for module in _MODULES.values() for jobs, steps in module.EQUIVALENT.items()}
BOUNDARIES = [
    (library, stage, finding, *({"ep": 8, **dict(base), **common_keys, **side} for side in sides))
    for library, module in _MODULES.items()
    for (stage, *base), rows in module.BOUNDARIES.items()
    for finding, common_keys, *sides in rows
]

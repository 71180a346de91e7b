"""Turns a scenario into a job: reads the files and presets that it names, and chooses a default for every omitted key.

`build_job` drives the other modules, each of which resolves one part of the scenario.
"""

from epsim.inputs.resolve.build_job import resolve
from epsim.inputs.resolve.filled_in_values import filled_in

__all__ = ["filled_in", "resolve"]

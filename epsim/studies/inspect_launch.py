"""Builds the output of `epsim inspect` for a file that holds a launch line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from epsim._util.errors import InputError
from epsim._util.user_paths import expand_user
from epsim.inputs.launch import LaunchFile, LaunchOptions, read_launch
from epsim.inputs.readers.torch_file import is_torch_file
from epsim.studies.diagnose import diagnose_error_lines
from epsim.studies.inspect_files import failure_log_facts


def inspect_launch(paths: Sequence[Path], options: LaunchOptions) -> tuple[LaunchFile, dict[str, Any]] | None:
    """Returns the launch and the keys of `epsim inspect --json`, or None if the input is not one file with a launch.

    A log that also shows a failure stays a failure log. Raises `InputError`.
    """
    path, *others = paths
    if others or path.suffix == ".toml" or expand_user(path).is_dir() or is_torch_file(path):
        return None
    try:
        launch = read_launch(path, options)
    except InputError:
        if options == LaunchOptions() and diagnose_error_lines(path, None).causes:
            return None
        raise
    if not launch:
        return None
    diagnosis = diagnose_error_lines(path, launch)
    facts = failure_log_facts(diagnosis) if diagnosis.causes else {"kind": "launch line"}
    return launch, facts | launch.describe() | {"cannot_say": [launch.why_no_run] if launch.why_no_run else []}

"""The `epsim` command."""

import errno
import os
import sys

from epsim._util.errors import InputError, UnavailableError
from epsim.cli.process import claim_process, loading_modules


def __getattr__(name: str) -> object:
    """Builds `app`, the typer application with every subcommand, on first use."""
    if name != "app":
        raise AttributeError(f"module 'epsim.cli' has no attribute {name!r}")
    from epsim.cli.commands import build_app

    return build_app()


def main() -> None:
    """Runs the command line in a process that does nothing else."""
    claim_process()
    run_command_line()


def run_command_line() -> None:
    """Runs the command line, and turns epsim's own errors into a one-line message and an exit status."""
    with loading_modules():
        from epsim.cli.commands import build_command

        command = build_command(sys.argv[1:])
    try:
        command(prog_name="epsim")
    except (InputError, UnavailableError) as error:
        print(f"epsim: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3)
    except MemoryError:
        print("epsim: this machine has too little memory. Use fewer ranks or tokens.", file=sys.stderr)
        sys.exit(3)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"epsim: {error.filename or 'the output'} cannot be written: {error.strerror}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Flushing it at exit would fail again.
        sys.exit(2)

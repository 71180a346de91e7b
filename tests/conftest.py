import sys
from pathlib import Path

import pytest
from hypothesis import settings

from epsim.cli import run_command_line

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def shared():
    """The reference material beside the checkout. It is other people's, so it is not in the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared folder")
    return folder


@pytest.fixture
def epsim(monkeypatch, capsys, tmp_path):
    """The command, giving its exit status, standard output and standard error."""
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path / "cache"))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["epsim", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            run_command_line()
        return exit.value.code, *capsys.readouterr()

    return call

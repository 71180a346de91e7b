"""Tests how `--kernels` is read. Nothing is imported."""

import importlib
import sys
from pathlib import Path

import pytest

import epsim
from epsim._util.errors import InputError
from epsim.adapter import Adapter
from epsim.backends.gpu.kernel_choice import parse_kernels
from tests.helpers import scenario


class Misspelt(Adapter):
    def dispach(self, tokens): ...
    def combine(self, y, dispatched, tokens): ...


class TopLevel(Misspelt):
    def dispatch(self, tokens): ...


def local_class():
    class Local:
        pass

    return Local


@pytest.mark.parametrize(("choice", "kernels"), [("epsim", "epsim"), (" Installed ", "installed")])
def test_the_two_words_are_read_in_any_case(choice, kernels):
    assert parse_kernels(choice) == kernels


def test_a_module_in_the_working_directory_is_found_and_not_imported(tmp_path, monkeypatch):
    (tmp_path / "my_own_kernels.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    adapter = parse_kernels("my_own_kernels:Outer.Inner")
    assert (adapter.module, adapter.name, adapter.file) == ("my_own_kernels", "Outer.Inner", None)
    assert adapter.import_path[-1] == str(tmp_path)


def test_a_class_outside_a_package_is_found_by_its_file():
    adapter = parse_kernels(TopLevel)
    assert (adapter.name, adapter.file) == ("TopLevel", Path(__file__).resolve())
    assert adapter.import_path[-1] == str(adapter.file.parent)


def test_a_class_in_a_package_is_imported_by_name(tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/__init__.py").touch()
    (tmp_path / "my_package/kernels.py").write_text(
        "from epsim.adapter import Adapter\nclass Mine(Adapter): dispatch = combine = print"
    )
    monkeypatch.syspath_prepend(tmp_path)
    adapter = parse_kernels(importlib.import_module("my_package.kernels").Mine)
    del sys.modules["my_package"], sys.modules["my_package.kernels"]
    assert (str(adapter), adapter.file) == ("my_package.kernels:Mine", None)


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("instaled", "Did you mean 'installed'"),
        ("", "expected epsim, installed, or an adapter"),
        ("json:", r"as package\.module:Name\.$"),
        ("json:A:B", r"as package\.module:Name\.$"),
        (".json:A", r"as package\.module:Name\.$"),
        ("folder/kernels.py:Mine", r"as package\.module:Name\.$"),
        ("kernels.py:Mine", "without .py, as in kernels:Mine"),
        ("no_such_package.kernels:Mine", "no module 'no_such_package' here. Install it, or set PYTHONPATH"),
        (TopLevel(None), "not an instance"),
        (None, "expected a string"),
        (local_class(), "Define it at the top level of a file"),
        (Misspelt, r"Misspelt does not define dispatch\. Is 'dispach' misspelt"),
        (InputError, "is not a subclass of epsim.adapter.Adapter"),
        (int, "cannot import int"),
    ],
)
def test_a_bad_value_is_bad_input_on_any_machine(choice, words):
    with pytest.raises(InputError, match=words):
        epsim.run(scenario(), "gpu", kernels=choice)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--kernels", "installed"], "needs --backend gpu"), (["--backend", "gpu", "--kernels", "x"], "kernels = 'x'")],
)
def test_the_command_exits_2(epsim, arguments, words):
    status, _, error = epsim("run", "--topology", "h100-ib", "--model", "deepseek-v3", *arguments)
    assert status == 2
    assert words in error

"""Tests what the command does to its own process to start sooner, and that nothing else is affected."""

import dataclasses
import os
import re
import subprocess
import sys
import textwrap

import networkx as nx
import pytest

from epsim._util.shipped_paths import PACKAGE
from epsim.cli import process

RUN = ["run", "--topology=h800-ib", "--model=deepseek-v3", "--ep=16", "--tokens=32"]
NOT_NEEDED = (
    *("defusedxml", "jinja2", "matplotlib", "multiprocessing", "numpy.ma", "rich", "scipy", "torch", "tree_sitter"),
    *("networkx.algorithms.flow", "networkx.generators", "networkx.readwrite", "yaml"),
    *("epsim.backends.gpu", "epsim.cli.plan", "epsim.inputs.launch", "epsim.inputs.readers", "epsim.studies"),
    *("epsim.libraries.deepep_v2", "epsim.libraries.frameworks", "epsim.report.html"),
)


def python(source, *arguments, cwd=None):
    """Returns the words of the last line that the program prints, in a process without limits on threads."""
    env = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    env["PYTHONPATH"] = os.pathsep.join([str(PACKAGE.parent), *sys.path])
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()


def modules_after(*arguments):
    """Leaves out what typer itself imports, which in older versions includes rich."""
    source = """
        import atexit, sys, typer, epsim.cli
        before = set(sys.modules)
        atexit.register(lambda: print(*sys.modules.keys() - before))
        epsim.cli.main()
    """
    return python(source, *arguments)


@pytest.mark.parametrize("mode", ["low_latency", "normal"])
def test_a_plain_run_imports_only_what_it_needs(mode):
    modules = modules_after(*RUN, "--mode", mode)
    assert "simpy" in modules
    assert [name for name in modules if f"{name}.".startswith(tuple(f"{each}." for each in NOT_NEEDED))] == []


def test_a_program_that_calls_epsim_keeps_its_garbage_collector_and_gets_all_of_networkx():
    source = """
        import gc, sys, epsim
        frozen = gc.get_freeze_count()
        epsim.run(epsim.Scenario(cluster={"topology": "h100-ib"}, workload={"model": "deepseek-v3", "tokens": 1}))
        print(gc.isenabled(), gc.get_freeze_count() - frozen, "networkx.algorithms.flow" in sys.modules)
    """
    assert python(source) == ["True", "0", "True"]


def test_help_imports_no_simulator():
    assert {"numpy", "networkx", "epsim.formats"}.isdisjoint(modules_after("--help"))


def test_a_users_protocol_finds_an_ordinary_process_and_its_open_file_is_flushed(tmp_path):
    (tmp_path / "mine.py").write_text(
        textwrap.dedent("""
            import dataclasses, gc, os, sys
            import numpy
            from epsim import libraries

            log = open("log", "w")
            is_patched = getattr(dataclasses, "_create_fn", dataclasses.field).__module__ != "dataclasses"
            is_complete = "networkx.algorithms.flow" in sys.modules and bool(numpy.zeros.__doc__)
            print(is_complete, gc.isenabled(), is_patched, os.environ.get("OPENBLAS_NUM_THREADS"), file=log)

            def build(job, world):
                return libraries.find("deepep-v1").protocols["low_latency"](job, world)
        """)
    )
    python("import epsim.cli; epsim.cli.main()", *RUN, "--protocol=mine:build", cwd=tmp_path)
    assert (tmp_path / "log").read_text() == "True True False None\n"


@pytest.mark.parametrize(
    ("given", "inside"), [({}, "1"), ({"OMP_NUM_THREADS": "4"}, None), ({"OPENBLAS_NUM_THREADS": "3"}, "3")]
)
def test_blas_has_one_thread_only_during_imports_and_unless_the_user_chose(monkeypatch, given, inside):
    monkeypatch.setattr(os, "environ", dict(given))
    with process._single_threaded_blas():
        assert os.environ.get("OPENBLAS_NUM_THREADS") == inside
    assert os.environ == given


def test_dataclasses_behave_the_same_with_postponed_methods():
    def observe():
        @dataclasses.dataclass(frozen=True, order=True)
        class Pair:
            rank: int
            qp: int = 0

        with pytest.raises(dataclasses.FrozenInstanceError, match="cannot assign to field 'qp'"):
            Pair(1).qp = 2
        with pytest.raises(dataclasses.FrozenInstanceError, match="cannot delete field 'qp'"):
            del Pair(1).qp
        return repr(Pair(1)), hash(Pair(1, 2)), Pair(1) == Pair(1, 0), Pair(1) == (1, 0), Pair(1) < Pair(2)

    with process._postponed_dataclass_methods():
        postponed = observe()
    assert postponed == observe()


def test_networkx_is_completed_by_the_first_use_of_a_missing_name():
    source = """
        import sys
        from epsim.cli.networkx_core import import_networkx_core
        import_networkx_core()
        import networkx as nx
        graph = nx.DiGraph()
        graph.add_edges_from([(0, 1), (1, 2), (2, 0)])
        assert nx.predecessor(graph, 0) == {0: [], 1: [0], 2: [1]} and nx.shortest_path(graph, 0, 2) == [0, 1, 2]
        assert "networkx.algorithms.cycles" not in sys.modules
        assert nx.find_cycle(graph) == [(0, 1), (1, 2), (2, 0)] and isinstance(graph, nx.Graph)
        print(*dir(nx))
    """
    assert set(python(source)) == set(dir(nx)) - {"conftest", "tests"}


def test_networkx_with_another_layout_is_imported_as_usual():
    source = """
        import sys
        from epsim.cli import networkx_core
        networkx_core._SEARCHES += (("shortest_paths", "moved"),)
        networkx_core.import_networkx_core()
        left = [name for name in sys.modules if name.startswith("networkx")]
        import networkx as nx
        print(len(left), nx.shortest_path_length(nx.path_graph(4), 0, 3))
    """
    assert python(source) == ["0", "3"]


def test_epsim_imports_networkx_only_in_the_way_that_works_while_it_is_incomplete():
    pattern = re.compile(r"^ *((?:from|import) networkx\b.*)", re.MULTILINE)
    lines = {line for path in PACKAGE.rglob("*.py") for line in pattern.findall(path.read_text())}
    assert lines == {"import networkx as nx"}


def test_a_report_names_the_users_own_line_for_the_first_verb_too(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from epsim.protocol import Call, Protocol, Wait\n"
        "def stuck(job, world):\n"
        "    flags = world.flags('ready', [0])\n"
        "    def dispatch(rank):\n"
        "        yield Wait(flags)\n"
        "    return Protocol([Call('dispatch', dispatch)])\n"
    )
    command = [sys.executable, "-m", "epsim", "run", "demo/small_cluster", "--protocol", "mine:stuck", "-v"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "at mine.py:5 (rank 0" in " ".join(out.split())

"""`epsim explore --protocol` shrinks, replays and traces a user's protocol."""

import json
import shlex
import sys

import pytest

MODULE = """
from epsim.protocol import Barrier, Call, Compute, Protocol, Reset, Signal, Wait


def resets_late(job, world, is_fixed=False):
    qps, ready = world.queue_pairs(), world.flags("ready", [0])

    def program(rank):
        if rank == 1:
            yield Reset(ready)
        if is_fixed:
            yield Barrier("cleared", range(job.workload.ep))
        if rank == 0:
            yield Compute(100)
            yield Signal(qps, 1, ready, 0)
        if rank == 1:
            yield Wait(ready)

    return Protocol([Call("call", program)])


def fixed(job, world):
    return resets_late(job, world, True)


def expects_an_order(job, world):
    from epsim.protocol import Load

    qps, words = world.queue_pairs(per_peer=2), world.flags("words", [0, 0])

    def program(rank):
        if rank == 0:
            yield Signal(qps, [1, 1], words, [0, 1], qp=[0, 1])
        if rank == 1:
            yield Wait(words, [1])
            assert (yield Load(words, 0))

    return Protocol([Call("call", program)])
"""


@pytest.fixture(autouse=True)
def _module_in_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_kernel.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "my_kernel", raising=False)


@pytest.mark.parametrize("search", [[], ["--exhaustive"]], ids=["random", "exhaustive"])
def test_a_failure_shrinks_to_the_one_choice_that_matters_and_replays(epsim, search):
    status, out, _ = epsim("explore", "--protocol", "my_kernel:expects_an_order", *search)
    assert status == 1
    assert "shrunk to EP2" in out
    assert "It needs 1 choice:\n  rank 0, QP 0 to rank 1 is held back\n" in out
    command = shlex.split(out.partition("Replay it with: epsim ")[2])
    replayed = json.loads(epsim(*command, "--json")[1])
    assert (replayed["outcome"], replayed["findings"][0]["id"], replayed["unmet"]) == ("abort", "program-raised", [])


def test_a_replay_file_asks_for_its_protocol_and_imports_nothing(epsim, tmp_path):
    epsim("explore", "--protocol", "my_kernel:resets_late", "-o", "new.toml")
    lines = (tmp_path / "new.toml").read_text().splitlines()
    lines.remove('needs_protocol = "my_kernel:resets_late"')
    (tmp_path / "old.toml").write_text("\n".join(lines))
    del sys.modules["my_kernel"]
    for name in "new.toml", "old.toml":
        for command in ["run"], ["explore"], ["sweep", "--vary", "workload.tokens=1,2"]:
            status, _, error = epsim(*command, name)
            assert (status, "Add --protocol my_kernel:resets_late" in error) == (2, True)
    assert "my_kernel" not in sys.modules
    assert epsim("run", "old.toml", "--protocol", "my_kernel:resets_late")[0] == 0
    for command in "run", "explore":
        status, out, _ = epsim(command, "new.toml", "--protocol", "my_kernel:fixed")
        assert (status, "FAILED" in out, "written for the unchanged scenario" in out) == (1, False, True)


def test_the_trace_shows_the_failing_steps_with_their_source_lines(epsim, tmp_path):
    epsim("explore", "--protocol", "my_kernel:resets_late", "--trace", "steps.json")
    names = [event["name"] for event in json.loads((tmp_path / "steps.json").read_text())["traceEvents"]]
    assert {"reset ready at my_kernel.py:10: rank 1", "signal ready at my_kernel.py:15: rank 0"} <= set(names)


def test_only_the_exhaustive_search_claims_every_order(epsim):
    _, random, _ = epsim("explore", "--protocol", "my_kernel:fixed", "--schedules", "5")
    status, exhaustive, _ = epsim("explore", "--protocol", "my_kernel:fixed", "--exhaustive")
    assert "no proof" in " ".join(random.split())
    assert (status, "every order of events was covered" in exhaustive) == (0, True)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("my_kernel", "expected package.module:function"),
        ("my_kernel.py:fixed", "as in my_kernel:fixed"),
        ("no_such_module:fixed", "cannot be imported"),
        ("my_kernel:fixde", "Did you mean 'fixed'?"),
    ],
)
def test_a_wrong_reference_is_refused(epsim, reference, message):
    status, _, error = epsim("explore", "--protocol", reference)
    assert (status, message in error) == (2, True)

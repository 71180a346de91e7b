import re
from pathlib import Path

import numpy as np
import pytest

import epsim
from epsim import protocol as p
from tests.helpers import scenario

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/protocols.md").read_text(), re.S)[1]
INBOX = p.Buffer("inbox")


def test_the_manuals_example_passes_and_its_hang_is_reported(pytester):
    unrung = EXAMPLE.replace("words=rank)", "words=rank, ring=False)").partition("def test_one_buffer")[0]
    pytester.makepyfile(test_right=EXAMPLE, test_unrung=unrung)
    outcome = pytester.runpytest_subprocess("-p", "no:cacheprovider")
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["hang in program order", "doorbell-not-rung: rank 8, QP 0 to rank 0: *"])


def legs(source=0, target=1, tokens=1, lane=0):
    return p.Legs([lane], [source], [target], [tokens])


def stream(*all_legs, channels=1):
    stages = [p.Stage(each, 8, chunk=1) for each in all_legs]
    return p.Stream(p.Pipeline("pipe", stages, channels=channels, cargo=p.Cargo(INBOX, [], [])))


# There are two ranks, one QP to each, and two words.
STEPS = {
    "Put's peers has 2; it must be from 0 to 1": lambda qps, flags: p.Put(qps, np.array([2]), 8),
    "Get's peers has -1": lambda qps, flags: p.Get(qps, -1, 8),
    "Put's peers is 0.5; it must be a whole number": lambda qps, flags: p.Put(qps, 0.5, 8),
    "Put's peers is [[0], [0, 1]]": lambda qps, flags: p.Put(qps, [[0], [0, 1]], 8),
    "Put's qp has 1; it must be from 0 to 0": lambda qps, flags: p.Put(qps, 1, 8, qp=1),
    "Put's qp has -1": lambda qps, flags: p.Put(qps, 1, 8, qp=-1),
    "Put's size_bytes has -8": lambda qps, flags: p.Put(qps, 1, -8),
    "Put's size_bytes has nan": lambda qps, flags: p.Put(qps, 1, np.nan),
    "Put's size_bytes has 3 values; it must be one value, or have 2": lambda qps, flags: p.Put(qps, [0, 1], [8] * 3),
    "Put's qps is": lambda qps, flags: p.Put(flags, 1, 8),
    "Payload has 1 tokens for 2 messages": lambda qps, flags: p.Put(qps, [0, 1], 8, cargo=p.Cargo(INBOX, [0])),
    "Payload's carriers has 1": lambda qps, flags: p.Put(qps, 1, 8, cargo=p.Cargo(INBOX, [0], [1])),
    "sends token 5, but its Call has 0": lambda qps, flags: p.Put(qps, 1, 8, cargo=p.Cargo(INBOX, [5])),
    "gbytes_s of the limit 'SMs' is 0": lambda qps, flags: p.Put(qps, 1, 8, limit=p.Limit("SMs", 0)),
    "Signal's words of 'done' has 2; it must be from 0 to 1": lambda qps, flags: p.Signal(qps, 0, flags, 2),
    "Signal's words of 'done' has -1": lambda qps, flags: p.Signal(qps, 1, flags, -1),
    "Wait's words of 'done' has 2": lambda qps, flags: p.Wait(flags, [2]),
    "Wait's at_least has 3 values": lambda qps, flags: p.Wait(flags, at_least=[1, 1, 1]),
    "Wait's deadline is 5; it must be a Deadline": lambda qps, flags: p.Wait(flags, deadline=5),
    "Deadline's seconds is -1": lambda qps, flags: p.Flush(qps, p.Deadline(-1)),
    "Deadline's signature is 7": lambda qps, flags: p.Flush(qps, p.Deadline(1, 7)),
    "Read's flags is 'done'": lambda qps, flags: p.Read("done"),
    "Reset's memory is": lambda qps, flags: p.Reset(qps),
    "Copy's read_bytes is -1": lambda qps, flags: p.Copy(-1, 0),
    "Compute's time_us is inf": lambda qps, flags: p.Compute(np.inf),
    "Compute's time_us is nan": lambda qps, flags: p.Compute(np.nan),
    "Compute's time_us is -1": lambda qps, flags: p.Compute(-1),
    "is for rank 2, but the ranks are 0 to 1": lambda qps, flags: p.Barrier("all", [0, 1, 2]),
    "rank 0 enters the barrier 'one'": lambda qps, flags: p.Barrier("one", [1]),
    "Launch's num_sms is 0": lambda qps, flags: p.Launch("kernel", [], num_sms=0),
    "a role of Launch is": lambda qps, flags: p.Launch("kernel", [lambda: None]),
    "Background's program is 1": lambda qps, flags: p.Background(1),
    "Legs' tokens has 0": lambda qps, flags: stream(legs(tokens=0)),
    "a source or target of 'pipe' has 2": lambda qps, flags: stream(legs(target=2)),
    "a leg in each lane from 0 to 1": lambda qps, flags: stream(legs(), legs(lane=1)),
    "Pipeline's channels is 0": lambda qps, flags: stream(legs(), channels=0),
    "not a verb": lambda qps, flags: "put",
}


@pytest.mark.parametrize("message", STEPS)
def test_a_mistaken_verb_is_refused(message):
    def protocol(job, world):
        qps, flags = world.queue_pairs(), world.flags("done", [0, 1])

        def program(rank):
            yield STEPS[message](qps, flags)

        return p.Protocol([p.Call("call", program)])

    with pytest.raises(epsim.InputError, match=re.escape(message)):
        epsim.run(scenario(ep=2, tokens=4), protocol=protocol)


def idle(rank):
    yield p.Compute(1)


SET_UPS = {
    "queue_pairs' depth is 0": lambda world: world.queue_pairs(depth=0),
    "a number for each of 2 ranks": lambda world: world.queue_pairs(mapped=[0]),
    "writers of 'done' has 2": lambda world: world.flags("done", [2]),
    "writers of 'done' is 1; it must be an array": lambda world: world.flags("done", 1),
    "what the protocol returns is None": lambda world: None,
    "Protocol's calls is []": lambda world: p.Protocol([]),
    "free of repeats": lambda world: p.Protocol([p.Call("call", idle)] * 2),
    "a function of the rank, not yet called": lambda world: p.Call("call", idle(0)),
    "what the program of call returns is None": lambda world: p.Protocol([p.Call("call", lambda rank: None)]),
    "destinations of call has 2": lambda world: p.Protocol([p.Call("call", idle, [2])]),
}


@pytest.mark.parametrize("message", SET_UPS)
def test_a_mistaken_set_up_is_refused(message):
    with pytest.raises(epsim.InputError, match=re.escape(message)):
        epsim.run(scenario(ep=2, tokens=4), protocol=lambda job, world: SET_UPS[message](world))

"""The public interface for protocols: the manual's example, the released aliases, and errors for bad arguments."""

import re
from pathlib import Path

import numpy as np
import pytest

import epsim
from epsim import protocol as p
from tests.helpers import job, scenario

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/protocols.md").read_text(), re.S)[1]
INBOX, RING = p.Buffer("inbox"), p.Buffer("ring", num_slots=4)


def test_the_manuals_example_passes_and_its_hang_is_reported(pytester):
    unrung = EXAMPLE.replace("words=rank)", "words=rank, ring=False)").partition("def test_one_buffer")[0]
    pytester.makepyfile(test_right=EXAMPLE, test_unrung=unrung)
    outcome = pytester.runpytest_subprocess("-p", "no:cacheprovider")
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["hang in program order", "doorbell-not-rung: rank 8, QP 0 to rank 0: *"])


@pytest.mark.parametrize(("alias", "name"), [("Cargo", "Payload"), ("Ring", "RingDoorbell"), ("Stream", "RunPipeline")])
def test_a_released_name_is_an_alias_of_its_class(alias, name):
    assert getattr(p, alias) is getattr(p, name)
    assert getattr(p, alias).__name__ == name
    assert {alias, name} <= set(p.__all__)


def legs(source=0, target=1, tokens=1, lane=0):
    return p.Legs([lane], [source], [target], [tokens])


def two_rank_protocol(payload, ring_doorbell, run_pipeline, consume):
    """Returns a protocol, built from the given verbs, that sends rank 1 one token by a put and one by a pipeline."""

    def protocol(job, world):
        qps, inbox = world.queue_pairs(), p.Buffer("inbox")
        pipeline = p.Pipeline("pipe", [p.Stage(legs(), 8, chunk=1)], channels=1, cargo=payload(inbox, [1]))

        def program(rank):
            if rank == 0:
                yield p.Put(qps, 1, 8, ring=False, cargo=payload(inbox, [0]))
                yield ring_doorbell(qps)
                yield p.Flush(qps)
            yield run_pipeline(pipeline)
            yield consume(inbox)

        return p.Protocol([p.Call("call", program, destinations=[1, 1])])

    return protocol


WITH_RELEASED_NAMES = two_rank_protocol(p.Cargo, p.Ring, p.Stream, lambda inbox: p.Copy(0, 0, source=inbox))
WITH_CLEARER_NAMES = two_rank_protocol(p.Payload, p.RingDoorbell, p.RunPipeline, p.Consume)


@pytest.mark.parametrize("keys", [{}, {"schedule": 3}], ids=["program_order", "schedule"])
def test_the_released_and_the_clearer_names_give_the_same_result(keys):
    two_ranks = scenario(ep=2, tokens=4, **keys)
    released = epsim.run(two_ranks, protocol=WITH_RELEASED_NAMES)
    assert released.outcome == "ok"
    assert epsim.run(two_ranks, protocol=WITH_CLEARER_NAMES) == released


@pytest.mark.parametrize("protocol", [WITH_RELEASED_NAMES, WITH_CLEARER_NAMES], ids=["released", "clearer"])
@pytest.mark.parametrize(
    ("fault", "outcome", "finding"),
    [
        ({"kind": "drop_doorbell", "rank": 0, "step": "ring"}, "hang", "doorbell-not-rung"),
        ({"kind": "kill_rank", "rank": 0, "step": "stream pipe"}, "hang", "peer-died"),
        ({"kind": "kill_rank", "rank": 1, "step": "copy"}, "abort", "peer-died"),
    ],
    ids=["ring", "stream", "copy"],
)
def test_a_fault_finds_its_step_by_the_released_label(protocol, fault, outcome, finding):
    result = epsim.run(scenario(ep=2, tokens=4, fault=[fault]), protocol=protocol)
    assert (result.outcome, result.findings[0].id) == (outcome, finding)


def run_pipeline(*all_legs, channels=1):
    stages = [p.Stage(each, 8, chunk=1) for each in all_legs]
    return p.RunPipeline(p.Pipeline("pipe", stages, channels=channels, cargo=p.Payload(INBOX, [], [])))


# Each key is the error that its verb must raise, with two ranks, one QP per peer, and two words of flags.
INVALID_VERBS = {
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
    "Payload has 1 tokens for 2 messages": lambda qps, flags: p.Put(qps, [0, 1], 8, cargo=p.Payload(INBOX, [0])),
    "Payload's carriers has 1": lambda qps, flags: p.Put(qps, 1, 8, cargo=p.Payload(INBOX, [0], [1])),
    "sends token 5, but its Call has 0": lambda qps, flags: p.Put(qps, 1, 8, cargo=p.Payload(INBOX, [5])),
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
    "Consume's buffer is 'inbox'; it must be a Buffer": lambda qps, flags: p.Consume("inbox"),
    "RingDoorbell's qps is": lambda qps, flags: p.RingDoorbell(flags),
    "RunPipeline's pipeline is 1": lambda qps, flags: p.RunPipeline(1),
    "Compute's time_us is inf": lambda qps, flags: p.Compute(np.inf),
    "Compute's time_us is nan": lambda qps, flags: p.Compute(np.nan),
    "Compute's time_us is -1": lambda qps, flags: p.Compute(-1),
    "is for rank 2, but the ranks are 0 to 1": lambda qps, flags: p.Barrier("all", [0, 1, 2]),
    "rank 0 enters the barrier 'one'": lambda qps, flags: p.Barrier("one", [1]),
    "Launch's num_sms is 0": lambda qps, flags: p.Launch("kernel", [], num_sms=0),
    "a role of Launch is": lambda qps, flags: p.Launch("kernel", [lambda: None]),
    "Background's program is 1": lambda qps, flags: p.Background(1),
    "Legs' tokens has 0": lambda qps, flags: run_pipeline(legs(tokens=0)),
    "a source or target of 'pipe' has 2": lambda qps, flags: run_pipeline(legs(target=2)),
    "a leg in each lane from 0 to 1": lambda qps, flags: run_pipeline(legs(), legs(lane=1)),
    "Pipeline's channels is 0": lambda qps, flags: run_pipeline(legs(), channels=0),
    "Put has both cargo and a target": lambda qps, flags: p.Put(qps, 1, 8, target=INBOX, cargo=p.Payload(INBOX, [0])),
    "Put's source has 3 slots for 2 messages": lambda qps, flags: p.Put(qps, [0, 1], 8, source=RING[:3]),
    "Get's target is 5; it must be a Buffer": lambda qps, flags: p.Get(qps, 1, 8, target=5),
    "Payload has 2 slots for 1 tokens": lambda qps, flags: p.Payload(RING[:2], [0]),
    "'inbox' has no slots to select": lambda qps, flags: INBOX[0],
    "a slot of 'ring' is 0.5": lambda qps, flags: RING[0.5],
    "and not a mask": lambda qps, flags: RING[[True, False]],
    "num_slots of the buffer 'b' is 0": lambda qps, flags: p.Buffer("b", num_slots=0),
    "needs num_slots and slot_bytes together": lambda qps, flags: p.Buffer("b", slot_bytes=8),
    "has offset_bytes, so it needs `within`": lambda qps, flags: p.Buffer("b", offset_bytes=8),
    "is within another, so it needs a size": lambda qps, flags: p.Buffer("b", within=INBOX),
    "Load's words of 'done' is 2; it must be a whole number, from 0 to 1": lambda qps, flags: p.Load(flags, 2),
    "Poll's peer is 2": lambda qps, flags: p.Poll(qps, 2),
    "Try's verb is": lambda qps, flags: p.Try(p.Flush(qps)),
    "WaitAny's verbs is []": lambda qps, flags: p.WaitAny([]),
    "Reset has words, so its memory must be flags": lambda qps, flags: p.Reset(INBOX, [0]),
    "is outside a kernel": lambda qps, flags: p.SyncRoles(),
    "waits for 2 roles, but its kernel has 1": lambda qps, flags: p.Launch("k", [iter([p.SyncRoles(num_roles=2)])]),
    "Record's event is 'done'; it must be an Event": lambda qps, flags: p.Record("done"),
    "records an event for the second time": lambda qps, flags: p.Launch("k", [iter([p.Record(p.Event("e"))] * 2)]),
    "which only a generator can take": lambda qps, flags: p.Launch("k", [iter([p.Load(flags)])]),
    "Barrier's size_bytes is -1": lambda qps, flags: p.Barrier("all", range(2), size_bytes=-1),
    "not a verb": lambda qps, flags: "put",
}


@pytest.mark.parametrize("message", INVALID_VERBS)
def test_an_invalid_verb_is_refused(message):
    def protocol(job, world):
        qps, flags = world.queue_pairs(), world.flags("done", [0, 1])

        def program(rank):
            yield INVALID_VERBS[message](qps, flags)

        return p.Protocol([p.Call("call", program)])

    with pytest.raises(epsim.InputError, match=re.escape(message)):
        epsim.run(scenario(ep=2, tokens=4), protocol=protocol)


def idle(rank):
    yield p.Compute(1)


INVALID_SETUPS = {
    "queue_pairs' depth is 0": lambda world: world.queue_pairs(depth=0),
    "a number for each of 2 ranks": lambda world: world.queue_pairs(mapped=[0]),
    "writers of 'done' has 2": lambda world: world.flags("done", [2]),
    "writers of 'done' is 1; it must be an array": lambda world: world.flags("done", 1),
    "bits of 'done' is 65": lambda world: world.flags("done", [0], bits=65),
    "what the protocol returns is None": lambda world: None,
    "Protocol's calls is []": lambda world: p.Protocol([]),
    "free of repeats": lambda world: p.Protocol([p.Call("call", idle)] * 2),
    "a function of the rank, not yet called": lambda world: p.Call("call", idle(0)),
    "what the program of call returns is None": lambda world: p.Protocol([p.Call("call", lambda rank: None)]),
    "destinations of call has 2": lambda world: p.Protocol([p.Call("call", idle, [2])]),
}


@pytest.mark.parametrize("message", INVALID_SETUPS)
def test_an_invalid_setup_is_refused(message):
    with pytest.raises(epsim.InputError, match=re.escape(message)):
        epsim.run(scenario(ep=2, tokens=4), protocol=lambda job, world: INVALID_SETUPS[message](world))


def test_a_protocol_can_read_variables_by_the_released_method_names():
    stack = job(env={"MY_FLAG": "off", "MY_DEPTH": "7"}).stack
    assert (stack.switch("MY_FLAG", default=True), stack.number("MY_DEPTH", default=1)) == (False, 7)

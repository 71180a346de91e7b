"""Small random programs for two ranks, and a brute-force reference that shares no code with the engine.

The reference enumerates every state. It knows nothing of clocks: a race is a state in which two conflicting accesses
could each come next.
"""

from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from epsim import protocol as p
from tests.helpers import scenario

RANK_BY_ROLE = (0, 1, 1)
NUM_SLOTS, NUM_WORDS, NUM_QPS = 3, 2, 2


class Op(NamedTuple):
    kind: str
    place: int = 0
    """The slot that is written or read, or the word."""
    other: int = 0
    """The source slot of a transfer, or the value that a wait wants."""
    qp: int = 0


def random_program(seed, *, with_accesses=True, with_branches=True):
    """Returns one list of operations per role. Most waits have a signal, so that many programs finish."""
    random, roles, totals = Random(seed), [[] for _ in RANK_BY_ROLE], {}
    kinds = ["handoff"] * 3 + ["flush"] + ["access", "transfer"] * 2 * with_accesses
    kinds += ["lock", "load", "consume", "try", "any"] * with_branches + ["reset"] * (not with_accesses)
    role = random.randrange(3)
    for _ in range(random.randint(3, 7)):
        role = role if random.random() < 0.7 else random.randrange(3)
        slot, word, qp = random.randrange(NUM_SLOTS), random.randrange(NUM_WORDS), random.random() < 0.25
        access = Op(random.choice(["read", "write"]), slot) if with_accesses else Op("load", word)
        match kind := random.choice(kinds):
            case "access":
                roles[role].append(access)
            case "transfer":
                roles[role].append(Op(random.choice(["put", "put", "get"]), slot, random.randrange(NUM_SLOTS), int(qp)))
            case "lock":
                for each in (1, 2):
                    roles[each] += [Op("lock"), access, Op("unlock")]
            case "flush" | "reset":
                roles[role].append(Op(kind))
            case _:
                roles[role].append(Op("plain_signal" if random.random() < 0.15 else "signal", word, qp=int(qp)))
                role = random.choice([each for each, rank in enumerate(RANK_BY_ROLE) if rank != RANK_BY_ROLE[role]])
                total = totals[RANK_BY_ROLE[role], word] = totals.get((RANK_BY_ROLE[role], word), 0) + 1
                if kind == "handoff":
                    roles[role].append(Op("wait", word, total if random.random() < 0.8 else 1))
                else:
                    # A load, a try and a wait for any word skip the next operation if they return 0.
                    roles[role] += [Op(kind, word, 1), access]
                    totals[RANK_BY_ROLE[role], word] -= kind in ("consume", "try")
    return roles


def small_scenario(routing):
    keys = {"model": None, "hidden": 2048, "experts": 4, "topk": 1, "tokens": 4}
    return scenario(**keys, ep=2, gpus_per_node=1, nics_per_node=1, network_routing=routing)


def as_protocol(roles, observations=None):
    """Returns the program as a protocol. Each run appends what its roles saw to `observations`."""

    def protocol(job, world):
        qps, words = world.queue_pairs(per_peer=NUM_QPS), world.flags("words", lambda rank: [1 - rank] * NUM_WORDS)
        memory, seen = p.Buffer("memory", num_slots=NUM_SLOTS), [[] for _ in roles]
        if observations is not None and world.checks_races:
            observations.append(seen)

        def verb(op, peer):
            match op.kind:
                case "put" | "get":
                    transfer = p.Put if op.kind == "put" else p.Get
                    return transfer(qps, peer, 8, source=memory[op.other], target=memory[op.place], qp=op.qp)
                case "signal" | "plain_signal":
                    return p.Signal(qps, peer, words, op.place, qp=op.qp, atomic=op.kind == "signal")
                case "wait" | "consume":
                    return p.Wait(words, op.place, at_least=op.other, consume=op.kind == "consume")
            return {
                "read": p.Copy(0, 0, source=memory[op.place]),
                "write": p.Copy(0, 0, target=memory[op.place]),
                "load": p.Load(words, op.place % NUM_WORDS),
                "try": p.Try(p.Wait(words, op.place % NUM_WORDS, consume=True)),
                "any": p.WaitAny([p.Wait(words, word) for word in range(NUM_WORDS)]),
                "flush": p.Flush(qps),
                "reset": p.Reset(words),
                "lock": p.Lock("lock"),
                "unlock": p.Unlock("lock"),
                "compute": p.Compute(op.other),
            }[op.kind]

        def role(index):
            skips = False
            for op in roles[index]:
                if skips and op.kind != "compute":
                    skips = False
                elif (value := (yield verb(op, 1 - RANK_BY_ROLE[index]))) is not None:
                    seen[index].append(int(value))
                    skips = bool(op.other) and not value

        def program(rank):
            yield p.Launch("kernel", [role(index) for index, each in enumerate(RANK_BY_ROLE) if each == rank])

        return p.Protocol([p.Call("call", program)])

    return protocol


class _State(NamedTuple):
    positions: tuple
    words: tuple
    """By rank and word."""
    queues: tuple
    """By rank and QP, each request with whether it has landed."""
    flush_targets: tuple
    """By role, the lengths of its rank's queues when its flush began."""
    is_locked: bool
    seen: tuple


@dataclass
class Truth:
    has_race: bool = False
    can_hang: bool = False
    observations: set = field(default_factory=set)


def enumerate_orders(roles, routing):
    truth, start = Truth(), _State((0,) * 3, (0,) * 2 * NUM_WORDS, ((),) * 2 * NUM_QPS, (None,) * 3, False, ((),) * 3)
    visited, frontier = {start}, [start]
    while frontier:
        state = frontier.pop()
        moves = [*_role_moves(roles, state), *_nic_moves(state, routing)]
        for index, (_, reads, writes) in enumerate(moves):
            truth.has_race |= any(writes & (r | w) or reads & w for _, r, w in moves[:index])
        if not moves and state.positions == tuple(map(len, roles)):
            truth.observations.add(state.seen)
        elif not moves:
            truth.can_hang = True
        frontier += (new := {after for after, _, _ in moves} - visited)
        visited |= new
    return truth


def _with(values, index, value):
    return (*values[:index], value, *values[index + 1 :])


def _role_moves(roles, state):
    """Yields each state that a role's next operation leads to, with the places that it reads and writes."""
    for role, rank in enumerate(RANK_BY_ROLE):
        if state.positions[role] < len(roles[role]):
            op = roles[role][state.positions[role]]
            if after := _take(state, role, rank, op):
                place = {(rank, op.place)}
                yield after, place if op.kind == "read" else set(), place if op.kind == "write" else set()


def _take(state, role, rank, op):
    moved = state._replace(positions=_with(state.positions, role, state.positions[role] + 1))
    first_word, own_queues = rank * NUM_WORDS, state.queues[rank * NUM_QPS : (rank + 1) * NUM_QPS]
    own_words, word = state.words[first_word : first_word + NUM_WORDS], first_word + op.place

    def observe(after, value):
        position = after.positions[role] + (bool(op.other) and not value)
        seen = _with(after.seen, role, (*after.seen[role], value))
        return after._replace(positions=_with(after.positions, role, position), seen=seen)

    match op.kind:
        case "put" | "get" | "signal" | "plain_signal":
            queue = rank * NUM_QPS + op.qp
            return moved._replace(queues=_with(state.queues, queue, (*state.queues[queue], (op, False))))
        case "wait":
            return moved if state.words[word] >= op.other else None
        case "consume" | "try":
            taken = moved._replace(words=_with(state.words, word, state.words[word] - 1)) if state.words[word] else None
            return taken if op.kind == "consume" else observe(taken or moved, int(taken is not None))
        case "load":
            return observe(moved, state.words[word])
        case "any":
            return next((observe(moved, index) for index, value in enumerate(own_words) if value), None)
        case "reset":
            return moved._replace(words=tuple(0 if n // NUM_WORDS == rank else v for n, v in enumerate(state.words)))
        case "flush" if (targets := state.flush_targets[role]) is None:
            return state._replace(flush_targets=_with(state.flush_targets, role, tuple(map(len, own_queues))))
        case "flush":
            is_done = all(landed for queue, n in zip(own_queues, targets, strict=True) for _, landed in queue[:n])
            return moved._replace(flush_targets=_with(state.flush_targets, role, None)) if is_done else None
        case "lock":
            return None if state.is_locked else moved._replace(is_locked=True)
        case "unlock":
            return moved._replace(is_locked=False)
    return moved


def _nic_moves(state, routing):
    for number, queue in enumerate(state.queues):
        rank, peer = number // NUM_QPS, 1 - number // NUM_QPS
        for index, (op, has_landed) in enumerate(queue):
            may_overtake = routing == "adaptive" and op.kind in ("put", "plain_signal")
            if has_landed or not (may_overtake or all(landed for _, landed in queue[:index])):
                continue
            after = state._replace(queues=_with(state.queues, number, _with(queue, index, (op, True))))
            if op.kind in ("put", "get"):
                source, target = (rank, peer) if op.kind == "put" else (peer, rank)
                yield after, {(source, op.other)}, {(target, op.place)}
            else:
                word = peer * NUM_WORDS + op.place
                yield after._replace(words=_with(state.words, word, state.words[word] + 1)), set(), set()

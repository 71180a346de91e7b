"""pplx-garden's buffer sizes, its two rounds and its use of a GPU's NICs."""

import numpy as np
import pytest

import epsim
from epsim import libraries
from epsim.backends.sim.predict import run_protocol
from epsim.engine.world import World
from epsim.libraries.pplx.nic_sharing import first_round_nic_multiples
from tests.helpers import job, run
from tests.libraries.cases import SMALL_JOBS

PPLX = libraries.find("pplx")
# Each rank sends 128 x 8 / 2 = 512 copies to the other node.
TWO_NODES = {"library": "pplx", "ep": 16, "tokens": 128, "routing": "balanced"}


@pytest.mark.parametrize(
    ("keys", "slots"),
    [
        # All 16 x 128 tokens could select 8 of one rank's 16 experts.
        ({"ep": 16}, 16 * 256 + 16 * 128 * 8),
        # An expert gets 4 tokens from a rank on average, and 1.2 times that rounds down to 4.
        ({"ep": 16, "options": {"max_private_tokens": "auto"}}, 16 * 4 * 16 + 16 * 128 * 8),
        # 16384 + 16 x 127 rows round up to 144 x 128.
        ({"ep": 16, "options": {"expert_padding": 128}}, 16 * 256 + 144 * 128),
        # A rank has only 4 experts for a token to select.
        ({"ep": 64}, 64 * 256 + 64 * 128 * 4),
    ],
)
def test_both_buffers_have_slots_of_a_combine_message(keys, slots):
    assert PPLX.buffer_bytes(job(library="pplx", tokens=128, **keys)) == 2 * slots * 14336


@pytest.mark.parametrize(
    ("nodes", "nics", "multiple"),
    [
        (2, 2, 1),
        (2, 4, 1),
        # A rank gets the writes of two of the three other nodes on one NIC, or of four of the seven.
        (4, 2, 3 / 2),
        (8, 2, 7 / 4),
        # With an even number of other nodes, each NIC takes whole nodes.
        (3, 2, 2),
    ],
)
def test_the_first_round_is_as_fast_as_its_busiest_nic(nodes, nics, multiple):
    tokens = np.full((8 * nodes, 8 * nodes), 5)
    assert first_round_nic_multiples(tokens, 8, nics) == pytest.approx(multiple)


def time_on_slow_nics(phase, **options):
    """Returns the phase's time with two NICs per GPU that carry 125 bytes/us each, and the NICs' efficiency."""
    resolved = job(**TWO_NODES, nics_per_node=16, nic_gbit=1, options=options)
    efficiency = resolved.constant(resolved.efficiency_constant("network"))
    return run_protocol(resolved, PPLX).phases[phase].time_us, efficiency


def test_private_tokens_arrive_on_one_nic_and_the_second_round_on_both():
    size_bytes = 512 * (7168 + 224 + 16)
    first_round_us, _ = time_on_slow_nics("dispatch")
    second_round_us, efficiency = time_on_slow_nics("dispatch", max_private_tokens=0)
    assert first_round_us == pytest.approx(size_bytes / 125, rel=0.03)
    assert second_round_us == pytest.approx(size_bytes / (250 * efficiency), rel=0.03)


@pytest.mark.parametrize(("nets_per_gpu", "nics_used"), [(1, 1), (2, 2), (4, 2)])
def test_combine_stripes_over_the_nics_that_it_is_given_and_has(nets_per_gpu, nics_used):
    time_us, efficiency = time_on_slow_nics("combine", nets_per_gpu=nets_per_gpu)
    assert time_us == pytest.approx(512 * 14336 / (125 * nics_used * efficiency), rel=0.03)


def test_the_second_round_waits_for_the_counts():
    one_round, two_rounds = (
        run(**TWO_NODES, options={"max_private_tokens": slots}).phases["dispatch"].time_us for slots in (256, 0)
    )
    assert two_rounds > one_round


def test_without_a_node_group_every_token_crosses_a_nic():
    resolved = job(library="pplx", ep=4, tokens=8, options={"node_size": 1})
    world = World(resolved)
    assert run_protocol(resolved, PPLX, world).outcome == "ok"
    assert world.nic_bytes["combine"] == pytest.approx(
        resolved.routing.per_selection.counts.T * (1 - np.eye(4)) * 14336, abs=1
    )


def test_on_efa_a_plain_signal_in_place_of_the_immediates_overtakes_its_tokens():
    class WorldWithoutImmediates(World):
        def queue_pairs(self, **settings):
            return super().queue_pairs(**settings | {"ordering": "network"})

    resolved = job(**SMALL_JOBS["pplx-efa"])
    assert run_protocol(resolved, PPLX, World(resolved, schedule=0)).outcome == "ok"
    assert run_protocol(resolved, PPLX, WorldWithoutImmediates(resolved, schedule=0)).outcome == "corrupt"


def test_uneven_experts_are_unknown_and_not_an_abort():
    with pytest.raises(epsim.UnavailableError, match="epsim does not model"):
        run(library="pplx", ep=24, tokens=8)

import pytest

from tests.helpers import ints, toy_world


@pytest.fixture
def world():
    return toy_world(3)


@pytest.fixture
def qps(world):
    return world.queue_pairs(per_peer=2, depth=4)


@pytest.fixture
def flag(world):
    """One word per rank, which the previous rank writes."""
    return world.flags("ready", writers=lambda rank: ints((rank - 1) % 3))

"""`finish_times` against hand arithmetic and a slow exact reference."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epsim
from epsim.fabric import finish_times


def reference_finish_times(capacities, routes, sizes):
    """Returns finish times by textbook progressive filling in exact fractions, one link and one finish at a time."""
    left = {flow: Fraction(size) for flow, size in enumerate(sizes) if size and max(routes[flow]) >= 0}
    now, finish = Fraction(0), [0.0] * len(sizes)
    while left:
        spare, rates = [Fraction(capacity) for capacity in capacities], {}
        while unsettled := left.keys() - rates.keys():
            users = {link: [f for f in unsettled for hop in routes[f] if hop == link] for link in range(len(spare))}
            share, tightest = min((spare[link] / len(flows), link) for link, flows in users.items() if flows)
            for flow in set(users[tightest]):
                rates[flow] = share
                for link in filter(lambda link: link >= 0, routes[flow]):
                    spare[link] -= share
        step = min(left[flow] / rates[flow] for flow in left)
        now += step
        for flow in left:
            finish[flow] = float(now)
        left = {flow: rest for flow in left if (rest := left[flow] - step * rates[flow])}
    return finish


@st.composite
def networks(draw):
    capacities = draw(st.lists(st.integers(1, 20), min_size=1, max_size=8))
    route = st.lists(st.integers(-1, len(capacities) - 1), min_size=3, max_size=3)
    flows = draw(st.lists(st.tuples(route, st.integers(0, 1000)), min_size=1, max_size=20))
    return capacities, [route for route, _ in flows], [size for _, size in flows]


def test_a_finished_flow_leaves_its_share_to_the_other():
    # Each flow gets 5 B/s until 2 s, and the second then sends its last 20 bytes at 10 B/s.
    assert finish_times([10], [[0], [0]], [10, 30]) == pytest.approx([2, 4])


def test_a_flow_with_another_bottleneck_leaves_its_share():
    # The first gets 2 B/s on link 1, so the second gets 8 B/s on link 0.
    assert finish_times([10, 2], [[0, 1], [0, -1]], [20, 40]) == pytest.approx([10, 5])


def test_no_flows_give_an_empty_array():
    assert finish_times([1], [], []).shape == (0,)


@settings(max_examples=150)
@given(networks())
def test_exact_sharing_matches_the_reference(network):
    assert finish_times(*network) == pytest.approx(reference_finish_times(*network), rel=1e-7)


@settings(max_examples=150)
@given(networks(), st.sampled_from([0.001, 0.01, 0.05, 0.2]))
def test_last_finish_is_within_the_tolerance(network, tolerance):
    exact = finish_times(*network).max()
    assert finish_times(*network, tolerance=tolerance).max() == pytest.approx(exact, rel=tolerance)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [[0]], [1]), "capacities"),
        (([np.nan], [[0]], [1]), "capacities"),
        (([np.inf], [[0]], [1]), "capacities"),
        (([1, -2], [[0]], [1]), r"capacities\[1\] is -2"),
        (([1e-300], [[0]], [1e300]), "from 1e-100 to 1e.100"),
        (([1], [[0], [0]], [1e308, 1e308]), r"sizes\[0\] is 1e.308"),
        (([[1]], [[0]], [1]), "one number for each link"),
        (([1], [[0]], [np.nan]), "sizes"),
        (([1], [[0]], [10**400]), "arrays of numbers"),
        (([1], [[0.5]], [1]), "must be integers"),
        (([1], [[-2]], [1]), "routes has -2"),
        (([1], [[1]], [1]), "link indices"),
        (([1], [[0]], [-1]), "sizes"),
        (([1], [[0], [0]], [1]), "1 flows x hops"),
        (([1], [[0], [0, 0]], [1, 1]), "padded"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(epsim.InputError, match=message):
        finish_times(*arguments)


@pytest.mark.parametrize("tolerance", [-0.1, 1, np.nan, "0.1", None])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(epsim.InputError, match="tolerance"):
        finish_times([1], [[0]], [1], tolerance=tolerance)


@pytest.mark.parametrize("tolerance", [0, 0.01])
def test_flows_at_the_extremes_of_the_allowed_range_finish(tolerance):
    times_s = finish_times([1e-100, 1e100], [[0], [1]], [1e100, 1e-100], tolerance=tolerance)
    assert times_s == pytest.approx([1e200, 1e-200], rel=0.01, abs=0)

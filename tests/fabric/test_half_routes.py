"""Holds the solver on halves of routes to the solver on whole routes."""

import numpy as np
import pytest

from epsim._util.arrays import IndicesByKey, find_distinct_columns, stable_argsort
from epsim.fabric.flow_paths import FlowPaths
from epsim.fabric.half_routes import HalfRoutes
from epsim.fabric.time_steps import busiest_link_time, solve_step

NUM_LINKS = 12


def random_paths(random):
    num_hops, num_flows, num_weighted = random.integers(3, 8), random.integers(1, 200), random.integers(0, 3)
    links = random.integers(1, NUM_LINKS, (num_hops, num_flows))
    links *= np.arange(num_hops)[:, np.newaxis] < random.integers(1, num_hops + 1, num_flows)
    extra_links = random.integers(0, NUM_LINKS, (num_weighted, num_flows))
    weights = np.vstack([np.ones(links.shape), random.uniform(0.1, 3, extra_links.shape)])
    return FlowPaths(np.vstack([links, extra_links]), weights if num_weighted else None)


@pytest.mark.parametrize("seed", range(40))
def test_a_step_on_halves_of_routes_equals_the_step_on_whole_routes(seed):
    random = np.random.default_rng(seed)
    capacities = [np.inf, *random.uniform(1, 5, NUM_LINKS - 1)]

    def add_links(count):
        capacities.extend([np.inf] * count)
        return np.arange(len(capacities) - count, len(capacities))

    parts, halves = [random_paths(random) for _ in range(3)], HalfRoutes(add_links)
    whole, short = FlowPaths.concatenate(parts), FlowPaths.concatenate([halves.shorten(part) for part in parts])
    assert len(short.links) <= 4
    num_links = len(capacities)
    halves.shorten(parts[0])
    assert len(capacities) == num_links

    capacities, sizes = np.array(capacities), random.uniform(1, 9, whole.links.shape[1])
    bound = busiest_link_time(capacities, whole, sizes)
    assert busiest_link_time(capacities, short, sizes) == pytest.approx(bound)
    for length in (0, bound / 2):
        expected, step = (solve_step(capacities, paths, sizes, length, 0.005) for paths in (whole, short))
        assert step.sent == pytest.approx(expected.sent)
        assert step.finish == pytest.approx(expected.finish)


@pytest.mark.parametrize("seed", range(20))
def test_distinct_columns_are_those_of_a_dictionary(seed):
    random = np.random.default_rng(seed)
    table = random.integers(0, random.integers(1, 30), (random.integers(1, 4), random.integers(1, 900)))
    last = {tuple(column): index for index, column in enumerate(table.T)}
    examples, kinds = find_distinct_columns(table)
    assert examples.tolist() == sorted(last.values())
    assert examples[kinds].tolist() == [last[tuple(column)] for column in table.T]


def test_indices_by_key_lists_each_key_in_turn():
    indices, counts = IndicesByKey(np.array([2, 0, 2, 3, 0]), 4).find(np.array([2, 1, 0]))
    assert (indices.tolist(), counts.tolist()) == ([0, 2, 1, 4], [2, 0, 2])


@pytest.mark.parametrize(("size", "highest"), [(0, 5), (300, 9), (512, 2**23), (513, 2**23), (5000, 7), (5000, 2**40)])
def test_the_packed_sort_is_numpys_stable_sort(size, highest):
    keys = np.random.default_rng(size).integers(0, highest, size) + 3
    assert stable_argsort(keys).tolist() == keys.argsort(kind="stable").tolist()

"""Tests what a scenario's faults make each software NIC do. Ranks 0 and 1 are on one node, and 2 and 3 on another."""

import pytest

from epsim._util.errors import UnavailableError
from epsim.backends.gpu.build_trial import build_trial
from epsim.backends.gpu.nic.settings_and_counters import NicFaults
from tests.backends.gpu.fake_machines import gpu_job
from tests.libraries import fake_deep_ep

TWO_NODES = {"ep": 4, "gpus_per_node": 2, "nics_per_node": 2, "tokens": 4, "hidden": 2048}
PLAIN_SIGNALS = {"features": {"atomic_signals": False}, "network_routing": "adaptive", "schedules": 1}


@pytest.fixture(params=["epsim", "installed"])
def kernels(request, tmp_path, monkeypatch):
    fake_deep_ep.install(tmp_path, monkeypatch)
    return request.param


def trial(kernels, *faults, **keys):
    return build_trial(gpu_job(kernels=kernels, fault=faults, **TWO_NODES | keys))


def nic_faults(trial):
    """Returns the NICs' faults in dispatch and combine, by rank."""
    return {rank: (calls["dispatch"].nic, calls["combine"].nic) for rank, calls in trial.faults.items()}


@pytest.mark.parametrize("kernels", ["installed"], indirect=True)
@pytest.mark.parametrize(("time_us", "late_us"), [(5, 100_000), (250_000, 250_000)])
def test_reorder_delays_the_puts_of_one_rank_in_one_call(kernels, time_us, late_us):
    built = trial(kernels, {"kind": "reorder", "rank": 1, "call": "combine", "time_us": time_us})
    assert nic_faults(built) == {1: (NicFaults(), NicFaults(puts_late_us=late_us))}
    assert (built.num_repeats, built.check_again) == (0, False)


def test_wrong_tokens_are_not_asked_of_epsims_kernels():
    with pytest.raises(UnavailableError, match=r"wrong-tokens.*use --kernels installed"):
        trial("epsim", {"kind": "reorder", "rank": 1, "time_us": 500})


def test_a_slow_link_slows_only_the_routes_that_cross_it(kernels):
    slow = NicFaults(slowdown_by_peer={2: 4, 3: 4})
    assert nic_faults(trial(kernels, {"kind": "slow_link", "link": "node0/nic1 out", "factor": 4})) == {1: (slow, slow)}


def test_a_cut_nic_cuts_both_directions_between_nodes(kernels):
    outgoing, incoming = (NicFaults(cut_peers=(0, 1)),) * 2, (NicFaults(cut_peers=(2,)),) * 2
    built = trial(kernels, {"kind": "cut_link", "link": "node1/nic0"})
    assert nic_faults(built) == {0: incoming, 1: incoming, 2: outgoing}


def test_faults_of_a_link_and_a_rank_add_up(kernels):
    faults = [
        {"kind": "slow_link", "link": "node0/nic1 out", "factor": 2},
        {"kind": "drop_doorbell", "rank": 1, "call": "combine", "step": "signal"},
    ]
    slow = {"slowdown_by_peer": {2: 2, 3: 2}}
    assert nic_faults(trial(kernels, *faults)) == {1: (NicFaults(**slow), NicFaults(**slow, drop_signal_doorbell=True))}


@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        (PLAIN_SIGNALS, range(4)),
        ({"features": {"atomic_signals": False}, "network_routing": "adaptive"}, []),
        (PLAIN_SIGNALS | {"network_routing": "static"}, []),
        (PLAIN_SIGNALS | {"features": {}}, []),
    ],
)
@pytest.mark.parametrize("kernels", ["installed"], indirect=True)
def test_adaptive_routing_lets_only_plain_signals_overtake_their_data(kernels, keys, ranks):
    assert nic_faults(trial(kernels, **keys)) == dict.fromkeys(ranks, (NicFaults(puts_late_us=100_000),) * 2)


def test_the_schedule_seeds_the_order_between_qps(kernels):
    assert trial(kernels, schedule=7).nic.seed == 7


def test_only_epsims_kernels_have_a_shorter_deadline_and_delay(kernels):
    """50 s against the library's deadline of 100 s is 1 s against 2 s."""
    built = trial(kernels, {"kind": "delay_rank", "rank": 0, "time_us": 50e6})
    assert built.faults[0]["dispatch"].delay_s == {"epsim": 1, "installed": 50}[kernels]


@pytest.mark.parametrize(
    ("fault", "keys", "reason"),
    [
        ({"kind": "cut_link", "link": "node0/gpu0 NVLink out"}, {}, "slows or cuts a link inside a node"),
        ({"kind": "reorder", "rank": 0, "time_us": 5}, {"ep": 2}, "no traffic crosses a software NIC"),
        ({"kind": "reorder", "rank": 0, "time_us": 5, "step": "put"}, {}, "injects reorder at the step 'put'"),
    ],
)
def test_a_fault_that_nothing_acts_out_is_refused(kernels, fault, keys, reason):
    with pytest.raises(UnavailableError, match=reason):
        trial(kernels, fault, **keys)

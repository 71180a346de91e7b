"""Properties that hold for every library's programs."""

from math import comb

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import epsim
from epsim import libraries
from epsim.backends.sim.predict import run_protocol
from epsim.engine.world import World
from epsim.libraries.rule import check_all
from tests.helpers import fatal, job, run
from tests.libraries import cases
from tests.libraries.token_counts import count_tokens

PROGRAMS = {name: case.keys for name, case in cases.PROGRAMS.items()}
FORWARDING = ("v1-normal", "v2-hybrid", "hybrid-ep")
PER_SELECTION = ("v1-low-latency", "v1-rdma-only", "nccl")
ALL_BY_NIC = ("v1-rdma-only", "v1-pcie-path")

workloads = st.fixed_dictionaries(
    {
        "ep": st.sampled_from([2, 4, 8, 16, 32]),
        "tokens": st.sampled_from([4, 12, 64]),
        "hidden": st.sampled_from([2048, 7168]),
        "experts": st.sampled_from([32, 128]),
        "topk": st.integers(1, 8),
        "routing": st.sampled_from(["uniform", "balanced", "skewed"]),
        "dispatch_dtype": st.sampled_from(["bf16", "fp8"]),
        "cached_handle": st.booleans(),
        "seed": st.integers(0, 99),
    }
)


def simulate(resolved, **settings):
    return run_protocol(resolved, libraries.find(resolved.stack.library), World(resolved, **settings))


def passes_rules(resolved):
    findings = check_all(libraries.find(resolved.stack.library).rules, resolved)
    return all(finding.severity != "fatal" for finding in findings)


def bytes_sent(resolved, traffic_bytes, wire):
    """Returns the bytes that each rank sends on its own NIC or NVLink."""
    names = resolved.topology.links.names
    outs = resolved.topology.nics if wire == "nic" else [f"{gpu} NVLink" for gpu in resolved.topology.gpus]
    return np.array([traffic_bytes[names.index(f"{out} out")] for out in outs])


@pytest.mark.parametrize("program", PROGRAMS)
@settings(max_examples=8)
@given(workloads)
def test_what_passes_the_rules_finishes_and_carries_the_bytes_of_its_formula(program, workload):
    case, resolved = cases.PROGRAMS[program], job(**workload | PROGRAMS[program])
    assume(passes_rules(resolved))
    record, shape, links = simulate(resolved), resolved.workload, resolved.topology.links
    assert (record.outcome, record.findings) == ("ok", [])
    # Beside its values a token carries scales, indices and weights.
    extra_bytes = shape.hidden // 32 + 160 + case.extra_token_bytes(shape)
    # Offsets, and without a cached handle the counts or a routing map, go to each peer.
    notify_bytes = shape.ep * shape.experts * (1 if shape.cached_handle else max(shape.tokens, 8))
    nic_links = [
        number for number, name in enumerate(links.names) if links.kinds[number] == "network" and " out" in name
    ]
    for phase in ("dispatch", "combine"):
        token_bytes = shape.hidden * (2 if phase == "combine" or shape.dispatch_dtype == "bf16" else 1)
        by_nic, to_peers = record.nic_bytes[phase], 1 - np.eye(shape.ep)
        carried = np.array([record.pair_bytes[phase] - by_nic, by_nic]) * to_peers
        tokens = count_tokens(resolved, case.formula, phase)
        assert (carried >= tokens * token_bytes - 1).all()
        surplus = (carried - tokens * (token_bytes + extra_bytes)).clip(0).sum(axis=2)
        assert (surplus <= notify_bytes + case.extra_call_bytes(shape) + 1).all()
        assert record.traffic_bytes[phase][nic_links].sum() == pytest.approx(by_nic.sum(), abs=shape.ep**2)


@pytest.mark.parametrize("program", [*FORWARDING, *PER_SELECTION, "v1-pcie-path", "v2-direct", "trtllm"])
def test_mean_link_bytes_follow_the_published_formulae(program):
    tokens, topk, ranks, nodes = 512, 8, 16, 1 if program == "trtllm" else 2

    def mean_groups_reached(groups):
        return groups * (1 - comb(256 - 256 // groups, topk) / comb(256, topk))

    copies = topk if program in PER_SELECTION else mean_groups_reached(ranks)
    if program in ALL_BY_NIC:
        nic, nvlink = copies * (1 - 1 / ranks), 0
    elif program in FORWARDING:
        nic, nvlink = mean_groups_reached(nodes) * (1 - 1 / nodes), copies * (1 - nodes / ranks)
    else:
        nic, nvlink = copies * (1 - 1 / nodes), copies * (ranks / nodes - 1) / ranks
    resolved = job(**PROGRAMS[program], ep=ranks, tokens=tokens, routing="uniform")
    combine = simulate(resolved).traffic_bytes["combine"]
    assert bytes_sent(resolved, combine, "nic").mean() == pytest.approx(tokens * nic * 14336, rel=0.02)
    assert bytes_sent(resolved, combine, "nvlink").mean() == pytest.approx(tokens * nvlink * 14336, rel=0.02)


@pytest.mark.parametrize("program", PROGRAMS)
@settings(max_examples=3)
@given(workloads, st.sampled_from([100, 200]))
def test_time_is_bounded_by_the_busiest_link_and_monotonic_in_tokens_and_nic_rate(program, workload, nic_gbit):
    slow = job(**workload | PROGRAMS[program], nic_gbit=nic_gbit)
    assume(passes_rules(slow))
    record = simulate(slow)
    faster_nic = simulate(job(**workload | PROGRAMS[program], nic_gbit=400))
    more_tokens = simulate(job(**workload | PROGRAMS[program] | {"tokens": 4 * workload["tokens"]}, nic_gbit=nic_gbit))
    for name, phase in record.phases.items():
        assert phase.time_us >= (record.traffic_bytes[name] / slow.topology.links.gbytes_s).max() / 1e3
        assert faster_nic.phases[name].time_us <= 1.01 * phase.time_us
        assert phase.time_us <= 1.01 * more_tokens.phases[name].time_us


SMALL_RING = {"dispatch": {"num_max_nvl_chunked_send_tokens": 6, "num_max_nvl_chunked_recv_tokens": 7}}


@pytest.mark.parametrize(
    ("program", "ep", "tokens", "options", "tolerance"),
    [
        *(("v1-normal", ep, tokens, {}, 0.05) for ep in (2, 4, 8) for tokens in (4, 128)),
        ("v1-normal", 16, 16, {}, 0.05),
        ("v1-pcie-path", 4, 128, {}, 0.05),
        # Flows are least accurate for a few chunks through a forwarder, and for a ring buffer of one chunk.
        ("v1-normal", 16, 64, {}, 0.1),
        ("v2-hybrid", 16, 32, {}, 0.1),
        ("v1-normal", 4, 32, SMALL_RING, 0.2),
    ],
)
def test_ring_buffers_as_flows_and_chunk_by_chunk_agree(program, ep, tokens, options, tolerance):
    options = PROGRAMS[program].get("options", {}) | {"num_sms": 4} | options
    resolved = job(**PROGRAMS[program] | {"options": options}, ep=ep, tokens=tokens)
    as_flows, by_chunk = simulate(resolved), simulate(resolved, by_chunk=True)
    assert as_flows.outcome == by_chunk.outcome == "ok"
    for name, phase in by_chunk.phases.items():
        assert as_flows.phases[name].kernel_us == pytest.approx(phase.kernel_us, rel=tolerance)


def test_a_cached_handle_shortens_the_call_and_not_the_kernel():
    first, cached = (
        run(mode="normal", ep=16, tokens=64, cached_handle=reused).phases["dispatch"] for reused in (False, True)
    )
    assert cached.time_us < first.time_us
    assert cached.kernel_us == pytest.approx(first.kernel_us, rel=0.02)


def test_logfmt_sends_9184_bytes_per_token():
    plain, packed = (job(ep=16, options={"use_logfmt": used}) for used in (False, True))
    ratio = simulate(packed).traffic_bytes["combine"].max() / simulate(plain).traffic_bytes["combine"].max()
    assert ratio == pytest.approx(9184 / 14336)


def test_the_receive_hook_costs_a_launch():
    plain, hooked = (run(ep=8, options={"return_recv_hook": hook}).phases["dispatch"] for hook in (False, True))
    assert hooked.time_us - hooked.kernel_us == pytest.approx(2 * (plain.time_us - plain.kernel_us), rel=0.01)


@pytest.mark.parametrize("mode", ["normal", "low_latency"])
@pytest.mark.parametrize("num_qps", [32, 33])
def test_a_newer_qp_table_misdelivers_unless_deepep_follows_it(mode, num_qps):
    keys = {"mode": mode, "ep": 16, "tokens": 16, "nvshmem": "3.5.21", "options": {"num_qps_per_rank": num_qps}}
    assert fatal(run(**keys))[0] == "qp-miswired"
    assert run(**keys, features={"follows_qp_table_layout": True}).outcome == "ok"


@pytest.mark.parametrize("program", FORWARDING)
def test_forwarding_needs_no_link_between_rails(program):
    graph = epsim.cluster_graph("h100-ib", nodes=2)
    graph.remove_nodes_from(["spine0", "spine1"])
    assert run(**PROGRAMS[program], topology=graph, ep=16, tokens=16, calls=["dispatch", "combine"] * 2).outcome == "ok"

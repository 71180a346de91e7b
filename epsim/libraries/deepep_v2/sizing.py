"""DeepEP V2's estimates of how many SMs and QPs keep the slowest link busy (`deep_ep/buffers/elastic.py`)."""

from math import ceil, comb

from epsim._util.sizes import round_up
from epsim.libraries.deepep_v2 import layout
from epsim.libraries.deepep_v2.settings import V2Job

_SM_READ_GBYTES_S, _SM_WRITE_GBYTES_S = 200, 50


def nvlink_gbytes_s(job: V2Job) -> float:
    """0 where DeepEP finds no NVLink."""
    topology = job.topology
    if topology.gpus[0] not in topology.links.wires["nvlink"]:
        return 0.0
    return 0.9 * (topology.gpu.nvlink_listed_gbytes_s or topology.gpu.nvlink_gbytes_s)


def rdma_gbytes_s(job: V2Job) -> float:
    """0 where DeepEP finds no NIC."""
    topology, network = job.topology, job.topology.links.wires["network"]
    nic = topology.nics[0]
    return sum(topology.graph[nic][port]["gbytes_s"] for port in network[nic]) if nic in network else 0.0


def theoretical_num_sms(job: V2Job) -> int:
    """`get_theoretical_num_sms`, which takes the routing to be uniform. Traffic is for each token received."""
    shape, device_sms = job.workload, job.topology.num_sms
    ranks, domain, out = shape.ep, layout.domain_size(job), layout.scale_out(job)

    def reached(groups: int) -> float:
        missed = comb(shape.experts - max(shape.experts // groups, 1), shape.topk) / comb(shape.experts, shape.topk)
        return groups * (1 - missed)

    per_rank, per_domain = reached(ranks), reached(out)
    if out > 1:
        read, write = (1 + per_domain) / per_rank, (1 + per_domain / out) / per_rank + 1
        links = [(1 - 1 / domain, nvlink_gbytes_s(job)), (per_domain * (1 - 1 / out) / per_rank, rdma_gbytes_s(job))]
    else:
        read, write = 1 / per_rank, domain / ranks + (ranks > domain) / per_rank
        links = [((domain - 1) / ranks, nvlink_gbytes_s(job))]
    rates = [gbytes_s / traffic for traffic, gbytes_s in links if traffic and gbytes_s]
    busy = min(rates) * max(read / _SM_READ_GBYTES_S, write / _SM_WRITE_GBYTES_S) if rates else device_sms
    fewest = 4 if job.options.prefer_overlap_with_compute else 64
    return min(round_up(max(ceil(1.25 * busy), fewest), 2), device_sms)


def theoretical_num_qps(job: V2Job) -> int:
    num_sms = job.options.num_sms
    return min(16 * num_sms + 1 if job.options.allow_hybrid_mode else min(num_sms, 9), job.options.num_allocated_qps)

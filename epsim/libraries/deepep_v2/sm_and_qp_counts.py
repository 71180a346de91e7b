"""DeepEP V2's estimates of how many SMs and QPs keep the slowest link busy (`deep_ep/buffers/elastic.py`)."""

from math import ceil, comb

from epsim._util.units_and_rounding import round_up
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.options_and_features import V2Job

_SM_READ_GBYTES_S, _SM_WRITE_GBYTES_S = 200, 50
"""The rates that DeepEP's estimate assumes. They choose an SM count, and are no part of epsim's time model."""


def nvlink_gbytes_s(job: V2Job) -> float:
    """Returns the NVLink rate that DeepEP assumes, or 0 if it finds no NVLink."""
    topology = job.topology
    if topology.gpus[0] not in topology.links.wires["nvlink"]:
        return 0.0
    return 0.9 * (topology.gpu.nvlink_listed_gbytes_s or topology.gpu.nvlink_gbytes_s)


def rdma_gbytes_s(job: V2Job) -> float:
    """Returns the NIC rate that DeepEP assumes, or 0 if it finds no NIC."""
    topology, network = job.topology, job.topology.links.wires["network"]
    nic = topology.nics[0]
    return sum(topology.graph[nic][port]["gbytes_s"] for port in network[nic]) if nic in network else 0.0


def theoretical_num_sms(job: V2Job) -> int:
    """Returns `get_theoretical_num_sms`, which assumes uniform routing. Traffic is counted per token received."""
    shape, device_sms = job.workload, job.topology.num_sms
    num_ranks, domain_size, num_domains = (
        shape.ep,
        kernel_config.domain_size(job),
        kernel_config.num_scale_out_ranks(job),
    )

    def mean_groups_reached(num_groups: int) -> float:
        other_experts = shape.experts - max(shape.experts // num_groups, 1)
        miss_probability = comb(other_experts, shape.topk) / comb(shape.experts, shape.topk)
        return num_groups * (1 - miss_probability)

    ranks_reached, domains_reached = mean_groups_reached(num_ranks), mean_groups_reached(num_domains)
    if num_domains > 1:
        reads = (1 + domains_reached) / ranks_reached
        writes = (1 + domains_reached / num_domains) / ranks_reached + 1
        links = [
            (1 - 1 / domain_size, nvlink_gbytes_s(job)),
            (domains_reached * (1 - 1 / num_domains) / ranks_reached, rdma_gbytes_s(job)),
        ]
    else:
        reads = 1 / ranks_reached
        writes = domain_size / num_ranks + (1 / ranks_reached if num_ranks > domain_size else 0)
        links = [((domain_size - 1) / num_ranks, nvlink_gbytes_s(job))]
    rates = [gbytes_s / traffic for traffic, gbytes_s in links if traffic and gbytes_s]
    busy_sms = min(rates) * max(reads / _SM_READ_GBYTES_S, writes / _SM_WRITE_GBYTES_S) if rates else device_sms
    min_sms = 4 if job.options.prefer_overlap_with_compute else 64
    return min(round_up(max(ceil(1.25 * busy_sms), min_sms), 2), device_sms)


def theoretical_num_qps(job: V2Job) -> int:
    """Returns DeepEP's default number of QPs for the job's SM count."""
    num_sms = job.options.num_sms
    return min(16 * num_sms + 1 if job.options.allow_hybrid_mode else min(num_sms, 9), job.options.num_allocated_qps)

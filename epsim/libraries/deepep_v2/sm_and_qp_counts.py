"""DeepEP V2's estimates of how many SMs and QPs keep the slowest link busy (`deep_ep/buffers/elastic.py`).

The rates that they assume choose an SM count, and are no part of epsim's time model.
"""

from math import ceil, comb

from epsim._util.units_and_rounding import round_up
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.options_and_features import V2Job

_CONNECTX_8_GBIT = 800
_UNORDERED_KERNEL_QPS = 11


def nvlink_gbytes_s(job: V2Job) -> float:
    """Returns the NVLink rate that DeepEP assumes, or 0 if it finds no NVLink."""
    topology = job.topology
    if topology.gpus[0] not in topology.links.wires["nvlink"]:
        return 0.0
    return 0.9 * (topology.gpu.nvlink_listed_gbytes_s or topology.gpu.nvlink_gbytes_s)


def port_gbytes_s(job: V2Job) -> float:
    """Returns the NIC rate that DeepEP assumes, or 0 if there is no NIC. `ibstat` shows it only one port of a bond."""
    topology, network = job.topology, job.topology.links.wires["network"]
    nic = topology.nics[0]
    gbytes_s: float = sum(topology.graph[nic][leaf]["gbytes_s"] for leaf in network[nic]) if nic in network else 0.0
    return gbytes_s / topology.hosts.ports_per_nic


def theoretical_num_sms(job: V2Job, *, rdma_gbytes_s: float) -> int:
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
        nvlink, rdma = 1 - 1 / domain_size, domains_reached * (1 - 1 / num_domains) / ranks_reached
    else:
        reads = 1 / ranks_reached
        writes = domain_size / num_ranks + (1 / ranks_reached if num_ranks > domain_size else 0)
        nvlink, rdma = (domain_size - 1) / num_ranks, 0.0
    links = [(nvlink, nvlink_gbytes_s(job)), (rdma, rdma_gbytes_s)]
    rates = [gbytes_s / traffic for traffic, gbytes_s in links if traffic and gbytes_s]
    if job.features.estimates_sms_for_combine:
        sms_per_gbytes_s = max(reads / 180, writes / 45, (writes - nvlink) / 180, (reads + nvlink) / 45)
        margin, multiple, max_sms = 1.3, 4, max(device_sms // 2 * 2, 1)
    else:
        sms_per_gbytes_s, margin, multiple, max_sms = max(reads / 200, writes / 50), 1.25, 2, device_sms
    busy_sms = min(rates) * sms_per_gbytes_s if rates else device_sms
    min_sms = 4 if job.options.prefer_overlap_with_compute else 64
    return min(round_up(max(ceil(margin * busy_sms), min_sms), multiple), max_sms)


def default_num_allocated_qps(job: V2Job) -> int:
    """Returns the GIN contexts that DeepEP creates. A NIC of 800 Gb/s or with Data Direct is taken for a ConnectX-8."""
    if not job.options.allow_hybrid_mode:
        return 17
    if job.features.unordered_kernels:
        return _UNORDERED_KERNEL_QPS
    topology = job.topology
    is_connectx_8 = topology.network.mlx5_queues and (
        topology.nic_gbit >= _CONNECTX_8_GBIT or topology.hosts.data_direct
    )
    return 65 if is_connectx_8 else 129


def theoretical_num_qps(job: V2Job) -> int:
    """Returns DeepEP's default number of QPs for the job's SM count."""
    num_sms = job.options.num_sms
    return min(16 * num_sms + 1 if job.options.allow_hybrid_mode else min(num_sms, 9), job.options.num_allocated_qps)

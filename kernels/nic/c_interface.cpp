// The C interface of the software NIC. `SoftwareNic` in epsim/backends/gpu/nic/software_nic.py calls and describes it.
// Each function returns null on success, or a message that says what failed.

#include "nic_thread.h"

namespace epsim::nic {
namespace {

// Keys are ranks, and addresses are offsets.
QueueFormat format_by_rank(char* const* regions, int num_ranks, uint64_t region_bytes, int qps_per_peer, int depth) {
    QueueFormat format{{}, {}, qps_per_peer, depth};
    for (int rank = 0; rank < num_ranks; ++rank) {
        if (!regions[rank]) throw std::runtime_error("the memory of rank " + std::to_string(rank) + " is not mapped");
        format.regions.push_back({regions[rank], 0, region_bytes});
        format.peer_ranks.push_back(rank);
    }
    return format;
}

}  // namespace

EPSIM_NIC_API epsim_nic_create(double gbytes_s, double latency_us, uint64_t seed, NicThread** nic) {
    if (!(gbytes_s > 0 && latency_us >= 0)) return "gbytes_s must be above 0, and latency_us at least 0";
    return message_if_failed([&] { *nic = new NicThread({gbytes_s, latency_us, seed}); });
}

EPSIM_NIC_API epsim_nic_destroy(NicThread* nic) {
    return message_if_failed([&] { delete nic; });
}

EPSIM_NIC_API epsim_nic_create_queues(NicThread* nic, char* const* regions, int num_ranks, uint64_t region_bytes,
                                      int qps_per_peer, int depth, SendQueues* queues) {
    return message_if_failed([&] {
        QueueFormat format = format_by_rank(regions, num_ranks, region_bytes, qps_per_peer, depth);
        format.doorbell_is_count = true;
        nic->open([&](DeviceMemory&) { *queues = nic->create_queues(format); });
    });
}

EPSIM_NIC_API epsim_nic_create_gdaki_queues(NicThread* nic, char* const* regions, int num_ranks, uint64_t region_bytes,
                                            int qps_per_peer, int depth, int cpu_proxy, const char* posted,
                                            size_t posted_stride_bytes, SendQueues* queues) {
    return message_if_failed([&] {
        QueueFormat format = format_by_rank(regions, num_ranks, region_bytes, qps_per_peer, depth);
        format.is_ordered_by_qp = format.has_completion_ring = true;
        format.doorbell_is_count = cpu_proxy;
        format.posted = posted;
        format.posted_stride_bytes = posted_stride_bytes;
        nic->open([&](DeviceMemory&) { *queues = nic->create_queues(format); });
    });
}

EPSIM_NIC_API epsim_nic_set_faults(NicThread* nic, int drop_put_doorbell, int drop_signal_doorbell, double puts_late_us,
                                   const double* slowdowns, const int* slow_peers, int num_slow_peers,
                                   const int* cut_peers, int num_cut_peers) {
    return message_if_failed([&] {
        Faults faults{drop_put_doorbell != 0, drop_signal_doorbell != 0, puts_late_us, {}, {}};
        for (int i = 0; i < num_slow_peers; ++i) faults.slowdown_by_peer[slow_peers[i]] = slowdowns[i];
        faults.cut_peers.insert(cut_peers, cut_peers + num_cut_peers);
        nic->set_faults(std::move(faults));
    });
}

EPSIM_NIC_API epsim_nic_drain(NicThread* nic, double timeout_s, int* is_drained) {
    return message_if_failed([&] { *is_drained = nic->drain(timeout_s); });
}

EPSIM_NIC_API epsim_nic_release(NicThread* nic) {
    return message_if_failed([&] { nic->release(); });
}

EPSIM_NIC_API epsim_nic_read_status(NicThread* nic, QpStatus* rows, size_t capacity, size_t* num_rows) {
    return message_if_failed([&] { *num_rows = nic->read_status(rows, capacity); });
}

EPSIM_NIC_API epsim_nic_take_requests(NicThread* nic, RequestRecord* rows, size_t capacity, size_t* num_rows) {
    return message_if_failed([&] { *num_rows = nic->take_requests(rows, capacity); });
}

EPSIM_NIC_API epsim_nic_error(NicThread* nic) {
    thread_local std::string message;
    message = nic->error();
    return message.empty() ? nullptr : message.c_str();
}

EPSIM_NIC_API epsim_nic_close(NicThread* nic) {
    return message_if_failed([&] { nic->close(); });
}

}  // namespace epsim::nic

// Makes the software NIC the IBGDA transport of an unchanged library that posts its own entries, as DeepEP V1 does.
//
// NVSHMEM must have started with no NIC and mapped every PE's heap. This fills the state that its IBGDA transport would
// have left in the library's two `__constant__` variables. NVSHMEM's own device functions go on using P2P.

#include <non_abi/nvshmem_version.h>
#include <stdint.h>

#include <device_host/nvshmem_types.h>
#if __has_include(<device_host_transport/nvshmem_common_ibgda.h>)
#include <device_host_transport/nvshmem_common_ibgda.h>
#else
#include <non_abi/device/transport/nvshmem_common_ibgda.h>
#endif

#include <tuple>

#include "nic_thread.h"

namespace epsim::nic {
namespace {

using DeviceState = nvshmemi_device_host_state_t;
using IbgdaState = nvshmemi_ibgda_device_state_t;
using DeviceQp = nvshmemi_ibgda_device_qp_t;

// `fills_qp_table_by_qp` in epsim/libraries/shared/nvshmem.py models the same rule.
constexpr bool kFillsQpTableByQp = std::tuple(NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                                              NVSHMEM_VENDOR_PATCH_VERSION) >= std::tuple(3, 5, 19);

// The device state grows with each version, so only its start is touched, up to the last field that is needed.
constexpr size_t kStateBytes = offsetof(DeviceState, peer_heap_base_remote) + sizeof(void**);

// Returns the address of every PE's heap in this process.
std::vector<void*> mapped_heaps(DeviceMemory& memory, const DeviceState& state, int num_pes) {
    if (!state.heap_base || state.npes != num_pes)
        throw std::runtime_error("the library must have started NVSHMEM with " + std::to_string(num_pes) +
                                 " PEs, but its state has " + std::to_string(state.npes));
    if (num_pes > NVSHMEMI_IBGDA_MAX_CONST_RKEYS)
        throw std::runtime_error("the software NIC serves at most " + std::to_string(NVSHMEMI_IBGDA_MAX_CONST_RKEYS) +
                                 " PEs");
    std::vector<void*> heaps(num_pes);
    memory.to_host(heaps.data(), state.peer_heap_base_p2p, num_pes * sizeof(void*));
    memory.synchronize();
    heaps.at(state.mype) = state.heap_base;
    for (int pe = 0; pe < num_pes; ++pe)
        if (!heaps[pe])
            throw std::runtime_error("NVSHMEM has not mapped the heap of PE " + std::to_string(pe) +
                                     ", so leave P2P enabled and run all ranks on one host");
    return heaps;
}

// Fills the table of QPs at `table`. Each gets its own word at `sinks`, which receives the results of its atomics.
void fill_qp_table(DeviceMemory& memory, DeviceQp* table, const SendQueues& queues, char* sinks, uint32_t sink_key) {
    std::vector<nvshmemi_ibgda_device_cq_t> cqs(queues.num_qps);
    for (int i = 0; i < queues.num_qps; ++i) {
        auto& indices = table[i].mvars.tx_wq;
        cqs[i].qp_type = NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC;
        cqs[i].cqe = queues.completions + i;
        cqs[i].ncqes = queues.depth;
        cqs[i].prod_idx = &indices.prod_idx;
        cqs[i].cons_idx = &indices.cons_idx;
        cqs[i].resv_head = &indices.resv_head;
        cqs[i].ready_head = &indices.ready_head;
    }
    auto* device_cqs = memory.upload(cqs);

    std::vector<DeviceQp> qps(queues.num_qps);
    for (int i = 0; i < queues.num_qps; ++i) {
        qps[i].qp_type = NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC;
        qps[i].qpn = i;
        qps[i].ibuf.buf = sinks + i * sizeof(uint64_t);
        qps[i].ibuf.lkey = htobe32(sink_key);
        qps[i].tx_wq.nwqes = queues.depth;
        qps[i].tx_wq.wqe = queues.entries + int64_t{i} * queues.depth;
        qps[i].tx_wq.dbrec = reinterpret_cast<__be32*>(&queues.doorbells[i].doorbell_record);
        qps[i].tx_wq.bf = &queues.doorbells[i].doorbell;
        qps[i].tx_wq.cq = device_cqs + i;
        qps[i].tx_wq.prod_idx = cqs[i].prod_idx;
    }
    memory.to_device(table, qps.data(), qps.size() * sizeof(DeviceQp));
    memory.synchronize();
}

// Creates the queues, and returns the IBGDA state that describes them. A key is a PE, and an address is a pointer.
IbgdaState create_ibgda_state(NicThread& nic, DeviceMemory& memory, QueueFormat format, const DeviceState& state,
                              const std::vector<void*>& heaps) {
    const size_t num_qps = format.num_qps();
    auto* table = reinterpret_cast<DeviceQp*>(memory.allocate(num_qps * sizeof(DeviceQp)));
    char* sinks = memory.allocate(num_qps * sizeof(uint64_t));
    const auto add_region = [&](void* base, uint64_t size_bytes) {
        format.regions.push_back({static_cast<char*>(base), reinterpret_cast<uint64_t>(base), size_bytes});
    };
    for (void* heap : heaps) add_region(heap, state.heap_size);
    add_region(sinks, num_qps * sizeof(uint64_t));
    format.is_ordered_by_qp = kFillsQpTableByQp;
    format.posted = reinterpret_cast<const char*>(&table->mvars.tx_wq.resv_head);
    format.posted_stride_bytes = sizeof(DeviceQp);
    fill_qp_table(memory, table, nic.create_queues(format), sinks, heaps.size());

    IbgdaState ibgda{};
    ibgda.num_rc_per_pe = format.qps_per_peer;
    ibgda.num_devices_initialized = 1;
    ibgda.globalmem.rcs = table;
    ibgda.log2_cumem_granularity = 62;  // One key covers a whole heap.
    ibgda.constmem.lkeys[0] = {htobe32(state.mype), UINT64_MAX};
    for (uint32_t pe = 0; pe < heaps.size(); ++pe) ibgda.constmem.rkeys[pe] = {htobe32(pe), UINT64_MAX};
    return ibgda;
}

}  // namespace

EPSIM_NIC_API epsim_nic_attach_nvshmem(NicThread* nic, void* ibgda_shadow, void* state_shadow, int qps_per_peer,
                                       int depth, const int* rank_by_pe, int num_pes, const int* unmapped_pes,
                                       int num_unmapped) {
    const auto attach = [&](DeviceMemory& memory) {
        DeviceState state{};
        IbgdaState original_ibgda;
        memory.read_symbol(&state, state_shadow, 0, kStateBytes);
        memory.read_symbol(&original_ibgda, ibgda_shadow, 0, sizeof(IbgdaState));
        const std::vector<void*> heaps = mapped_heaps(memory, state, num_pes);
        std::vector<void*> p2p_heaps = heaps;
        for (int i = 0; i < num_unmapped; ++i) {
            if (unmapped_pes[i] < 0 || unmapped_pes[i] >= num_pes || unmapped_pes[i] == state.mype)
                throw std::runtime_error("unmapped_pes holds " + std::to_string(unmapped_pes[i]) +
                                         ", which is not another PE of this job");
            p2p_heaps[unmapped_pes[i]] = nullptr;
        }
        const QueueFormat format{{}, {rank_by_pe, rank_by_pe + num_pes}, qps_per_peer, depth};
        const IbgdaState ibgda = create_ibgda_state(*nic, memory, format, state, heaps);

        const auto install = [=, &memory](const IbgdaState& ibgda_state, void** p2p, void** remote) {
            memory.write_symbol(ibgda_shadow, &ibgda_state, 0, sizeof(IbgdaState));
            memory.write_symbol(state_shadow, &p2p, offsetof(DeviceState, peer_heap_base_p2p), sizeof(p2p));
            memory.write_symbol(state_shadow, &remote, offsetof(DeviceState, peer_heap_base_remote), sizeof(remote));
        };
        nic->on_close([=] { install(original_ibgda, state.peer_heap_base_p2p, state.peer_heap_base_remote); });
        install(ibgda, memory.upload(p2p_heaps), memory.upload(heaps));
    };
    return message_if_failed([&] { nic->open(attach); });
}

}  // namespace epsim::nic

// Sets up for one rank what NCCL's host code would: its window, its GIN contexts and their QPs. NCCL's device code only
// reads and writes this memory, so it runs unchanged on the queues of a software NIC.
#pragma once

#include <nccl.h>
#include <nccl_device.h>
#include <nccl_device/gin/gdaki/gin_gdaki.h>

#include <vector>

#include "../abi.cuh"
#include "../nic/queues.h"

namespace epsim {

// A rank's window holds its table, and then the entries that it fetches. Its peers are the ranks that are a multiple of
// `ranks_per_peer` away from it, and are numbered from 0.
struct EngramFetch {
    const int* indices;  // [rank][num_requests], in host memory: peer * table_entries + the row of the peer's table.
    int num_ranks, ranks_per_peer, num_contexts, num_requests, table_entries, entry_bytes;
    int use_mcst, nic_handler;
    int gets_per_doorbell, gets_per_block, ring_last_get;  // Only epsim's own kernel reads these.

    __host__ __device__ int num_peers() const { return num_ranks / ranks_per_peer; }
    __host__ __device__ int num_qps() const { return num_contexts * num_peers(); }
    __host__ __device__ size_t table_bytes() const { return size_t(table_entries) * entry_bytes; }
};

// Allocates and copies device memory, and keeps the first error. The memory lasts as long as the process.
struct DeviceMemory {
    cudaStream_t stream = nullptr;
    cudaError_t status = cudaSuccess;

    template <typename T>
    T* zeros(size_t count) {
        T* block = nullptr;
        if (status == cudaSuccess) status = cudaMalloc(&block, count * sizeof(T));
        if (status == cudaSuccess) status = cudaMemsetAsync(block, 0, count * sizeof(T), stream);
        if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
        return block;
    }

    template <typename T>
    T* upload(const T* values, size_t count = 1) {
        T* block = zeros<T>(count);
        copy(block, values, count * sizeof(T));
        return block;
    }

    void copy(void* target, const void* source, size_t size_bytes) {
        if (status == cudaSuccess) status = cudaMemcpyAsync(target, source, size_bytes, cudaMemcpyDefault, stream);
        if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
    }
};

// Sets `use_mcst` if the field exists. NCCL versions that cannot skip the DUMP do not have it.
template <typename Context>
auto set_use_mcst(Context& context, bool value, int) -> decltype(void(context.use_mcst)) {
    context.use_mcst = value;
}
template <typename Context>
void set_use_mcst(Context&, bool, long) {}

// One rank's device memory. The software NIC takes a peer's number as its memory key, and an offset as an address.
struct GinRank {
    int rank;
    char* window;
    int* indices;
    uint32_t* abort_flag;
    doca_gpu_dev_verbs_qp* qps;  // [context][peer]
    ncclGinGdakiGPUContext* contexts;
    ncclGinGdakiMemHandle* window_handle;

    GinRank(const EngramFetch& fetch, int rank, uint32_t* abort_flag, DeviceMemory& memory)
        : rank(rank),
          window(memory.zeros<char>(fetch.table_bytes() + size_t(fetch.num_requests) * fetch.entry_bytes)),
          indices(memory.upload(fetch.indices + size_t(rank) * fetch.num_requests, fetch.num_requests)),
          abort_flag(abort_flag),
          qps(memory.zeros<doca_gpu_dev_verbs_qp>(fetch.num_qps())) {
        std::vector<__be32> keys;
        for (int peer = 0; peer < fetch.num_peers(); ++peer) keys.push_back(__builtin_bswap32(peer));
        const ncclGinGdakiMemHandle handle{memory.upload(keys.data(), keys.size()), keys[rank / fetch.ranks_per_peer]};
        window_handle = memory.upload(&handle);

        uint64_t* last_issued_get = memory.zeros<uint64_t>(fetch.num_qps());
        uint64_t* last_visible_get = memory.zeros<uint64_t>(fetch.num_qps());
        std::vector<ncclGinGdakiGPUContext> host_contexts(fetch.num_contexts);
        for (int i = 0; i < fetch.num_contexts; ++i) {
            ncclGinGdakiGPUContext& context = host_contexts[i];
            context.gdqp = qps + i * fetch.num_peers();
            context.last_issued_get = last_issued_get + i * fetch.num_peers();
            context.last_visible_get = last_visible_get + i * fetch.num_peers();
            context.sink_buffer_lkey = handle.lkey;
            set_use_mcst(context, fetch.use_mcst, 0);
        }
        contexts = memory.upload(host_contexts.data(), host_contexts.size());
    }

    void connect(const EngramFetch& fetch, const SendQueues& queues, DeviceMemory& memory) const {
        std::vector<doca_gpu_dev_verbs_qp> host_qps(fetch.num_qps());
        for (size_t i = 0; i < host_qps.size(); ++i) {
            doca_gpu_dev_verbs_qp& qp = host_qps[i];
            qp.nic_handler = static_cast<doca_gpu_dev_verbs_nic_handler>(fetch.nic_handler);
            qp.sq_wqe_num = qp.cq_sq.cqe_num = queues.depth;
            qp.sq_wqe_mask = qp.cq_sq.cqe_mask = queues.depth - 1;
            qp.sq_wqe_daddr = reinterpret_cast<uint8_t*>(queues.entries + i * queues.depth);
            qp.sq_db = &queues.doorbells[i].doorbell;
            qp.sq_dbrec = reinterpret_cast<__be32*>(&queues.doorbells[i].doorbell_record);
            qp.cq_sq.cqe_daddr = reinterpret_cast<uint8_t*>(queues.completions + i * queues.depth);
            qp.cq_sq.cqe_size = sizeof(mlx5::Cqe);
        }
        memory.copy(qps, host_qps.data(), host_qps.size() * sizeof(doca_gpu_dev_verbs_qp));
    }
};

// CUDA otherwise loads a kernel at its first launch, which holds up the NICs' threads.
template <typename Kernel>
void load_kernel(Kernel* kernel, DeviceMemory& memory) {
    cudaFuncAttributes attributes;
    if (memory.status == cudaSuccess) memory.status = cudaFuncGetAttributes(&attributes, kernel);
}

}  // namespace epsim

// epsim's own Engram fetch, which posts its gets through NCCL's own GIN device code.
//
// As in DeepEP 2.1, only every 768th get on a QP rings the doorbell, and `flushAsync` and `wait` follow. Whether the
// doorbell is ever rung for the remaining gets depends on the NCCL headers that this file is compiled against. One
// thread posts to each QP, so requests take their slots in program order and the counts repeat exactly.

#include "gin_rank.cuh"

namespace epsim {
namespace {

constexpr auto kGdaki = NCCL_NET_DEVICE_GIN_GDAKI;

struct KernelArgs {
    EngramFetch fetch;
    GinRank rank;
    ncclGinRequest_t* flush_requests;  // [context][peer]

    // Each block has one thread, which serves the QP with the block's index.
    __device__ int context() const { return blockIdx.x / fetch.num_peers(); }
    __device__ int peer() const { return blockIdx.x % fetch.num_peers(); }

    __device__ ncclGinCtx gin() const {
        ncclGinCtx gin{};
        gin.backend = kGdaki;
        gin.rank = rank.rank / fetch.ranks_per_peer;
        gin.nRanks = fetch.num_peers();
        gin.handle = rank.contexts;
        gin.contextId = context();
        gin.resourceSharingMode = NCCL_GIN_RESOURCE_SHARING_GPU;
        return gin;
    }
};

__global__ void post_gets(const __grid_constant__ KernelArgs args) {
    const EngramFetch& fetch = args.fetch;
    const ncclGinCtx gin = args.gin();
    const int peer = args.peer();
    const size_t entry_bytes = fetch.entry_bytes;
    const auto get = [&](int request, bool ring_doorbell) {
        ncclGinWindow_t window = args.rank.window_handle;
        const size_t from = args.rank.indices[request] % fetch.table_entries * entry_bytes;
        const size_t to = fetch.table_bytes() + request * entry_bytes;
        ncclGinApi_Get<kGdaki>::call(gin, ncclCoopThread{}, peer, window, from, window, to, entry_bytes, false, nullptr,
                                     ring_doorbell ? ncclGinOptFlagsDefault : ncclGinOptFlagsAggregateRequests);
    };

    int count = 0, deferred_request = -1;
    const int gets_per_block = fetch.gets_per_block;
    for (int begin = args.context() * gets_per_block; begin < fetch.num_requests;
         begin += fetch.num_contexts * gets_per_block) {
        for (int request = begin; request < min(begin + gets_per_block, fetch.num_requests); ++request) {
            if (args.rank.indices[request] / fetch.table_entries != peer) continue;
            if (++count == 1 && fetch.ring_last_get) deferred_request = request;
            else get(request, count % fetch.gets_per_doorbell == 0);
        }
    }
    if (deferred_request >= 0) get(deferred_request, true);
    if (count == 0) return;
    ncclGinApi_FlushAsync<kGdaki>::call(gin, peer, args.flush_requests + blockIdx.x, false, nullptr,
                                        ncclGinOptFlagsDefault);
}

// A QP without gets still has its request of zeros, on which NCCL's wait returns at once.
__global__ void wait_for_gets(const __grid_constant__ KernelArgs args) {
    ncclGinApi_Wait<kGdaki>::call(args.gin(), args.flush_requests[blockIdx.x], false, nullptr,
                                  cuda::memory_order_acquire, args.rank.abort_flag);
}

struct FetchKernels {
    KernelArgs args;

    FetchKernels(const EngramFetch& fetch, const GinRank& rank, DeviceMemory& memory)
        : args{fetch, rank, memory.zeros<ncclGinRequest_t>(fetch.num_qps())} {
        load_kernel(post_gets, memory);
        load_kernel(wait_for_gets, memory);
    }

    void launch_fetch(cudaStream_t stream) const { post_gets<<<args.fetch.num_qps(), 1, 0, stream>>>(args); }
    void launch_wait(cudaStream_t stream) const { wait_for_gets<<<args.fetch.num_qps(), 1, 0, stream>>>(args); }
};

}  // namespace
}  // namespace epsim

#include "exports.cuh"

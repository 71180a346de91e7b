// Launches DeepEP 2.5's own Engram kernels, from its headers, as its `csrc/kernels/engram/engram.hpp` does.
//
// DeepEP compiles them for each shape, and so does epsim: the EPSIM_ macros are defined on nvcc's command line. The
// fetch has one layer.

// DeepEP 2.5 compiles in only NCCL's GDAKI backend.
#define NCCL_GIN_GDAKI_ENABLE 1
#define NCCL_GIN_PROXY_ENABLE 0
#define NCCL_GIN_GPI_ENABLE 0
#define NCCL_GIN_EFA_GDA_ENABLE 0

#include <deep_ep/impls/engram/engram_fetch.cuh>
#include <deep_ep/impls/engram/engram_fetch_wait.cuh>

#include "nccl_handles.cuh"

namespace epsim {
namespace {

constexpr int kNumThreads = 1024;
constexpr int kNumScaleWarps = kNumThreads / 32 - EPSIM_POSTING_WARPS_PER_SM;
constexpr int kNumScalePacks = 0;  // FP8's scales are gathered over NVLink, and never cross the NIC.
constexpr int kNumScaleShards = 1;
constexpr int64_t kTimeoutCycles = 200'000'000'000;  // It applies only between two layers.
constexpr size_t kStorageBytesPerRank = size_t(EPSIM_ENTRIES_PER_RANK) * EPSIM_ENTRY_BYTES;
static_assert(kStorageBytesPerRank % 4096 == 0, "Each rank's storage is a window, which starts on a page.");
using Layout = deep_ep::layout::EngramLayout<EPSIM_NUM_PEERS * EPSIM_RANKS_PER_PEER, kNumScaleShards, EPSIM_ENTRY_BYTES,
                                             EPSIM_ENTRIES_PER_TOKEN, EPSIM_ENTRIES_PER_RANK>;

const auto fetch_kernel =
    deep_ep::engram::engram_fetch_impl<EPSIM_NUM_SMS, EPSIM_NUM_QPS, kNumScaleWarps, EPSIM_POSTING_WARPS_PER_SM, Layout,
                                       kNumScalePacks, EPSIM_MAX_TOKENS, EPSIM_NUM_PEERS, EPSIM_RANKS_PER_PEER,
                                       EPSIM_FLUSH_DEPTH, kTimeoutCycles>;
const auto wait_kernel = deep_ep::engram::engram_fetch_wait_impl<EPSIM_NUM_PEERS, kNumThreads>;

struct FetchKernels {
    ncclDevComm comm;
    ncclWindow_t window;
    ncclWindow_t* storage_windows;
    char* fetched;
    deep_ep::layout::EngramWorkspace* workspace;
    int* indices;
    ncclGinRequest_t* flush_requests;
    int num_tokens, num_active_contexts;

    FetchKernels(const EngramFetch& fetch, const GinRank& rank, DeviceMemory& memory)
        : comm(make_communicator(fetch, rank)),
          window(make_window(rank, 0, memory)),
          fetched(rank.window + fetch.table_bytes()),
          workspace(memory.zeros<deep_ep::layout::EngramWorkspace>(1)),
          indices(rank.indices),
          flush_requests(memory.zeros<ncclGinRequest_t>(EPSIM_NUM_QPS * EPSIM_NUM_PEERS)),
          num_tokens(fetch.num_requests / EPSIM_ENTRIES_PER_TOKEN),
          num_active_contexts(fetch.num_contexts) {
        ncclWindow_t windows[EPSIM_RANKS_PER_PEER];
        for (int i = 0; i < EPSIM_RANKS_PER_PEER; ++i) windows[i] = make_window(rank, i * kStorageBytesPerRank, memory);
        storage_windows = memory.upload(windows, EPSIM_RANKS_PER_PEER);
        load_kernel(fetch_kernel, memory);
        load_kernel(wait_kernel, memory);
    }

    void launch_fetch(cudaStream_t stream) const {
        fetch_kernel<<<EPSIM_NUM_SMS, kNumThreads, 0, stream>>>(comm, window, storage_windows, fetched, workspace,
                                                                indices, flush_requests, nullptr, nullptr, 0, 0, 0,
                                                                num_tokens);
    }

    void launch_wait(cudaStream_t stream) const {
        wait_kernel<<<1, kNumThreads, 0, stream>>>(comm, window, flush_requests, num_active_contexts);
    }
};

}  // namespace
}  // namespace epsim

#include "exports.cuh"

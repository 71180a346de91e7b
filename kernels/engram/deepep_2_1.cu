// Launches DeepEP 2.1's own Engram kernels, from its headers, as its `csrc/kernels/elastic/engram.hpp` does.
//
// DeepEP compiles them for each shape, and so does epsim: the EPSIM_ macros are defined on nvcc's command line.

#include <deep_ep/impls/engram_fetch.cuh>
#include <deep_ep/impls/engram_fetch_wait.cuh>
#include <type_traits>

#include "nccl_handles.cuh"

namespace epsim {
namespace {

constexpr int kNumThreads = 1024;
constexpr int kNumScalePacks = 0;  // FP8's scales are gathered from local memory, and never cross the NIC.
constexpr size_t kStorageBytesPerRank = size_t(EPSIM_ENTRIES_PER_RANK) * EPSIM_ENTRY_BYTES;
using Team = std::conditional_t<EPSIM_HYBRID_MODE, ncclTeamTagRail, ncclTeamTagWorld>;

const auto fetch_kernel =
    deep_ep::elastic::engram_fetch_impl<EPSIM_NUM_QPS, EPSIM_ENTRIES_PER_RANK, EPSIM_ENTRY_BYTES, kNumScalePacks,
                                        EPSIM_ENTRIES_PER_TOKEN, EPSIM_NUM_PEERS, EPSIM_RANKS_PER_PEER,
                                        kStorageBytesPerRank, kNumThreads, Team>;
const auto wait_kernel = deep_ep::elastic::engram_fetch_wait_impl<EPSIM_NUM_PEERS, kNumThreads>;

// There is a block for each of DeepEP's contexts. Those that get no requests have no QPs here, and touch none.
struct FetchKernels {
    ncclDevComm comm;
    ncclWindow_t window;
    char *storage, *fetched;
    int* indices;
    ncclGinRequest_t* flush_requests;
    int num_tokens;

    FetchKernels(const EngramFetch& fetch, const GinRank& rank, DeviceMemory& memory)
        : comm(make_communicator(fetch, rank)),
          window(make_window(rank, 0, memory)),
          storage(rank.window),
          fetched(rank.window + fetch.table_bytes()),
          indices(rank.indices),
          flush_requests(memory.zeros<ncclGinRequest_t>(EPSIM_NUM_QPS * EPSIM_NUM_PEERS)),
          num_tokens(fetch.num_requests / EPSIM_ENTRIES_PER_TOKEN) {
        load_kernel(fetch_kernel, memory);
        load_kernel(wait_kernel, memory);
    }

    void launch_fetch(cudaStream_t stream) const {
        fetch_kernel<<<EPSIM_NUM_QPS, kNumThreads, 0, stream>>>(comm, window, storage, fetched, indices, flush_requests,
                                                                nullptr, nullptr, 0, 0, num_tokens);
    }

    void launch_wait(cudaStream_t stream) const {
        wait_kernel<<<EPSIM_NUM_QPS, kNumThreads, 0, stream>>>(comm, window, flush_requests);
    }
};

}  // namespace
}  // namespace epsim

#include "exports.cuh"

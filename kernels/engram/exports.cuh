// The C interface of an Engram fetch, which epsim/backends/gpu/engram/fetch_kernels.py mirrors. A process runs one
// fetch, with all of its ranks.
//
// Include this last, after defining `FetchKernels`. That class holds one rank's arguments, and has the methods
// `launch_fetch` and `launch_wait`.
#pragma once

#include <cstddef>

#include "gin_rank.cuh"

namespace epsim {

// The device addresses that a rank's software NIC needs.
struct RankAddresses {
    void *window, *posted;
    size_t posted_stride_bytes;
};

namespace {

struct FetchState {
    EngramFetch fetch;
    DeviceMemory memory;
    uint32_t* abort_flag;  // In pinned host memory, so that setting it needs no CUDA call.
    std::vector<GinRank> ranks;
    std::vector<FetchKernels> kernels;
} state;

}  // namespace

// Fills one element of `addresses` per rank.
EPSIM_API epsim_engram_create(const EngramFetch* fetch, size_t args_bytes, RankAddresses* addresses) {
    if (args_bytes != sizeof(EngramFetch)) return kSizeMismatch;
    state.fetch = *fetch;
    EPSIM_TRY(cudaStreamCreateWithFlags(&state.memory.stream, cudaStreamNonBlocking));
    EPSIM_TRY(cudaMallocHost(&state.abort_flag, sizeof(uint32_t)));
    *state.abort_flag = 0;
    for (int i = 0; i < fetch->num_ranks; ++i) {
        const GinRank& rank = state.ranks.emplace_back(*fetch, i, state.abort_flag, state.memory);
        state.kernels.emplace_back(*fetch, rank, state.memory);
        char* posted = reinterpret_cast<char*>(rank.qps) + offsetof(doca_gpu_dev_verbs_qp, sq_rsvd_index);
        addresses[i] = {rank.window, posted, sizeof(doca_gpu_dev_verbs_qp)};
    }
    return error_message(state.memory.status);
}

EPSIM_API epsim_engram_connect(int rank, const SendQueues* queues) {
    if (queues->num_qps != state.fetch.num_qps()) return "the NIC's queues differ in number from the rank's QPs";
    state.ranks[rank].connect(state.fetch, *queues, state.memory);
    return error_message(state.memory.status);
}

// No kernel may be running.
EPSIM_API epsim_engram_copy(void* target, const void* source, size_t size_bytes) {
    state.memory.copy(target, source, size_bytes);
    return error_message(state.memory.status);
}

EPSIM_API epsim_engram_launch_fetch(int rank) {
    state.kernels[rank].launch_fetch(state.memory.stream);
    return error_message(cudaGetLastError());
}

EPSIM_API epsim_engram_launch_wait(int rank) {
    state.kernels[rank].launch_wait(state.memory.stream);
    return error_message(cudaGetLastError());
}

EPSIM_API epsim_engram_query(int* is_running) {
    const cudaError_t status = cudaStreamQuery(state.memory.stream);
    *is_running = status == cudaErrorNotReady;
    cudaGetLastError();  // A later launch must not report this status as its own.
    return *is_running ? nullptr : error_message(status);
}

// Ends NCCL's waits for completions, as aborting the communicator does. Its wait for a free slot reads no such flag.
EPSIM_API epsim_engram_abort() {
    *const_cast<volatile uint32_t*>(state.abort_flag) = 1;
    return nullptr;
}

}  // namespace epsim

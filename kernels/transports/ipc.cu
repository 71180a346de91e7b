// The build without NVSHMEM: ranks of one host map each other's buffers by CUDA IPC, and there is no RDMA.

#include <cstring>

#include "../rank_context.cuh"

namespace epsim {

EPSIM_API epsim_require_rdma() {
    return "this build has no NVSHMEM and so no RDMA; it runs normal mode on one node, over CUDA IPC";
}

// These are unreachable, because the host calls `epsim_require_rdma` before it leaves any peer unmapped.
__device__ void remote::warp_put(void*, const void*, size_t, int) { __trap(); }
__device__ void remote::warp_quiet() { __trap(); }
__device__ void remote::signal(Signal*, Signal, int) { __trap(); }
__device__ void remote::acquire(Signal*) { __trap(); }

static_assert(sizeof(cudaIpcMemHandle_t) == 64);

// Allocates a zeroed buffer, and gives the handle by which other processes open it.
EPSIM_API epsim_ipc_allocate(int device, size_t size_bytes, void** buffer, cudaIpcMemHandle_t* handle) {
    EPSIM_TRY(cudaSetDevice(device));
    EPSIM_TRY(cudaMalloc(buffer, size_bytes));
    EPSIM_TRY(cudaMemset(*buffer, 0, size_bytes));
    EPSIM_TRY(cudaDeviceSynchronize());
    return error_message(cudaIpcGetMemHandle(handle, *buffer));
}

EPSIM_API epsim_ipc_open(const char* handle_bytes, void** buffer) {
    cudaIpcMemHandle_t handle;
    std::memcpy(&handle, handle_bytes, sizeof(handle));
    return error_message(cudaIpcOpenMemHandle(buffer, handle, cudaIpcMemLazyEnablePeerAccess));
}

EPSIM_API epsim_ipc_close(void* buffer) { return error_message(cudaIpcCloseMemHandle(buffer)); }

// Call this only after every peer has closed the buffer.
EPSIM_API epsim_ipc_free(void* buffer) { return error_message(cudaFree(buffer)); }

}  // namespace epsim

// Helpers for the C interface, which epsim/backends/gpu/rank/kernel_abi.py mirrors. Each exported function returns null
// on success, or a message that says what failed.
#pragma once

#include <cuda_runtime.h>

#define EPSIM_API extern "C" __attribute__((visibility("default"))) const char*
#define EPSIM_TRY(call) \
    if (const char* error = ::epsim::error_message(call)) return error

namespace epsim {

constexpr const char* kSizeMismatch = "the caller's arguments differ in size from the kernel's";

inline const char* error_message(cudaError_t status) {
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// Launches `kernel`, after checking that the caller's copy of `Args` has the same size as this one.
template <typename Args>
const char* launch(void (*kernel)(Args), const Args* args, size_t args_bytes, int num_blocks, int num_threads,
                   size_t shared_bytes, cudaStream_t stream) {
    if (args_bytes != sizeof(Args)) return kSizeMismatch;
    kernel<<<num_blocks, num_threads, shared_bytes, stream>>>(*args);
    return error_message(cudaGetLastError());
}

}  // namespace epsim

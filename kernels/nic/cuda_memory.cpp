// The software NIC's access to a GPU, through the CUDA runtime and one stream of its own.

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "device_memory.h"

namespace epsim::nic {
namespace {

void check(cudaError_t status, const char* action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // The runtime is shared, so its other users would take this error for their own.
    throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

// A small copy to the device uses one of the process's connections to the GPU, and waits if each of them has work
// queued behind a running kernel. An MPS client has only two by default, which a library's own streams can fill. A 2D
// copy of two rows avoids this, but a signal must not arrive in halves.
void require_spare_connections(int device) {
    constexpr int kMinConnections = 4;  // The default is 8, and 2 under MPS.
    int uses_mps = 0;
#if CUDART_VERSION >= 12030
    check(cudaDeviceGetAttribute(&uses_mps, cudaDevAttrMpsEnabled, device), "tell whether MPS is in use");
#endif
    const char* setting = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    if (setting ? std::atoi(setting) < kMinConnections : uses_mps)
        throw std::runtime_error("a library's streams could block the software NIC, so set CUDA_DEVICE_MAX_CONNECTIONS "
                                 "to at least " + std::to_string(kMinConnections) + " before CUDA starts");
}

class CudaMemory : public DeviceMemory {
public:
    CudaMemory() {
        check(cudaGetDevice(&device_), "find the current device");
        require_spare_connections(device_);
        check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
    }

    // These calls fail only once the context is lost, and then its memory is gone too.
    ~CudaMemory() override {
        for (void* block : blocks_) cudaFree(block);
        for (void* block : pinned_blocks_) cudaFreeHost(block);
        cudaStreamDestroy(stream_);
    }

    char* allocate(size_t size_bytes) override {
        check(cudaMalloc(&blocks_.emplace_back(), size_bytes), "allocate the queues");
        return static_cast<char*>(blocks_.back());
    }

    char* allocate_pinned(size_t size_bytes) override {
        check(cudaMallocHost(&pinned_blocks_.emplace_back(), size_bytes), "allocate pinned memory");
        return static_cast<char*>(pinned_blocks_.back());
    }

    void read_symbol(void* host, const void* shadow, size_t offset, size_t size_bytes) override {
        check(cudaMemcpyFromSymbolAsync(host, shadow, size_bytes, offset, cudaMemcpyDeviceToHost, stream_),
              "read a symbol of the library, which must use the same shared CUDA runtime");
        synchronize();
    }

    void write_symbol(void* shadow, const void* host, size_t offset, size_t size_bytes) override {
        check(cudaMemcpyToSymbolAsync(shadow, host, size_bytes, offset, cudaMemcpyHostToDevice, stream_),
              "write a symbol of the library");
        synchronize();
    }

    void bind_thread() override { check(cudaSetDevice(device_), "select the device"); }

    void to_host(void* host, const void* device, size_t size_bytes) override {
        check(cudaMemcpyAsync(host, device, size_bytes, cudaMemcpyDeviceToHost, stream_), "copy from the GPU");
    }

    void to_device(void* device, const void* host, size_t size_bytes) override {
        check(cudaMemcpyAsync(device, host, size_bytes, cudaMemcpyHostToDevice, stream_), "copy to the GPU");
    }

    void synchronize() override { check(cudaStreamSynchronize(stream_), "finish the NIC's copies"); }

private:
    int device_;
    cudaStream_t stream_;
    std::vector<void*> blocks_, pinned_blocks_;
};

}  // namespace

std::unique_ptr<DeviceMemory> open_device_memory() { return std::make_unique<CudaMemory>(); }

}  // namespace epsim::nic

// All that the software NIC needs from a GPU. cuda_memory.cpp implements it with CUDA, and the tests with host memory.
#pragma once

#include <cstddef>
#include <memory>

namespace epsim::nic {

// Every method throws `std::runtime_error` if it fails. The destructor frees all that was allocated.
class DeviceMemory {
public:
    virtual ~DeviceMemory() = default;

    // These may wait for kernels, so the NIC's thread must not call them.
    virtual char* allocate(size_t size_bytes) = 0;
    virtual char* allocate_pinned(size_t size_bytes) = 0;
    // `shadow` is the host's stand-in for a device variable. Both have finished when they return.
    virtual void read_symbol(void* host, const void* shadow, size_t offset, size_t size_bytes) = 0;
    virtual void write_symbol(void* shadow, const void* host, size_t offset, size_t size_bytes) = 0;

    // Each further thread calls this before its first copy.
    virtual void bind_thread() = 0;

    // Copies take effect in order, and have finished when `synchronize` returns. With pinned host memory they need no
    // SM. A copy from device to device would, which is why there is none.
    virtual void to_host(void* host, const void* device, size_t size_bytes) = 0;
    virtual void to_device(void* device, const void* host, size_t size_bytes) = 0;
    virtual void synchronize() = 0;

    // Returns a new device array that holds a copy of `values`.
    template <typename Vector>
    auto* upload(const Vector& values) {
        using Value = typename Vector::value_type;
        char* device = allocate(values.size() * sizeof(Value));
        to_device(device, values.data(), values.size() * sizeof(Value));
        synchronize();
        return reinterpret_cast<Value*>(device);
    }
};

// Opens the calling thread's current device.
std::unique_ptr<DeviceMemory> open_device_memory();

}  // namespace epsim::nic

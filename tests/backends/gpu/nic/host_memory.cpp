// Stands in for the GPU with host memory. As on a stream, a copy happens only later: here, at the synchronization.

#include <atomic>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "nic/device_memory.h"

namespace {

std::atomic<bool> has_trapped;
std::mutex mutex;
std::vector<void*> written;

struct HostMemory : epsim::nic::DeviceMemory {
    struct Copy {
        void* dst;
        const void* src;
        size_t size_bytes;
        bool is_to_device;
    };
    std::vector<Copy> queued;
    std::vector<std::vector<char>> blocks;

    char* allocate(size_t size_bytes) override { return blocks.emplace_back(size_bytes, 0x5a).data(); }
    char* allocate_pinned(size_t size_bytes) override { return allocate(size_bytes); }
    void bind_thread() override {}
    void to_host(void* dst, const void* src, size_t size) override { queued.push_back({dst, src, size, false}); }
    void to_device(void* dst, const void* src, size_t size) override { queued.push_back({dst, src, size, true}); }

    void read_symbol(void* host, const void* shadow, size_t offset, size_t size_bytes) override {
        to_host(host, static_cast<const char*>(shadow) + offset, size_bytes);
        synchronize();
    }

    void write_symbol(void* shadow, const void* host, size_t offset, size_t size_bytes) override {
        to_device(static_cast<char*>(shadow) + offset, host, size_bytes);
        synchronize();
    }

    void synchronize() override {
        if (has_trapped) throw std::runtime_error("a kernel trapped");
        const std::lock_guard lock(mutex);
        for (const Copy& copy : queued) {
            std::memcpy(copy.dst, copy.src, copy.size_bytes);
            if (copy.is_to_device) written.push_back(copy.dst);
        }
        queued.clear();
    }
};

}  // namespace

std::unique_ptr<epsim::nic::DeviceMemory> epsim::nic::open_device_memory() { return std::make_unique<HostMemory>(); }

extern "C" void set_trapped(int value) { has_trapped = value; }

// Returns how many writes to the device came before the last one to `address`.
extern "C" long last_write_to(void* address) {
    const std::lock_guard lock(mutex);
    long position = written.size() - 1;
    while (position >= 0 && written[position] != address) --position;
    return position;
}

// Moves device memory through a pinned host buffer, many pieces at a time: first all reads, then all writes in order.
// The result is that of doing the operations one by one, because a read of what the batch will write ends the batch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#include "device_memory.h"

namespace epsim::nic {

class CopyBatch {
public:
    // Only `copy` may be given more than `capacity_bytes` at once.
    CopyBatch(DeviceMemory& memory, size_t capacity_bytes)
        : memory_(memory), staging_(memory.allocate_pinned(capacity_bytes)), capacity_bytes_(capacity_bytes) {}

    // Calls `use` with the bytes at `src`, no later than the next `flush`. `use` must not call this batch.
    void read(const void* src, size_t size_bytes, std::function<void(const char*)> use) {
        const char* staged = stage(src, size_bytes);
        after_reads_.push_back([staged, use = std::move(use)] { use(staged); });
    }

    void write(void* dst, const void* host, size_t size_bytes) {
        char* staged = reserve(size_bytes);
        std::memcpy(staged, host, size_bytes);
        writes_.push_back({static_cast<char*>(dst), staged, size_bytes});
    }

    void copy(char* dst, const char* src, size_t size_bytes) {
        for (size_t done = 0; done < size_bytes; done += capacity_bytes_) {
            const size_t piece_bytes = std::min(capacity_bytes_, size_bytes - done);
            const char* staged = stage(src + done, piece_bytes);
            writes_.push_back({dst + done, staged, piece_bytes});
        }
    }

    // Adds to a word of 4 or 8 bytes, and stores its earlier value at `fetched`. This is a read and then a write, so it
    // is atomic only if nothing else writes the word meanwhile: no second NIC, and no kernel.
    void fetch_add(char* word, char* fetched, size_t size_bytes, uint64_t addend) {
        if (used_bytes_ + 2 * kAlignment > capacity_bytes_) flush();  // Both values must be in one batch.
        const char* before = stage(word, size_bytes);
        char* after = reserve(size_bytes);
        after_reads_.push_back([=] {
            uint64_t value = 0;
            std::memcpy(&value, before, size_bytes);
            value += addend;
            std::memcpy(after, &value, size_bytes);
        });
        writes_.push_back({word, after, size_bytes});
        writes_.push_back({fetched, before, size_bytes});
    }

    void flush() {
        if (used_bytes_ == 0) return;
        memory_.synchronize();
        for (const auto& step : after_reads_) step();
        for (const Write& write : writes_) memory_.to_device(write.dst, write.staged, write.size_bytes);
        if (!writes_.empty()) memory_.synchronize();
        after_reads_.clear();
        writes_.clear();
        used_bytes_ = 0;
    }

private:
    static constexpr size_t kAlignment = 64;

    struct Write {
        char* dst;
        const char* staged;
        size_t size_bytes;
    };

    char* reserve(size_t size_bytes) {
        if (used_bytes_ + size_bytes > capacity_bytes_) flush();
        char* staged = staging_ + used_bytes_;
        used_bytes_ += (size_bytes + kAlignment - 1) / kAlignment * kAlignment;
        return staged;
    }

    char* stage(const void* src, size_t size_bytes) {
        const char* begin = static_cast<const char*>(src);
        const auto overlaps = [&](const Write& write) {
            return write.dst < begin + size_bytes && begin < write.dst + write.size_bytes;
        };
        if (std::any_of(writes_.begin(), writes_.end(), overlaps)) flush();
        char* staged = reserve(size_bytes);
        memory_.to_host(staged, src, size_bytes);
        return staged;
    }

    DeviceMemory& memory_;
    char* const staging_;
    const size_t capacity_bytes_;
    size_t used_bytes_ = 0;
    std::vector<std::function<void()>> after_reads_;
    std::vector<Write> writes_;
};

}  // namespace epsim::nic

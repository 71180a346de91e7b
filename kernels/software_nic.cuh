// Posts requests to the software NIC, which is a host thread (see nic/). Keys and addresses are as in NCCL's GIN: a key
// is a rank, and an address is an offset into that rank's buffer.
//
// Thousands of warps may post to one QP at once, so no poster waits for another. The only wait is for the NIC to make
// room. A doorbell is the count of entries up to the first that is not yet written.
#pragma once

#include "nic/queues.h"
#include "watchdog.cuh"

namespace epsim {

struct NicAddress {
    uint32_t key;
    uint64_t offset;
};

struct NicRequest {
    mlx5::Opcode opcode;  // A write or a fetch-add.
    NicAddress local, remote;
    uint32_t size_bytes;
    Signal addend;
};

class QpPoster {
public:
    __device__ QpPoster(const SendQueues& queues, int qp_idx) : queues_(queues), qp_idx_(qp_idx) {}

    // One thread calls this. Requests take effect in the order in which their calls began.
    __device__ void post(const NicRequest& request, const Watchdog& watchdog) const {
        const Signal index = atomicAdd(as_atomic(queues_.doorbells[qp_idx_].posted), 1);
        const Stall on_timeout{WaitKind::kSendQueue, qp_idx_, static_cast<int>(request.remote.key)};
        if (!watchdog.wait_for_count(&queues_.completions[qp_idx_].last_index, index - queues_.depth, on_timeout))
            return;
        write_entry(request, index);
        ring_doorbell(index);
    }

private:
    __device__ static unsigned long long* as_atomic(uint64_t& word) {
        return reinterpret_cast<unsigned long long*>(&word);
    }
    __device__ static uint32_t swap_bytes(uint32_t word) { return __byte_perm(word, 0, 0x0123); }

    __device__ uint32_t* entry(Signal index) const {
        return queues_.entries[static_cast<Signal>(qp_idx_) * queues_.depth + (index & (queues_.depth - 1))].words;
    }

    __device__ bool is_written(Signal index) const {
        return (swap_bytes(*static_cast<volatile uint32_t*>(entry(index))) >> 8 & 0xffff) == (index & 0xffff);
    }

    // The word with the index comes last, so that it marks the entry as written.
    __device__ void write_entry(const NicRequest& request, Signal index) const {
        constexpr uint32_t kWantsCompletion = 0x08;
        uint32_t* words = entry(index);
        const auto store = [&](int segment, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
            reinterpret_cast<uint4*>(words)[segment] = {swap_bytes(x), swap_bytes(y), swap_bytes(z), swap_bytes(w)};
        };
        const bool is_atomic = request.opcode == mlx5::Opcode::kFetchAdd;
        words[1] = swap_bytes(qp_idx_ << 8 | (3 + is_atomic));
        words[2] = swap_bytes(kWantsCompletion);
        store(1, request.remote.offset >> 32, request.remote.offset, request.remote.key, 0);
        if (is_atomic) store(2, request.addend >> 32, request.addend, 0, 0);
        store(2 + is_atomic, request.size_bytes, request.local.key, request.local.offset >> 32, request.local.offset);
        fence_system();
        *static_cast<volatile uint32_t*>(words) =
            swap_bytes((index & 0xffff) << 8 | static_cast<uint8_t>(request.opcode));
    }

    // Moves the doorbell past this entry if it stands there, and then past the entries that later posters have written.
    // If it stands earlier, whoever moves it here will find this entry. Each side stores, fences and then reads what
    // the other stores, and the fence is sequentially consistent, so they cannot both miss each other.
    __device__ void ring_doorbell(Signal index) const {
        unsigned long long* doorbell = as_atomic(queues_.doorbells[qp_idx_].doorbell);
        for (Signal begin = index, end = index + 1; begin < end;) {
            __threadfence_system();
            if (atomicCAS(doorbell, begin, end) != begin) return;
            __threadfence_system();
            for (begin = end; end - begin < kMaxEntriesPerDoorbell && is_written(end);) ++end;
        }
    }

    static constexpr int kMaxEntriesPerDoorbell = 64;  // The NIC can start on these while the rest are checked.

    const SendQueues& queues_;
    const int qp_idx_;
};

}  // namespace epsim

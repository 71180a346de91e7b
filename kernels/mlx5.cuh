// A queue pair in the format of an mlx5 NIC: work queue entries (WQEs), a doorbell, and completions (CQEs).
// Fields are big-endian. Keys and addresses are as in NCCL's GIN: an address is an offset into the key's region.
#pragma once

#include "watchdog.cuh"

namespace epsim::mlx5 {

constexpr int kDepth = 1024;

enum class Opcode : uint8_t { kWrite = 0x08, kRead = 0x10, kFetchAdd = 0x12, kDump = 0x23 };

__device__ inline uint32_t swap_bytes(uint32_t word) { return __byte_perm(word, 0, 0x0123); }

struct Address {
    uint32_t key;
    uint64_t offset;
};

struct Request {
    Opcode opcode;
    Address local, remote;
    uint32_t size_bytes;
    Signal addend;
};

// A WQE has up to four 16-byte segments: control, remote address, atomic operands and local address. It leaves out
// those that its opcode does not need.
struct Wqe {
    uint4 segments[4];

    __device__ void write(const Request& request, Signal index, uint32_t qp_idx) {
        constexpr uint32_t kWantsCompletion = 0x08;
        const bool is_atomic = request.opcode == Opcode::kFetchAdd;
        const auto [opcode, local, remote, size_bytes, addend] = request;
        store(0, control(index) | static_cast<uint8_t>(opcode), qp_idx << 8 | (3 + is_atomic), kWantsCompletion, 0);
        store(1, remote.offset >> 32, remote.offset, remote.key, 0);
        if (is_atomic) store(2, addend >> 32, addend, 0, 0);
        store(2 + is_atomic, size_bytes, local.key, local.offset >> 32, local.offset);
    }

    __device__ Request read() const {
        const uint4 first = load(0), second = load(1), third = load(2), fourth = load(3);
        const auto opcode = static_cast<Opcode>(first.x & 0xff);
        const uint4 data = opcode == Opcode::kDump ? second : opcode == Opcode::kFetchAdd ? fourth : third;
        return {opcode,
                {data.y, join(data.z, data.w)},
                {second.z, join(second.x, second.y)},
                data.x,
                static_cast<Signal>(join(third.x, third.y))};
    }

    // Returns the first word of a WQE or a doorbell. The NIC sees only 16 bits of an index.
    __device__ static uint32_t control(Signal index) { return (index & 0xffff) << 8; }

private:
    __device__ static uint64_t join(uint64_t high, uint64_t low) { return high << 32 | low; }

    __device__ void store(int i, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
        segments[i] = {swap_bytes(x), swap_bytes(y), swap_bytes(z), swap_bytes(w)};
    }

    __device__ uint4 load(int i) const {
        const uint4 raw = __ldcg(segments + i);
        return {swap_bytes(raw.x), swap_bytes(raw.y), swap_bytes(raw.z), swap_bytes(raw.w)};
    }
};

struct Cqe {
    uint32_t unused[15];
    uint32_t counter_and_owner;

    // The owner bit flips each time the queue wraps around, so a CQE that was never written has all bits set.
    __device__ void complete(Signal index) {
        const uint32_t word = (index & 0xffff) << 16 | (index / kDepth & 1);
        *const_cast<volatile uint32_t*>(&counter_and_owner) = swap_bytes(word);
    }
};

// The counters only grow, and completed <= rung <= ready <= reserved.
struct alignas(128) QueuePair {
    Signal reserved, ready;  // Only epsim's kernels use these. NCCL keeps its own.
    Signal doorbell;
    Signal rung, completed;  // The NIC writes these.
    uint32_t doorbell_record;
    alignas(128) Wqe entries[kDepth];
    Cqe completions[kDepth];

    __device__ static Signal doorbell_for(Signal num_posted) { return swap_bytes(Wqe::control(num_posted)); }

    // Returns how many requests the doorbell covers, by extending its 16-bit index.
    __device__ static Signal num_rung(Signal doorbell, Signal num_completed) {
        return num_completed + (((swap_bytes(doorbell) >> 8) - num_completed) & 0xffff);
    }
};
static_assert(sizeof(QueuePair) == 128 + 128 * kDepth);

}  // namespace epsim::mlx5

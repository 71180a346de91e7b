// Waits that end. A kernel that is killed while it spins can take other MPS clients down with it, so
// each wait has a deadline, records what it waited for, and lets its kernel return.
#pragma once

#include <cstdint>

namespace epsim {

using Signal = int64_t;

enum class Phase : int { kNone, kBarrier, kDispatch, kCombine };

// The first wait that gave up. It is never cleared, so kernels queued behind it return at once.
struct Stall {
    Phase phase;
    int expert;  // -1 where the wait is for a whole rank.
    int src_rank;
    int seen;
};

__device__ inline uint64_t now_ns() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

__device__ inline Signal load_acquire(const Signal* signal) {
    Signal value;
    asm volatile("ld.acquire.sys.global.s64 %0, [%1];" : "=l"(value) : "l"(signal) : "memory");
    return value;
}

struct Watchdog {
    Stall* stall;
    const volatile int* cancelled;  // In pinned host memory.
    uint64_t deadline_ns;

    // A healthy wait is over before this, and never pays for a read across PCIe.
    static constexpr uint64_t kPatienceNs = 2'000'000;

    __device__ bool has_fired() const { return *reinterpret_cast<volatile int*>(&stall->phase) != 0; }

    // The whole block calls it, and gets one answer.
    __device__ bool block_sees_stall() const { return __syncthreads_or(threadIdx.x == 0 && has_fired()); }

    // Polls until `arrived(seen)`. Otherwise records `what` and returns false.
    template <typename Arrived>
    __device__ bool wait(const Signal* signal, Signal& seen, Stall what, Arrived arrived) const {
        const uint64_t start_ns = now_ns();
        while (!arrived(seen = load_acquire(signal))) {
            const uint64_t waited_ns = now_ns() - start_ns;
            if (waited_ns > deadline_ns || (waited_ns > kPatienceNs && (has_fired() || *cancelled))) {
                what.seen = static_cast<int>(seen);
                record(what);
                return false;
            }
            __nanosleep(waited_ns > kPatienceNs ? 100'000 : 64);
        }
        return true;
    }

    __device__ void record(const Stall& what) const {
        if (atomicCAS(reinterpret_cast<int*>(&stall->phase), 0, static_cast<int>(what.phase)) == 0)
            *stall = what;
    }
};

}  // namespace epsim

// Waits that end. A kernel that is killed while it spins can take other MPS clients down with it, so
// each wait has a deadline, records what it waited for, and lets its kernel return.
#pragma once

#include <cstdint>

namespace epsim {

using Signal = int64_t;

enum class Phase : int {
    kNone,
    kBarrier,
    kDispatch,
    kCombine,
    kLayout,
    kNormalDispatch,
    kNormalCombine,
    kCredit,
    kSendQueue,
    kNic,  // No wait: the software NIC met an entry that it cannot execute.
    kFetch,
};

// The first wait that gave up. It is never cleared, so kernels queued behind it return at once.
struct Stall {
    Phase phase;
    int index;  // The expert, channel or QP; -1 where the wait is for a whole rank.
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

__device__ inline void store_release(Signal* signal, Signal value) {
    asm volatile("st.release.gpu.global.s64 [%0], %1;" ::"l"(signal), "l"(value) : "memory");
}

__device__ inline void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
__device__ inline void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// For a whole block, after its last store. One thread gets the number of blocks that have left, and the others 0.
__device__ inline Signal block_leaves(Signal* num_blocks_left) {
    __syncthreads();
    if (threadIdx.x != 0) return 0;
    fence_gpu();
    return atomicAdd(reinterpret_cast<unsigned long long*>(num_blocks_left), 1) + 1;
}

struct Watchdog {
    Stall* stall;
    const volatile int* cancelled;  // In pinned host memory.
    uint64_t deadline_ns;

    // Between looks at whether to give up. A healthy wait is over sooner, and never pays for a read across PCIe.
    static constexpr uint64_t kPatienceNs = 2'000'000;

    __device__ bool has_fired() const { return *reinterpret_cast<volatile int*>(&stall->phase) != 0; }

    // The whole block calls it, and gets one answer.
    __device__ bool block_sees_stall() const { return __syncthreads_or(threadIdx.x == 0 && has_fired()); }

    // Polls until `arrived(seen)`. Otherwise records `what` and returns false.
    template <typename Arrived>
    __device__ bool wait(const Signal* signal, Signal& seen, Stall what, Arrived arrived) const {
        const uint64_t start_ns = now_ns();
        for (unsigned num_looks = 1; !arrived(seen = load_acquire(signal)); __nanosleep(64)) {
            const uint64_t waited_ns = now_ns() - start_ns;
            if (waited_ns < num_looks * kPatienceNs) continue;
            ++num_looks;
            if (waited_ns > deadline_ns || has_fired() || *cancelled) {
                what.seen = static_cast<int>(seen);
                record(what);
                return false;
            }
        }
        return true;
    }

    // For a signal that only grows.
    __device__ bool wait_for_count(const Signal* signal, Signal at_least, Stall what) const {
        Signal seen;
        return wait(signal, seen, what, [&](Signal count) { return count >= at_least; });
    }

    __device__ void record(const Stall& what) const {
        if (atomicCAS(reinterpret_cast<int*>(&stall->phase), 0, static_cast<int>(what.phase)) == 0)
            *stall = what;
    }
};

}  // namespace epsim

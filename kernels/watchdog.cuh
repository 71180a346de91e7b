// Waits with a deadline. A kernel that is killed while it spins can take other MPS clients down with it, so each wait
// has a deadline, records what it waited for, and lets its kernel return.
#pragma once

#include <cstdint>

namespace epsim {

using Signal = int64_t;

// What a wait was for. `WaitKind` in epsim/backends/gpu/rank_messages.py lists these in the same order, after kNone.
enum class WaitKind : int {
    kNone,
    kBarrier,
    kDispatch,
    kCombine,
    kLayout,
    kNormalDispatch,
    kNormalCombine,
    kCredit,
    kSendQueue,
};

// The first wait that timed out. It is never cleared, so kernels that are queued behind it return at once.
struct Stall {
    WaitKind wait_kind;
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

__device__ inline void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Counts this block as done, and returns true in the last of `num_blocks`, which also resets the count. All threads of
// a block must call this, after their last store. Fences are cumulative, so a thread of the last block that then calls
// `fence_system` orders the stores of all blocks before its own.
__device__ inline bool is_last_block(int* num_blocks_done, int num_blocks) {
    __syncthreads();
    int num_before = -1;
    if (threadIdx.x == 0) {
        asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
                     : "=r"(num_before)
                     : "l"(num_blocks_done)
                     : "memory");
        if (num_before == num_blocks - 1) *num_blocks_done = 0;
    }
    return __syncthreads_or(num_before == num_blocks - 1);
}

struct Watchdog {
    Stall* stall;
    const volatile int* cancelled;  // Points to pinned host memory.
    uint64_t deadline_ns;

    // The time between two checks of whether to give up.
    static constexpr uint64_t kCheckIntervalNs = 2'000'000;
    // `cancelled` lies across PCIe. If thousands of waiting warps read it at every check, they saturate that link and
    // hold up the software NIC that they are waiting for.
    static constexpr unsigned kChecksPerCancelRead = 256;

    __device__ bool has_fired() const { return *reinterpret_cast<volatile int*>(&stall->wait_kind) != 0; }

    // All threads of a block must call this, and all get the same answer.
    __device__ bool block_sees_stall() const { return __syncthreads_or(threadIdx.x == 0 && has_fired()); }

    // Polls until `arrived(seen)` holds. If it gives up first, it records `on_timeout` and returns false.
    template <typename Arrived>
    __device__ bool wait(const Signal* signal, Signal& seen, Stall on_timeout, Arrived arrived) const {
        const uint64_t start_ns = now_ns();
        for (unsigned num_checks = 1; !arrived(seen = load_acquire(signal)); __nanosleep(num_checks > 1 ? 2048 : 64)) {
            const uint64_t waited_ns = now_ns() - start_ns;
            if (waited_ns < num_checks * kCheckIntervalNs) continue;
            ++num_checks;
            if (waited_ns > deadline_ns || has_fired() || (num_checks % kChecksPerCancelRead == 0 && *cancelled)) {
                on_timeout.seen = static_cast<int>(seen);
                record(on_timeout);
                return false;
            }
        }
        return true;
    }

    // Waits until a signal that only grows has reached `at_least`.
    __device__ bool wait_for_count(const Signal* signal, Signal at_least, Stall on_timeout) const {
        Signal seen;
        return wait(signal, seen, on_timeout, [&](Signal count) { return count >= at_least; });
    }

    // Keeps only the first report.
    __device__ void record(const Stall& report) const {
        if (atomicCAS(reinterpret_cast<int*>(&stall->wait_kind), 0, static_cast<int>(report.wait_kind)) == 0)
            *stall = report;
    }
};

}  // namespace epsim

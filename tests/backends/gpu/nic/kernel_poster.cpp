// Runs the kernels' posting code on host threads. The test supplies an empty watchdog.cuh, whose part is played here.

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#define __device__

struct uint4 {
    uint32_t x, y, z, w;
};

namespace epsim {

using Signal = int64_t;
enum class WaitKind { kSendQueue };

struct Stall {
    WaitKind wait_kind;
    int index, src_rank;
};

struct Watchdog {
    std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);

    bool wait_for_count(const Signal* signal, Signal at_least, Stall) const {
        for (; __atomic_load_n(signal, __ATOMIC_ACQUIRE) < at_least; std::this_thread::yield())
            if (std::chrono::steady_clock::now() > deadline) return false;
        return true;
    }
};

// Giving up the core here makes posters finish their entries out of order.
void fence_system() { std::this_thread::yield(); }
void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
uint32_t __byte_perm(uint32_t word, int, int) { return __builtin_bswap32(word); }
Signal atomicAdd(unsigned long long* word, int addend) { return __sync_fetch_and_add(word, addend); }
Signal atomicCAS(unsigned long long* word, Signal from, Signal to) {
    return __sync_val_compare_and_swap(word, from, to);
}

}  // namespace epsim

#include "software_nic.cuh"

// Each thread puts its share of rank 0's words to the same place on rank 1, and then adds 1 to the word after them all.
extern "C" void post_from_threads(const epsim::SendQueues* queues, int num_threads, int num_words) {
    using namespace epsim;
    const Watchdog watchdog;
    const QpPoster poster(*queues, 2);  // The first of the two QPs to rank 1.
    const uint64_t end = 8 * num_words;
    std::vector<std::thread> threads;
    for (int first = 0; first < num_threads; ++first)
        threads.emplace_back([&, first] {
            for (uint64_t offset = 8 * first; offset < end; offset += 8 * num_threads)
                poster.post({mlx5::Opcode::kWrite, {0, offset}, {1, offset}, 8, 0}, watchdog);
            poster.post({mlx5::Opcode::kFetchAdd, {0, end}, {1, end}, 8, 1}, watchdog);
        });
    for (std::thread& thread : threads) thread.join();
}

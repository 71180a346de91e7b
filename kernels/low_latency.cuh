// The code that low-latency dispatch and combine share. A call sends all its messages, signals every expert, and waits
// for every signal.
//
// Calls alternate between two sets of buffers. A call zeroes the other set's signals before it sends its own, and no
// peer can begin the next call without those, so no rank writes into a set that is not yet cleared. An expert's
// messages and its signal share a QP, numbered by its local index, which keeps them in order.
#pragma once

#include "rank_context.cuh"

namespace epsim {

struct LowLatencyCall {
    RankContext ctx;
    Signal* signals;         // [num_experts]. This and the next three point into the symmetric buffer.
    Signal* next_signals;    // The signals of the other buffer set.
    char* send_slots;        // Staging for peers that are not mapped.
    char* recv_slots;        // [num_experts][max_tokens]
    int* num_blocks_sent;    // Zero between calls.
    Timestamps* timestamps;  // May be null.
    const int* topk_idx;     // [num_tokens][num_topk]; -1 means no expert.
    int num_tokens;
    int max_tokens;
    int hidden;
    int num_experts;
    int num_topk;
    int slot_bytes;

    __device__ int num_local_experts() const { return num_experts / ctx.num_ranks; }

    __device__ Vec* slot(char* slots, int group, int idx) const {
        return reinterpret_cast<Vec*>(slots + (static_cast<size_t>(group) * max_tokens + idx) * slot_bytes);
    }

    // Returns the shared memory that the offsets of all (local expert, source rank) pairs need.
    size_t offsets_bytes() const { return (num_experts + 1) * sizeof(int); }

    // Starts the call. Returns false if an earlier call stalled, because its outputs may be this call's inputs.
    __device__ bool begin() const {
        record_start_time(timestamps);
        if (blockIdx.x == 0)
            for (int i = threadIdx.x; i < num_experts; i += kNumThreads) next_signals[i] = 0;
        return !ctx.watchdog.block_sees_stall();
    }

    // Returns true in the threads that send the signals, which are the first `num_experts` of the block that finishes
    // sending last. Their signals are ordered after every block's sends.
    template <bool kHasRemote>
    __device__ bool finish_sending() const {
        if (!is_last_block(num_blocks_sent, ctx.num_sms)) return false;
        if constexpr (kHasRemote) {
            if (warp_idx() == 0) ctx.warp_order_puts();
            __syncthreads();
        }
        if (threadIdx.x >= num_experts) return false;
        fence_system();
        return true;
    }
};

__device__ inline bool is_set(Signal signal) { return signal != 0; }

// Locates a message in the packed output, which is [local expert][num_ranks * max_tokens] with each expert's rows
// grouped by source rank.
struct PackedMessage {
    int local_expert;
    int src_rank;
    int slot_idx;
    size_t row;

    // `offsets` counts the messages before each (local expert, source rank) pair.
    __device__ PackedMessage(const LowLatencyCall& call, const int* offsets, int message_idx) {
        const int num_ranks = call.ctx.num_ranks;
        const int pair = find_range(offsets, call.num_experts, message_idx);
        local_expert = pair / num_ranks;
        src_rank = pair % num_ranks;
        slot_idx = message_idx - offsets[pair];
        const int first_pair = pair - src_rank;
        row = static_cast<size_t>(first_pair) * call.max_tokens + (message_idx - offsets[first_pair]);
    }
};

}  // namespace epsim

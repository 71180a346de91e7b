// Low-latency combine: each expert's results go back to the slot [expert][token] of the token's own rank,
// which sums them by weight in FP32 and stores BF16.

#include "bf16_fp8.cuh"
#include "low_latency.cuh"

namespace epsim {

struct CombineArgs {
    LowLatencyCall call;
    const Vec* x;             // [packed row][hidden], BF16
    const int* recv_src_idx;  // Dispatch wrote this and the next.
    const int* recv_offsets;
    const float* topk_weights;  // [num_tokens][num_topk]
    Vec* combined_x;            // [num_tokens][hidden], BF16
};

namespace {

template <bool kHasRemote>
__device__ void send_results(const CombineArgs& args, const int* offsets) {
    const LowLatencyCall& call = args.call;
    const int num_vecs = call.hidden / kBf16PerVec;
    // Small pieces balance the load better, but a NIC needs each message in one put.
    const int piece_vecs = kHasRemote ? num_vecs : kPieceVecs;
    const int num_pieces = ceil_div(num_vecs, piece_vecs);
    const int num_items = offsets[call.num_experts] * num_pieces;

    for (int item = call.ctx.grid_warp_idx(); item < num_items; item += call.ctx.num_grid_warps()) {
        const int message_idx = item / num_pieces;
        const PackedMessage message(call, offsets, message_idx);
        const int expert = call.ctx.rank * call.num_local_experts() + message.local_expert;
        Vec* slot = call.slot(call.recv_slots, expert, __ldg(args.recv_src_idx + message.row));
        Vec* mapped = call.ctx.mapped(slot, message.src_rank);
        Vec* dst = kHasRemote && !mapped ? call.slot(call.send_slots, 0, message_idx) : mapped;

        const int begin = item % num_pieces * piece_vecs;
        warp_copy(args.x + message.row * num_vecs, begin, min(begin + piece_vecs, num_vecs),
                  [&](int i, Vec value) { dst[i] = value; });

        if constexpr (kHasRemote) {
            if (mapped) continue;
            fence_system();  // The NIC reads the staged copy.
            __syncwarp();
            call.ctx.warp_put(slot, dst, num_vecs * kVecBytes, message.src_rank, message.local_expert);
        }
    }
}

// Every local expert sets a flag on every rank, even on one that sent it nothing.
template <bool kHasRemote>
__device__ void send_flags(const LowLatencyCall& call) {
    const int num_local_experts = call.num_local_experts();
    Signal* flags = call.signals + call.ctx.rank * num_local_experts;
    for (int i = threadIdx.x; i < call.num_experts; i += kNumThreads)
        call.ctx.signal<kHasRemote>(flags + i % num_local_experts, 1, i / num_local_experts, i % num_local_experts);
}

// Each block reads all flags for itself, which saves a grid barrier.
template <bool kHasRemote>
__device__ bool receive_flags(const LowLatencyCall& call) {
    bool arrived = true;
    for (int expert = threadIdx.x; arrived && expert < call.num_experts; expert += kNumThreads) {
        const Stall on_timeout{WaitKind::kCombine, expert, expert / call.num_local_experts()};
        Signal seen;
        arrived = call.ctx.watchdog.wait(call.signals + expert, seen, on_timeout, is_set);
    }
    return call.ctx.finish_waiting<kHasRemote>(arrived);
}

// Returns vector `i` of a token's weighted sum.
__device__ Vec sum_results(const CombineArgs& args, int token, int i) {
    const LowLatencyCall& call = args.call;
    const auto result = [&](int k) -> const Vec* {
        const int expert = __ldg(call.topk_idx + token * call.num_topk + k);
        return expert < 0 ? nullptr : call.slot(call.recv_slots, expert, token) + i;
    };
    const auto weight = [&](int k) { return __ldg(args.topk_weights + token * call.num_topk + k); };
    return weighted_sum(call.num_topk, result, weight);
}

__device__ void reduce_results(const CombineArgs& args) {
    const int num_vecs = args.call.hidden / kBf16PerVec;
    const int num_strips = ceil_div(num_vecs, kWarpSize);
    const RankContext& ctx = args.call.ctx;
    for (int item = ctx.grid_warp_idx(); item < args.call.num_tokens * num_strips; item += ctx.num_grid_warps()) {
        const int token = item / num_strips;
        if (const int i = item % num_strips * kWarpSize + lane_idx(); i < num_vecs)
            args.combined_x[static_cast<size_t>(token) * num_vecs + i] = sum_results(args, token, i);
    }
}

template <bool kHasRemote>
__global__ void __launch_bounds__(kNumThreads, 1) combine(const __grid_constant__ CombineArgs args) {
    extern __shared__ int offsets[];
    const LowLatencyCall& call = args.call;
    for (int i = threadIdx.x; i <= call.num_experts; i += kNumThreads) offsets[i] = args.recv_offsets[i];
    if (!call.begin()) return;  // Its barrier also publishes the offsets.

    send_results<kHasRemote>(args, offsets);
    if (call.finish_sending<kHasRemote>()) send_flags<kHasRemote>(call);

    if (!receive_flags<kHasRemote>(call)) return;
    reduce_results(args);
    record_end_time(call.timestamps);
}

}  // namespace

EPSIM_API epsim_low_latency_combine(const CombineArgs* args, size_t args_bytes, cudaStream_t stream) {
    const RankContext& ctx = args->call.ctx;
    return ctx.launch(ctx.has_remote_peers ? combine<true> : combine<false>, args, args_bytes,
                      args->call.offsets_bytes(), stream);
}

}  // namespace epsim

// Low-latency dispatch: one message per (token, chosen expert), written straight into the slot
// [local expert][source rank][n] of the expert's rank, then packed there by expert.
//
// A message is the token's data, its scales if it is FP8, and its index on the source rank.

#include "bf16_fp8.cuh"
#include "low_latency.cuh"

namespace epsim {

struct DispatchArgs {
    LowLatencyCall call;
    const Vec* x;        // [num_tokens][hidden], BF16
    int* num_sent;       // [num_experts]; zero between calls.
    Vec* recv_x;         // [packed row][hidden]
    float* recv_scales;  // [packed row][hidden / 128]; null selects BF16.
    int* recv_src_idx;   // [packed row]
    int* recv_offsets;   // [num_experts + 1]: messages before each (local expert, source rank) pair.
};

namespace {

template <bool kUseFp8>
struct MessageLayout {
    int num_data_vecs, num_scales, num_vecs;

    __device__ explicit MessageLayout(int hidden)
        : num_data_vecs(hidden / (kUseFp8 ? kFp8PerVec : kBf16PerVec)),
          num_scales(kUseFp8 ? hidden / kChannelsPerScale : 0),
          num_vecs(num_data_vecs + ceil_div((num_scales + 1) * sizeof(int), kVecBytes)) {}

    __device__ float* scales(Vec* message) const { return reinterpret_cast<float*>(message + num_data_vecs); }
    __device__ int* src_idx(Vec* message) const {
        return reinterpret_cast<int*>(scales(message) + num_scales);
    }
};

// The destination of one (token, k) pair. A peer that is not mapped gets a put of the token's staged copy.
struct Destination {
    Vec* slot;  // Null for no expert.
    int remote_rank;
    int qp;
};
constexpr int kMapped = -1;

// Takes the next free slot of `expert` for this source rank.
__device__ Destination claim_slot(const DispatchArgs& args, int expert) {
    if (expert < 0) return {nullptr, kMapped};
    const LowLatencyCall& call = args.call;
    const int dst_rank = expert / call.num_local_experts();
    const int pair = expert % call.num_local_experts() * call.ctx.num_ranks + call.ctx.rank;
    Vec* slot = call.slot(call.recv_slots, pair, atomicAdd(args.num_sent + expert, 1));
    Vec* mapped = call.ctx.mapped(slot, dst_rank);
    return mapped ? Destination{mapped, kMapped} : Destination{slot, dst_rank, expert % call.num_local_experts()};
}

// A warp reads one strip of a token once, and stores it from registers to every destination.
template <bool kUseFp8, bool kHasRemote>
__device__ void send_strip(const DispatchArgs& args, int token, int strip, const Destination* dsts) {
    const LowLatencyCall& call = args.call;
    const MessageLayout<kUseFp8> layout(call.hidden);
    const Vec* row = args.x + static_cast<size_t>(token) * (call.hidden / kBf16PerVec);
    const int i = strip * kWarpSize + lane_idx();
    const int clamped = min(i, layout.num_data_vecs - 1);  // Spare lanes still take part in the shuffles.

    ScaledFp8 value;
    if constexpr (kUseFp8) value = warp_cast_to_fp8(__ldg(row + 2 * clamped), __ldg(row + 2 * clamped + 1));
    else value.data = __ldg(row + clamped);
    if (i != clamped) return;

    const auto store = [&](Vec* message) {
        message[i] = value.data;
        if constexpr (kUseFp8)
            if (i % kLanesPerScale == 0) layout.scales(message)[i / kLanesPerScale] = value.scale;
        if (i == 0) *layout.src_idx(message) = token;
    };
    for (int k = 0; k < call.num_topk; ++k)
        if (const Destination dst = dsts[k]; dst.slot && dst.remote_rank == kMapped) store(dst.slot);
    if constexpr (kHasRemote) store(call.slot(call.send_slots, 0, token));
}

// Block b takes tokens b, b + num_sms, and so on, in batches small enough that each (token, k) pair has a thread to
// claim its slot.
template <bool kUseFp8, bool kHasRemote>
__device__ void send_tokens(const DispatchArgs& args) {
    __shared__ Destination dsts[kNumThreads];
    const LowLatencyCall& call = args.call;
    const MessageLayout<kUseFp8> layout(call.hidden);
    const int num_topk = call.num_topk;
    const int num_strips = ceil_div(layout.num_data_vecs, kWarpSize);
    const int max_batch = kNumThreads / num_topk;

    for (int first = blockIdx.x; first < call.num_tokens; first += max_batch * call.ctx.num_sms) {
        const int batch = min(max_batch, ceil_div(call.num_tokens - first, call.ctx.num_sms));
        const auto token = [&](int idx) -> int { return first + idx * call.ctx.num_sms; };

        if (const int i = threadIdx.x; i < batch * num_topk)
            dsts[i] = claim_slot(args, call.topk_idx[token(i / num_topk) * num_topk + i % num_topk]);
        __syncthreads();

        for (int item = warp_idx(); item < batch * num_strips; item += kNumWarps) {
            const int idx = item / num_strips;
            send_strip<kUseFp8, kHasRemote>(args, token(idx), item % num_strips, dsts + idx * num_topk);
        }

        if constexpr (kHasRemote) {
            fence_system();  // The NIC reads the staged copies.
            __syncthreads();
            for (int i = warp_idx(); i < batch * num_topk; i += kNumWarps)
                if (const Destination dst = dsts[i]; dst.remote_rank != kMapped)
                    call.ctx.warp_put(dst.slot, call.slot(call.send_slots, 0, token(i / num_topk)),
                                      layout.num_vecs * kVecBytes, dst.remote_rank, dst.qp);
        }
        __syncthreads();
    }
}

// Sends every expert its count, even if that is zero. A count n is sent as -n-1, so that 0 means "not arrived".
template <bool kHasRemote>
__device__ void send_counts(const DispatchArgs& args) {
    const LowLatencyCall& call = args.call;
    for (int expert = threadIdx.x; expert < call.num_experts; expert += kNumThreads) {
        const int local_expert = expert % call.num_local_experts();
        const int pair = local_expert * call.ctx.num_ranks + call.ctx.rank;
        const int count = atomicExch(args.num_sent + expert, 0);
        call.ctx.signal<kHasRemote>(call.signals + pair, -count - 1, expert / call.num_local_experts(), local_expert);
    }
}

// Each block reads all counts for itself, which saves a grid barrier.
template <bool kHasRemote>
__device__ bool receive_counts(const LowLatencyCall& call, int* offsets) {
    const RankContext& ctx = call.ctx;
    bool arrived = true;
    for (int pair = threadIdx.x; arrived && pair < call.num_experts; pair += kNumThreads) {
        const int expert = ctx.rank * call.num_local_experts() + pair / ctx.num_ranks;
        const Stall on_timeout{WaitKind::kDispatch, expert, pair % ctx.num_ranks};
        Signal seen;
        arrived = ctx.watchdog.wait(call.signals + pair, seen, on_timeout, is_set);
        offsets[pair + 1] = static_cast<int>(-seen - 1);
    }
    if (!ctx.finish_waiting<kHasRemote>(arrived)) return false;

    if (threadIdx.x == 0) offsets[0] = 0;
    if (warp_idx() == 0) warp_prefix_sum(offsets + 1, call.num_experts);
    __syncthreads();
    return true;
}

// The pieces of all messages are spread over all warps, so a hot expert is packed as fast as an even load.
template <bool kUseFp8>
__device__ void pack_messages(const DispatchArgs& args, const int* offsets) {
    const LowLatencyCall& call = args.call;
    const MessageLayout<kUseFp8> layout(call.hidden);
    const int num_pieces = ceil_div(layout.num_vecs, kPieceVecs);
    const int num_items = offsets[call.num_experts] * num_pieces;

    for (int item = call.ctx.grid_warp_idx(); item < num_items; item += call.ctx.num_grid_warps()) {
        const PackedMessage message(call, offsets, item / num_pieces);
        const int pair = message.local_expert * call.ctx.num_ranks + message.src_rank;
        const int begin = item % num_pieces * kPieceVecs;
        const int end = min(begin + kPieceVecs, layout.num_vecs);

        warp_copy(call.slot(call.recv_slots, pair, message.slot_idx), begin, end, [&](int i, Vec value) {
            if (i < layout.num_data_vecs)
                return __stcs(args.recv_x + message.row * layout.num_data_vecs + i, value);
            const int words[] = {value.x, value.y, value.z, value.w};
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const int word_idx = (i - layout.num_data_vecs) * 4 + j;
                if (word_idx < layout.num_scales)
                    args.recv_scales[message.row * layout.num_scales + word_idx] = __int_as_float(words[j]);
                else if (word_idx == layout.num_scales)
                    args.recv_src_idx[message.row] = words[j];
            }
        });
    }
}

template <bool kUseFp8, bool kHasRemote>
__global__ void __launch_bounds__(kNumThreads, 1) dispatch(const __grid_constant__ DispatchArgs args) {
    extern __shared__ int offsets[];
    const LowLatencyCall& call = args.call;
    if (!call.begin()) return;

    send_tokens<kUseFp8, kHasRemote>(args);
    if (call.finish_sending<kHasRemote>()) send_counts<kHasRemote>(args);

    if (!receive_counts<kHasRemote>(call, offsets)) return;
    if (blockIdx.x == 0)
        for (int i = threadIdx.x; i <= call.num_experts; i += kNumThreads) args.recv_offsets[i] = offsets[i];
    pack_messages<kUseFp8>(args, offsets);
    record_end_time(call.timestamps);
}

}  // namespace

EPSIM_API epsim_low_latency_dispatch(const DispatchArgs* args, size_t args_bytes, cudaStream_t stream) {
    const RankContext& ctx = args->call.ctx;
    const auto fp8 = ctx.has_remote_peers ? dispatch<true, true> : dispatch<true, false>;
    const auto bf16 = ctx.has_remote_peers ? dispatch<false, true> : dispatch<false, false>;
    return ctx.launch(args->recv_scales ? fp8 : bf16, args, args_bytes, args->call.offsets_bytes(), stream);
}

}  // namespace epsim

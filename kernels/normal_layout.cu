// Computes normal mode's dispatch layout: which tokens of each chunk go to each rank, and how many come from it. For
// each peer, one block counts the tokens, sends the counts, and takes the prefix sum of the peer's counts.

#include "normal.cuh"

namespace epsim {

struct DispatchLayoutArgs {
    RankContext ctx;
    Signal* epochs;    // [peer]. This and the next two point into the symmetric buffer.
    int* sent_counts;  // [peer][counts_stride]. Calls alternate between two sets of counts.
    int* recv_counts;
    const int* topk_idx;    // [num_tokens][num_topk]; -1 means no expert.
    unsigned* token_masks;  // [peer][num_chunks]
    int* recv_offsets;      // [peer][num_chunks + 1]
    Signal epoch;
    int num_tokens;
    int num_topk;
    int num_local_experts;
    int num_chunks;
    int chunk_tokens;  // At most 32.
    int counts_stride;
};

namespace {

__device__ bool selects_peer(const DispatchLayoutArgs& args, int token, int peer) {
    bool found = false;
#pragma unroll 8
    for (int k = 0; k < args.num_topk; ++k) {
        const unsigned local_expert = __ldg(args.topk_idx + token * args.num_topk + k) - peer * args.num_local_experts;
        found |= local_expert < args.num_local_experts;
    }
    return found;
}

// A warp counts as many whole chunks at once as fit in its lanes, with one token per lane.
__device__ void count_chunks(const DispatchLayoutArgs& args, int peer, int* counts) {
    const int chunks_per_warp = kWarpSize / args.chunk_tokens;
    const unsigned chunk_mask = kAllLanes >> (kWarpSize - args.chunk_tokens);
    for (int first = warp_idx() * chunks_per_warp; first < args.num_chunks; first += kNumWarps * chunks_per_warp) {
        const int token = first * args.chunk_tokens + lane_idx();
        const unsigned chosen = __ballot_sync(kAllLanes, token < args.num_tokens && selects_peer(args, token, peer));
        if (const int chunk = first + lane_idx(); lane_idx() < chunks_per_warp && chunk < args.num_chunks) {
            const unsigned token_mask = (chosen >> lane_idx() * args.chunk_tokens) & chunk_mask;
            args.token_masks[peer * args.num_chunks + chunk] = token_mask;
            counts[chunk] = __popc(token_mask);
        }
    }
}

template <bool kHasRemote>
__device__ void send_counts(const DispatchLayoutArgs& args, int peer) {
    const RankContext& ctx = args.ctx;
    int* dst = args.recv_counts + ctx.rank * args.counts_stride;
    int* mapped = ctx.mapped(dst, peer);
    int* staged = args.sent_counts + peer * args.counts_stride;
    count_chunks(args, peer, mapped ? mapped : staged);
    __syncthreads();
    if (warp_idx() != 0) return;

    fence_system();
    if (kHasRemote && !mapped) {
        ctx.warp_put(dst, staged, args.counts_stride * sizeof(int), peer, 0);
        ctx.warp_order_puts();
    }
    if (lane_idx() == 0) ctx.signal<kHasRemote>(args.epochs + ctx.rank, args.epoch, peer, 0, args.epoch - 1);
}

template <bool kHasRemote>
__device__ void receive_counts(const DispatchLayoutArgs& args, int peer) {
    const Stall on_timeout{WaitKind::kLayout, -1, peer};
    const bool arrived =
        threadIdx.x != 0 || args.ctx.watchdog.wait_for_count(args.epochs + peer, args.epoch, on_timeout);
    if (!args.ctx.finish_waiting<kHasRemote>(arrived)) return;

    // Each warp sums its own range of the chunks, and adds the totals of the warps before it.
    __shared__ int totals[kNumWarps];
    const int* counts = args.recv_counts + peer * args.counts_stride;
    int* offsets = args.recv_offsets + peer * (args.num_chunks + 1);
    const int chunks_per_warp = ceil_div(args.num_chunks, kNumWarps);
    const int begin = min(warp_idx() * chunks_per_warp, args.num_chunks);
    const int end = min(begin + chunks_per_warp, args.num_chunks);
    int total = 0;
    for (int i = begin + lane_idx(); i < end; i += kWarpSize) total += counts[i];
    total = __reduce_add_sync(kAllLanes, total);
    if (lane_idx() == 0) totals[warp_idx()] = total;
    __syncthreads();

    const int before = __reduce_add_sync(kAllLanes, lane_idx() < warp_idx() ? totals[lane_idx()] : 0);
    for (int i = begin + lane_idx(); i < end; i += kWarpSize) offsets[i + 1] = counts[i] + (i == begin ? before : 0);
    warp_prefix_sum(offsets + 1 + begin, end - begin);
    if (threadIdx.x == 0) offsets[0] = 0;
}

template <bool kHasRemote>
__global__ void __launch_bounds__(kNumThreads, 1) layout(const __grid_constant__ DispatchLayoutArgs args) {
    const RankContext& ctx = args.ctx;
    if (ctx.watchdog.block_sees_stall()) return;
    for (int peer = blockIdx.x; peer < ctx.num_ranks; peer += ctx.num_sms) send_counts<kHasRemote>(args, peer);
    for (int peer = blockIdx.x; peer < ctx.num_ranks; peer += ctx.num_sms) receive_counts<kHasRemote>(args, peer);
}

}  // namespace

EPSIM_API epsim_normal_layout(const DispatchLayoutArgs* args, size_t args_bytes, cudaStream_t stream) {
    const RankContext& ctx = args->ctx;
    return ctx.launch(ctx.has_remote_peers ? layout<true> : layout<false>, args, args_bytes, 0, stream);
}

}  // namespace epsim

// Normal-mode combine: each received row goes back to its token's rank, which adds the copies in FP32, without
// weights, and stores BF16.

#include "bf16_fp8.cuh"
#include "normal.cuh"

namespace epsim {

struct NormalCombineArgs {
    NormalCall call;
    const Vec* x;     // [row][num_vecs], BF16, in dispatch's order.
    Vec* combined_x;  // [num_tokens][num_vecs], BF16
    int num_tokens;
    int num_vecs;
};

namespace {

__device__ void send_chunk(const NormalCombineArgs& args, const PeerChunk* peer_chunks) {
    const int num_pieces = ceil_div(args.num_vecs, kPieceVecs);
    args.call.for_each_row_piece(peer_chunks, num_pieces, [&](Vec* slot, size_t row, int piece_idx) {
        const Piece piece(args.x + row * args.num_vecs, piece_idx * kPieceVecs, args.num_vecs);
        piece.store([&](int i, Vec value) { slot[i] = value; });
    });
}

__device__ void reduce_chunk(const NormalCombineArgs& args, int first_token, const PeerChunk* peer_chunks) {
    const NormalCall& call = args.call;
    const int num_strips = ceil_div(args.num_vecs, kWarpSize);
    const int num_items = min(call.chunk_tokens, args.num_tokens - first_token) * num_strips;
    for (int item = warp_idx(); item < num_items; item += kNumWarps) {
        const int idx = item / num_strips, i = item % num_strips * kWarpSize + lane_idx();
        if (i >= args.num_vecs) continue;
        const auto copy_from = [&](int peer) -> const Vec* {
            const PeerChunk& peer_chunk = peer_chunks[peer];
            return peer_chunk.has(idx) ? peer_chunk.slots + peer_chunk.slot_idx(idx) * call.slot_vecs + i : nullptr;
        };
        const Vec sum = weighted_sum(call.ctx.num_ranks, copy_from, [](int) { return 1.0f; });
        __stcs(args.combined_x + static_cast<size_t>(first_token + idx) * args.num_vecs + i, sum);
    }
}

template <bool kHasRemote>
__global__ void __launch_bounds__(kNumThreads, 1) combine(const __grid_constant__ NormalCombineArgs args) {
    const NormalCall& call = args.call;
    call.run_channel<kHasRemote>(WaitKind::kNormalCombine, [&](int first_token, const PeerChunk* peer_chunks) {
        if (call.is_sender()) send_chunk(args, peer_chunks);
        else reduce_chunk(args, first_token, peer_chunks);
    });
}

}  // namespace

EPSIM_API epsim_normal_combine(const NormalCombineArgs* args, size_t args_bytes, cudaStream_t stream) {
    const RankContext& ctx = args->call.ctx;
    return ctx.launch(ctx.has_remote_peers ? combine<true> : combine<false>, args, args_bytes, 0, stream);
}

}  // namespace epsim

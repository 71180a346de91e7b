// Normal-mode dispatch: a token goes once to each rank that holds any of its experts. The output is ordered by
// source rank, then by token.
//
// A message is the token's data, already BF16 or FP8, and then its scales, experts and weights.

#include "normal.cuh"

namespace epsim {

// A few 32-bit words that are sent with each token: its scales, its experts or its weights.
struct MetadataColumn {
    const int* sent;  // [num_tokens][num_words]
    int* received;    // [row][num_words]
    int num_words;
};

struct NormalDispatchArgs {
    NormalCall call;
    const Vec* x;  // [num_tokens][num_data_vecs]
    Vec* recv_x;   // [row][num_data_vecs]
    MetadataColumn columns[3];
    int num_tokens;
    int num_data_vecs;

    // The last piece of a message holds its metadata columns.
    __device__ int num_pieces() const { return ceil_div(num_data_vecs, kPieceVecs) + 1; }

    // Calls `visit(column, index in the column, index in all metadata)` for each metadata word that this lane handles.
    template <typename Visit>
    __device__ void for_each_word(Visit visit) const {
        const int second = columns[0].num_words, third = second + columns[1].num_words;
        for (int i = lane_idx(); i < third + columns[2].num_words; i += kWarpSize)
            visit(columns[(i >= second) + (i >= third)], i - (i >= third ? third : i >= second ? second : 0), i);
    }

    __device__ int* words(Vec* slot) const { return reinterpret_cast<int*>(slot + num_data_vecs); }
};

namespace {

// Each piece is read once, and stored from registers to every destination.
__device__ void send_chunk(const NormalDispatchArgs& args, int first_token, const PeerChunk* peer_chunks) {
    const NormalCall& call = args.call;
    const int num_pieces = args.num_pieces();
    const int num_items = min(call.chunk_tokens, args.num_tokens - first_token) * num_pieces;
    for (int item = warp_idx(); item < num_items; item += kNumWarps) {
        const int idx = item / num_pieces, piece_idx = item % num_pieces;
        const size_t token = first_token + idx;
        const auto for_each_slot = [&](auto store) {
            for (int peer = 0; peer < call.ctx.num_ranks; ++peer)
                if (const PeerChunk& peer_chunk = peer_chunks[peer]; peer_chunk.has(idx))
                    store(peer_chunk.slots + peer_chunk.slot_idx(idx) * call.slot_vecs);
        };
        if (piece_idx < num_pieces - 1) {
            const Piece piece(args.x + token * args.num_data_vecs, piece_idx * kPieceVecs, args.num_data_vecs);
            for_each_slot([&](Vec* slot) { piece.store([&](int i, Vec value) { slot[i] = value; }); });
        } else {
            args.for_each_word([&](const MetadataColumn& column, int word, int i) {
                const int value = __ldg(column.sent + token * column.num_words + word);
                for_each_slot([&](Vec* slot) { args.words(slot)[i] = value; });
            });
        }
    }
}

__device__ void receive_chunk(const NormalDispatchArgs& args, const PeerChunk* peer_chunks) {
    const int num_pieces = args.num_pieces();
    args.call.for_each_row_piece(peer_chunks, num_pieces, [&](Vec* slot, size_t row, int piece_idx) {
        if (piece_idx < num_pieces - 1) {
            Vec* dst = args.recv_x + row * args.num_data_vecs;
            const Piece piece(slot, piece_idx * kPieceVecs, args.num_data_vecs);
            piece.store([&](int i, Vec value) { __stcs(dst + i, value); });
        } else {
            args.for_each_word([&](const MetadataColumn& column, int word, int i) {
                column.received[row * column.num_words + word] = __ldcs(args.words(slot) + i);
            });
        }
    });
}

template <bool kHasRemote>
__global__ void __launch_bounds__(kNumThreads, 1) dispatch(const __grid_constant__ NormalDispatchArgs args) {
    const NormalCall& call = args.call;
    call.run_channel<kHasRemote>(WaitKind::kNormalDispatch, [&](int first_token, const PeerChunk* peer_chunks) {
        if (call.is_sender()) send_chunk(args, first_token, peer_chunks);
        else receive_chunk(args, peer_chunks);
    });
}

}  // namespace

EPSIM_API epsim_normal_dispatch(const NormalDispatchArgs* args, size_t args_bytes, cudaStream_t stream) {
    const RankContext& ctx = args->call.ctx;
    return ctx.launch(ctx.has_remote_peers ? dispatch<true> : dispatch<false>, args, args_bytes, 0, stream);
}

}  // namespace epsim

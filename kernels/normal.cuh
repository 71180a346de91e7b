// The code that normal-mode dispatch and combine share: ring buffers with credit-based flow control.
//
// A rank's tokens are cut into chunks, which go to the channels round-robin. A channel is two blocks on each rank, one
// that sends and one that receives, with a ring to every peer in that peer's memory. In each step, the sender fills one
// stage of each ring with the chunk's tokens for that peer and advances the tail. The receiver empties the stage and
// advances the head, which returns the credit. All ranks take the same steps in the same order, so no wait is circular.
// Heads and tails count steps over all calls, so nothing needs clearing between calls.
#pragma once

#include "rank_context.cuh"

namespace epsim {

constexpr int kMaxRanks = 64;

// The tokens that this rank and one peer exchange in one step.
struct PeerChunk {
    Vec* slots;           // The stage of the ring that holds them.
    unsigned token_mask;  // One bit per token of this rank's chunk, set if the token selects the peer.
    int first_row;        // Where the tokens of the peer's chunk start among the received rows.
    int num_rows;

    __device__ bool has(int token) const { return token_mask >> token & 1; }
    __device__ int slot_idx(int token) const { return __popc(token_mask & ((1u << token) - 1)); }
};

struct NormalCall {
    RankContext ctx;
    Signal* tails;                // [channel][sender]. This and the next three point into the symmetric buffer.
    Signal* heads;                // [channel][receiver]
    char* rings;                  // [channel][sender][stage]
    char* staging;                // [channel][receiver][stage], for peers that are not mapped.
    Timestamps* timestamps;       // May be null.
    const unsigned* token_masks;  // [peer][num_chunks]. The layout kernel wrote this and the next.
    const int* recv_offsets;      // [peer][num_chunks + 1]
    Signal first_step;
    int num_chunks;  // A multiple of the number of channels.
    int chunk_tokens;
    int num_stages;
    int stage_bytes;
    int slot_vecs;

    __device__ int num_channels() const { return ctx.num_sms / 2; }
    __device__ int channel() const { return blockIdx.x / 2; }
    __device__ bool is_sender() const { return blockIdx.x % 2 == 0; }

    // Runs this block's end of the channel. `move(first_token, peer_chunks)` fills or empties the stages of one step.
    template <bool kHasRemote, typename Move>
    __device__ void run_channel(WaitKind wait_kind, Move move) const {
        __shared__ PeerChunk peer_chunks[kMaxRanks];
        record_start_time(timestamps);
        if (ctx.watchdog.block_sees_stall()) return;

        const int peer = threadIdx.x;
        const bool has_peer = peer < ctx.num_ranks;
        int first_row = 0;
        for (int earlier = 0; has_peer && earlier < peer; ++earlier) first_row += offsets(earlier)[num_chunks];

        Signal step = first_step;
        for (int chunk = channel(); chunk < num_chunks; chunk += num_channels(), ++step) {
            bool is_ready = true;
            if (has_peer) {
                const int begin = __ldg(offsets(peer) + chunk), end = __ldg(offsets(peer) + chunk + 1);
                const unsigned token_mask = __ldg(token_masks + peer * num_chunks + chunk);
                is_ready = wait_for(peer, step, wait_kind);
                peer_chunks[peer] = {slots(peer, step), token_mask, first_row + begin, end - begin};
            }
            if (!ctx.finish_waiting<kHasRemote>(is_ready)) return;
            move(chunk * chunk_tokens, peer_chunks);
            if constexpr (kHasRemote)
                if (is_sender()) put_staged(peer_chunks, step, wait_kind);
            __syncthreads();
            // The last threads signal, so that their fence overlaps the first threads' next wait.
            const int other = kNumThreads - 1 - threadIdx.x;
            // A head needs this too, so that it does not overtake the one before it.
            if (kHasRemote && other / kWarpSize * kWarpSize < ctx.num_ranks) ctx.warp_order_puts();
            if (other < ctx.num_ranks) advance_tail_or_head<kHasRemote>(other, step);
        }
        record_end_time(timestamps);
    }

    // Spreads the pieces of the received rows evenly over the warps, and calls `visit(slot, row, piece)` for each.
    template <typename Visit>
    __device__ void for_each_row_piece(const PeerChunk* peer_chunks, int num_pieces, Visit visit) const {
        int item = warp_idx();
        for (int peer = 0; peer < ctx.num_ranks; ++peer) {
            const PeerChunk peer_chunk = peer_chunks[peer];
            for (; item < peer_chunk.num_rows * num_pieces; item += kNumWarps) {
                const int slot = item / num_pieces;
                visit(peer_chunk.slots + slot * slot_vecs, static_cast<size_t>(peer_chunk.first_row + slot),
                      item % num_pieces);
            }
            item -= peer_chunk.num_rows * num_pieces;
        }
    }

private:
    __device__ const int* offsets(int peer) const { return recv_offsets + peer * (num_chunks + 1); }
    __device__ int ring(int peer) const { return channel() * ctx.num_ranks + peer; }

    __device__ Vec* stage(char* base, int peer, Signal step) const {
        const size_t stage_idx = static_cast<size_t>(ring(peer)) * num_stages + step % num_stages;
        return reinterpret_cast<Vec*>(base + stage_idx * stage_bytes);
    }

    __device__ Vec* slots(int peer, Signal step) const {
        if (!is_sender()) return stage(rings, peer, step);
        Vec* mapped = ctx.mapped(stage(rings, ctx.rank, step), peer);
        return mapped ? mapped : stage(staging, peer, step);
    }

    // A sender needs the stage to have been emptied, and a receiver needs it filled.
    __device__ bool wait_for(int peer, Signal step, WaitKind wait_kind) const {
        const Signal needed = is_sender() ? step + 1 - num_stages : step + 1;
        const Stall on_timeout{is_sender() ? WaitKind::kCredit : wait_kind, channel(), peer};
        return ctx.watchdog.wait_for_count((is_sender() ? heads : tails) + ring(peer), needed, on_timeout);
    }

    // Posts one write for the staged chunk of each peer that is not mapped.
    __device__ void put_staged(const PeerChunk* peer_chunks, Signal step, WaitKind wait_kind) const {
        __syncthreads();
        for (int peer = warp_idx(); peer < ctx.num_ranks; peer += kNumWarps) {
            const PeerChunk peer_chunk = peer_chunks[peer];
            const int num_slots =
                wait_kind == WaitKind::kNormalDispatch ? __popc(peer_chunk.token_mask) : peer_chunk.num_rows;
            if (ctx.peer_buffers[peer] || num_slots == 0) continue;
            fence_system();
            ctx.warp_put(stage(rings, ctx.rank, step), peer_chunk.slots, num_slots * slot_vecs * kVecBytes, peer,
                         channel());
        }
    }

    // Credits have their own QPs, so that they do not queue behind data.
    template <bool kHasRemote>
    __device__ void advance_tail_or_head(int peer, Signal step) const {
        fence_system();
        const int qp = channel() + (is_sender() ? 0 : num_channels());
        ctx.signal<kHasRemote>((is_sender() ? tails : heads) + ring(ctx.rank), step + 1, peer, qp, step);
    }
};

}  // namespace epsim

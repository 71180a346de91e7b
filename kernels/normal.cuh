// What normal-mode dispatch and combine share: credit rings.
//
// A rank's tokens are cut into chunks, which are dealt out to the channels. A channel is two blocks on each rank,
// one that sends and one that receives, with a ring to every peer in that peer's memory. In each step the sender
// fills one stage of each ring with the chunk's tokens for that peer and moves the tail; the receiver empties the
// stage and moves the head, which is the credit. All ranks take the same steps in the same order, so no wait is
// circular. Heads and tails count steps over all calls, so nothing needs cleaning between two.
#pragma once

#include "world.cuh"

namespace epsim {

constexpr int kMaxRanks = 64;

// What one chunk has to do with one peer.
struct Share {
    Vec* slots;        // The ring's stage.
    unsigned members;  // Those of this rank's own chunk that select the peer, a bit for each token.
    int first_row;     // Where the tokens of the peer's chunk lie among the received ones.
    int num_rows;

    __device__ bool has(int token) const { return members >> token & 1; }
    __device__ int slot_of(int token) const { return __popc(members & ((1u << token) - 1)); }
};

struct NormalCall {
    World world;
    Signal* tails;            // [channel][sender], in the symmetric buffer like the next three.
    Signal* heads;            // [channel][receiver]
    char* rings;              // [channel][sender][stage]
    char* staging;            // [channel][receiver][stage], for peers that are not mapped.
    Stamps* stamps;           // May be null.
    const unsigned* members;  // [peer][num_chunks], as the layout wrote it, like the next.
    const int* recv_offsets;  // [peer][num_chunks + 1]
    Signal first_step;
    int num_chunks;  // A multiple of the channels.
    int chunk_tokens;
    int num_stages;
    int stage_bytes;
    int slot_vecs;

    __device__ int num_channels() const { return world.num_sms / 2; }
    __device__ int channel() const { return blockIdx.x / 2; }
    __device__ bool is_sender() const { return blockIdx.x % 2 == 0; }

    // Runs this block's end of the channel. `move(first token, shares)` fills or empties the stages of one step.
    template <bool kHasRemote, typename Move>
    __device__ void stream(Phase phase, Move move) const {
        __shared__ Share shares[kMaxRanks];
        stamp_start(stamps);
        if (world.watchdog.block_sees_stall()) return;

        const int peer = threadIdx.x;
        const bool has_peer = peer < world.num_ranks;
        int first_row = 0;
        for (int earlier = 0; has_peer && earlier < peer; ++earlier) first_row += offsets(earlier)[num_chunks];

        Signal step = first_step;
        for (int chunk = channel(); chunk < num_chunks; chunk += num_channels(), ++step) {
            bool is_ready = true;
            if (has_peer) {
                const int begin = __ldg(offsets(peer) + chunk), end = __ldg(offsets(peer) + chunk + 1);
                const unsigned own = __ldg(members + peer * num_chunks + chunk);
                is_ready = wait_for(peer, step, phase);
                shares[peer] = {slots(peer, step), own, first_row + begin, end - begin};
            }
            if (!__syncthreads_and(is_ready)) return;
            move(chunk * chunk_tokens, shares);
            if constexpr (kHasRemote)
                if (is_sender()) put_staged(shares, step, phase);
            __syncthreads();
            // The last threads signal, so that their fence overlaps the first threads' next wait.
            if (const int other = kNumThreads - 1 - threadIdx.x; other < world.num_ranks)
                publish<kHasRemote>(other, step);
        }
        if (stamps && is_sender() && threadIdx.x == 0) atomicMax(&stamps->sent_ns, now_ns());
        stamp_end(stamps);
    }

    // Deals the pieces of the received rows evenly to the warps, and calls `visit(slot, row, piece)` for each.
    template <typename Visit>
    __device__ void for_each_row_piece(const Share* shares, int num_pieces, Visit visit) const {
        int item = warp_idx();
        for (int peer = 0; peer < world.num_ranks; ++peer) {
            const Share share = shares[peer];
            for (; item < share.num_rows * num_pieces; item += kNumWarps) {
                const int slot = item / num_pieces;
                visit(share.slots + slot * slot_vecs, static_cast<size_t>(share.first_row + slot), item % num_pieces);
            }
            item -= share.num_rows * num_pieces;
        }
    }

private:
    __device__ const int* offsets(int peer) const { return recv_offsets + peer * (num_chunks + 1); }
    __device__ int ring(int peer) const { return channel() * world.num_ranks + peer; }

    __device__ Vec* stage(char* base, int peer, Signal step) const {
        const size_t stage_idx = static_cast<size_t>(ring(peer)) * num_stages + step % num_stages;
        return reinterpret_cast<Vec*>(base + stage_idx * stage_bytes);
    }

    __device__ Vec* slots(int peer, Signal step) const {
        if (!is_sender()) return stage(rings, peer, step);
        Vec* mapped = world.mapped(stage(rings, world.rank, step), peer);
        return mapped ? mapped : stage(staging, peer, step);
    }

    // A sender needs the stage to have been emptied, and a receiver needs it filled.
    __device__ bool wait_for(int peer, Signal step, Phase phase) const {
        const Signal needed = is_sender() ? step + 1 - num_stages : step + 1;
        const Stall what{is_sender() ? Phase::kCredit : phase, channel(), peer};
        return world.watchdog.wait_for_count((is_sender() ? heads : tails) + ring(peer), needed, what);
    }

    // One write for each peer's chunk.
    __device__ void put_staged(const Share* shares, Signal step, Phase phase) const {
        __syncthreads();
        for (int peer = warp_idx(); peer < world.num_ranks; peer += kNumWarps) {
            const Share share = shares[peer];
            const int num_slots = phase == Phase::kNormalDispatch ? __popc(share.members) : share.num_rows;
            if (world.peer_buffers[peer] || num_slots == 0) continue;
            fence_system();
            world.warp_put(stage(rings, world.rank, step), share.slots, num_slots * slot_vecs * kVecBytes, peer,
                           channel());
        }
    }

    // Credits have QPs of their own, so that they do not queue behind data.
    template <bool kHasRemote>
    __device__ void publish(int peer, Signal step) const {
        if constexpr (kHasRemote) world.order_puts();
        fence_system();
        const int qp = channel() + (is_sender() ? 0 : num_channels());
        world.signal<kHasRemote>((is_sender() ? tails : heads) + ring(world.rank), step + 1, peer, qp, step);
    }
};

}  // namespace epsim

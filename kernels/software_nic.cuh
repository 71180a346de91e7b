// A software NIC: thread blocks that read mlx5 send queues, execute only the requests whose doorbell was rung, and
// write completions.
//
// Each lane polls one QP, and its warp copies that QP's bytes. A batch's payload is written at once, which no correct
// protocol can detect. Its atomic and its completions wait until a link of the set rate and latency would have
// delivered it. Only this NIC's own port is paced, so many senders to one rank do not slow each other.
#pragma once

#include "mlx5.cuh"
#include "warp.cuh"

namespace epsim {

struct SoftwareNic {
    mlx5::QueuePair* qps;              // Null if the rank has no software NIC.
    char* const* regions;              // [memory key]
    unsigned long long* port_free_ns;  // The time at which everything sent so far has left the port.
    uint64_t region_bytes;
    int num_regions;
    int num_qps;  // At most one per thread of the NIC's blocks.
    int num_sms;
    int is_proxied;  // Posters publish a plain index. On real hardware, a CPU proxy thread then rings the doorbell.
    int latency_ns;
    float ns_per_byte;
    int drop_write_doorbell, drop_atomic_doorbell;  // Fault injection: these requests ring no doorbell.

    // Waits for a free entry, writes the request to it, and rings the doorbell. One thread calls this.
    __device__ void post(int qp_idx, const mlx5::Request& request, const Watchdog& watchdog) const {
        mlx5::QueuePair& qp = qps[qp_idx];
        const Signal index = atomicAdd(reinterpret_cast<unsigned long long*>(&qp.reserved), 1);
        const Stall on_timeout{WaitKind::kSendQueue, qp_idx, static_cast<int>(request.remote.key)};
        if (!watchdog.wait_for_count(&qp.completed, index + 1 - mlx5::kDepth, on_timeout)) return;
        qp.entries[index % mlx5::kDepth].write(request, index, qp_idx);
        // A doorbell covers every earlier entry too, so posters must ring it in the order of their entries.
        if (!watchdog.wait_for_count(&qp.ready, index, on_timeout)) return;
        if (!(request.opcode == mlx5::Opcode::kFetchAdd ? drop_atomic_doorbell : drop_write_doorbell))
            store_release(&qp.doorbell, qp.doorbell_for(index + 1));
        store_release(&qp.ready, index + 1);
    }

    // Runs block `block_idx` of the NIC's `num_sms`, and all threads of the block must call it. Returns once
    // `posters_done()` holds and every request whose doorbell was rung is complete.
    template <typename PostersDone>
    __device__ void serve(int block_idx, const Watchdog& watchdog, PostersDone posters_done) const {
        const int qp_idx = (lane_idx() * kNumWarps + warp_idx()) * num_sms + block_idx;
        const bool has_qp = qp_idx < num_qps;
        if (!__any_sync(kAllLanes, has_qp)) return;
        Signal completed = has_qp ? qps[qp_idx].completed : 0;
        Batch batch{};
        const auto complete_if_due = [&] {
            if (batch.size && now_ns() >= batch.due_ns) complete(qps[qp_idx], completed, batch);
            __syncwarp();
        };

        for (bool is_done = false; !is_done;) {
            const bool is_last_poll = posters_done();
            const int num_new = has_qp && !batch.size ? read_doorbell(qps[qp_idx], completed) - completed : 0;
            is_done = __all_sync(kAllLanes, is_last_poll && !batch.size && !num_new);
            __syncwarp();
            for (unsigned lanes = __ballot_sync(kAllLanes, num_new); lanes; lanes &= lanes - 1) {
                const int owner = __ffs(lanes) - 1;
                const Batch sent = transmit(__shfl_sync(kAllLanes, qp_idx, owner),
                                            __shfl_sync(kAllLanes, completed, owner),
                                            __shfl_sync(kAllLanes, num_new, owner), watchdog);
                if (lane_idx() == owner) batch = sent;
                complete_if_due();
            }
            complete_if_due();
            __nanosleep(64);
        }
    }

    // Consecutive entries of one QP. An atomic ends its batch, so that it takes effect after all before it.
    struct Batch {
        int size;
        uint64_t due_ns;
        unsigned long long *counter, *fetched;  // Null without an atomic.
        Signal addend;
    };

    __device__ Signal read_doorbell(mlx5::QueuePair& qp, Signal completed) const {
        const Signal doorbell = load_acquire(&qp.doorbell);
        const Signal rung = is_proxied ? doorbell : qp.num_rung(doorbell, completed);
        if (rung > completed) *const_cast<volatile Signal*>(&qp.rung) = rung;
        return rung;
    }

    // Returns the pointer for `address`, or null if the bytes lie outside its key's region.
    __device__ char* translate(mlx5::Address address, uint32_t size_bytes) const {
        const bool is_inside = address.key < num_regions && address.offset <= region_bytes &&
                               size_bytes <= region_bytes - address.offset;
        return is_inside ? regions[address.key] + address.offset : nullptr;
    }

    // Sends one batch. All lanes of a warp must call this: each decodes one entry, and then all copy each payload.
    __device__ Batch transmit(int qp_idx, Signal first, int num_rung, const Watchdog& watchdog) const {
        using mlx5::Opcode;
        mlx5::Request request{Opcode::kDump};
        if (lane_idx() < num_rung) request = qps[qp_idx].entries[(first + lane_idx()) % mlx5::kDepth].read();
        const bool is_read = request.opcode == Opcode::kRead, is_atomic = request.opcode == Opcode::kFetchAdd;
        const unsigned atomics = __ballot_sync(kAllLanes, is_atomic);
        const int size = atomics ? __ffs(atomics) : min(num_rung, kWarpSize);

        // A DUMP makes the NIC read local memory, to order earlier arrivals. Here, each batch's fence does that.
        const bool is_sent = lane_idx() < size && request.opcode != Opcode::kDump;
        char* local = is_sent ? translate(request.local, request.size_bytes) : nullptr;
        char* remote = is_sent ? translate(request.remote, request.size_bytes) : nullptr;
        const bool is_valid = local && remote && (is_read || is_atomic || request.opcode == Opcode::kWrite);
        if (is_sent && !is_valid) watchdog.record({WaitKind::kNic, qp_idx, -1, static_cast<int>(request.opcode)});

        const uint32_t payload_bytes = is_valid && !is_atomic ? request.size_bytes : 0;
        const uint64_t sent_ns = occupy_port(payload_bytes);
        for (unsigned lanes = __ballot_sync(kAllLanes, payload_bytes); lanes; lanes &= lanes - 1) {
            const int lane = __ffs(lanes) - 1;
            copy_payload(from_lane(is_read ? local : remote, lane), from_lane(is_read ? remote : local, lane),
                 __shfl_sync(kAllLanes, payload_bytes, lane));
        }
        __syncwarp();

        const int num_crossings = __any_sync(kAllLanes, is_read && is_sent) ? 2 : 1;
        return {size, sent_ns + num_crossings * latency_ns,
                reinterpret_cast<unsigned long long*>(from_lane(is_valid && is_atomic ? remote : nullptr, size - 1)),
                reinterpret_cast<unsigned long long*>(from_lane(local, size - 1)),
                __shfl_sync(kAllLanes, request.addend, size - 1)};
    }

    // Queues every lane's bytes on the port behind the earlier ones, and returns the time at which they will have left.
    __device__ uint64_t occupy_port(uint32_t size_bytes) const {
        const unsigned time_ns = __reduce_add_sync(kAllLanes, __float2uint_rn(size_bytes * ns_per_byte));
        uint64_t start_ns = now_ns();
        if (time_ns && lane_idx() == 0) {
            atomicMax(port_free_ns, start_ns);
            start_ns = atomicAdd(port_free_ns, time_ns);
        }
        return __shfl_sync(kAllLanes, start_ns, 0) + time_ns;
    }

    __device__ static char* from_lane(char* pointer, int lane) {
        return reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), lane));
    }

    __device__ static void copy_payload(char* dst, const char* src, uint32_t size_bytes) {
        if ((reinterpret_cast<uintptr_t>(dst) | reinterpret_cast<uintptr_t>(src) | size_bytes) % kVecBytes == 0)
            return warp_copy(reinterpret_cast<const Vec*>(src), 0, size_bytes / kVecBytes,
                             [&](int i, Vec value) { reinterpret_cast<Vec*>(dst)[i] = value; });
        for (uint32_t i = lane_idx(); i < size_bytes; i += kWarpSize) dst[i] = __ldcg(src + i);
    }

    __device__ static void complete(mlx5::QueuePair& qp, Signal& completed, Batch& batch) {
        fence_system();
        if (batch.counter) {
            *batch.fetched = atomicAdd_system(batch.counter, batch.addend);
            fence_gpu();
        }
        for (; batch.size; --batch.size, ++completed) qp.completions[completed % mlx5::kDepth].complete(completed);
        *const_cast<volatile Signal*>(&qp.completed) = completed;
    }
};

}  // namespace epsim

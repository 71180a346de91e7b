// An Engram-style fetch that posts its gets through NCCL's own GIN device code, to software NICs.
//
// As in DeepEP, a get does not ring unless it is the 768th on its QP, and `flushAsync` and `wait` follow. Whether the
// rest are ever rung is up to the NCCL headers that this file is compiled against. One thread posts to each QP, so
// requests take their slots in program order and the counts repeat exactly.
//
// All ranks are blocks of one kernel: a watchdog, then every rank's NIC, then the posters.

#include <nccl.h>
#include <nccl_device.h>
#include <nccl_device/gin/gdaki/gin_gdaki.h>

#include <algorithm>
#include <vector>

#include "abi.cuh"
#include "software_nic.cuh"

namespace epsim {

// Pointers are to host memory. A rank's window holds its table, and then the entries that it fetches.
struct EngramFetch {
    char* windows;       // [rank][window_bytes], in and out.
    const int* peers;    // [rank][num_requests]
    const int* entries;  // [rank][num_requests]: rows of the peer's table.
    Signal* counters;    // Out: [rank][peer][context][posted, rung, completed]
    uint64_t* times_ns;  // Out: [num_runs]
    Stall* stall;        // Out: kFetch if the watchdog had to free the kernel.
    uint64_t window_bytes, table_bytes;
    int num_ranks, num_contexts, num_requests, entry_bytes;
    int gets_per_ring, requests_per_turn;
    int ring_last_get, use_mcst, nic_handler;
    int num_runs, num_sms, num_nic_sms, latency_ns;
    float ns_per_byte;
};

namespace {

constexpr auto kGdaki = NCCL_NET_DEVICE_GIN_GDAKI;
constexpr int kQuietLooks = 200;  // A millisecond apart. Looks are counted, so time spent descheduled is not.

struct Progress {
    Signal num_blocks_left;
    unsigned long long start_ns, end_ns;
    uint32_t abort_flag;
    Stall stall;
};

// QPs are [rank][context][peer], which is NCCL's order. All pointers are to device memory.
struct Args : EngramFetch {
    mlx5::QueuePair* queues;
    doca_gpu_dev_verbs_qp* qps;
    uint64_t *last_issued_get, *last_visible_get;
    ncclGinRequest_t* tickets;
    ncclGinGdakiGPUContext* contexts;  // [rank][context]
    ncclGinGdakiMemHandle* handles;    // [rank], like the next three.
    uint32_t* keys;
    char** regions;
    unsigned long long* ports_free_ns;
    Progress* progress;

    __host__ __device__ int qps_per_rank() const { return num_contexts * num_ranks; }
    __host__ __device__ int num_qps() const { return num_ranks * qps_per_rank(); }
    __device__ int first_poster_block() const { return 1 + num_ranks * num_nic_sms; }
    __device__ bool posters_left() const {
        return load_acquire(&progress->num_blocks_left) == gridDim.x - first_poster_block();
    }
};

struct Ends {
    int rank, context, peer;

    __device__ Ends(const Args& args, int qp)
        : rank(qp / args.qps_per_rank()), context(qp / args.num_ranks % args.num_contexts), peer(qp % args.num_ranks) {}

    __device__ ncclGinCtx gin(const Args& args) const {
        ncclGinCtx gin{};
        gin.backend = kGdaki;
        gin.rank = rank;
        gin.nRanks = args.num_ranks;
        gin.handle = args.contexts + rank * args.num_contexts;
        gin.contextId = context;
        gin.resourceSharingMode = NCCL_GIN_RESOURCE_SHARING_GPU;
        return gin;
    }
};

// Headers that cannot skip the DUMP have no such field.
template <typename Context>
__device__ auto set_use_mcst(Context& context, bool value, int) -> decltype(void(context.use_mcst)) {
    context.use_mcst = value;
}
template <typename Context>
__device__ void set_use_mcst(Context&, bool, long) {}

// What NCCL's host code would set up, on zeroed memory. A block for each QP.
__global__ void connect(const __grid_constant__ Args args) {
    const int idx = blockIdx.x;
    mlx5::QueuePair& queue = args.queues[idx];
    queue.completions[threadIdx.x].counter_and_owner = ~0u;
    if (threadIdx.x != 0) return;

    doca_gpu_dev_verbs_qp& qp = args.qps[idx];
    qp.sq_wqe_num = qp.cq_sq.cqe_num = mlx5::kDepth;
    qp.sq_wqe_mask = qp.cq_sq.cqe_mask = mlx5::kDepth - 1;
    qp.sq_wqe_daddr = reinterpret_cast<uint8_t*>(queue.entries);
    qp.sq_db = reinterpret_cast<uint64_t*>(&queue.doorbell);
    qp.sq_dbrec = &queue.doorbell_record;
    qp.nic_handler = static_cast<doca_gpu_dev_verbs_nic_handler>(args.nic_handler);
    qp.cq_sq.cqe_daddr = reinterpret_cast<uint8_t*>(queue.completions);
    qp.cq_sq.cqe_size = sizeof(mlx5::Cqe);

    const Ends ends(args, idx);
    const uint32_t key = mlx5::swap_bytes(ends.rank);
    if (ends.peer != 0) return;
    ncclGinGdakiGPUContext& context = args.contexts[idx / args.num_ranks];
    context.gdqp = &qp;
    context.sink_buffer_lkey = key;
    context.last_issued_get = args.last_issued_get + idx;
    context.last_visible_get = args.last_visible_get + idx;
    set_use_mcst(context, args.use_mcst, 0);

    if (ends.context != 0) return;
    args.keys[ends.rank] = key;
    args.handles[ends.rank] = {args.keys, key};
    args.regions[ends.rank] = args.windows + ends.rank * args.window_bytes;
}

// Posts the gets of one QP, and flushes it.
__device__ void issue(const Args& args, int qp) {
    const Ends ends(args, qp);
    const ncclGinCtx gin = ends.gin(args);
    const size_t first = static_cast<size_t>(ends.rank) * args.num_requests, entry_bytes = args.entry_bytes;
    const auto get = [&](int request, bool rings) {
        ncclGinWindow_t window = args.handles + ends.rank;
        const size_t from = args.entries[first + request] * entry_bytes, to = args.table_bytes + request * entry_bytes;
        ncclGinApi_Get<kGdaki>::call(gin, ncclCoopThread{}, ends.peer, window, from, window, to, entry_bytes, false,
                                     nullptr, rings ? ncclGinOptFlagsDefault : ncclGinOptFlagsAggregateRequests);
    };

    int count = 0, held_back = -1;
    const int turn = args.requests_per_turn;
    for (int begin = ends.context * turn; begin < args.num_requests; begin += args.num_contexts * turn) {
        for (int request = begin; request < min(begin + turn, args.num_requests); ++request) {
            if (args.peers[first + request] != ends.peer) continue;
            if (++count == 1 && args.ring_last_get) held_back = request;
            else get(request, count % args.gets_per_ring == 0);
        }
    }
    if (held_back >= 0) get(held_back, true);
    if (count == 0) return;
    ncclGinApi_FlushAsync<kGdaki>::call(gin, ends.peer, args.tickets + qp, false, nullptr, ncclGinOptFlagsDefault);
}

__device__ void post_and_wait(const Args& args) {
    const int num_blocks = gridDim.x - args.first_poster_block();
    const int first_qp = warp_idx() * num_blocks + blockIdx.x - args.first_poster_block();
    if (first_qp == 0 && lane_idx() == 0) args.progress->start_ns = now_ns();
    if (lane_idx() == 0) {
        for (int qp = first_qp; qp < args.num_qps(); qp += kNumWarps * num_blocks) issue(args, qp);
        for (int qp = first_qp; qp < args.num_qps(); qp += kNumWarps * num_blocks)
            ncclGinApi_Wait<kGdaki>::call(Ends(args, qp).gin(args), args.tickets[qp], false, nullptr,
                                          cuda::memory_order_acquire, &args.progress->abort_flag);
        atomicMax(&args.progress->end_ns, now_ns());
    }
    block_leaves(&args.progress->num_blocks_left);
}

// Copies out every QP's counters until the posters leave, and frees them once nothing has moved for a while.
__device__ void watch(const Args& args) {
    for (int quiet_looks = 0;;) {
        const bool is_last_look = __syncthreads_and(args.posters_left());
        bool moved = false;
        for (int qp = threadIdx.x; qp < args.num_qps(); qp += kNumThreads) {
            const Ends ends(args, qp);
            const Signal* sources[] = {reinterpret_cast<Signal*>(&args.qps[qp].sq_rsvd_index), &args.queues[qp].rung,
                                       &args.queues[qp].completed};
            const int pair = ends.rank * args.num_ranks + ends.peer;
            Signal* counters = args.counters + (pair * args.num_contexts + ends.context) * 3;
            for (int i = 0; i < 3; ++i) {
                const Signal count = load_acquire(sources[i]);
                moved |= count != counters[i];
                counters[i] = count;
            }
        }
        quiet_looks = __syncthreads_or(moved) ? 0 : quiet_looks + 1;
        if (is_last_look && quiet_looks) return;
        if (quiet_looks == kQuietLooks) break;
        for (const uint64_t start_ns = now_ns(); now_ns() - start_ns < 1'000'000;) __nanosleep(50'000);
    }
    args.progress->stall.phase = Phase::kFetch;
    *const_cast<volatile uint32_t*>(&args.progress->abort_flag) = 1;
    // NCCL's wait for a free entry reads no abort flag. It ends once told that every entry has completed.
    for (int qp = threadIdx.x; qp < args.num_qps(); qp += kNumThreads)
        atomicMax(reinterpret_cast<unsigned long long*>(&args.qps[qp].cq_sq.cqe_ci), 1ull << 62);
}

__device__ void be_nic(const Args& args, int nic_block_idx) {
    const int rank = nic_block_idx / args.num_nic_sms, block_idx = nic_block_idx % args.num_nic_sms;
    const SoftwareNic nic{args.queues + rank * args.qps_per_rank(),
                          args.regions,
                          args.ports_free_ns + rank,
                          args.window_bytes,
                          args.num_ranks,
                          args.qps_per_rank(),
                          args.num_nic_sms,
                          args.nic_handler == DOCA_GPUNETIO_VERBS_NIC_HANDLER_CPU_PROXY,
                          args.latency_ns,
                          args.ns_per_byte};
    nic.serve(block_idx, Watchdog{&args.progress->stall}, [&] { return args.posters_left(); });
}

__global__ void __launch_bounds__(kNumThreads, 1) fetch(const __grid_constant__ Args args) {
    if (blockIdx.x == 0) watch(args);
    else if (blockIdx.x < args.first_poster_block()) be_nic(args, blockIdx.x - 1);
    else post_and_wait(args);
}

// Device memory that lasts for one run. It keeps the first error.
struct Arena {
    std::vector<void*> blocks;
    cudaError_t status = cudaSuccess;

    // Replaces a host pointer by one to a copy of its `count` elements, and a null pointer by one to zeros.
    template <typename T>
    void place(T*& pointer, size_t count) {
        void* block = nullptr;
        const size_t size_bytes = count * sizeof(T);
        if (status == cudaSuccess) status = cudaMalloc(&block, size_bytes);
        if (status == cudaSuccess)
            status = pointer ? cudaMemcpy(block, pointer, size_bytes, cudaMemcpyHostToDevice)
                             : cudaMemset(block, 0, size_bytes);
        blocks.push_back(block);
        pointer = static_cast<T*>(block);
    }

    ~Arena() { std::for_each(blocks.begin(), blocks.end(), cudaFree); }
};

const char* run(const EngramFetch& host, int run_idx) {
    Args args{host};
    const size_t num_ranks = host.num_ranks, num_qps = args.num_qps();
    Arena arena;
    arena.place(args.windows, num_ranks * host.window_bytes);
    arena.place(args.peers, num_ranks * host.num_requests);
    arena.place(args.entries, num_ranks * host.num_requests);
    arena.place(args.counters, num_qps * 3);
    arena.place(args.queues, num_qps);
    arena.place(args.qps, num_qps);
    arena.place(args.last_issued_get, num_qps);
    arena.place(args.last_visible_get, num_qps);
    arena.place(args.tickets, num_qps);
    arena.place(args.contexts, num_ranks * host.num_contexts);
    arena.place(args.handles, num_ranks);
    arena.place(args.keys, num_ranks);
    arena.place(args.regions, num_ranks);
    arena.place(args.ports_free_ns, num_ranks);
    arena.place(args.progress, 1);
    EPSIM_TRY(arena.status);

    connect<<<num_qps, mlx5::kDepth>>>(args);
    EPSIM_TRY(cudaGetLastError());
    // Cooperative, so that a grid that would not be resident all at once is an error and not a hang.
    void* parameters[] = {&args};
    EPSIM_TRY(cudaLaunchCooperativeKernel(fetch, host.num_sms, kNumThreads, parameters));

    Progress progress;
    EPSIM_TRY(cudaMemcpy(&progress, args.progress, sizeof(progress), cudaMemcpyDeviceToHost));
    *host.stall = progress.stall;
    host.times_ns[run_idx] = progress.end_ns - progress.start_ns;
    EPSIM_TRY(cudaMemcpy(host.counters, args.counters, num_qps * 3 * sizeof(Signal), cudaMemcpyDeviceToHost));
    if (run_idx < host.num_runs - 1) return nullptr;
    return message(cudaMemcpy(host.windows, args.windows, num_ranks * host.window_bytes, cudaMemcpyDeviceToHost));
}

}  // namespace

// Stops at the first run that stalls.
EPSIM_API epsim_engram_fetch(const EngramFetch* fetch, size_t args_bytes, cudaStream_t) {
    if (args_bytes != sizeof(EngramFetch)) return kSizeMismatch;
    for (int run_idx = 0; run_idx < fetch->num_runs && fetch->stall->phase == Phase::kNone; ++run_idx)
        if (const char* error = run(*fetch, run_idx)) return error;
    return nullptr;
}

}  // namespace epsim

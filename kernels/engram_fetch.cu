// An Engram-style fetch that posts its gets through NCCL's own GIN device code, to software NICs.
//
// As in DeepEP, only every 768th get on a QP rings the doorbell, and `flushAsync` and `wait` follow. Whether the
// doorbell is ever rung for the remaining gets depends on the NCCL headers that this file is compiled against. One
// thread posts to each QP, so requests take their slots in program order and the counts repeat exactly.
//
// All ranks are blocks of one kernel. The first block is the watchdog, then come every rank's NIC blocks, and then the
// blocks that post.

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
    Stall* stall;        // Out: its kind is kFetch if the watchdog had to abort the waits.
    uint64_t window_bytes, table_bytes;
    int num_ranks, num_contexts, num_requests, entry_bytes;
    int gets_per_doorbell, gets_per_block;
    int ring_last_get, use_mcst, nic_handler;
    int num_runs, num_sms, num_nic_sms, latency_ns;
    float ns_per_byte;
};

namespace {

constexpr auto kGdaki = NCCL_NET_DEVICE_GIN_GDAKI;
constexpr int kMaxIdlePolls = 200;  // Polls are 1 ms apart. They are counted, so that time spent descheduled is not.

struct Progress {
    Signal num_blocks_done;
    unsigned long long start_ns, end_ns;
    uint32_t abort_flag;
    Stall stall;
};

// The kernels' arguments, with all pointers to device memory. QPs are [rank][context][peer], which is NCCL's order.
struct Args : EngramFetch {
    mlx5::QueuePair* queues;
    doca_gpu_dev_verbs_qp* qps;
    uint64_t *last_issued_get, *last_visible_get;
    ncclGinRequest_t* flush_requests;
    ncclGinGdakiGPUContext* contexts;  // [rank][context]
    ncclGinGdakiMemHandle* handles;    // This and the next three are indexed by rank.
    uint32_t* keys;
    char** regions;
    unsigned long long* ports_free_ns;
    Progress* progress;

    __host__ __device__ int qps_per_rank() const { return num_contexts * num_ranks; }
    __host__ __device__ int num_qps() const { return num_ranks * qps_per_rank(); }
    __device__ int first_poster_block() const { return 1 + num_ranks * num_nic_sms; }
    __device__ bool posters_done() const {
        return load_acquire(&progress->num_blocks_done) == gridDim.x - first_poster_block();
    }
};

// The rank, GIN context and peer that a QP belongs to.
struct QpEndpoints {
    int rank, context, peer;

    __device__ QpEndpoints(const Args& args, int qp)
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

// Sets `use_mcst` if the field exists. NCCL versions that cannot skip the DUMP do not have it.
template <typename Context>
__device__ auto set_use_mcst(Context& context, bool value, int) -> decltype(void(context.use_mcst)) {
    context.use_mcst = value;
}
template <typename Context>
__device__ void set_use_mcst(Context&, bool, long) {}

// Sets up in zeroed memory what NCCL's host code would. It runs one block per QP.
__global__ void init_queue_pairs(const __grid_constant__ Args args) {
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

    const QpEndpoints endpoints(args, idx);
    const uint32_t key = mlx5::swap_bytes(endpoints.rank);
    if (endpoints.peer != 0) return;
    ncclGinGdakiGPUContext& context = args.contexts[idx / args.num_ranks];
    context.gdqp = &qp;
    context.sink_buffer_lkey = key;
    context.last_issued_get = args.last_issued_get + idx;
    context.last_visible_get = args.last_visible_get + idx;
    set_use_mcst(context, args.use_mcst, 0);

    if (endpoints.context != 0) return;
    args.keys[endpoints.rank] = key;
    args.handles[endpoints.rank] = {args.keys, key};
    args.regions[endpoints.rank] = args.windows + endpoints.rank * args.window_bytes;
}

// Posts the gets of one QP, and flushes it.
__device__ void post_gets(const Args& args, int qp) {
    const QpEndpoints endpoints(args, qp);
    const ncclGinCtx gin = endpoints.gin(args);
    const size_t first = static_cast<size_t>(endpoints.rank) * args.num_requests, entry_bytes = args.entry_bytes;
    const auto get = [&](int request, bool ring_doorbell) {
        ncclGinWindow_t window = args.handles + endpoints.rank;
        const size_t from = args.entries[first + request] * entry_bytes, to = args.table_bytes + request * entry_bytes;
        ncclGinApi_Get<kGdaki>::call(gin, ncclCoopThread{}, endpoints.peer, window, from, window, to, entry_bytes,
                                     false, nullptr,
                                     ring_doorbell ? ncclGinOptFlagsDefault : ncclGinOptFlagsAggregateRequests);
    };

    int count = 0, deferred_request = -1;
    const int gets_per_block = args.gets_per_block;
    for (int begin = endpoints.context * gets_per_block; begin < args.num_requests;
         begin += args.num_contexts * gets_per_block) {
        for (int request = begin; request < min(begin + gets_per_block, args.num_requests); ++request) {
            if (args.peers[first + request] != endpoints.peer) continue;
            if (++count == 1 && args.ring_last_get) deferred_request = request;
            else get(request, count % args.gets_per_doorbell == 0);
        }
    }
    if (deferred_request >= 0) get(deferred_request, true);
    if (count == 0) return;
    ncclGinApi_FlushAsync<kGdaki>::call(gin, endpoints.peer, args.flush_requests + qp, false, nullptr,
                                        ncclGinOptFlagsDefault);
}

__device__ void post_and_wait(const Args& args) {
    const int num_blocks = gridDim.x - args.first_poster_block();
    const int first_qp = warp_idx() * num_blocks + blockIdx.x - args.first_poster_block();
    if (first_qp == 0 && lane_idx() == 0) args.progress->start_ns = now_ns();
    if (lane_idx() == 0) {
        for (int qp = first_qp; qp < args.num_qps(); qp += kNumWarps * num_blocks) post_gets(args, qp);
        for (int qp = first_qp; qp < args.num_qps(); qp += kNumWarps * num_blocks)
            ncclGinApi_Wait<kGdaki>::call(QpEndpoints(args, qp).gin(args), args.flush_requests[qp], false, nullptr,
                                          cuda::memory_order_acquire, &args.progress->abort_flag);
        atomicMax(&args.progress->end_ns, now_ns());
    }
    count_block_done(&args.progress->num_blocks_done);
}

// Copies out every QP's counters until the posters are done, and aborts their waits if no counter changes for
// `kMaxIdlePolls` polls.
__device__ void run_watchdog(const Args& args) {
    for (int idle_polls = 0;;) {
        const bool is_last_poll = __syncthreads_and(args.posters_done());
        bool moved = false;
        for (int qp = threadIdx.x; qp < args.num_qps(); qp += kNumThreads) {
            const QpEndpoints endpoints(args, qp);
            const Signal* sources[] = {reinterpret_cast<Signal*>(&args.qps[qp].sq_rsvd_index), &args.queues[qp].rung,
                                       &args.queues[qp].completed};
            const int pair = endpoints.rank * args.num_ranks + endpoints.peer;
            Signal* counters = args.counters + (pair * args.num_contexts + endpoints.context) * 3;
            for (int i = 0; i < 3; ++i) {
                const Signal count = load_acquire(sources[i]);
                moved |= count != counters[i];
                counters[i] = count;
            }
        }
        idle_polls = __syncthreads_or(moved) ? 0 : idle_polls + 1;
        if (is_last_poll && idle_polls) return;
        if (idle_polls == kMaxIdlePolls) break;
        for (const uint64_t start_ns = now_ns(); now_ns() - start_ns < 1'000'000;) __nanosleep(50'000);
    }
    args.progress->stall.wait_kind = WaitKind::kFetch;
    *const_cast<volatile uint32_t*>(&args.progress->abort_flag) = 1;
    // NCCL's wait for a free entry reads no abort flag. It ends once told that every entry has completed.
    for (int qp = threadIdx.x; qp < args.num_qps(); qp += kNumThreads)
        atomicMax(reinterpret_cast<unsigned long long*>(&args.qps[qp].cq_sq.cqe_ci), 1ull << 62);
}

__device__ void run_nic(const Args& args, int nic_block_idx) {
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
    nic.serve(block_idx, Watchdog{&args.progress->stall}, [&] { return args.posters_done(); });
}

__global__ void __launch_bounds__(kNumThreads, 1) fetch(const __grid_constant__ Args args) {
    if (blockIdx.x == 0) run_watchdog(args);
    else if (blockIdx.x < args.first_poster_block()) run_nic(args, blockIdx.x - 1);
    else post_and_wait(args);
}

// Owns the device memory of one run, and keeps the first error.
struct DeviceAllocations {
    std::vector<void*> blocks;
    cudaError_t status = cudaSuccess;

    // Replaces a host pointer with a pointer to a device copy of its `count` elements. A null pointer gets zeros.
    template <typename T>
    void to_device(T*& pointer, size_t count) {
        void* block = nullptr;
        const size_t size_bytes = count * sizeof(T);
        if (status == cudaSuccess) status = cudaMalloc(&block, size_bytes);
        if (status == cudaSuccess)
            status = pointer ? cudaMemcpy(block, pointer, size_bytes, cudaMemcpyHostToDevice)
                             : cudaMemset(block, 0, size_bytes);
        blocks.push_back(block);
        pointer = static_cast<T*>(block);
    }

    ~DeviceAllocations() { std::for_each(blocks.begin(), blocks.end(), cudaFree); }
};

const char* run(const EngramFetch& host, int run_idx) {
    Args args{host};
    const size_t num_ranks = host.num_ranks, num_qps = args.num_qps();
    DeviceAllocations allocations;
    allocations.to_device(args.windows, num_ranks * host.window_bytes);
    allocations.to_device(args.peers, num_ranks * host.num_requests);
    allocations.to_device(args.entries, num_ranks * host.num_requests);
    allocations.to_device(args.counters, num_qps * 3);
    allocations.to_device(args.queues, num_qps);
    allocations.to_device(args.qps, num_qps);
    allocations.to_device(args.last_issued_get, num_qps);
    allocations.to_device(args.last_visible_get, num_qps);
    allocations.to_device(args.flush_requests, num_qps);
    allocations.to_device(args.contexts, num_ranks * host.num_contexts);
    allocations.to_device(args.handles, num_ranks);
    allocations.to_device(args.keys, num_ranks);
    allocations.to_device(args.regions, num_ranks);
    allocations.to_device(args.ports_free_ns, num_ranks);
    allocations.to_device(args.progress, 1);
    EPSIM_TRY(allocations.status);

    init_queue_pairs<<<num_qps, mlx5::kDepth>>>(args);
    EPSIM_TRY(cudaGetLastError());
    // The launch is cooperative, so that a grid that cannot be resident all at once is an error and not a hang.
    void* parameters[] = {&args};
    EPSIM_TRY(cudaLaunchCooperativeKernel(fetch, host.num_sms, kNumThreads, parameters));

    Progress progress;
    EPSIM_TRY(cudaMemcpy(&progress, args.progress, sizeof(progress), cudaMemcpyDeviceToHost));
    *host.stall = progress.stall;
    host.times_ns[run_idx] = progress.end_ns - progress.start_ns;
    EPSIM_TRY(cudaMemcpy(host.counters, args.counters, num_qps * 3 * sizeof(Signal), cudaMemcpyDeviceToHost));
    if (run_idx < host.num_runs - 1) return nullptr;
    return error_message(cudaMemcpy(host.windows, args.windows, num_ranks * host.window_bytes, cudaMemcpyDeviceToHost));
}

}  // namespace

// Runs the fetch `num_runs` times, and stops at the first run that stalls.
EPSIM_API epsim_engram_fetch(const EngramFetch* fetch, size_t args_bytes, cudaStream_t) {
    if (args_bytes != sizeof(EngramFetch)) return kSizeMismatch;
    for (int run_idx = 0; run_idx < fetch->num_runs && fetch->stall->wait_kind == WaitKind::kNone; ++run_idx)
        if (const char* error = run(*fetch, run_idx)) return error;
    return nullptr;
}

}  // namespace epsim

#include "queue_server.h"

#include <chrono>

namespace epsim::nic {
namespace {

constexpr int kMaxDepth = 32768;  // A 16-bit index must tell a full queue from an empty one.
constexpr size_t kStagingBytes = 4 << 20;
// A pass is kept short, so that doorbells and counters are read every few milliseconds under any load.
constexpr int kMaxRequestsPerPass = 512;
constexpr int kMaxBytesPerPass = 16 << 20;

double clock_us() {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <typename T>
T load(const char* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof(T));
    return value;
}

template <typename T>
T* allocate_filled(DeviceMemory& memory, size_t count, char fill) {
    return reinterpret_cast<T*>(memory.upload(std::vector<char>(count * sizeof(T), fill)));
}

mlx5::Cqe completion_of(int64_t index, int depth) {
    return {{}, index, 0, htobe32(static_cast<uint32_t>(index) << 16 | (index / depth & 1))};
}

// Calls `visit(first, count)` for each part of the indices [begin, end) that is contiguous in a ring.
template <typename Visit>
void for_each_run(int64_t begin, int64_t end, int depth, Visit visit) {
    for (int64_t count; begin < end; begin += count) {
        count = std::min(end - begin, depth - begin % depth);
        visit(begin, count);
    }
}

// The NIC sees only a QP's latest doorbell, so it takes each entry that one covers to have had a doorbell of its own.
// The outcome then does not depend on when it polls.
bool misses_doorbell(const Faults& faults, RequestKind kind) {
    return kind == RequestKind::kPut ? faults.drop_put_doorbell
                                     : kind == RequestKind::kSignal && faults.drop_signal_doorbell;
}

}  // namespace

int QueueFormat::num_qps() const {
    if (depth < 2 || depth > kMaxDepth || depth & (depth - 1))
        throw std::runtime_error("qp_depth is " + std::to_string(depth) + ", but must be a power of two from 2 to " +
                                 std::to_string(kMaxDepth));
    if (qps_per_peer < 1 || peer_ranks.empty()) throw std::runtime_error("there must be a peer, and a QP per peer");
    return qps_per_peer * peer_ranks.size();
}

QueueServer::QueueServer(DeviceMemory& memory, const Settings& settings, QueueFormat format)
    : settings_(settings),
      format_(std::move(format)),
      qps_(format_.num_qps()),
      batch_(memory, std::max(kStagingBytes, qps_.size() * std::max(sizeof(mlx5::Cqe), format_.posted_stride_bytes))),
      last_completions_(qps_.size()),
      random_(settings.seed) {
    const int num_qps = qps_.size(), num_peers = format_.peer_ranks.size();
    const size_t num_entries = qps_.size() * format_.depth;
    queues_ = {allocate_filled<QpDoorbell>(memory, num_qps, 0), allocate_filled<mlx5::Wqe>(memory, num_entries, ~0),
               allocate_filled<mlx5::Cqe>(memory, format_.has_completion_ring ? num_entries : num_qps, ~0), num_qps,
               format_.depth};
    std::memset(last_completions_.data(), ~0, num_qps * sizeof(mlx5::Cqe));
    for (int i = 0; i < num_qps; ++i) {
        qps_[i].peer_key = format_.is_ordered_by_qp ? i % num_peers : i / format_.qps_per_peer;
        qps_[i].qp = format_.is_ordered_by_qp ? i / num_peers : i % format_.qps_per_peer;
        qps_[i].peer = format_.peer_ranks[qps_[i].peer_key];
    }
}

bool QueueServer::serve(const Faults& faults, std::vector<RequestRecord>& landed) {
    poll();
    const double polled_us = clock_us();
    std::vector<int> busy;
    for (int i = 0; i < queues_.num_qps; ++i)
        if (qps_[i].posted > qps_[i].completed) busy.push_back(i);
    std::shuffle(busy.begin(), busy.end(), random_);

    bool has_fetched = false;
    for (int i : busy) has_fetched |= fetch(i, faults, polled_us);
    batch_.flush();

    requests_left_ = kMaxRequestsPerPass;
    bytes_left_ = kMaxBytesPerPass;
    for (int i : busy) deliver(qps_[i], faults, landed);
    // The batch keeps its writes in order, so no completion is visible before its data.
    bool has_completed = false;
    for (int i : busy) has_completed |= complete(i);
    if (has_completed && !format_.has_completion_ring)
        batch_.write(queues_.completions, last_completions_.data(), qps_.size() * sizeof(mlx5::Cqe));
    batch_.flush();
    return has_fetched || requests_left_ < kMaxRequestsPerPass;
}

void QueueServer::poll() {
    std::vector<QpDoorbell> words(qps_.size());
    const size_t size_bytes = words.size() * sizeof(QpDoorbell), stride = format_.posted_stride_bytes;
    batch_.read(queues_.doorbells, size_bytes,
                [&](const char* bytes) { std::memcpy(words.data(), bytes, size_bytes); });
    if (format_.posted)
        batch_.read(format_.posted, (words.size() - 1) * stride + sizeof(uint64_t), [&](const char* bytes) {
            for (size_t i = 0; i < words.size(); ++i) words[i].posted = load<uint64_t>(bytes + i * stride);
        });
    batch_.flush();

    for (size_t i = 0; i < words.size(); ++i) {
        Qp& qp = qps_[i];
        qp.posted = words[i].posted;
        const uint16_t num_new = (be32toh(static_cast<uint32_t>(words[i].doorbell)) >> 8) - qp.announced;
        const int64_t announced = format_.doorbell_is_count ? words[i].doorbell : qp.announced + num_new;
        // A 16-bit doorbell that seems to be ahead of the posts is an older one, which was stored out of order.
        if (announced <= qp.posted) qp.announced = std::max(qp.announced, announced);
    }
}

// Queues the reads of a QP's new entries, and returns whether any will be accepted.
bool QueueServer::fetch(int qp_idx, const Faults& faults, double now_us) {
    Qp& qp = qps_[qp_idx];
    const int64_t begin = qp.fetched();
    int64_t accepted_end = std::max(qp.announced, begin), end = accepted_end;
    if (faults.is_released) {
        // With no doorbell, an entry may be half written. So one pass finds its index, and only the next accepts it.
        accepted_end = qp.seen_written = std::max(accepted_end, qp.seen_written);
        end = std::max(accepted_end, std::min(qp.posted, begin + format_.depth));
        ring(qp, faults, now_us);
    }
    for_each_run(begin, end, format_.depth, [&](int64_t first, int64_t count) {
        const mlx5::Wqe* entries = queues_.entries + int64_t{qp_idx} * format_.depth + first % format_.depth;
        batch_.read(entries, count * sizeof(mlx5::Wqe), [=, &qp, &faults](const char* bytes) {
            for (int64_t index = first; index < first + count; ++index, bytes += sizeof(mlx5::Wqe)) {
                const auto wqe = load<mlx5::Wqe>(bytes);
                const EntryDecoder entry(wqe, format_.regions, qp.peer_key);
                if (index < accepted_end) {
                    accept(qp, entry);
                    if (!misses_doorbell(faults, qp.pending.back().request.kind)) ring(qp, faults, now_us);
                } else if (index == qp.seen_written && entry.has_index(index)) {
                    ++qp.seen_written;
                }
            }
        });
    });
    return accepted_end > begin;
}

void QueueServer::accept(Qp& qp, const EntryDecoder& entry) {
    const int64_t index = qp.fetched();
    Pending& pending = qp.pending.emplace_back();
    if (!entry.has_index(index)) {
        pending.is_skipped = true;
        ++qp.overruns;
        return;
    }
    try {
        pending.request = entry.decode();
    } catch (const BadEntry& error) {
        pending.is_skipped = true;
        if (first_bad_entry_.empty())
            first_bad_entry_ = "The software NIC refused entry " + std::to_string(index) + " of QP " +
                               std::to_string(qp.qp) + " to rank " + std::to_string(qp.peer) + ": " + error.what();
    }
}

// Counts all fetched entries as rung, and works out when a link of the set rate and latency would deliver them.
void QueueServer::ring(Qp& qp, const Faults& faults, double now_us) {
    const auto slowdown = faults.slowdown_by_peer.find(qp.peer);
    const double factor = slowdown == faults.slowdown_by_peer.end() ? 1 : slowdown->second;
    double& peer_free_us = peer_free_us_[qp.peer];
    for (; qp.rung < qp.fetched(); ++qp.rung) {
        if (faults.is_released) continue;
        Pending& pending = qp.pending[qp.rung - qp.completed];
        const double send_us = pending.request.size_bytes / (settings_.gbytes_s * 1e3);
        port_free_us_ = std::max(port_free_us_, now_us) + send_us;
        peer_free_us = std::max(peer_free_us, now_us) + send_us * factor;
        const int num_crossings = pending.request.kind == RequestKind::kGet ? 2 : 1;
        pending.due_us = std::max(port_free_us_, peer_free_us) + num_crossings * settings_.latency_us;
    }
    if (faults.is_released) port_free_us_ = peer_free_us = 0;
}

// Executes a QP's requests in order, as far as they are due. Only a late put lets others pass it.
void QueueServer::deliver(Qp& qp, const Faults& faults, std::vector<RequestRecord>& landed) {
    if (faults.cut_peers.count(qp.peer)) return;
    const double now_us = clock_us();
    for (int64_t i = 0; i < qp.rung - qp.completed && requests_left_ > 0 && bytes_left_ > 0; ++i) {
        Pending& pending = qp.pending[i];
        const Request& request = pending.request;
        if (pending.has_landed) continue;
        if (pending.due_us > now_us && !faults.is_released) {
            if (pending.is_late) continue;
            return;
        }
        if (request.kind == RequestKind::kPut && faults.puts_late_us > 0 && !pending.is_late) {
            // The delay counts from here, so that a backlog in this thread does not use it up.
            pending.is_late = true;
            pending.due_us = now_us + faults.puts_late_us;
            continue;
        }
        pending.has_landed = true;
        --requests_left_;
        bytes_left_ -= request.size_bytes;
        if (pending.is_skipped) continue;
        execute(request);
        landed.push_back({static_cast<int>(qp.peer), static_cast<int>(qp.qp), request.kind, request.size_bytes});
    }
}

void QueueServer::execute(const Request& request) {
    if (request.size_bytes == 0) return;
    if (request.kind == RequestKind::kPut) batch_.copy(request.remote, request.local, request.size_bytes);
    else if (request.kind == RequestKind::kGet) batch_.copy(request.local, request.remote, request.size_bytes);
    else if (request.local) batch_.fetch_add(request.remote, request.local, request.size_bytes, request.addend);
    else batch_.write(request.remote, request.inline_data, request.size_bytes);
}

// Completes the requests that have landed and have none before them that has not. Returns whether there were any.
bool QueueServer::complete(int qp_idx) {
    Qp& qp = qps_[qp_idx];
    const int64_t begin = qp.completed;
    for (; !qp.pending.empty() && qp.pending.front().has_landed; qp.pending.pop_front()) ++qp.completed;
    if (qp.completed == begin) return false;
    last_completions_[qp_idx] = completion_of(qp.completed - 1, format_.depth);
    if (!format_.has_completion_ring) return true;
    for_each_run(begin, qp.completed, format_.depth, [&](int64_t first, int64_t count) {
        std::vector<mlx5::Cqe> run;
        for (int64_t index = first; index < first + count; ++index) run.push_back(completion_of(index, format_.depth));
        mlx5::Cqe* ring = queues_.completions + int64_t{qp_idx} * format_.depth;
        batch_.write(ring + first % format_.depth, run.data(), count * sizeof(mlx5::Cqe));
    });
    return true;
}

}  // namespace epsim::nic

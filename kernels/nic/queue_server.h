// The logic of the software NIC. Each pass polls the doorbells, fetches the new entries, executes the requests that are
// due, and writes their completions. Only this NIC's own port is paced, so many senders to one rank do not slow each
// other.
#pragma once

#include <deque>
#include <map>
#include <random>
#include <set>
#include <string>

#include "copy_batch.h"
#include "request.h"

namespace epsim::nic {

// `SoftwareNicSettings` and `NicFaults` in epsim/backends/gpu/nic/settings_and_counters.py describe these two.
struct Settings {
    double gbytes_s, latency_us;
    uint64_t seed;
};

struct Faults {
    bool drop_put_doorbell = false, drop_signal_doorbell = false;
    double puts_late_us = 0;
    std::map<int, double> slowdown_by_peer;
    std::set<int> cut_peers;
    bool is_released = false;  // Whatever is posted is executed at once, with or without a doorbell.
};

// How the code that posts expects its queues to be.
struct QueueFormat {
    std::vector<Region> regions;  // [key]. The first keys are those of the peers.
    std::vector<int> peer_ranks;  // [key]
    int qps_per_peer;
    int depth;
    bool is_ordered_by_qp = false;     // QPs are ordered [QP][peer], and not [peer][QP].
    bool doorbell_is_count = false;    // A doorbell is a plain 64-bit count, and not the start of an entry.
    bool has_completion_ring = false;  // Each entry has its own completion.
    const char* posted = nullptr;      // The poster's own 64-bit counters, in place of `QpDoorbell::posted`.
    size_t posted_stride_bytes = 0;

    // Throws if the format is not valid.
    int num_qps() const;
};

// The counters only grow, and completed <= rung <= posted.
struct QpStatus {
    int64_t peer, qp, posted, rung, completed, overruns;
};

struct RequestRecord {
    int32_t peer, qp;
    RequestKind kind;
    uint32_t size_bytes;
};

class QueueServer {
public:
    // Allocates the queues, and all else that `serve` needs from the device.
    QueueServer(DeviceMemory& memory, const Settings& settings, QueueFormat format);

    // Makes one pass, and appends the requests that landed to `landed`. Returns whether it found anything to do.
    bool serve(const Faults& faults, std::vector<RequestRecord>& landed);

    const SendQueues& queues() const { return queues_; }
    std::vector<QpStatus> status() const { return {qps_.begin(), qps_.end()}; }
    const std::string& first_bad_entry() const { return first_bad_entry_; }

private:
    struct Pending {
        Request request;
        bool is_skipped = false;  // The entry was overwritten or refused. It completes, but does nothing.
        bool is_late = false, has_landed = false;
        double due_us = 0;
    };

    struct Qp : QpStatus {
        uint32_t peer_key;
        int64_t announced = 0;        // The entries that the poster's doorbell covers, whether or not it was missed.
        int64_t seen_written = 0;     // After a release: the entries that an earlier pass found written.
        std::deque<Pending> pending;  // The entries from `completed` on that have been fetched.

        int64_t fetched() const { return completed + pending.size(); }
    };

    void poll();
    bool fetch(int qp_idx, const Faults& faults, double now_us);
    void accept(Qp& qp, const EntryDecoder& entry);
    void ring(Qp& qp, const Faults& faults, double now_us);
    void deliver(Qp& qp, const Faults& faults, std::vector<RequestRecord>& landed);
    void execute(const Request& request);
    bool complete(int qp_idx);

    const Settings settings_;
    const QueueFormat format_;
    std::vector<Qp> qps_;
    CopyBatch batch_;
    SendQueues queues_;
    std::vector<mlx5::Cqe> last_completions_;  // [qp]
    std::mt19937_64 random_;
    double port_free_us_ = 0;             // The time at which everything rung so far has left the port.
    std::map<int, double> peer_free_us_;  // The same for the path to each peer, which a fault may slow.
    int64_t requests_left_ = 0, bytes_left_ = 0;  // What this pass may still deliver.
    std::string first_bad_entry_;
};

}  // namespace epsim::nic

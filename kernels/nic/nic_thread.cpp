#include "nic_thread.h"

#include <utility>

namespace epsim::nic {
namespace {

// Ranks may have one core each, which the NIC shares. It sleeps longer once it has been idle for some passes.
constexpr std::chrono::microseconds kShortSleep{20}, kLongSleep{250};
constexpr int kNumShortSleeps = 50;
constexpr double kPassTimeoutS = 5;

std::chrono::steady_clock::time_point deadline_after(double time_s) {
    const std::chrono::duration<double> time(std::clamp(time_s, 0.0, 1e6));
    return std::chrono::steady_clock::now() + std::chrono::duration_cast<std::chrono::nanoseconds>(time);
}

}  // namespace

void NicThread::start() {
    const Lock lock(mutex_);
    status_ = server_->status();
    landed_.clear();
    error_.clear();
    thread_ = std::thread(&NicThread::run, this);
    is_running_ = true;
}

void NicThread::stop() {
    Lock lock(mutex_);
    is_running_ = false;
    lock.unlock();
    pass_ended_.notify_all();
    if (thread_.joinable()) thread_.join();
}

void NicThread::close() {
    stop();
    const auto undo = std::exchange(undo_, nullptr);
    const char* failure = undo ? message_if_failed(undo) : nullptr;  // It fails if a kernel has trapped.
    server_.reset();
    memory_.reset();
    const Lock lock(mutex_);
    faults_ = {};
    if (failure && error_.empty()) error_ = failure;
}

void NicThread::run() {
    const char* failure = message_if_failed([&] {
        memory_->bind_thread();
        std::vector<RequestRecord> landed;
        for (uint64_t idle_passes = 0;; landed.clear()) {
            Lock lock(mutex_);
            if (!is_running_) return;
            const Faults faults = faults_;
            lock.unlock();

            idle_passes = server_->serve(faults, landed) ? 0 : idle_passes + 1;

            lock.lock();
            status_ = server_->status();
            landed_.insert(landed_.end(), landed.begin(), landed.end());
            if (error_.empty()) error_ = server_->first_bad_entry();
            ++num_passes_;
            lock.unlock();
            pass_ended_.notify_all();
            if (idle_passes) std::this_thread::sleep_for(idle_passes > kNumShortSleeps ? kLongSleep : kShortSleep);
        }
    });
    const Lock lock(mutex_);
    if (failure && error_.empty()) error_ = std::string("The software NIC stopped. ") + failure;
    is_running_ = false;
    pass_ended_.notify_all();
}

// Waits for the end of a pass that begins after this call. The one under way may have polled before it.
bool NicThread::wait_for_new_pass(Lock& lock, Deadline deadline) {
    const uint64_t needed = num_passes_ + 2;
    return pass_ended_.wait_until(lock, deadline, [&] { return !is_running_ || num_passes_ >= needed; }) && is_running_;
}

void NicThread::set_faults(Faults faults) {
    Lock lock(mutex_);
    wait_for_new_pass(lock, deadline_after(kPassTimeoutS));
    faults_ = std::move(faults);
    // A pass that began with the earlier faults must not see the doorbells that follow this call.
    wait_for_new_pass(lock, deadline_after(kPassTimeoutS));
}

void NicThread::release() {
    const Lock lock(mutex_);
    faults_ = {};
    faults_.is_released = true;
}

bool NicThread::drain(double timeout_s) {
    const Deadline deadline = deadline_after(timeout_s);
    Lock lock(mutex_);
    if (status_.empty()) return true;  // It has never had queues.
    // After a release, an entry with no doorbell counts as rung in the second pass that sees it.
    for (int i = 0; i < (faults_.is_released ? 2 : 1); ++i)
        if (!wait_for_new_pass(lock, deadline)) return false;
    const std::vector<QpStatus> at_call = status_;
    const auto is_drained = [&] {
        return std::equal(status_.begin(), status_.end(), at_call.begin(), at_call.end(), [&](auto& now, auto& then) {
            return now.completed >= then.rung || faults_.cut_peers.count(now.peer);
        });
    };
    pass_ended_.wait_until(lock, deadline, [&] { return !is_running_ || is_drained(); });
    return is_drained();
}

size_t NicThread::read_status(QpStatus* rows, size_t capacity) {
    const Lock lock(mutex_);
    if (status_.size() <= capacity) std::copy(status_.begin(), status_.end(), rows);
    return status_.size();
}

size_t NicThread::take_requests(RequestRecord* rows, size_t capacity) {
    const Lock lock(mutex_);
    if (landed_.size() > capacity) return landed_.size();
    std::copy(landed_.begin(), landed_.end(), rows);
    return std::exchange(landed_, {}).size();
}

std::string NicThread::error() {
    const Lock lock(mutex_);
    return error_;
}

}  // namespace epsim::nic

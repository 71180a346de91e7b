// The thread that runs a `QueueServer`, and what other threads may ask of it. They read only what it has published, so
// they never wait for the GPU without a deadline.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "queue_server.h"

#define EPSIM_NIC_API extern "C" __attribute__((visibility("default"))) const char*

namespace epsim::nic {

class NicThread {
public:
    explicit NicThread(const Settings& settings) : settings_(settings) {}

    // Without `close`, kernels may still use the queues, and freeing them would wait for those kernels.
    ~NicThread() {
        stop();
        static_cast<void>(memory_.release());
    }

    // Calls `set_up(memory)`, which must call `create_queues`, and starts the thread. If that fails, nothing is kept.
    template <typename SetUp>
    void open(SetUp set_up) {
        if (memory_) throw std::runtime_error("this NIC already has queues, so close it first");
        memory_ = open_device_memory();
        try {
            set_up(*memory_);
            start();
        } catch (...) {
            close();
            throw;
        }
    }

    const SendQueues& create_queues(QueueFormat format) {
        server_ = std::make_unique<QueueServer>(*memory_, settings_, std::move(format));
        return server_->queues();
    }

    // Has `close` call `undo` before it frees the queues.
    void on_close(std::function<void()> undo) { undo_ = std::move(undo); }

    void close();
    void set_faults(Faults faults);
    void release();
    bool drain(double timeout_s);

    // If `capacity` is enough, these two fill `rows`. They always return the number of rows.
    size_t read_status(QpStatus* rows, size_t capacity);
    size_t take_requests(RequestRecord* rows, size_t capacity);
    std::string error();

private:
    using Lock = std::unique_lock<std::mutex>;
    using Deadline = std::chrono::steady_clock::time_point;

    void start();
    void stop();
    void run();
    bool wait_for_new_pass(Lock& lock, Deadline deadline);

    const Settings settings_;
    std::unique_ptr<DeviceMemory> memory_;
    std::unique_ptr<QueueServer> server_;
    std::function<void()> undo_;
    std::thread thread_;

    std::mutex mutex_;  // It guards all that follows, and is never held during a call to the device.
    std::condition_variable pass_ended_;
    bool is_running_ = false;
    uint64_t num_passes_ = 0;
    Faults faults_;
    std::vector<QpStatus> status_;
    std::vector<RequestRecord> landed_;
    std::string error_;
};

// Runs `body` for a function of the C interface. Returns null, or a message that is valid until the thread's next call.
template <typename Body>
const char* message_if_failed(Body body) {
    thread_local std::string message;
    try {
        body();
        return nullptr;
    } catch (const std::exception& error) {
        message = error.what();
        return message.c_str();
    }
}

}  // namespace epsim::nic

// Lets Ctrl-C end a long build, which runs without the GIL and so without Python's signal handlers.
#pragma once

#include <atomic>
#include <chrono>
#include <ctime>
#include <thread>

namespace lazygraph::cpu {

class Interruption {
public:
    // Thrown by `poll`, in every thread that works on the build.
    struct Stop {};

    static constexpr std::chrono::milliseconds kInterval{50};

    // Of the build that this thread works on.
    static inline thread_local Interruption* current = nullptr;

    // Only the thread that makes this calls `is_interrupted`, and only in a build that outlasts kInterval.
    explicit Interruption(bool (*is_interrupted)()) : is_interrupted_(is_interrupted) { current = this; }
    ~Interruption() { current = outer_; }

    bool has_happened() const { return has_happened_; }

    void ask_if_due() {
        if (std::this_thread::get_id() != owner_ || has_happened_ || now() < due_) return;
        has_happened_ = is_interrupted_();
        due_ = now() + kInterval;
    }

    void poll() {
        ask_if_due();
        if (has_happened_) throw Stop{};
    }

private:
    // Read before every task, so it is the one that Linux only updates every few milliseconds.
    static std::chrono::nanoseconds now() {
#ifdef CLOCK_MONOTONIC_COARSE
        timespec time;
        clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
        return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
#else
        return std::chrono::steady_clock::now().time_since_epoch();
#endif
    }

    bool (*const is_interrupted_)();
    Interruption* const outer_ = current;  // a signal handler may build too
    const std::thread::id owner_ = std::this_thread::get_id();
    std::chrono::nanoseconds due_ = now() + kInterval;
    std::atomic<bool> has_happened_{false};
};

}  // namespace lazygraph::cpu

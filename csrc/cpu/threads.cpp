#include "cpu/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace lazygraph::cpu {
namespace {

// Waking a thread takes as long as building some crystals. So a waiting thread stays awake for this long,
// which bridges the phases of a batch, and the Python between two batches.
constexpr std::chrono::microseconds kStayAwake{300};

// Each worker starts on its own stretch of the tasks, and only then helps with the others'. So it meets the
// same atoms in every phase, and the same recycled memory in every batch. A cache line that another core
// wrote can take longer to fetch than one from memory.
class Job {
public:
    Job(const std::function<void(int64_t, int)>& work, int64_t tasks, int workers)
        : work_(work), stretches_(workers), first_failed_(tasks) {
        for (int worker = 0; worker < workers; ++worker) {
            stretches_[worker].next = tasks * worker / workers;
            stretches_[worker].end = tasks * (worker + 1) / workers;
        }
    }

    void drain(int worker) noexcept {
        Interruption::current = interruption_;
        for (size_t turn = 0; turn < stretches_.size(); ++turn) {
            Stretch& stretch = stretches_[(worker + turn) % stretches_.size()];
            for (int64_t task; (task = stretch.next++) < stretch.end && task < first_failed_;)
                run(task, worker);
        }
    }

    void rethrow() const {
        if (error_) std::rethrow_exception(error_);
    }

private:
    struct alignas(64) Stretch {
        std::atomic<int64_t> next;
        int64_t end;
    };

    void run(int64_t task, int worker) noexcept {
        try {
            interruption_->poll();
            work_(task, worker);
        } catch (...) {
            const std::lock_guard lock(failure_mutex_);
            if (task < first_failed_) first_failed_ = task, error_ = std::current_exception();
        }
    }

    const std::function<void(int64_t, int)>& work_;
    Interruption* const interruption_ = Interruption::current;
    std::vector<Stretch> stretches_;
    std::atomic<int64_t> first_failed_;
    std::mutex failure_mutex_;
    std::exception_ptr error_;
};

// A thread that never ends, and always is the same worker.
class alignas(64) Helper {
public:
    explicit Helper(int worker) {
        std::thread([this, worker] { serve(worker); }).detach();
    }

    void offer(Job& job) {
        job_ = &job;
        announce(State::offered);
    }

    // Takes the offer back, or waits until the helper has done its part.
    void dismiss() {
        change(State::offered, State::idle);
        while (state_ != State::idle) doze_until(State::idle), Interruption::current->ask_if_due();
    }

private:
    enum class State { idle, offered, working };

    [[noreturn]] void serve(int worker) {
        while (true) {
            doze_until(State::offered);
            if (!change(State::offered, State::working)) continue;
            job_->drain(worker);
            announce(State::idle);
        }
    }

    bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

    void announce(State state) {
        {
            const std::lock_guard lock(mutex_);
            state_ = state;
        }
        changed_.notify_all();
    }

    // May return early after a sleep. So a helper that wakes too late for one phase is awake for the next.
    void doze_until(State state) {
        const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
        do {
            if (state_ == state) return;
            std::this_thread::yield();
        } while (std::chrono::steady_clock::now() < bedtime);
        std::unique_lock lock(mutex_);
        if (state_ == state) return;
        // A caller that has run out of tasks is still the only one who can learn of Ctrl-C.
        state == State::idle ? void(changed_.wait_for(lock, Interruption::kInterval)) : changed_.wait(lock);
    }

    std::atomic<State> state_{State::idle};
    Job* job_ = nullptr;
    std::mutex mutex_;
    std::condition_variable changed_;
};

class ThreadPool {
public:
    void run(Job& job, int helpers) {
        const std::unique_lock is_ours(in_use_, std::try_to_lock);
        if (!is_ours) return job.drain(0);
        while (int(helpers_.size()) < helpers) helpers_.emplace_back(int(helpers_.size()) + 1);
        for (int helper = 0; helper < helpers; ++helper) helpers_[helper].offer(job);
        job.drain(0);
        for (int helper = 0; helper < helpers; ++helper) helpers_[helper].dismiss();
    }

private:
    std::mutex in_use_;
    std::deque<Helper> helpers_;
};

// Never destroyed, as its threads wait on it until the process ends. A forked child has none of those
// threads, and may have inherited a locked mutex, so it abandons the pool for a new one.
ThreadPool* pool = new ThreadPool;
[[maybe_unused]] const int renews_after_fork =
    pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });

}  // namespace

void run_on_pool(int threads, int64_t tasks, const std::function<void(int64_t, int)>& work) {
    const int workers = int(std::min<int64_t>(threads, tasks));
    Job job(work, tasks, workers);
    pool->run(job, workers - 1);
    job.rethrow();
}

}  // namespace lazygraph::cpu

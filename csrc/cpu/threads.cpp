#include "cpu/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

namespace lazygraph::cpu {
namespace {

// Waking a thread takes as long as building some crystals. So a waiting thread stays awake for this long,
// which bridges the phases of a batch, and the Python between two batches.
constexpr std::chrono::microseconds kStayAwake{200};

// A number that threads can wait on.
class Signal {
public:
    std::atomic<int> value{0};

    template <class Predicate> void wait_until(const Predicate& holds) {
        const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
        while (!holds(value) && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
        if (holds(value)) return;
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return holds(value); });
    }

    void add(int amount) {
        {
            const std::lock_guard lock(mutex_);
            value += amount;
        }
        changed_.notify_all();
    }

private:
    std::mutex mutex_;
    std::condition_variable changed_;
};

struct Job {
    const std::function<void(int64_t, int)>& work;
    const int64_t tasks;
    std::atomic<int64_t> next_task{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};

    void drain(int worker) noexcept {
        try {
            for (int64_t task; !failed && (task = next_task++) < tasks;) work(task, worker);
        } catch (...) {
            if (!failed.exchange(true)) error = std::current_exception();
        }
    }
};

class Pool {
public:
    void run(Job& job, int helpers) {
        const std::unique_lock is_ours(in_use_, std::try_to_lock);
        if (!is_ours) return job.drain(0);
        for (; threads_ < helpers; ++threads_) std::thread([this] { serve(); }).detach();
        job_ = &job;
        finished_.value = 0;
        vacancies_.add(helpers);
        job.drain(0);
        const int joined = helpers - vacancies_.value.exchange(0);
        finished_.wait_until([&](int finished) { return finished == joined; });
    }

private:
    [[noreturn]] void serve() {
        while (true) {
            vacancies_.wait_until([](int vacancies) { return vacancies > 0; });
            int worker = vacancies_.value;
            if (worker == 0 || !vacancies_.value.compare_exchange_strong(worker, worker - 1)) continue;
            job_->drain(worker);
            finished_.add(1);
        }
    }

    std::mutex in_use_;
    Signal vacancies_, finished_;
    Job* job_ = nullptr;  // read only by a thread that has taken a vacancy
    int threads_ = 0;
};

// Never destroyed, as its threads wait on it until the process ends. A forked child has none of those
// threads, and may have inherited a locked mutex, so it abandons the pool for a new one.
Pool* pool = new Pool;
[[maybe_unused]] const int renews_after_fork = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

}  // namespace

void run_on_pool(int threads, int64_t tasks, const std::function<void(int64_t, int)>& work) {
    Job job{work, tasks};
    pool->run(job, int(std::min<int64_t>(threads, tasks)) - 1);
    if (job.error) std::rethrow_exception(job.error);
}

}  // namespace lazygraph::cpu

// A small thread pool. OpenMP would share torch's runtime, and hangs after a fork.
#pragma once

#include <cstdint>
#include <functional>

#include "cpu/interruption.hpp"

namespace lazygraph::cpu {

void run_on_pool(int threads, int64_t tasks, const std::function<void(int64_t, int)>& work);

// Calls work(task, worker) for each task, with `worker` below `threads` and unique among running calls.
// The exception of the earliest task that fails reaches the caller, and later tasks may not run. A caller
// that finds the pool busy works alone. The caller must have made an Interruption.
template <class Work> void parallel_for(int threads, int64_t tasks, const Work& work) {
    if (threads > 1 && tasks > 1) return run_on_pool(threads, tasks, std::cref(work));
    for (int64_t task = 0; task < tasks; ++task) Interruption::current->poll(), work(task, 0);
}

// Calls work(begin, end, worker) on consecutive runs of at most `grain` of the `count` items.
template <class Work> void parallel_runs(int threads, int32_t count, int32_t grain, const Work& work) {
    parallel_for(threads, (int64_t(count) + grain - 1) / grain, [&](int64_t task, int worker) {
        const int32_t begin = int32_t(task * grain);
        work(begin, count - begin < grain ? count : begin + grain, worker);
    });
}

}  // namespace lazygraph::cpu

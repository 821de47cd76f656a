// Stands in for CUDA's language, so that the shipped .cu files compile and run on the host.
//
// The threads of a block are fibers that take turns at barriers, ballots and shuffles; blocks run one
// after another, last first, so that nothing can rely on their order. This shows logic, not races.
#pragma once

#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
inline void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
inline void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline thread_local dim3 threadIdx, blockIdx, gridDim;

namespace emulation {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 64 << 10;

// ucontext only starts a fiber. Its switches make a system call each, which builtin jumps do not.
struct Context {
    void* registers[5];
    const void* stack = nullptr;
    size_t stack_bytes = 0;
};

[[noreturn]] __attribute__((noinline, no_sanitize_address)) inline void jump_to(Context& context) {
    __builtin_longjmp(context.registers, 1);
}

struct Barrier {
    unsigned waiting = 0, generation = 0;
};

struct Warp {
    Barrier barrier;
    uint64_t posted[2][kWarpSize];  // by generation, as a fast lane posts again before a slow one has read
};

class Block {
public:
    void run(unsigned size, const std::function<void()>& kernel) {
        while (fibers_.size() < size) start_fiber();
        kernel_ = &kernel;
        running_ = size;
        barrier_ = {};
        warps_.assign(size / kWarpSize, {});
        for (unsigned thread = 0; thread < size; ++thread) fibers_[thread]->done = false;
        while (running_ > 0) {
            const uint64_t before = progress_;
            for (unsigned warp = 0; warp < size / kWarpSize; ++warp) run_warp(warp);
            if (progress_ != before) continue;
            fibers_.clear();
            throw std::logic_error("Emulated CUDA: threads wait at a barrier that others never reach");
        }
    }

    void sync_threads() { wait(barrier_, running_); }

    // Every lane posts a value, and gets to see them all.
    template <class T> const uint64_t* exchange(T value) {
        Warp& warp = warps_[threadIdx.x / kWarpSize];
        uint64_t* posted = warp.posted[warp.barrier.generation % 2];
        posted[threadIdx.x % kWarpSize] = 0;
        memcpy(&posted[threadIdx.x % kWarpSize], &value, sizeof value);
        wait(warp.barrier, kWarpSize);
        return posted;
    }

    static Block& current() {
        static thread_local Block block;
        return block;
    }

private:
    struct Fiber {
        std::unique_ptr<char[]> stack{new char[kStackBytes]};
        Context context;
        bool done = true;
    };

    void run_warp(unsigned warp) {
        for (uint64_t before = progress_ + 1; before != progress_;) {
            before = progress_;
            for (unsigned lane = kWarpSize; lane-- > 0;) {
                threadIdx.x = warp * kWarpSize + lane;
                if (!fibers_[threadIdx.x]->done) transfer(scheduler_, fibers_[threadIdx.x]->context);
            }
        }
    }

    void wait(Barrier& barrier, unsigned expected) {
        const unsigned generation = barrier.generation;
        ++progress_;
        if (++barrier.waiting == expected) barrier = {0, generation + 1};
        while (barrier.generation == generation) yield();
    }

    void yield() { transfer(fibers_[threadIdx.x]->context, scheduler_); }

    __attribute__((noinline, no_sanitize_address)) static void transfer(Context& from, Context& to,
                                                                        const ucontext_t* start = nullptr) {
        void* fake_stack = nullptr;
        __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
        if (__builtin_setjmp(from.registers) == 0) {
            if (start) setcontext(start);
            jump_to(to);
        }
        __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
    }

    void start_fiber() {
        threadIdx.x = unsigned(fibers_.size());
        Fiber& fiber = *fibers_.emplace_back(new Fiber);
        ucontext_t start;
        getcontext(&start);
        fiber.context.stack = start.uc_stack.ss_sp = fiber.stack.get();
        fiber.context.stack_bytes = start.uc_stack.ss_size = kStackBytes;
        makecontext(&start, serve, 0);
        transfer(scheduler_, fiber.context, &start);
    }

    static void serve() {
        Block& block = current();
        __sanitizer_finish_switch_fiber(nullptr, &block.scheduler_.stack, &block.scheduler_.stack_bytes);
        while (true) {
            block.yield();
            (*block.kernel_)();
            block.fibers_[threadIdx.x]->done = true;
            --block.running_, ++block.progress_;
        }
    }

    std::vector<std::unique_ptr<Fiber>> fibers_;
    std::vector<Warp> warps_;
    Barrier barrier_;
    Context scheduler_;
    const std::function<void()>* kernel_ = nullptr;
    unsigned running_ = 0;
    uint64_t progress_ = 0;
};

template <class T> T read_from_lane(T value, unsigned lane) {
    memcpy(&value, Block::current().exchange(value) + lane, sizeof value);
    return value;
}

}  // namespace emulation

// The kernels only ever name all lanes, so the masks are not read.
inline void __syncthreads() { emulation::Block::current().sync_threads(); }
inline void __syncwarp() { emulation::Block::current().exchange(0); }

inline unsigned __ballot_sync(unsigned, bool vote) {
    const uint64_t* votes = emulation::Block::current().exchange(vote);
    unsigned bits = 0;
    for (unsigned lane = 0; lane < emulation::kWarpSize; ++lane) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned bits) {
    return emulation::read_from_lane(value, (threadIdx.x % emulation::kWarpSize) ^ bits);
}

template <class T> T __shfl_up_sync(unsigned, T value, unsigned distance) {
    const unsigned lane = threadIdx.x % emulation::kWarpSize;
    return emulation::read_from_lane(value, lane >= distance ? lane - distance : lane);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline long long __double_as_longlong(double value) {
    long long bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

template <class T> T atomicAdd(T* target, T value) { return (*target += value) - value; }
template <class T> void atomicMax(T* target, T value) { *target = value > *target ? value : *target; }
template <class T> void atomicMin(T* target, T value) { *target = value < *target ? value : *target; }
inline int atomicCAS(int* target, int expected, int value) {
    return *target == expected ? std::exchange(*target, value) : *target;
}

inline void run_grid(dim3 blocks, unsigned threads, const std::function<void()>& kernel) {
    gridDim = blocks;
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
        for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) emulation::Block::current().run(threads, kernel);
}

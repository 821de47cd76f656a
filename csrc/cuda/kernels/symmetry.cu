// The reduction by symmetry, with a block for each structure. All its rounds are then one launch.
#include "cuda/kernels/scan.cuh"
#include "geometry/symmetry.hpp"

namespace lazygraph::cuda {

// The loops are not unrolled, which would use up the registers that so large a block may have.
struct WholeBlock {
    static constexpr int kWarps = kReductionBlockSize / kWarpSize;

    template <class Work> __device__ static void each(int32_t count, const Work& work) {
#pragma unroll 1
        for (int64_t member = threadIdx.x; member < count; member += kReductionBlockSize)
            work(int32_t(member));
        __syncthreads();
    }

    template <class Work> __device__ static int32_t sum(int32_t count, const Work& work) {
        int64_t share = 0, total;
#pragma unroll 1
        for (int32_t member = threadIdx.x; member < count; member += kReductionBlockSize)
            share += work(member);
        sum_before<kWarps>(share, total);
        return int32_t(total);
    }

    // Each thread takes a run of members, so that one running sum serves.
    template <class Test, class Store>
    __device__ static void number(int32_t count, const Test& test, const Store& store) {
        const int32_t run = count / kReductionBlockSize + 1;
        const int32_t begin = int32_t(threadIdx.x) * run, end = lesser(begin + run, count);
        int64_t share = 0, total;
        for (int32_t member = begin; member < end; ++member) share += test(member);
        int32_t number = int32_t(sum_before<kWarps>(share, total));
        for (int32_t member = begin; member < end; ++member)
            if (test(member)) store(member, number++);
        __syncthreads();
    }

    // The plain reads spare most threads the atomic. A stale one costs only time, as each value moves one
    // way.
    __device__ static int32_t claim(int32_t& slot, int32_t member) {
        const int32_t held = slot;
        return held == kEmpty ? atomicCAS(&slot, kEmpty, member) : held;
    }

    __device__ static void lower(int32_t& target, int32_t value) {
        if (value < target) atomicMin(&target, value);
    }

    __device__ static void raise(int32_t& target, int32_t value) {
        if (value > target) atomicMax(&target, value);
    }

    __device__ static void add(int64_t& target, int64_t value) { add_atomically(target, value); }
};

struct SharedScratch {
    char* memory;

    __device__ char* operator()(const Ranges& ranges) const {
        return memory + ranges.members_before() * Reduction::kBytesPerMember;
    }
};

// Unless it is told that one block on a multiprocessor will do, the compiler spills to fit more.
extern "C" __global__ void __launch_bounds__(kReductionBlockSize, 1) find_classes(Reduction batch) {
    find_classes_of<WholeBlock>(batch, int32_t(blockIdx.x), SharedScratch{batch.scratch});
}

extern "C" __global__ void __launch_bounds__(kReductionBlockSize, 1) write_classes(Reduction batch) {
    write_classes_of<WholeBlock>(batch, int32_t(blockIdx.x), SharedScratch{batch.scratch});
}

}  // namespace lazygraph::cuda

// What the threads of a warp do together, and how a thread finds its work.
#pragma once

#include "cuda/search.hpp"

namespace lazygraph::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int64_t thread_count() { return int64_t(gridDim.x) * kBlockSize; }
__device__ inline int64_t thread_number() { return int64_t(blockIdx.x) * kBlockSize + threadIdx.x; }
__device__ inline int64_t warp_number() { return thread_number() / kWarpSize; }
__device__ inline int warp_in_block() { return int(threadIdx.x / kWarpSize); }
__device__ inline int lane() { return int(threadIdx.x % kWarpSize); }

template <class T> __device__ T warp_sum(T value) {
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
}

__device__ inline double warp_max(double value) {
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
        value = fmax(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
}

// Gives each lane that wants one the next slot, and moves `next` past them all. Slots come from a ballot,
// not an atomic, so the order is the same on every run.
template <class T> __device__ T take_slot(T& next, bool wanted) {
    const unsigned takers = __ballot_sync(kAllLanes, wanted);
    const T slot = next + __popc(takers & ((1u << lane()) - 1));
    next += __popc(takers);
    return slot;
}

// CUDA has no atomic sum of signed 64-bit numbers, and the unsigned one gives the same bits.
__device__ inline void add_atomically(int64_t& target, int64_t value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&target), static_cast<unsigned long long>(value));
}

// Raises `target` to `value`, for doubles of one sign or zero, whose bits order them by magnitude.
// The plain read spares most threads the atomic.
__device__ inline void raise_magnitude(double& target, double value) {
    auto* bits = reinterpret_cast<unsigned long long*>(&target);
    const auto wanted = static_cast<unsigned long long>(__double_as_longlong(value));
    if (wanted > *bits) atomicMax(bits, wanted);
}

// Of the structures refused by then, the lowest is named. Threads that start later do nothing.
__device__ inline void refuse(const Search& search, Fault fault, int32_t structure) {
    if (fault != Fault::none)
        atomicMax(&search.totals->refusal,
                  static_cast<unsigned long long>(INT32_MAX - structure) << 8 | unsigned(fault));
}

// Sets `centre` to the atom of this warp. False, for all its lanes alike, if there is nothing to do.
__device__ inline bool claim_centre(const Search& search, int32_t& centre) {
    centre = int32_t(warp_number());
    return warp_number() < search.batch.num_atoms && __ballot_sync(kAllLanes, search.is_refused()) == 0;
}

}  // namespace lazygraph::cuda

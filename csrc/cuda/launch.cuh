// Launching kernels, and what the threads of a warp do together.
#pragma once

#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>

#include <stdexcept>
#include <string>

namespace lazygraph::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffff;
// Small blocks spread the 1,600 warps of a typical batch over all multiprocessors.
constexpr int kBlockSize = 128;
constexpr int kWarpsPerBlock = kBlockSize / kWarpSize;

inline void check(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

// This module's runtime is linked statically, and does not know which device torch's has chosen.
inline cudaStream_t enter(int device, uintptr_t stream) {
    check(cudaSetDevice(device));
    return reinterpret_cast<cudaStream_t>(stream);
}

template <class... Parameters, class... Arguments>
void launch_blocks(void (*kernel)(Parameters...), dim3 blocks, cudaStream_t stream,
                   const Arguments&... arguments) {
    if (blocks.x == 0) return;
    cudaLaunchConfig_t config{};
    config.gridDim = blocks;
    config.blockDim = dim3(kBlockSize);
    config.stream = stream;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Kernel, class... Arguments>
void launch_threads(Kernel kernel, int64_t threads, cudaStream_t stream, const Arguments&... arguments) {
    launch_blocks(kernel, dim3(unsigned((threads + kBlockSize - 1) / kBlockSize)), stream, arguments...);
}

template <class Kernel, class... Arguments>
void launch_warps(Kernel kernel, int64_t warps, cudaStream_t stream, const Arguments&... arguments) {
    launch_threads(kernel, warps * kWarpSize, stream, arguments...);
}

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

}  // namespace lazygraph::cuda

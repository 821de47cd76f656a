// Running sums in two launches, with no block waiting for another.
//
// A series has value(row, index) and store(row, index, sum), where `sum` includes the value at `index`.
#pragma once

#include "cuda/kernels/warp.cuh"

namespace lazygraph::cuda {

// Returns the sum over the threads before this one, and sets `total` to the sum over the block.
template <int kWarps = kWarpsPerBlock> __device__ int64_t sum_before(int64_t value, int64_t& total) {
    __shared__ int64_t warp_totals[kWarps];
    int64_t sum = value;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int64_t earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane() >= distance) sum += earlier;
    }
    const int warp = warp_in_block();
    if (lane() == kWarpSize - 1) warp_totals[warp] = sum;
    __syncthreads();
    total = 0;
    for (int other = 0; other < kWarps; ++other) {
        if (other < warp) sum += warp_totals[other];
        total += warp_totals[other];
    }
    __syncthreads();  // the next call writes warp_totals again
    return sum - value;
}

// Needs a block for each tile and row. A single tile needs no sum.
template <class Series> __device__ void sum_tiles(const Series& series, int64_t length, int64_t* tile_sums) {
    int64_t sum = 0, total;
    for (int item = 0; item < kItemsPerThread; ++item) {
        const int64_t index = int64_t(blockIdx.x) * kTileSize + item * kBlockSize + threadIdx.x;
        if (index < length) sum += series.value(blockIdx.y, index);
    }
    sum_before(sum, total);
    if (threadIdx.x == 0) tile_sums[int64_t(blockIdx.y) * gridDim.x + blockIdx.x] = total;
}

template <class Series>
__device__ void scan_tiles(const Series& series, int64_t length, const int64_t* tile_sums) {
    int64_t share = 0, earlier_tiles, total;
    for (unsigned tile = threadIdx.x; tile < blockIdx.x; tile += kBlockSize)
        share += tile_sums[int64_t(blockIdx.y) * gridDim.x + tile];
    sum_before(share, earlier_tiles);

    const int64_t begin = thread_number() * kItemsPerThread;
    int64_t values[kItemsPerThread], sum = 0;
    for (int item = 0; item < kItemsPerThread; ++item) {
        values[item] = begin + item < length ? series.value(blockIdx.y, begin + item) : 0;
        sum += values[item];
    }
    sum = earlier_tiles + sum_before(sum, total);
    for (int item = 0; item < kItemsPerThread; ++item)
        if (begin + item < length) series.store(blockIdx.y, begin + item, sum += values[item]);
}

}  // namespace lazygraph::cuda

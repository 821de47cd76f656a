// Sorts the atoms of large structures into their buckets, in the same order on every run.
#include "cuda/kernels/scan.cuh"

namespace lazygraph::cuda {

struct BinnedAtom {
    int32_t atom, first_atom, bucket;

    // Where the bucket starts among the points.
    __device__ int32_t begin(const Search& search) const {
        return first_atom + search.bucket_ptr[bucket] - search.bucket_ptr[first_atom];
    }
};

__device__ bool claim_atom(const Search& search, BinnedAtom& binned) {
    if (thread_number() >= search.batch.num_atoms || search.is_refused()) return false;
    const int32_t atom = int32_t(thread_number()), structure = search.structure_of[atom];
    const Grid& grid = search.grids[structure];
    const int32_t first_atom = search.layouts[structure].first_atom;
    binned = {atom, first_atom, first_atom + grid.bucket(search.sites[atom].fraction.as<float>())};
    return grid.binned;
}

struct BucketSizes {
    const int32_t* sizes;
    int32_t* ptr;

    __device__ int64_t value(unsigned, int64_t bucket) const { return sizes[bucket]; }
    __device__ void store(unsigned, int64_t bucket, int64_t sum) const { ptr[bucket + 1] = int32_t(sum); }
};

extern "C" __global__ void count_buckets(Search search) {
    BinnedAtom binned;
    if (claim_atom(search, binned))
        search.arrival[binned.atom] = atomicAdd(&search.bucket_sizes[binned.bucket], 1);
}

extern "C" __global__ void sum_buckets(Search search) {
    sum_tiles(BucketSizes{search.bucket_sizes, search.bucket_ptr}, search.batch.num_atoms, search.tile_sums);
}

extern "C" __global__ void scan_buckets(Search search) {
    scan_tiles(BucketSizes{search.bucket_sizes, search.bucket_ptr}, search.batch.num_atoms, search.tile_sums);
}

extern "C" __global__ void scatter_atoms(Search search) {
    BinnedAtom binned;
    if (claim_atom(search, binned))
        search.unordered[binned.begin(search) + search.arrival[binned.atom]] = binned.atom;
}

// The order of arrival differs between runs, so each atom moves to its rank within the bucket.
extern "C" __global__ void order_buckets(Search search) {
    BinnedAtom binned;
    if (!claim_atom(search, binned)) return;
    const int32_t begin = binned.begin(search), end = begin + search.bucket_sizes[binned.bucket];
    int32_t slot = begin;
    for (int32_t other = begin; other < end; ++other) slot += search.unordered[other] < binned.atom;
    search.points[slot] = {search.sites[binned.atom].fraction.as<float>(), binned.atom};
}

}  // namespace lazygraph::cuda

// The state of one search on the device, and its steps in the order that they run.
#pragma once

#include "cuda/grid.cuh"
#include "cuda/launch.cuh"
#include "geometry/outputs.hpp"

namespace lazygraph::cuda {

// All that the host waits for.
struct Totals {
    unsigned long long refusal;        // zero, or see refuse()
    unsigned long long crowded_edges;  // so far, of the atoms that have very many
    int64_t num_edges, num_triplets;

    Fault fault() const { return Fault(refusal & 0xff); }
    int32_t structure() const { return refusal ? INT32_MAX - int32_t(refusal >> 8) : 0; }
};

// One 16-byte load screens a candidate.
struct alignas(16) Point {
    Vec3f fraction;
    int32_t atom;
};

// Summed with integer atomics, whose order does not matter.
struct Degree {
    int32_t all, short_out, short_in;
    int32_t lost_triplets;  // to the line graph's exclusion
};

// Arrays have a row for each atom unless noted. They are carved out of one allocation of torch's.
struct Search {
    Batch batch;
    Rule rule;
    int64_t* counts;  // (3, B) the atoms, edges and triplets of each structure: an output

    // These start at zero.
    Totals* totals;
    int32_t* tallies;  // kLevels for each probed structure
    int32_t* bucket_sizes;
    int32_t* bucket_ptr;  // (N + 1) A structure's buckets start at its first atom.
    Degree* degrees;
    double* added_reach;  // the longest edge that another atom adds to this one
    int64_t* edge_ptr;    // (N + 1)

    Layout* layouts;  // (B)
    Grid* grids;      // (B)
    int32_t* structure_of;
    Site* sites;
    Point* points;  // by bucket, and then by atom
    int32_t* arrival;
    int32_t* unordered;
    Neighbor* last_selected;
    int64_t* tile_sums;

    size_t zeroed_bytes, total_bytes;

    // Of the structures refused by then, the lowest is named. Threads that start later do nothing.
    __device__ void refuse(Fault fault, int32_t structure) const {
        if (fault != Fault::none)
            atomicMax(&totals->refusal,
                      static_cast<unsigned long long>(INT32_MAX - structure) << 8 | unsigned(fault));
    }
    __device__ bool is_refused() const { return totals->refusal != 0; }

    __device__ Neighbor last_selected_by(int32_t atom) const {
        return rule.is_nearest() ? last_selected[atom] : everything_within(rule.cutoff);
    }
};

// Sets `centre` to the atom of this warp. False, for all its lanes alike, if there is nothing to do.
__device__ inline bool claim_centre(const Search& search, int32_t& centre) {
    centre = int32_t(warp_number());
    return warp_number() < search.batch.num_atoms && __ballot_sync(kAllLanes, search.is_refused()) == 0;
}

void prepare(const Search& search, bool may_bin, cudaStream_t stream);
void bin_atoms(const Search& search, cudaStream_t stream);
void find_last_selected(const Search& search, cudaStream_t stream);
void count(const Search& search, double max_edges, cudaStream_t stream);
template <class Real, class Index>
void fill(const Search& search, const GraphArrays<Real, Index>& arrays, int64_t num_edges, int64_t* tile_sums,
          cudaStream_t stream);

}  // namespace lazygraph::cuda

// What the host hands to the kernels. Each takes one of these structs, by value, and nothing else.
#pragma once

#include "cuda/grid.hpp"
#include "geometry/outputs.hpp"
#include "geometry/reduction.hpp"

// Every kernel with its parameter, in the order that they run.
#define LG_KERNELS(X)             \
    X(prepare_structures, Search) \
    X(locate_atoms, Search)       \
    X(finish_layouts, Search)     \
    X(count_buckets, Search)      \
    X(sum_buckets, Search)        \
    X(scan_buckets, Search)       \
    X(scatter_atoms, Search)      \
    X(order_buckets, Search)      \
    X(select_nearest, Search)     \
    X(count_edges, Search)        \
    X(find_faces, Search)         \
    X(find_crowded_faces, Search) \
    X(sum_degrees, Search)        \
    X(scan_degrees, Search)       \
    X(copy_tensors, Copies)       \
    X(write_edges, Search)        \
    X(write_faces, Search)        \
    X(link_edges, Search)         \
    X(scan_links, Search)         \
    X(pad_graph, Search)          \
    X(find_classes, Reduction)    \
    X(write_classes, Reduction)

namespace lazygraph::cuda {

constexpr int kWarpSize = 32;
// Small blocks spread the 1,600 warps of a typical batch over all multiprocessors.
constexpr int kBlockSize = 128;
constexpr int kWarpsPerBlock = kBlockSize / kWarpSize;
// One block reduces a whole structure by its symmetry, and mostly waits for memory.
constexpr int kReductionBlockSize = 512;
// That cut the Voronoi cells which do not fit in shared memory. Each takes 0.6 MB.
constexpr int kCrowdedWarps = 32;
// Of a running sum.
constexpr int kItemsPerThread = 16;
constexpr int kTileSize = kBlockSize * kItemsPerThread;

LG_INLINE int64_t count_tiles(int64_t length) { return (length + kTileSize - 1) / kTileSize; }

// All that the host waits for.
struct Totals {
    unsigned long long refusal;        // zero, or see refuse()
    unsigned long long crowded_edges;  // so far, of the atoms that have very many
    int64_t num_edges, num_triplets;
    int32_t num_crowded;  // Voronoi cells

    LG_INLINE Status status() const {
        if (!refusal) return {int64_t(Fault::none), 0, num_edges, num_triplets};
        return {int64_t(refusal & 0xff), INT32_MAX - int64_t(refusal >> 8), int64_t(crowded_edges), 0};
    }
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
    Outputs outputs;   // only its counts, until the edges are written
    double max_edges;  // past which the count may stop
    bool may_bin;      // whether a structure may be large enough for a cell list
    bool is_filling;   // or else counting

    // These start at zero.
    Totals* totals;
    int32_t* tallies;  // kLevels for each probed structure
    int32_t* bucket_sizes;
    int32_t* bucket_ptr;  // (N + 1) A structure's buckets start at its first atom.
    Degree* degrees;
    double* added_reach;  // the longest edge that another atom adds to this one
    int64_t* edge_ptr;    // (N + 1)
    int32_t* listed_faces;

    Layout* layouts;  // (B)
    Grid* grids;      // (B)
    int32_t* structure_of;
    Site* sites;
    Point* points;  // by bucket, and then by atom
    int32_t* arrival;
    int32_t* unordered;
    Neighbor* last_selected;
    int64_t* tile_sums;
    int32_t* crowded;                     // the atoms whose Voronoi cells do not fit in shared memory
    VoronoiCell<kMaxFaces>* large_cells;  // (kCrowdedWarps)

    LG_INLINE bool is_refused() const { return totals->refusal != 0; }

    LG_INLINE Neighbor last_selected_by(int32_t atom) const {
        return rule.is_nearest() ? last_selected[atom] : everything_within(rule.cutoff);
    }

    // The sums of the tiles of edges lie behind the links.
    LG_INLINE int64_t* link_tile_sums() const { return outputs.links + 3 * outputs.num_edges; }
};

// Within the device. The target is a multiple of 16.
struct Copy {
    const char* source;
    char* target;
    size_t bytes;  // of the source
    bool narrows;  // from float64 to float32
};

struct Copies {
    static constexpr int kMost = 32;
    Copy copies[kMost];
};

}  // namespace lazygraph::cuda

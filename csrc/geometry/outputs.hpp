// The arrays that a back end writes.
#pragma once

#include "geometry/batch.hpp"
#include "geometry/rule.hpp"

namespace lazygraph {

// The line graph in three numbers an edge. A centre's short edges come first, so the successors of an
// edge i -> j are one run of j's edges, less at most one.
struct Links {
    int64_t* first_successor;
    int64_t* skipped;      // the excluded successor, or kNothingSkipped
    int64_t* triplet_end;  // one past the edge's last triplet
};
constexpr int64_t kNothingSkipped = INT64_MAX;

template <class Real, class Index> struct GraphArrays {
    Index* batch;
    Index *centres, *neighbors;  // the rows of edge_index
    Shift* shifts;
    Vec3<Real>* vectors;
    Real* distances;
    bool* added;            // null unless the rule repeats edges
    Links links;            // null unless Triton expands them
    Index *first, *second;  // the rows of triplet_index
    Real* cosines;
};

// What a count found. Read as `Status` in lazygraph/engine/limits.py.
struct Status {
    int64_t fault, structure;  // a Fault, and the structure to name for it
    int64_t edges, triplets;   // of the batch; with a fault, at most an estimate
};

// For each structure.
struct Counts {
    int64_t *atoms, *edges, *triplets;
};

// An edge under Voronoi.
struct Face {
    Neighbor neighbor;
    double area;
};

// Where the tensors of a graph lie, whatever their types. Those that are not wanted are null.
struct Outputs {
    bool float64, int64;
    int64_t num_edges, num_triplets;  // the lengths of the tensors
    Counts counts;
    void *batch, *edge_index, *vectors, *distances, *face_areas, *triplet_index, *cosines;
    Shift* shifts;
    bool* added;
    int64_t* links;
    Face* faces;  // on a GPU, before they are in order

    // Only a padded graph needs these.
    Status* status;
    int64_t *numbers, *ptr;
    void *positions, *cell;
    Vec3<uint8_t>* pbc;

    // A branch for each store costs a kernel fewer registers than a copy of its loop for each type.
    LG_INLINE void write_index(void* array, int64_t at, int64_t value) const {
        int64 ? static_cast<int64_t*>(array)[at] = value : static_cast<int32_t*>(array)[at] = int32_t(value);
    }
    LG_INLINE void write_real(void* array, int64_t at, double value) const {
        float64 ? static_cast<double*>(array)[at] = value : static_cast<float*>(array)[at] = float(value);
    }

    LG_INLINE void write_edge(int64_t edge, int32_t centre, const Neighbor& neighbor, Vec3d vector,
                              bool is_added) const {
        write_index(edge_index, edge, centre);
        write_index(edge_index, num_edges + edge, neighbor.atom);
        shifts[edge] = neighbor.shift;
        for (int axis = 0; axis < 3; ++axis) write_real(vectors, 3 * edge + axis, vector[axis]);
        write_real(distances, edge, neighbor.distance);
        if (added) added[edge] = is_added;
    }

    LG_INLINE Links link_arrays() const { return {links, links + num_edges, links + 2 * num_edges}; }

    template <class Real, class Index> LG_INLINE GraphArrays<Real, Index> as() const {
        Index *centres = static_cast<Index*>(edge_index), *first = static_cast<Index*>(triplet_index);
        return {static_cast<Index*>(batch),
                centres,
                centres + num_edges,
                shifts,
                static_cast<Vec3<Real>*>(vectors),
                static_cast<Real*>(distances),
                added,
                links ? link_arrays() : Links{},
                first,
                first ? first + num_triplets : nullptr,
                static_cast<Real*>(cosines)};
    }
};

}  // namespace lazygraph

// The tensors of a reduction by symmetry, as both engines see them. lazygraph/engine/symmetry.py allocates
// them.
#pragma once

#include "geometry/vec3.hpp"

namespace lazygraph {

// A tensor of one of two dtypes. Templates would compile the whole reduction four times.
template <class Narrow, class Wide> struct Numbers {
    void* data;
    bool is_wide;

    LG_INLINE Wide operator[](int64_t at) const {
        return is_wide ? static_cast<const Wide*>(data)[at] : Wide(static_cast<const Narrow*>(data)[at]);
    }

    LG_INLINE void set(int64_t at, Wide value) const {
        if (is_wide)
            static_cast<Wide*>(data)[at] = value;
        else
            static_cast<Narrow*>(data)[at] = Narrow(value);
    }
};

using Indices = Numbers<int32_t, int64_t>;
using Reals = Numbers<float, double>;

// The atoms, the edges or the triplets of a batch, and their classes.
struct Members {
    int64_t count;
    const int64_t* stops;   // (B) where each structure's members end
    Indices ends;           // (2, count) the atoms of an edge, or the edges of a triplet
    Reals values;           // distances or cosines
    const double* columns;  // (count, num_columns) whatever else must agree within a class
    int32_t num_columns;

    // The first step writes these. Until the second, a class is named by its first member in the structure.
    Indices classes;
    int64_t* class_counts;  // (B)

    // The second step writes a row for each class.
    int64_t num_classes;
    const int64_t* class_stops;  // (B)
    int64_t* first_members;
    int64_t* multiplicity;
    Indices class_ends;
    Reals means;
};

struct Reduction {
    // Of scratch memory, for each atom, edge and triplet of a structure.
    static constexpr int kBytesPerMember = 48;
    // In one structure, so that the slots of its hash table can be counted in int32.
    static constexpr int64_t kMostMembers = (1 << 29) - 1;

    int32_t num_structures;
    double tolerance;
    const int64_t* numbers;
    Members atoms, edges, triplets;
    int64_t* is_refused;  // (B) 1 for a structure whose indices leave it, or that is too large
    char* scratch;        // on a GPU, for all structures at once
};

}  // namespace lazygraph

// Arithmetic on rows of three numbers, over which torch's loops take about as long as the search.
#pragma once

#include "geometry/vec3.hpp"

namespace lazygraph::cpu {

// Multiplies each atom's row by its structure's matrix, which is given by its columns. Sums as torch.bmm
// does.
inline void multiply_rows(const Vec3d* rows, const Rows<double>* columns, const int64_t* ptr,
                          int64_t num_structures, int64_t num_atoms, Vec3d* products) {
    for (int64_t atom = 0, structure = 0; atom < num_atoms; ++atom) {
        while (structure + 1 < num_structures && ptr[structure + 1] <= atom) ++structure;
        for (int axis = 0; axis < 3; ++axis)
            products[atom][axis] = 0.0 + dot(rows[atom], columns[structure][axis]);
    }
}

// Writes the shifts as floats, negated for the reverse edge of each pair. That is the one that was `added`,
// or with `by_atom` the one from the higher atom, where the two differ.
template <class Real>
void forward_shifts(const Shift* shifts, const int64_t* centres, const int64_t* neighbors, const bool* added,
                    bool by_atom, int64_t num_edges, Vec3<Real>* out) {
    static constexpr Real kSigns[] = {1, -1};  // a branch would be mispredicted for every other edge
    for (int64_t edge = 0; edge < num_edges; ++edge) {
        const bool is_reverse = by_atom ? centres[edge] + added[edge] > neighbors[edge] : added[edge];
        out[edge] = kSigns[is_reverse] * shifts[edge].as<Real>();
    }
}

}  // namespace lazygraph::cpu

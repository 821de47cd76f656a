// Shifts in the forms that models take. Torch's loops over rows of three take ten times as long.
#pragma once

#include <cstring>

#include "geometry/vec3.hpp"

namespace lazygraph::cpu {

// Writes the shifts as floats, negated for the reverse edge of each pair. That is the one that was `added`,
// or with `by_atom` the one from the higher atom, where the two differ.
template <class Real>
void forward_shifts(const Shift* shifts, const int64_t* centres, const int64_t* neighbors, const bool* added,
                    bool by_atom, int64_t num_edges, Vec3<Real>* out) {
    typedef int32_t Wholes __attribute__((vector_size(4 * sizeof(int32_t))));
    typedef Real Reals __attribute__((vector_size(4 * sizeof(Real))));
    static constexpr Reals kSigns[] = {{1, 1, 1, 1},
                                       {-1, -1, -1, -1}};  // a branch would often be mispredicted
    const auto write = [&](int64_t edge, size_t lanes) {
        const bool is_reverse = by_atom ? centres[edge] + added[edge] > neighbors[edge] : added[edge];
        Wholes shift{};
        memcpy(&shift, shifts + edge, lanes * sizeof(int32_t));
        const Reals row = kSigns[is_reverse] * __builtin_convertvector(shift, Reals);
        memcpy(out + edge, &row, lanes * sizeof(Real));
    };
    // A fourth lane is free, and the next edge writes over it.
    for (int64_t edge = 0; edge + 1 < num_edges; ++edge) write(edge, 4);
    if (num_edges > 0) write(num_edges - 1, 3);
}

// Writes the shifts as floats, and each one times the cell of its structure.
template <class Real>
void cartesian_shifts(const Shift* shifts, const Rows<Real>* cells, const int64_t* num_edges,
                      int64_t num_structures, Vec3<Real>* units, Vec3<Real>* cartesian) {
    for (int64_t structure = 0, edge = 0; structure < num_structures; ++structure) {
        const Rows<Real> cell = cells[structure];
        for (const int64_t end = edge + num_edges[structure]; edge < end; ++edge) {
            const Vec3<Real> unit = shifts[edge].as<Real>();
            units[edge] = unit;
            cartesian[edge] = combine(unit, cell);
        }
    }
}

}  // namespace lazygraph::cpu

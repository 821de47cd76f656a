// Shifts with one sign for both edges of a pair. Torch's loops over rows of three take ten times as long.
#pragma once

#include "geometry/vec3.hpp"

namespace lazygraph::cpu {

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

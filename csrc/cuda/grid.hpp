// The cell list of a large structure: bins over its fractions, folded into at most one bucket an atom.
//
// Bins a whole table apart share a bucket. That only adds candidates, so memory follows the atoms however
// empty the box is.
#pragma once

#include "geometry/radius.hpp"

namespace lazygraph::cuda {

// Below this, a warp tests all atoms sooner than it walks nine rows of bins.
constexpr int32_t kFewestBinnedAtoms = 512;

struct Grid {
    Vec3d bins_per_fraction;
    Vec3<int32_t> size;  // of the table; along a periodic axis it divides the bins of a cell
    bool binned;

    LG_INLINE int64_t bin(int axis, double fraction) const {
        return int64_t(floor(fraction * bins_per_fraction[axis]));
    }
    LG_INLINE int32_t fold(int axis, int64_t bin) const {
        const int32_t rest = int32_t(bin % size[axis]);
        return rest < 0 ? rest + size[axis] : rest;
    }
    LG_INLINE int32_t bucket(Vec3f fraction) const {
        int32_t bucket = 0;
        for (int axis = 0; axis < 3; ++axis)
            bucket = bucket * size[axis] + fold(axis, bin(axis, fraction[axis]));
        return bucket;
    }
};

LG_INLINE Grid make_grid(const Layout& layout) {
    constexpr double kMostBins = 1 << 30;
    const double width = layout.first_radius + screening_margin(layout, layout.first_radius);
    Vec3d bins{}, size{};
    for (int axis = 0; axis < 3; ++axis) {
        const bool periodic = layout.frame.periodic[axis];
        bins[axis] =
            periodic ? lesser(kMostBins, greater(1.0, floor(layout.frame.height[axis] / width))) : 1 / width;
        size[axis] = floor((layout.high[axis] - layout.low[axis]) * bins[axis]) + 2;
        if (periodic) size[axis] = lesser(size[axis], bins[axis]);
    }
    while (size[0] * size[1] * size[2] > layout.num_atoms) {
        const double longest = largest(size);
        for (int axis = 0; axis < 3; ++axis)
            if (size[axis] == longest) size[axis] = ceil(longest / 2);
    }
    for (int axis = 0; axis < 3; ++axis)
        if (layout.frame.periodic[axis]) bins[axis] = floor(bins[axis] / size[axis]) * size[axis];
    return {bins, size.as<int32_t>(), true};
}

}  // namespace lazygraph::cuda

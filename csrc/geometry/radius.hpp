// How far to search: the first radius, its growth, its limit, and the margin for float32 screening.
// Only speed depends on the first radius and the growth.
#pragma once

#include "geometry/voronoi.hpp"

namespace lazygraph {

// A structure with its frame and the region that its sites occupy.
struct Layout {
    Frame frame;
    Vec3d low, high;   // of the sites' fractions; the first atom is at zero
    double magnitude;  // the largest that `locate` gave
    Vec3d most_cells;  // that can lie between neighbors along each axis; finite only under Voronoi
    double first_radius;
    int32_t first_atom;
    int32_t num_atoms;

    LG_INLINE double extent(int axis) const { return (high[axis] - low[axis]) * frame.height[axis]; }
    LG_INLINE double cells_within(double radius, int axis) const {
        return lesser(radius / frame.height[axis], most_cells[axis]);
    }
};

constexpr double kPi = 3.141592653589793;
// In Å: the room that one layer of atoms takes, so that a flat molecule has a volume.
constexpr double kLayerThickness = 2.5;

// Beyond this radius there is nothing more to find.
LG_INLINE double final_radius(const Layout& layout, const Rule& rule) {
    const Vec3<bool> periodic = layout.frame.periodic;
    if (periodic[0] || periodic[1] || periodic[2]) return rule.cutoff;
    return lesser(rule.cutoff, norm(layout.high - layout.low));
}

// Half as far again holds over three times the atoms.
LG_INLINE double grow_radius(double radius, double limit) { return lesser(1.5 * radius, limit); }

// Enough that few atoms need a second, wider search. Tuned on crystals and MOFs, Nearest at k = 12.
LG_INLINE double wanted_candidates(const Rule& rule) { return rule.is_voronoi() ? 70 : 1.4 * rule.k + 4; }

// A screening distance in float32 is within this of the distance that decides.
LG_INLINE double screening_margin(const Layout& layout, double radius) {
    double local = radius, summed = layout.magnitude;
    for (int axis = 0; axis < 3; ++axis) {
        const double cells = layout.frame.periodic[axis] ? radius / layout.frame.height[axis] : 0;
        local += (layout.high[axis] - layout.low[axis] + cells) * norm(layout.frame.basis[axis]);
        summed += (cells + 2) * layout.frame.weight[axis];
    }
    // 16 roundings in float32 and 128 in float64, with a floor whose square does not underflow.
    return 0x1p-20 * local + 0x1p-46 * summed + 1e-15;
}

// The number of lattice points in a box around a sphere, of which the sphere holds about half.
LG_INLINE double own_images(const Layout& layout, double radius) {
    double count = 1;
    for (int axis = 0; axis < 3; ++axis)
        if (layout.frame.periodic[axis]) count *= greater(1.0, 2 * layout.cells_within(radius, axis));
    return count;
}

// With this many in the box, even a skewed cell has more than kMaxNeighbors in the sphere.
constexpr double kSurelyTooMany = 8.0 * kMaxNeighbors;

// Refuses a radius whose images are too many to visit, or have shifts past int32.
LG_INLINE Fault check_radius(const Layout& layout, double radius) {
    if (own_images(layout, radius) > kSurelyTooMany) return Fault::too_many_neighbors;
    double shift = 0;
    for (int axis = 0; axis < 3; ++axis)
        shift += (layout.cells_within(radius, axis) + 2) * largest(magnitudes(layout.frame.steps[axis]));
    return shift <= kMaxShiftTerm ? Fault::none : Fault::shift_overflow;
}

// Every pair within this radius is selected, or passed over as too close.
LG_INLINE double sure_radius(const Rule& rule) {
    return rule.is_radius() ? rule.cutoff
                            : lesser(rule.cutoff, greater(rule.tie_tolerance, rule.min_distance));
}

// Starts the layout of a structure, as far as its cell alone decides it.
LG_INLINE Fault start_layout(const Batch& batch, const Rule& rule, int32_t structure, Layout& layout) {
    layout = {};
    if (!has_sound_ptr(batch, structure)) return Fault::bad_ptr;
    layout.first_atom = int32_t(batch.ptr[structure]);
    layout.num_atoms = int32_t(batch.ptr[structure + 1]) - layout.first_atom;
    const Fault fault = make_frame(batch.cells[structure], batch.pbc[structure], layout.frame);
    if (fault != Fault::none || layout.num_atoms == 0) return fault;
    for (int axis = 0; axis < 3; ++axis) {
        if (rule.is_voronoi() && !layout.frame.periodic[axis]) return Fault::open_axis;
        layout.most_cells[axis] = rule.is_voronoi() ? cells_in_box(layout.frame, axis) : infinity();
    }
    return check_radius(layout, sure_radius(rule));
}

// The radius that holds the wanted candidates, going by the occupied volume. In a needle or a pancake of a
// cell, an atom's own images along the short axes supply them sooner.
LG_INLINE double radius_from_volume(const Layout& layout, const Rule& rule) {
    const Frame& frame = layout.frame;
    const double wanted = wanted_candidates(rule);
    double volume = fabs(dot(frame.basis[0], cross(frame.basis[1], frame.basis[2])));
    double radius = infinity();
    for (int axis = 0; axis < 3; ++axis) {
        const int next = (axis + 1) % 3;
        const double filled = (layout.extent(axis) + kLayerThickness) / frame.height[axis];
        volume *= frame.periodic[axis] ? lesser(1.0, filled) : filled;
        if (!frame.periodic[axis]) continue;
        radius = lesser(radius, wanted * frame.height[axis] / 2);
        if (frame.periodic[next])
            radius = lesser(radius, sqrt(wanted * frame.height[axis] * frame.height[next] / kPi));
    }
    return lesser(radius, cbrt(wanted * volume / (layout.num_atoms * 4 * kPi / 3)));
}

// Clusters far apart fill almost none of their volume. So in a large structure, a few probe atoms tally
// their distances to all others on a logarithmic scale.
constexpr int32_t kLargeStructure = 1024;
constexpr int kProbes = 8;
constexpr int kLevels = 512;  // the exponent and first mantissa bit of a squared distance in float32

LG_INLINE bool is_probed(const Layout& layout, const Rule& rule) {
    return !rule.is_radius() && layout.num_atoms >= kLargeStructure;
}

LG_INLINE int32_t probe_atom(const Layout& layout, int probe) {
    return layout.first_atom + int32_t(int64_t(layout.num_atoms) * (2 * probe + 1) / (2 * kProbes));
}

LG_INLINE int distance_level(const Frame& frame, const Site& a, const Site& b) {
    const Vec3d vector = combine(a.fraction - b.fraction, frame.basis);
    const float square = float(dot(vector, vector));
    uint32_t bits;
    memcpy(&bits, &square, sizeof bits);
    return int(bits >> 22) & (kLevels - 1);
}

LG_INLINE int32_t wanted_tally(const Rule& rule) { return int32_t(kProbes * wanted_candidates(rule)); }

// Level zero is left out: it holds the probes themselves, and atoms on top of them.
LG_INLINE double radius_from_tally(const int32_t* tally, const Rule& rule) {
    int64_t total = 0;
    for (int level = 1; level + 1 < kLevels; ++level) {
        total += tally[level];
        if (total < wanted_tally(rule)) continue;
        const uint32_t bits = uint32_t(level + 1) << 22;
        float square;
        memcpy(&square, &bits, sizeof square);
        return sqrt(double(square));
    }
    return infinity();
}

// Completes a layout whose bounds are known. `tally` is read only for a probed structure.
LG_INLINE Fault finish_layout(Layout& layout, const Rule& rule, const int32_t* tally) {
    if (layout.num_atoms == 0) return Fault::none;
    const double sure = sure_radius(rule);
    bool all_within_reach = true;
    for (int axis = 0; axis < 3; ++axis)
        all_within_reach &=
            2 * (layout.frame.periodic[axis] ? layout.frame.height[axis] : layout.extent(axis)) <= sure;
    if (all_within_reach && layout.num_atoms * own_images(layout, sure) > kSurelyTooMany)
        return Fault::too_many_neighbors;

    double radius = infinity();
    if (!rule.is_radius()) {
        radius = radius_from_volume(layout, rule);
        if (is_probed(layout, rule)) radius = lesser(radius, radius_from_tally(tally, rule));
        radius = greater(radius, greater(sure, 1e-12));
    }
    layout.first_radius = lesser(radius, final_radius(layout, rule));
    return check_radius(layout, layout.first_radius);
}

}  // namespace lazygraph

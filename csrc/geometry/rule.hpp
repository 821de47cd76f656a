// The pair decision: which pairs are edges, and which edges form triplets.
//
// Every back end decides with these functions, in float64 and without fused multiply-add, so all find
// the same sets. An atom *selects* its neighbors up to a last one; a symmetric graph then *adds*
// the reverse of each selected edge that lacks it.
#pragma once

#include "geometry/vec3.hpp"

namespace lazygraph {

// Mirrored in lazygraph/engine/job.py, which describes each field.
enum class Exclude : int32_t { nothing, reverse, same };
enum class Repeats : int32_t { never, own_images, always };

// The side of the table of pair cutoffs. Its last row and column serve every number that is no element.
constexpr int64_t kTableSide = 120;

LG_INLINE int64_t place_in_table(int64_t number) {
    return number >= 0 && number < kTableSide ? number : kTableSide - 1;
}

struct Rule {
    const double* pair_cutoffs;  // symmetric, by atomic numbers; null if all pairs have `cutoff`
    double cutoff;
    double min_distance;
    double tie_tolerance;
    double line_cutoff;
    double min_area;
    int32_t k;
    Exclude exclude;
    Repeats repeats;
    bool cut_ties;
    bool symmetric;
    bool shift_first;
    bool skip_own_images;

    LG_INLINE bool is_nearest() const { return k > 0; }
    LG_INLINE bool is_voronoi() const { return min_area > 0; }
    // The other rules search each atom as far as it needs.
    LG_INLINE bool is_radius() const { return !is_nearest() && !is_voronoi(); }
    LG_INLINE bool has_line_graph() const { return line_cutoff > 0; }
    // Within a radius, each end of a pair selects the other anyway.
    LG_INLINE bool adds_edges() const { return symmetric && !is_radius(); }
    // Only short edges form triplets. They come first among their centre's edges.
    LG_INLINE bool is_short(double distance) const { return distance <= line_cutoff; }
    LG_INLINE bool has_long_edges() const { return has_line_graph() && line_cutoff < cutoff; }

    // The row of the pair cutoffs for an atomic number, or null.
    LG_INLINE const double* cutoffs_from(int64_t number) const {
        return pair_cutoffs ? pair_cutoffs + place_in_table(number) * kTableSide : nullptr;
    }
};

// The far end of an edge. Neighbors are ordered by (distance, atom, shift).
struct Neighbor {
    double distance;
    int32_t atom;
    Shift shift;
};

LG_INLINE bool operator<(const Neighbor& a, const Neighbor& b) {
    if (a.distance != b.distance) return a.distance < b.distance;
    if (a.atom != b.atom) return a.atom < b.atom;
    if (a.shift[0] != b.shift[0]) return a.shift[0] < b.shift[0];
    if (a.shift[1] != b.shift[1]) return a.shift[1] < b.shift[1];
    return a.shift[2] < b.shift[2];
}

// A bound that sorts after every neighbor at `distance`.
LG_INLINE Neighbor everything_within(double distance) { return {distance, INT32_MAX, {}}; }

LG_INLINE bool selects(const Rule& rule, const Neighbor& last, const Neighbor& neighbor) {
    return (neighbor.distance > rule.min_distance) & !(last < neighbor);
}

// `cutoffs` is the centre's row of the pair cutoffs, or null.
LG_INLINE bool is_within_pair_cutoff(const double* cutoffs, const int64_t* numbers,
                                     const Neighbor& neighbor) {
    return !cutoffs || neighbor.distance <= cutoffs[place_in_table(numbers[neighbor.atom])];
}

// The last neighbor that an atom selects, given its k-th. Ties do not chain and never pass the cutoff.
LG_INLINE Neighbor last_selected(const Rule& rule, const Neighbor& kth) {
    return rule.cut_ties ? kth : everything_within(lesser(kth.distance + rule.tie_tolerance, rule.cutoff));
}

// Exactly antisymmetric: the reverse edge gets the negated vector, bit for bit.
LG_INLINE Vec3d edge_vector(Vec3d centre, Vec3d neighbor, Shift shift, const Rows<double>& cell) {
    return (neighbor - centre) + combine(shift.as<double>(), cell);
}

// `T` is double, or a SIMD vector of doubles.
template <class T>
LG_INLINE T squared_distance(const Rule& rule, Vec3<T> centre, Vec3<T> neighbor, Vec3<T> shift,
                             const Rows<T>& cell) {
    const Vec3<T> offset = combine(shift, cell);
    const Vec3<T> vector = rule.shift_first ? (offset + neighbor) - centre : (neighbor - centre) + offset;
    return dot(vector, vector);
}

LG_INLINE double pair_distance(const Rule& rule, Vec3d centre, Vec3d neighbor, Shift shift,
                               const Rows<double>& cell) {
    return sqrt(squared_distance(rule, centre, neighbor, shift.as<double>(), cell));
}

// The edge from `centre` to `neighbor`, as the neighbor sees it.
LG_INLINE Neighbor reverse_of(const Rule& rule, const Vec3d* positions, const Rows<double>& cell,
                              int32_t centre, const Neighbor& neighbor) {
    const double distance = rule.shift_first ? pair_distance(rule, positions[neighbor.atom],
                                                             positions[centre], -neighbor.shift, cell)
                                             : neighbor.distance;
    return {distance, centre, -neighbor.shift};
}

// Whether a selected edge adds its reverse, given whether the other end selects that reverse itself.
LG_INLINE bool adds_reverse(const Rule& rule, bool own_image, bool mutual) {
    const bool repeated =
        rule.repeats == Repeats::always || (rule.repeats == Repeats::own_images && own_image);
    return rule.adds_edges() && (repeated || !mutual);
}

// Whether a short edge loses one of its successors to the line graph's exclusion.
LG_INLINE bool loses_successor(const Rule& rule, bool own_image, bool has_reverse) {
    return rule.exclude == Exclude::reverse ? has_reverse : rule.exclude == Exclude::same && own_image;
}

}  // namespace lazygraph

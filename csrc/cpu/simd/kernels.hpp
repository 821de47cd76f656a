// The inner loops. kernels.cpp is compiled once for each SIMD level, and a level is chosen at run time.
// This header holds no library templates, whose copies the linker would mix between levels.
#pragma once

#include "geometry/lattice.hpp"
#include "geometry/outputs.hpp"

namespace lazygraph::cpu {

// Kernels read and write whole vectors, so their arrays need this many elements beyond the end.
constexpr int kPadding = 32;
// Edges are read this many at a time, so a list of them must be followed by images of real atoms.
constexpr int kEdgesAtOnce = 4;

template <class T> struct Interval {
    T low, high;
};

struct Range {
    int32_t begin, end;
};

// A periodic image of an atom. As the far end of an edge, it has that edge's shift. In a cloud, it has the
// shift seen from a centre whose home is zero.
struct Image {
    int32_t atom;
    Shift shift;
};

struct Cloud {
    Vec3<float*> points;
    Image* images;
};

struct Narrowed {
    int32_t kept, below;
};

// Its short edges come first. Among those, and among the rest, the selected come before the added.
struct AtomEdges {
    Image* ends;
    int32_t count, num_selected, num_short;
};

// Lists lie in the order in which they were finished, which in a large structure defeats the hardware's
// prefetch. So a loop over atoms below `end` asks for one that it will need soon.
LG_INLINE void prefetch_edges_ahead(const AtomEdges* edges, int32_t atom, int32_t end) {
    constexpr int kAtomsAhead = 4, kCacheLines = 4;
    if (end - atom <= kAtomsAhead) return;
    for (int line = 0; line < kCacheLines; ++line)
        __builtin_prefetch(reinterpret_cast<const char*>(edges[atom + kAtomsAhead].ends) + 64 * line);
}

// Consecutive atoms whose edges or triplets are to be written. Nothing is written outside of those, so runs
// can be filled in parallel.
template <class Real, class Index> struct AtomRun {
    Range atoms;
    int32_t first_structure;
    Batch batch;
    Rule rule;
    const AtomEdges* edges;
    const int64_t *edge_ptr, *triplet_ptr;
    GraphArrays<Real, Index> out;
    // Scratch that the edges leave for the line graph: their unit vectors, and a hash of each far end.
    Vec3<Real*> directions;
    uint32_t* tags;
};

template <class Real, class Index> struct Writers {
    void (*write_edges)(const AtomRun<Real, Index>&);
    // Writes the triplets, or the links where the outputs have those. Needs the edges of all atoms.
    void (*write_line_graph)(const AtomRun<Real, Index>&);
};

struct Kernels : Writers<float, int32_t>,
                 Writers<float, int64_t>,
                 Writers<double, int32_t>,
                 Writers<double, int64_t> {
    const char* name;
    // Lists the images of `atoms` whose fractions lie in `window`. Returns how many.
    int32_t (*list_images)(const Frame& frame, const Interval<Vec3d>& window, const Site* sites, Range atoms,
                           Cloud cloud);
    // Lists the points of `ranges` within the radius, with their squared distances. Returns how many.
    int32_t (*screen)(const Cloud& cloud, const Range* ranges, int num_ranges, Vec3f centre,
                      float radius_squared, int32_t* hits, float* squares);
    // Lists the hits whose square is above the band's low end and at most its high one.
    Narrowed (*narrow)(const int32_t* hits, const float* squares, int32_t count, Interval<float> band,
                       int32_t* kept);
    // The k-th smallest, counting from one, in quadratic time. Overwrites the padding.
    float (*kth_float)(float* values, int32_t count, int32_t k);
    double (*kth_double)(double* values, int32_t count, int32_t k);
    // Turns hits into the far ends of a centre's edges, and pads both with the first.
    void (*look_up)(const Image* images, int32_t* hits, int32_t count, Shift home, Image* ends);
    // Writes the distances that decide, and returns the least and the greatest.
    Interval<double> (*measure)(const Rule& rule, const Vec3d* positions, const Rows<double>& cell,
                                int32_t centre, const Image* ends, int32_t count, double* distances);
    // Writes those of the edges' reverses, and returns nothing of use.
    decltype(measure) measure_reverses;
};

extern const Kernels portable_kernels;
#ifdef LG_HAS_AVX2
extern const Kernels avx2_kernels;
#endif

// Baseline x86-64 has no instruction for floor. The value must fit.
template <class Real> LG_INLINE int32_t round_down(Real value) {
    const int32_t truncated = int32_t(value);
    return truncated - (value < Real(truncated));
}

}  // namespace lazygraph::cpu

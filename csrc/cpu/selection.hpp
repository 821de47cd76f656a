// The neighbors that one centre selects: screened in float32, and decided in float64 wherever that leaves
// any doubt.
#pragma once

#include "cpu/images.hpp"

namespace lazygraph::cpu {

// Its arrays are reserved in its workspace's arenas, and last until the next centre unless they are kept.
struct Selection {
    int32_t centre = 0;
    Image* ends = nullptr;        // the short edges first
    double* distances = nullptr;  // always there, except under Radius
    double* areas = nullptr;      // under Voronoi
    int32_t count = 0, num_short = 0;
    Neighbor last = everything_within(0);
    bool is_complete = false;  // or else the centre needs a wider search

    Neighbor neighbor(int32_t at) const { return {distances[at], ends[at].atom, ends[at].shift}; }
};

// One thread's memory.
struct alignas(64) Workspace {
    Arena<Image> ends;
    Arena<double> distances, areas;
    ImageCloud cloud;
    Buffer<int32_t> centres, unfinished;
    Buffer<int32_t> hits, narrowed;
    Buffer<float> squares;
    Buffer<double> cutoffs;
    Buffer<Neighbor> set_aside;
    Buffer<VoronoiCell<kMaxFaces>> cell;  // one, under Voronoi
};

// One search of some of a structure's centres, at one radius.
struct Round {
    Round(const Problem& problem, const ImageCloud& cloud, int32_t structure, double radius);

    const Problem& problem;
    const Rule& rule;
    const ImageCloud& cloud;
    int32_t structure;
    double radius;
    bool is_final;
    double reach;  // the radius and the screen's margin
    float reach_squared;
    // Screened squares that are surely of distances that the rule admits: any, short ones, and long ones.
    Interval<float> sure, surely_short, surely_long;
    // The screened square of a distance that ties with another is at most this much larger.
    float tie_allowance;
};

// Fills a fresh `selection`.
void select(const Round& round, int32_t centre, Workspace& workspace, Selection& selection);

}  // namespace lazygraph::cpu

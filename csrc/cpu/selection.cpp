#include "cpu/selection.hpp"

#include <algorithm>

namespace lazygraph::cpu {
namespace {

// Up to here the quadratic SIMD selection beats std::nth_element.
constexpr int32_t kMostRankedByCounting = 192;
constexpr double kLargestSquare = 3e38;  // fits in float32
// A Voronoi cell is cut by one shell of neighbors at a time, so that only those that may cut need sorting.
// The first is this share of the first radius, and each reaches so much farther than the last.
constexpr double kFirstShell = 0.6, kShellGrowth = 1.4;

float square_of(double length) { return float(lesser(length * length, kLargestSquare)); }

// Hits of the screen, by their places in the cloud.
struct Hits {
    int32_t* ids;
    int32_t count;
};

template <class T>
T kth_smallest(T (*by_counting)(T*, int32_t, int32_t), T* values, int32_t count, int32_t k) {
    if (count <= kMostRankedByCounting) return by_counting(values, count, k);
    Buffer<T> copy(values, values + count);
    std::nth_element(copy.begin(), copy.begin() + k - 1, copy.end());
    return copy[k - 1];
}

// The centre itself is always among the hits, and below `round.sure`.
Hits screen(const Round& round, int32_t centre, Workspace& workspace) {
    const Vec3f position =
        local_position(round.problem.layouts[round.structure], round.problem.sites[centre]);
    Range ranges[ImageCloud::kMaxRanges];
    const int num_ranges = round.cloud.ranges_near(position, ranges);
    size_t most = kPadding;
    for (int index = 0; index < num_ranges; ++index) most += size_t(ranges[index].end - ranges[index].begin);
    int32_t* ids = room_for(workspace.hits, most);
    return {ids, round.problem.kernels.screen(round.cloud.arrays(), ranges, num_ranges, position,
                                              round.reach_squared, ids, room_for(workspace.squares, most))};
}

// Drops the hits that are surely beyond the k nearest and their ties, before paying for float64.
Hits narrow_to_nearest(const Round& round, Hits hits, Workspace& workspace) {
    const Rule& rule = round.rule;
    const auto bound_after = [&](int32_t too_close) {
        const int64_t rank = int64_t(rule.k) + too_close;
        if (hits.count <= rank) return float(infinity());
        return round.tie_allowance + kth_smallest(round.problem.kernels.kth_float, workspace.squares.data(),
                                                  hits.count, int32_t(rank));
    };
    int32_t* near = room_for(workspace.narrowed, size_t(hits.count) + kPadding);
    const auto list = [&](Interval<float> band) {
        return round.problem.kernels.narrow(hits.ids, workspace.squares.data(), hits.count, band, near);
    };
    Narrowed narrowed = list({round.sure.low, bound_after(1)});
    // Only float64 can tell which of the others near the centre are too close.
    if (narrowed.below > 1) narrowed = list({-1, bound_after(narrowed.below)});
    return {near, narrowed.kept};
}

LG_INLINE void look_up(const Round& round, Hits hits, Workspace& workspace, Selection& selection) {
    selection.count = hits.count;
    selection.ends = workspace.ends.reserve(size_t(hits.count) + kPadding);
    round.problem.kernels.look_up(round.cloud.arrays().images, hits.ids, hits.count,
                                  round.problem.sites[selection.centre].home, selection.ends);
}

// Keeps the order. Returns the greatest distance that is left.
template <class Predicate> double keep_if(Selection& selection, const Predicate& is_kept) {
    int32_t kept = 0;
    double farthest = 0;
    for (int32_t at = 0; at < selection.count; ++at) {
        if (!is_kept(selection.neighbor(at))) continue;
        farthest = greater(farthest, selection.distances[at]);
        selection.ends[kept] = selection.ends[at];
        selection.distances[kept++] = selection.distances[at];
    }
    selection.count = kept;
    return farthest;
}

// Leaves the neighbors that the rule admits, with their distances, and returns the greatest.
double measure(const Round& round, Workspace& workspace, Selection& selection) {
    const Problem& problem = round.problem;
    const Rule& rule = round.rule;
    selection.distances = workspace.distances.reserve(size_t(selection.count) + kPadding);
    const Interval<double> extremes =
        problem.kernels.measure(rule, problem.batch.positions, problem.batch.cells[round.structure],
                                selection.centre, selection.ends, selection.count, selection.distances);
    if (extremes.low > rule.min_distance && extremes.high <= rule.cutoff && !rule.skip_own_images &&
        !rule.pair_cutoffs)
        return extremes.high;

    const double* cutoffs = rule.cutoffs_from(problem.batch.numbers[selection.centre]);
    int32_t too_close = 0;
    const double farthest = keep_if(selection, [&](const Neighbor& neighbor) {
        too_close += neighbor.distance <= rule.min_distance;
        return neighbor.distance > rule.min_distance && neighbor.distance <= rule.cutoff &&
               !(rule.skip_own_images && neighbor.atom == selection.centre) &&
               is_within_pair_cutoff(cutoffs, problem.batch.numbers, neighbor);
    });
    refuse_if(check_too_close(too_close, rule.min_distance), round.structure);
    return farthest;
}

// For more than k neighbors. Whole keys are compared only where ties are cut, and only among the tied.
Neighbor kth_neighbor(const Problem& problem, const Selection& selection, Workspace& workspace) {
    const double distance =
        kth_smallest(problem.kernels.kth_double, selection.distances, selection.count, problem.rule.k);
    if (!problem.rule.cut_ties) return everything_within(distance);

    Neighbor* ties = room_for(workspace.set_aside, selection.count);
    int32_t num_ties = 0, places = problem.rule.k;
    for (int32_t at = 0; at < selection.count; ++at) {
        ties[num_ties] = selection.neighbor(at);
        num_ties += selection.distances[at] == distance;
        places -= selection.distances[at] < distance;
    }
    std::nth_element(ties, ties + places - 1, ties + num_ties);
    return ties[places - 1];
}

// Returns false if the round's radius is too small to be sure of this centre's selection.
bool select_nearest(const Round& round, Hits hits, Workspace& workspace, Selection& selection) {
    const Rule& rule = round.rule;
    if (hits.count <= rule.k && !round.is_final) return false;
    look_up(round, narrow_to_nearest(round, hits, workspace), workspace, selection);
    const double farthest = measure(round, workspace, selection);
    if (selection.count == rule.k)
        selection.last.distance = last_selected(rule, everything_within(farthest)).distance;
    if (selection.count > rule.k) {
        const Neighbor last = selection.last =
            last_selected(rule, kth_neighbor(round.problem, selection, workspace));
        if (farthest > last.distance || rule.cut_ties)
            keep_if(selection, [&](const Neighbor& neighbor) { return !(last < neighbor); });
    }
    return selection.last.distance <= round.radius || round.is_final;
}

// Cuts the centre's cell by the neighbors whose distances are above the shell's low end, and at most its
// high.
void cut_by_shell(const Round& round, Hits hits, Interval<double> shell, Workspace& workspace,
                  Selection& selection) {
    const Batch& batch = round.problem.batch;
    const auto vector_to = [&](int32_t atom, Shift shift) {
        return edge_vector(batch.positions[selection.centre], batch.positions[atom], shift,
                           batch.cells[round.structure]);
    };
    const Interval<float> band{square_of(shell.low) - round.tie_allowance,
                               square_of(shell.high) + round.tie_allowance};
    int32_t* ids = room_for(workspace.narrowed, size_t(hits.count) + kPadding);
    const Narrowed near =
        round.problem.kernels.narrow(hits.ids, workspace.squares.data(), hits.count, band, ids);
    look_up(round, {ids, near.kept}, workspace, selection);

    VoronoiCell<kMaxFaces>& cell = workspace.cell[0];
    const Frame& frame = round.problem.layouts[round.structure].frame;
    // Later cuts move no vertex outwards, except by rounding.
    const double allowance = 1e-10 * shell.high * cell.reach();
    Neighbor* cutting = room_for(workspace.set_aside, near.kept);
    int32_t count = 0;
    for (const Image* end = selection.ends; end < selection.ends + near.kept; ++end) {
        const Vec3d vector = vector_to(end->atom, end->shift);
        const Neighbor& neighbor = cutting[count] = {norm(vector), end->atom, end->shift};
        if (is_coincident(round.rule, selection.centre, neighbor))
            throw Refusal{Fault::coincident_atoms, round.structure};
        if (neighbor.distance > shell.low && neighbor.distance <= shell.high)
            count += cell.is_cut_by(vector, allowance) && is_in_box(frame, vector);
    }
    std::sort(cutting, cutting + count);
    for (const Neighbor* neighbor = cutting; neighbor < cutting + count; ++neighbor) {
        const Vec3d vector = vector_to(neighbor->atom, neighbor->shift);
        if (cell.is_cut_by(vector) && !cell.cut(*neighbor, vector))
            throw Refusal{Fault::too_many_neighbors, round.structure};
    }
}

// Selects the faces that the centre owns. Returns false if atoms beyond the round's radius may cut its cell.
// Inlined, it would slow the other rules.
__attribute__((noinline)) bool select_faces(const Round& round, Hits hits, Workspace& workspace,
                                            Selection& selection) {
    const Layout& layout = round.problem.layouts[round.structure];
    VoronoiCell<kMaxFaces>& cell = *room_for(workspace.cell, 1);
    cell.start(layout.frame);
    Interval<double> shell{0, kFirstShell * layout.first_radius};
    while (true) {
        cut_by_shell(round, hits, shell, workspace, selection);
        const double reach = cell.reach();
        if (reach <= shell.high) break;
        if (shell.high >= round.radius) return false;
        shell = {shell.high, lesser(kShellGrowth * shell.high, lesser(reach, round.radius))};
    }

    cell.measure_faces();
    selection.ends = workspace.ends.reserve(size_t(cell.end_of_faces()) + kEdgesAtOnce);
    selection.distances = workspace.distances.reserve(cell.end_of_faces());
    selection.areas = workspace.areas.reserve(cell.end_of_faces());
    selection.count = 0;
    for (int face = 1; face < cell.end_of_faces(); ++face) {
        if (!cell.selects(round.rule, selection.centre, face)) continue;
        const Neighbor& neighbor = cell.neighbor(face);
        selection.ends[selection.count] = {neighbor.atom, neighbor.shift};
        selection.distances[selection.count] = neighbor.distance;
        selection.areas[selection.count++] = cell.area(face);
    }
    std::fill_n(selection.ends + selection.count, kEdgesAtOnce, Image{selection.centre, {}});
    selection.last = everything_within(0);  // no edge is mutual, so each adds its reverse
    return true;
}

// Takes each hit that may be beyond its pair's cutoff out of every band. Returns how many surely are beyond.
__attribute__((noinline)) int32_t apply_pair_cutoffs(const Round& round, int32_t centre, Hits hits,
                                                     Workspace& workspace) {
    const double* row = round.rule.cutoffs_from(round.problem.batch.numbers[centre]);
    const uint8_t* places = round.cloud.places();
    double* cutoffs = room_for(workspace.cutoffs, hits.count);
    float* squares = workspace.squares.data();
    // Two loops, so that the second is vectorized.
#pragma GCC unroll 4
    for (int32_t at = 0; at < hits.count; ++at) cutoffs[at] = row[places[hits.ids[at]]];
    const float allowance = round.tie_allowance;
    int32_t beyond = 0;
    for (int32_t at = 0; at < hits.count; ++at) {
        const float excess = squares[at] - float(cutoffs[at] * cutoffs[at]);
        beyond += excess > allowance;
        squares[at] = excess < -allowance ? squares[at] : float(infinity());
    }
    return beyond;
}

// Nearly always, no hit but the centre itself lies near a bound, and the screen has already decided.
bool select_if_sure(const Round& round, Hits hits, Workspace& workspace, Selection& selection) {
    const Rule& rule = round.rule;
    const int32_t beyond =
        rule.pair_cutoffs ? apply_pair_cutoffs(round, selection.centre, hits, workspace) : 0;
    int32_t* sure = room_for(workspace.narrowed, size_t(hits.count) + kPadding);
    const auto list = [&](Interval<float> band, int32_t* into) {
        return round.problem.kernels.narrow(hits.ids, workspace.squares.data(), hits.count, band, into).kept;
    };
    int32_t count = list(rule.has_long_edges() ? round.surely_short : round.sure, sure);
    if (rule.has_line_graph()) selection.num_short = count;
    if (rule.has_long_edges()) count += list(round.surely_long, sure + count);
    if (count + beyond != hits.count - 1 || rule.skip_own_images) return false;
    look_up(round, {sure, count}, workspace, selection);
    return true;
}

// A stable partition. Returns the number of short edges.
int32_t put_short_first(const Rule& rule, Workspace& workspace, Selection& selection) {
    Neighbor* long_edges = room_for(workspace.set_aside, selection.count);
    const auto place = [&](int32_t at, const Neighbor& neighbor) {
        selection.ends[at] = {neighbor.atom, neighbor.shift};
        selection.distances[at] = neighbor.distance;
    };
    int32_t num_short = 0;
    for (int32_t at = 0; at < selection.count; ++at) {
        const Neighbor neighbor = selection.neighbor(at);
        long_edges[at - num_short] = neighbor;
        place(num_short, neighbor);
        num_short += rule.is_short(neighbor.distance);
    }
    for (int32_t at = num_short; at < selection.count; ++at) place(at, long_edges[at - num_short]);
    return num_short;
}

}  // namespace

Round::Round(const Problem& problem, const ImageCloud& cloud, int32_t structure, double radius)
    : problem(problem),
      rule(problem.rule),
      cloud(cloud),
      structure(structure),
      radius(radius),
      is_final(radius >= final_radius(problem.layouts[structure], rule)) {
    const double margin = screening_margin(problem.layouts[structure], radius);
    const auto surely_between = [&](double low, double high) {
        return Interval<float>{square_of(low + margin), square_of(greater(0.0, high - margin))};
    };
    reach = radius + margin;
    reach_squared = square_of(reach);
    sure = surely_between(rule.min_distance, rule.cutoff);
    surely_short = surely_between(rule.min_distance, rule.line_cutoff);
    surely_long = surely_between(greater(rule.min_distance, rule.line_cutoff), rule.cutoff);
    const double doubt = rule.tie_tolerance + 2 * margin;
    tie_allowance = float(lesser(doubt * (2 * reach + doubt), kLargestSquare));
}

void select(const Round& round, int32_t centre, Workspace& workspace, Selection& selection) {
    const Rule& rule = round.rule;
    selection.centre = centre;
    selection.last.distance = rule.cutoff;
    const Hits hits = screen(round, centre, workspace);
    if (rule.is_nearest()) {
        if (!select_nearest(round, hits, workspace, selection)) return;
    } else if (rule.is_voronoi()) {
        if (!select_faces(round, hits, workspace, selection)) return;
    } else if (!select_if_sure(round, hits, workspace, selection)) {
        look_up(round, hits, workspace, selection);
        measure(round, workspace, selection);
    }
    if (selection.count > kMaxNeighbors) throw Refusal{Fault::too_many_neighbors, round.structure};
    if (selection.distances && rule.has_line_graph())
        selection.num_short =
            rule.has_long_edges() ? put_short_first(rule, workspace, selection) : selection.count;
    selection.is_complete = true;
}

}  // namespace lazygraph::cpu

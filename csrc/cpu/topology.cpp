#include "cpu/topology.hpp"

#include <algorithm>
#include <numeric>

namespace lazygraph::cpu {
namespace {

// Threads report to the size guard in lots, so that they rarely meet there.
constexpr int64_t kEdgesPerLot = 1 << 16;
// A smaller structure is not worth sharing among threads.
constexpr int32_t kFewestSharedAtoms = 256;

}  // namespace

Topology::Topology(const Problem& problem, const Limits& limits)
    : atoms(problem.batch.num_atoms),
      edge_ptr(size_t(problem.batch.num_atoms) + 1, 0),
      triplet_ptr(size_t(problem.batch.num_atoms) + 1, 0),
      problem_(problem),
      size_guard_(problem, limits),
      reaches_(problem.rule.is_radius() ? 0 : problem.batch.num_atoms),
      owned_faces_(problem.rule.is_voronoi() ? problem.batch.num_atoms : 0),
      workspaces_(problem.threads),
      shares_(problem.threads) {
    // Each structure gets one thread, unless it is so much of the batch that the others would wait for it.
    const int32_t too_many_for_one =
        std::max(kFewestSharedAtoms, problem.batch.num_atoms / problem.threads / 2);
    const auto is_shared = [&](int32_t structure) {
        return problem.batch.ptr[structure + 1] - problem.batch.ptr[structure] > too_many_for_one;
    };
    problem.for_each_structure([&](int32_t structure, int worker) {
        if (!is_shared(structure)) connect(structure, worker, 1);
    });
    for (int32_t structure = 0; structure < problem.batch.num_structures; ++structure)
        if (is_shared(structure)) connect(structure, 0, problem.threads);
    for (Workspace& workspace : workspaces_) {
        stored_ends_.push_back(std::move(workspace.ends));
        if (problem.rule.is_voronoi()) stored_areas_.push_back(std::move(workspace.areas));
    }
    workspaces_.clear();

    std::partial_sum(edge_ptr.begin(), edge_ptr.end(), edge_ptr.begin());
    std::partial_sum(triplet_ptr.begin(), triplet_ptr.end(), triplet_ptr.begin());
    check_size(limits);
}

void Topology::connect(int32_t structure, int first_worker, int num_workers) {
    const Layout& layout = problem_.layouts[structure];
    Buffer<int32_t>& centres = workspaces_[first_worker].centres;
    centres.resize(layout.num_atoms);
    std::iota(centres.begin(), centres.end(), layout.first_atom);
    search_structure(problem_, structure, &workspaces_[first_worker], num_workers,
                     [this, first_worker](const Selection& selection, int worker) {
                         keep(selection, first_worker + worker);
                     });
    const auto in_parts = [&](const auto& work) {
        const auto start = [&](int64_t part) {
            return layout.first_atom + int32_t(part * layout.num_atoms / num_workers);
        };
        parallel_for(num_workers, num_workers, [&](int64_t part, int) {
            work(Range{start(part), start(part + 1)}, shares_[first_worker + part]);
        });
    };
    if (problem_.rule.adds_edges()) {
        in_parts([&](Range part, Share& share) { list_missing_reverses(structure, part, share); });
        Buffer<Addition>& all = shares_[first_worker].additions;
        for (int worker = first_worker + 1; worker < first_worker + num_workers; ++worker)
            all.insert(all.end(), shares_[worker].additions.begin(), shares_[worker].additions.end());
        add_listed_edges(layout, first_worker);
    }
    in_parts([&](Range part, Share&) { count(structure, part); });
}

void Topology::keep(const Selection& selection, int worker) {
    Share& share = shares_[worker];
    if (selection.is_complete) share.unrecorded_edges += selection.count;
    if ((share.unrecorded_effort += selection.count) >= kEdgesPerLot)
        size_guard_.record(std::exchange(share.unrecorded_edges, 0),
                           std::exchange(share.unrecorded_effort, 0));
    if (!selection.is_complete) return;
    workspaces_[worker].ends.keep(selection.count);
    atoms[selection.centre] = {selection.ends, selection.count, selection.count, selection.num_short};
    if (problem_.rule.is_radius()) return;
    workspaces_[worker].distances.keep(selection.count);
    reaches_[selection.centre] = {selection.last, selection.distances};
    if (!problem_.rule.is_voronoi()) return;
    workspaces_[worker].areas.keep(selection.count);
    owned_faces_[selection.centre] = {selection.ends, selection.areas};
}

void Topology::list_missing_reverses(int32_t structure, Range part, Share& share) const {
    const Rule rule = problem_.rule;
    const Reach* reaches = reaches_.data();
    // An edge that is repeated adds its reverse even if it is mutual.
    const double shortest = rule.repeats == Repeats::always ? infinity() : rule.min_distance;
    share.additions.clear();
    for (int32_t atom = part.begin; atom < part.end; ++atom) {
        prefetch_edges_ahead(atoms.data(), atom, part.end);
        const AtomEdges edges = atoms[atom];
        const int32_t repeated = rule.repeats == Repeats::own_images ? atom : -1;
        const double* distances = reaches[atom].distances;  // of the reverses
        if (rule.shift_first) {
            double* reverses = room_for(share.reverse_distances, size_t(edges.count) + kPadding);
            problem_.kernels.measure_reverses(rule, problem_.batch.positions, problem_.batch.cells[structure],
                                              atom, edges.ends, edges.count, reverses);
            distances = reverses;
        }
        // Which edges are mutual is as good as random, so those that may not be are marked without a branch.
        for (int32_t begin = 0; begin < edges.count; begin += 64) {
            uint64_t marks = 0;
            for (int32_t at = lesser(begin + 64, edges.count); at-- > begin;) {
                const int32_t neighbor = edges.ends[at].atom;
                const double distance = distances[at], last = reaches[neighbor].last.distance;
                const bool is_within = rule.cut_ties ? distance < last : distance <= last;
                marks = 2 * marks + !(is_within & (distance > shortest) & (neighbor != repeated));
            }
            for (; marks; marks &= marks - 1) {
                const int32_t at = begin + __builtin_ctzll(marks);
                const Image& end = edges.ends[at];
                const Neighbor reverse{distances[at], atom, -end.shift};
                if (adds_reverse(rule, end.atom == atom, selects(rule, reaches[end.atom].last, reverse)))
                    share.additions.push_back(
                        {end.atom, rule.is_short(reverse.distance), {atom, reverse.shift}});
            }
        }
    }
}

// An atom that gains edges moves to a longer list, which keeps the order in which they were selected.
void Topology::add_listed_edges(const Layout& layout, int worker) {
    Share& share = shares_[worker];
    const auto cursor_of = [&](const Addition& addition) -> int32_t& {
        Cursors& cursors = share.cursors[addition.centre - layout.first_atom];
        return addition.is_short ? cursors.of_short : cursors.of_long;
    };
    share.cursors.assign(layout.num_atoms, Cursors{});
    for (const Addition& addition : share.additions) ++cursor_of(addition);

    Arena<Image>& arena = workspaces_[worker].ends;
    for (const Addition& addition : share.additions) {
        AtomEdges& edges = atoms[addition.centre];
        const bool has_moved = edges.count > edges.num_selected;
        if (!has_moved) {
            Cursors& cursors = share.cursors[addition.centre - layout.first_atom];
            const int32_t count = edges.count + cursors.of_short + cursors.of_long;
            const int32_t num_short = edges.num_short + cursors.of_short;
            Image* ends = arena.reserve(size_t(count) + kEdgesAtOnce);
            arena.keep(count);
            std::copy(edges.ends, edges.ends + edges.num_short, ends);
            std::copy(edges.ends + edges.num_short, edges.ends + edges.count, ends + num_short);
            std::fill_n(ends + count, kEdgesAtOnce, addition.end);
            cursors = {edges.num_short, edges.count + cursors.of_short};
            edges = {ends, count, edges.num_selected, num_short};
        }
        edges.ends[cursor_of(addition)++] = addition.end;
    }
}

// How many of an atom's short edges have a reverse.
int32_t Topology::count_reverses(int32_t structure, int32_t atom) const {
    const Rule& rule = problem_.rule;
    const AtomEdges& edges = atoms[atom];
    if (rule.symmetric) return edges.num_short;
    int32_t count = 0;
    for (int32_t at = 0; at < edges.num_short; ++at) {
        const Image& end = edges.ends[at];
        count += selects(rule, reaches_[end.atom].last,
                         reverse_of(rule, problem_.batch.positions, problem_.batch.cells[structure], atom,
                                    {reaches_[atom].distances[at], end.atom, end.shift}));
    }
    return count;
}

// Leaves each atom's counts one place on in edge_ptr and triplet_ptr, ready to be summed.
void Topology::count(int32_t structure, Range part) {
    for (int32_t atom = part.begin; atom < part.end; ++atom) edge_ptr[atom + 1] = atoms[atom].count;
    if (!problem_.rule.has_line_graph()) return;
    for (int32_t atom = part.begin; atom < part.end; ++atom) {
        prefetch_edges_ahead(atoms.data(), atom, part.end);
        const AtomEdges edges = atoms[atom];
        int64_t triplets = 0, own_images = 0;
        for (const Image* end = edges.ends; end < edges.ends + edges.num_short; ++end)
            triplets += atoms[end->atom].num_short, own_images += end->atom == atom;
        if (problem_.rule.exclude == Exclude::same) triplets -= own_images;
        if (problem_.rule.exclude == Exclude::reverse) triplets -= count_reverses(structure, atom);
        triplet_ptr[atom + 1] = triplets;
    }
}

void Topology::write_face_areas(const Outputs& outputs) const {
    const auto area_of = [&](int32_t owner, Image end) {
        const OwnedFaces faces = owned_faces_[owner];
        int32_t at = 0;
        while (!(faces.ends[at].atom == end.atom && faces.ends[at].shift == end.shift)) ++at;
        return faces.areas[at];
    };
    parallel_runs(problem_.threads, problem_.batch.num_atoms, kAtomsPerTask,
                  [&](int32_t begin, int32_t end, int) {
                      for (int32_t atom = begin; atom < end; ++atom) {
                          for (int32_t at = 0; at < atoms[atom].count; ++at) {
                              const Image far = atoms[atom].ends[at];
                              const double area = owns_face(atom, far.atom, far.shift)
                                                      ? area_of(atom, far)
                                                      : area_of(far.atom, {atom, -far.shift});
                              outputs.write_real(outputs.face_areas, edge_ptr[atom] + at, area);
                          }
                      }
                  });
}

void Topology::check_size(const Limits& limits) const {
    Refusal refusal{Fault::too_many_bytes, 0, double(num_edges()), double(num_triplets())};
    if (limits.admit(refusal.edges, refusal.triplets)) return;
    double most = 0;
    for (int32_t structure = 0; structure < problem_.batch.num_structures; ++structure) {
        const int64_t begin = problem_.batch.ptr[structure], end = problem_.batch.ptr[structure + 1];
        const double bytes = limits.bytes(double(edge_ptr[end] - edge_ptr[begin]),
                                          double(triplet_ptr[end] - triplet_ptr[begin]));
        if (bytes > most) most = bytes, refusal.structure = structure;
    }
    throw refusal;
}

}  // namespace lazygraph::cpu

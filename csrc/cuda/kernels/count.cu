// Counts edges and triplets without storing any, so that one wait for the host sizes every output.
#include "cuda/kernels/scan.cuh"
#include "cuda/kernels/traversal.cuh"

namespace lazygraph::cuda {

// Only atoms with this many edges keep a running total, so ordinary ones never queue at one address.
constexpr int64_t kCrowded = 512;

extern "C" __global__ void count_edges(Search search) {
    int32_t centre;
    if (!claim_centre(search, centre)) return;
    const Rule& rule = search.rule;
    const Surroundings surroundings(search, centre);
    const Neighbor last = search.last_selected_by(centre);

    int64_t selected = 0, too_close = 0;
    int32_t short_edges = 0, lost_triplets = 0;
    surroundings.for_each_within(last.distance, [&](bool found, const Neighbor& neighbor) {
        too_close += found && neighbor.distance <= rule.min_distance;
        // Past the limit the batch is refused, and the 32-bit counts must not overflow meanwhile.
        if (!found || !selects(rule, last, neighbor) || ++selected > kMaxNeighbors) return;
        const Neighbor reverse = surroundings.reverse(neighbor);
        const bool own_image = neighbor.atom == centre;
        const bool mutual = selects(rule, search.last_selected_by(neighbor.atom), reverse);
        const bool loses = loses_successor(rule, own_image, rule.symmetric || mutual);
        Degree& theirs = search.degrees[neighbor.atom];
        if (rule.is_short(neighbor.distance)) {
            ++short_edges, lost_triplets += loses;
            if (!rule.symmetric) atomicAdd(&theirs.short_in, 1);
        }
        if (!adds_reverse(rule, own_image, mutual)) return;
        atomicAdd(&theirs.all, 1);
        raise_magnitude(search.added_reach[neighbor.atom], reverse.distance);
        if (rule.is_short(reverse.distance)) atomicAdd(&theirs.short_out, 1), lost_triplets += loses;
    });

    selected = warp_sum(selected), too_close = warp_sum(too_close);
    short_edges = warp_sum(short_edges), lost_triplets = warp_sum(lost_triplets);
    if (lane() != 0) return;
    if (const Fault fault = check_too_close(too_close, rule.min_distance); fault != Fault::none)
        return surroundings.refuse(fault);
    if (selected > kMaxNeighbors) return surroundings.refuse(Fault::too_many_neighbors);
    if (selected >= kCrowded &&
        double(atomicAdd(&search.totals->crowded_edges, static_cast<unsigned long long>(selected)) +
               selected) > search.max_edges)
        return surroundings.refuse(Fault::too_many_bytes);
    Degree& mine = search.degrees[centre];
    atomicAdd(&mine.all, int32_t(selected));
    atomicAdd(&mine.short_out, short_edges);
    mine.lost_triplets = lost_triplets;
}

// Row 0 sums edges. Row 1 sums triplets: each short edge into an atom pairs with each short edge out of it.
struct AtomCounts {
    const Search& search;

    __device__ int64_t value(unsigned row, int64_t atom) const {
        const Degree degree = search.degrees[atom];
        if (row == 0) return degree.all;
        return int64_t(search.rule.symmetric ? degree.short_out : degree.short_in) * degree.short_out -
               degree.lost_triplets;
    }

    // A structure's count is the sum at its last atom, less that at the last atom before it.
    __device__ void store(unsigned row, int64_t atom, int64_t sum) const {
        if (search.is_refused()) return;
        if (row == 0) search.edge_ptr[atom + 1] = sum;
        const bool is_last = atom + 1 == search.batch.num_atoms;
        const int32_t structure = search.structure_of[atom];
        if (!is_last && search.structure_of[atom + 1] == structure) return;
        int64_t* counts = row == 0 ? search.outputs.counts.edges : search.outputs.counts.triplets;
        add_atomically(counts[structure], sum);
        if (is_last)
            (row == 0 ? search.totals->num_edges : search.totals->num_triplets) = sum;
        else
            add_atomically(counts[search.structure_of[atom + 1]], -sum);
    }
};

extern "C" __global__ void sum_degrees(Search search) {
    sum_tiles(AtomCounts{search}, search.batch.num_atoms, search.tile_sums);
}

extern "C" __global__ void scan_degrees(Search search) {
    scan_tiles(AtomCounts{search}, search.batch.num_atoms, search.tile_sums);
}

}  // namespace lazygraph::cuda

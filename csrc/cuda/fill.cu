// Writes the edges, and links each to its successors for Triton to expand.
#include "cuda/scan.cuh"
#include "cuda/traversal.cuh"

namespace lazygraph::cuda {
namespace {

// Zeroes the sums of the tiles that start among these edges, for link_edges. A memset would be one more call.
__device__ void clear_tiles(int64_t* tile_sums, int64_t first_edge, int64_t end_edge) {
    for (int64_t tile = count_tiles(first_edge) + lane(); tile < count_tiles(end_edge); tile += kWarpSize)
        tile_sums[tile] = 0;
}

// A warp writes all edges of its centre, also those that other atoms add to it: it searches as far as the
// longest of them, and repeats their decisions.
template <class Real, class Index>
__global__ void write_edges(Search search, GraphArrays<Real, Index> arrays, int64_t* tile_sums) {
    int32_t centre;
    if (!claim_centre(search, centre)) return;
    const Rule& rule = search.rule;
    const Surroundings surroundings(search, centre);
    const Neighbor last = search.last_selected_by(centre);
    const Degree degree = search.degrees[centre];
    const int64_t first_edge = search.edge_ptr[centre];
    if (lane() == 0) arrays.batch[centre] = search.structure_of[centre];
    if (tile_sums) clear_tiles(tile_sums, first_edge, first_edge + degree.all);

    int32_t next_short = 0, next_long = degree.short_out;
    const auto write = [&](bool wanted, const Neighbor& neighbor, bool is_added) {
        const bool is_short = rule.is_short(neighbor.distance);
        const int32_t short_slot = degree.short_out > 0 ? take_slot(next_short, wanted && is_short) : 0;
        const int32_t long_slot =
            degree.short_out < degree.all ? take_slot(next_long, wanted && !is_short) : 0;
        if (!wanted) return;
        const Vec3d* positions = search.batch.positions;
        const Vec3d vector =
            edge_vector(positions[centre], positions[neighbor.atom], neighbor.shift, surroundings.cell());
        arrays.write_edge(first_edge + (is_short ? short_slot : long_slot), centre, neighbor, vector,
                          is_added);
    };

    surroundings.for_each_within(
        greater(last.distance, search.added_reach[centre]), [&](bool found, const Neighbor& neighbor) {
            const bool selected = found && selects(rule, last, neighbor);
            const bool added =
                found && adds_reverse(rule, neighbor.atom == centre, selected) &&
                selects(rule, search.last_selected_by(neighbor.atom), surroundings.reverse(neighbor));
            write(selected || added, neighbor, !selected);
            if (rule.repeats != Repeats::never) write(selected && added, neighbor, true);
        });
}

// Returns the edge's number of triplets, and leaves it in triplet_end to be summed in place.
template <class Real, class Index>
__device__ int64_t link_edge(const Search& search, const GraphArrays<Real, Index>& arrays, int64_t edge) {
    const Index centre = arrays.centres[edge], neighbor = arrays.neighbors[edge];
    const bool is_short = edge - search.edge_ptr[centre] < search.degrees[centre].short_out;
    const int64_t begin = search.edge_ptr[neighbor],
                  end = begin + (is_short ? search.degrees[neighbor].short_out : 0);

    int64_t skipped = kNothingSkipped;
    if (search.rule.exclude == Exclude::same && is_short && neighbor == centre) skipped = edge;
    if (search.rule.exclude == Exclude::reverse) {
        const Shift back = -arrays.shifts[edge];
        for (int64_t other = begin; other < end; ++other)
            if (arrays.neighbors[other] == centre && arrays.shifts[other] == back) skipped = other;
    }
    arrays.links.first_successor[edge] = begin;
    arrays.links.skipped[edge] = skipped;
    return arrays.links.triplet_end[edge] = end - begin - (skipped != kNothingSkipped);
}

template <class Real, class Index>
__global__ void link_edges(Search search, GraphArrays<Real, Index> arrays, int64_t num_edges,
                           int64_t* tile_sums) {
    const int64_t edge = thread_number();
    const int64_t triplets = warp_sum(edge < num_edges ? link_edge(search, arrays, edge) : 0);
    if (lane() == 0 && triplets > 0) add_atomically(tile_sums[edge / kTileSize], triplets);
}

struct InPlace {
    int64_t* values;

    __device__ int64_t value(unsigned, int64_t index) const { return values[index]; }
    __device__ void store(unsigned, int64_t index, int64_t sum) const { values[index] = sum; }
};

}  // namespace

template <class Real, class Index>
void fill(const Search& search, const GraphArrays<Real, Index>& arrays, int64_t num_edges, int64_t* tile_sums,
          cudaStream_t stream) {
    launch_warps(write_edges<Real, Index>, search.batch.num_atoms, stream, search, arrays, tile_sums);
    if (!search.rule.has_line_graph()) return;
    launch_threads(link_edges<Real, Index>, num_edges, stream, search, arrays, num_edges, tile_sums);
    scan_summed(InPlace{arrays.links.triplet_end}, 1, num_edges, tile_sums, stream);
}

template void fill(const Search&, const GraphArrays<float, int32_t>&, int64_t, int64_t*, cudaStream_t);
template void fill(const Search&, const GraphArrays<float, int64_t>&, int64_t, int64_t*, cudaStream_t);
template void fill(const Search&, const GraphArrays<double, int32_t>&, int64_t, int64_t*, cudaStream_t);
template void fill(const Search&, const GraphArrays<double, int64_t>&, int64_t, int64_t*, cudaStream_t);

}  // namespace lazygraph::cuda

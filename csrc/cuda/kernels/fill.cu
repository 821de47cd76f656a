// Writes the edges, links each to its successors for Triton to expand, and pads the graph.
#pragma once

#include "cuda/kernels/scan.cuh"
#include "cuda/kernels/traversal.cuh"
#include "geometry/padding.hpp"

namespace lazygraph::cuda {

// Zeroes the sums that link_edges adds to. A memset would be one more call.
__device__ void clear_tiles(const Search& search) {
    for (int64_t tile = thread_number(); tile < count_tiles(search.outputs.num_edges); tile += thread_count())
        search.link_tile_sums()[tile] = 0;
}

// Sets `centre` to the atom of this warp. False, for all its lanes alike, if it has no edges to write.
__device__ bool start_writing(const Search& search, int32_t& centre) {
    const Outputs& outputs = search.outputs;
    if (outputs.links) clear_tiles(search);
    if (!fits(search.totals->status(), outputs) || !claim_centre(search, centre)) return false;
    if (lane() == 0) outputs.write_index(outputs.batch, centre, search.structure_of[centre]);
    return true;
}

// A warp writes all edges of its centre, also those that other atoms add to it: it searches as far as the
// longest of them, and repeats their decisions.
extern "C" __global__ void write_edges(Search search) {
    int32_t centre;
    if (!start_writing(search, centre)) return;
    const Outputs& outputs = search.outputs;
    const Rule& rule = search.rule;
    const Surroundings surroundings(search, centre);
    const Neighbor last = search.last_selected_by(centre);
    const Degree degree = search.degrees[centre];

    int32_t next_short = 0, next_long = degree.short_out;
    const auto write = [&](bool wanted, const Neighbor& neighbor, bool is_added) {
        const bool is_short = rule.is_short(neighbor.distance);
        const int32_t short_slot = degree.short_out > 0 ? take_slot(next_short, wanted && is_short) : 0;
        const int32_t long_slot =
            degree.short_out < degree.all ? take_slot(next_long, wanted && !is_short) : 0;
        if (!wanted) return;
        const Vec3d vector = surroundings.vector_to(neighbor);
        const int64_t first_edge = search.edge_ptr[centre];  // read anew, which spares two registers
        outputs.write_edge(first_edge + (is_short ? short_slot : long_slot), centre, neighbor, vector,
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

// The successors of an edge are `count` edges from `first` on, leaving out `skipped`.
struct Successors {
    int64_t first = 0, count = 0, skipped = kNothingSkipped;
};

template <class Index> __device__ Successors successors_of(const Search& search, int64_t edge) {
    const GraphArrays<float, Index> arrays = search.outputs.as<float, Index>();  // no float is read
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
    return {begin, end - begin - (skipped != kNothingSkipped), skipped};
}

// Leaves each edge's number of triplets in triplet_end, to be summed in place. The padding's edges get none.
extern "C" __global__ void link_edges(Search search) {
    const Outputs& outputs = search.outputs;
    const Status found = search.totals->status();
    const int64_t edge = thread_number();
    Successors successors;
    if (edge < found.edges && fits(found, outputs))
        successors =
            outputs.int64 ? successors_of<int64_t>(search, edge) : successors_of<int32_t>(search, edge);
    if (edge < outputs.num_edges) {
        const Links links = outputs.link_arrays();
        links.first_successor[edge] = successors.first;
        links.skipped[edge] = successors.skipped;
        links.triplet_end[edge] = successors.count;
    }
    const int64_t triplets = warp_sum(successors.count);
    if (lane() == 0 && triplets > 0) add_atomically(search.link_tile_sums()[edge / kTileSize], triplets);
}

struct InPlace {
    int64_t* values;

    __device__ int64_t value(unsigned, int64_t index) const { return values[index]; }
    __device__ void store(unsigned, int64_t index, int64_t sum) const { values[index] = sum; }
};

extern "C" __global__ void scan_links(Search search) {
    scan_tiles(InPlace{search.outputs.link_arrays().triplet_end}, search.outputs.num_edges,
               search.link_tile_sums());
}

extern "C" __global__ void pad_graph(Search search) {
    Padding(search.batch, search.rule, search.outputs, search.totals->status())
        .write(thread_number(), thread_count());
}

}  // namespace lazygraph::cuda

// Finds the last neighbor that each atom selects under Nearest, a warp for each atom.
#include "cuda/kernels/traversal.cuh"

namespace lazygraph::cuda {

// Candidates that a warp ranks at once. More are no limit: a sample of them narrows the search.
constexpr int32_t kShortlist = 128;
// For each multiprocessor. That leaves a thread 80 registers, the fewest with which none spills.
constexpr int kResidentBlocks = 6;

// The neighbor of the given rank, counting from one. No two neighbors compare equal.
__device__ Neighbor neighbor_of_rank(const Neighbor* shortlist, int32_t count, int32_t rank) {
    __syncwarp();
    int32_t winner = 0;
    for (int32_t mine = lane(); mine < count; mine += kWarpSize) {
        const Neighbor candidate = shortlist[mine];
        int32_t below = 0;
        for (int32_t other = 0; other < count; ++other) below += shortlist[other] < candidate;
        if (below == rank - 1) winner = mine;
    }
    const Neighbor neighbor = shortlist[warp_sum(winner)];
    __syncwarp();  // the shortlist is written again next
    return neighbor;
}

// Each turn gathers the neighbors in (passed, trial]. Too few move the interval outwards, and too many
// shrink it to a pivot drawn from an even sample, as in quickselect. Most atoms need one turn.
extern "C" __global__ void __launch_bounds__(kBlockSize, kResidentBlocks) select_nearest(Search search) {
    __shared__ Neighbor shortlists[kWarpsPerBlock][kShortlist];
    Neighbor* shortlist = shortlists[warp_in_block()];
    int32_t centre;
    if (!claim_centre(search, centre)) return;
    const Rule& rule = search.rule;
    const Surroundings surroundings(search, centre);
    const double limit = final_radius(surroundings.layout(), rule);
    const auto out_to = [&](double radius) {
        return everything_within(radius < limit ? radius : rule.cutoff);
    };

    Neighbor passed = everything_within(rule.min_distance);
    Neighbor trial = out_to(surroundings.layout().first_radius);
    Neighbor enough = everything_within(-1);  // once known, a trial that held too many
    int64_t missing = rule.k, stride = 1;
    while (true) {
        int64_t count = 0;
        const bool searched =
            surroundings.for_each_within(trial.distance, [&](bool found, const Neighbor& neighbor) {
                found = found && passed < neighbor && !(trial < neighbor);
                int64_t slot = take_slot(count, found);
                if (stride > 1) found = found && slot % stride == 0, slot /= stride;
                if (found && slot < kShortlist) shortlist[slot] = neighbor;
            });
        if (!searched) return;

        if (count < missing) {
            if (enough.distance < 0 && trial.distance >= limit) break;  // the atom selects all there are
            missing -= count;
            passed = trial;
            trial = enough.distance < 0 ? out_to(grow_radius(trial.distance, limit)) : enough;
        } else if (count > kShortlist && stride == 1) {
            enough = trial;
            stride = (count + kShortlist - 1) / kShortlist;
        } else {
            // A pivot aims a little high, and stays below the sample's largest so that the interval shrinks.
            const int64_t listed = (count + stride - 1) / stride;
            const int64_t rank = stride == 1 ? missing : lesser(listed - 1, missing / stride + 3);
            trial = neighbor_of_rank(shortlist, int32_t(listed), int32_t(rank));
            if (stride == 1) {
                trial = last_selected(rule, trial);
                break;
            }
            stride = 1;
        }
        __syncwarp();
    }
    if (lane() == 0) search.last_selected[centre] = trial;
}

}  // namespace lazygraph::cuda

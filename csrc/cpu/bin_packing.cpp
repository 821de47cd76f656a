#include "cpu/bin_packing.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace lazygraph::cpu {
namespace {

// A packing takes about a round for each structure in a batch. One that takes this many times more is stuck.
constexpr int64_t kMostRoundsFactor = 32;

// A batch's load and its number in one integer, which sorts fast. Loads are not negative, so they are in the
// order of their bits.
uint64_t sort_key(float load, uint32_t batch) {
    uint32_t bits;
    std::memcpy(&bits, &load, sizeof bits);
    return uint64_t(bits) << 32 | batch;
}

uint32_t batch_in(uint64_t key) { return uint32_t(key); }

class Batches {
public:
    Batches(const PackingProblem& problem, int64_t num_batches) : problem_(problem), loads_(num_batches) {
        for (int64_t batch = 0; batch < num_batches; ++batch)
            room_.insert(room_.end(), problem.budgets, problem.budgets + problem.num_budgets);
    }

    // The sort keys of the batches that get a structure in a round that starts with `first`, lightest first.
    const std::vector<uint64_t>& candidates(int64_t first) {
        keys_.clear();
        float lightest = INFINITY;
        for (uint32_t batch = 0; batch < loads_.size(); ++batch) {
            if (!has_room(batch, first)) continue;
            lightest = std::min(lightest, loads_[batch]);
            keys_.push_back(sort_key(loads_[batch], batch));
        }
        // A batch gets none while the lightest would still be lighter after getting one.
        const float heaviest = lightest + problem_.weights[first] / 2;
        const auto is_too_heavy = [&](uint64_t key) { return loads_[batch_in(key)] > heaviest; };
        keys_.erase(std::remove_if(keys_.begin(), keys_.end(), is_too_heavy), keys_.end());
        std::sort(keys_.begin(), keys_.end());
        return keys_;
    }

    // Returns whether the structure fitted.
    bool add(uint32_t batch, int64_t structure) {
        if (!has_room(batch, structure)) return false;
        for (int64_t kind = 0; kind < problem_.num_budgets; ++kind)
            room_[batch * problem_.num_budgets + kind] -= size(kind, structure);
        loads_[batch] += problem_.weights[structure];
        return true;
    }

private:
    int64_t size(int64_t kind, int64_t structure) const {
        return problem_.sizes[kind * problem_.num_structures + structure];
    }

    bool has_room(uint32_t batch, int64_t structure) const {
        bool fits = true;
        for (int64_t kind = 0; kind < problem_.num_budgets; ++kind)
            fits &= room_[batch * problem_.num_budgets + kind] >= size(kind, structure);
        return fits;
    }

    const PackingProblem problem_;
    std::vector<int64_t> room_;  // (batches, budgets)
    std::vector<float> loads_;   // the sum of each batch's weights
    std::vector<uint64_t> keys_;
};

}  // namespace

bool pack_batches(const PackingProblem& problem, int64_t num_batches, int64_t* batch_of) {
    Batches batches(problem, num_batches);
    std::vector<int64_t> rejected;
    int64_t* next = problem.queue;
    const int64_t* const end = problem.queue + problem.num_structures;
    const int64_t most_rounds = kMostRoundsFactor * (problem.num_structures / num_batches + 2);
    for (int64_t round = 0; round < most_rounds && next < end; ++round) {
        const std::vector<uint64_t>& candidates = batches.candidates(*next);
        if (candidates.empty()) return false;
        rejected.clear();
        for (const uint64_t key : candidates) {
            if (next == end) break;
            const int64_t structure = *next++;
            batch_of[structure] = batch_in(key);
            if (!batches.add(batch_in(key), structure)) rejected.push_back(structure);
        }
        // What did not fit goes back to the front of the queue.
        next = std::copy_backward(rejected.begin(), rejected.end(), next);
    }
    return next == end;
}

}  // namespace lazygraph::cpu

// The rounds of BudgetSampler's deal, which are as many as a batch has structures: too many for Python.
#pragma once

#include <cstdint>

namespace lazygraph::cpu {

// The arrays that `deal` in lazygraph/data/bin_packing.py prepares.
struct Deck {
    int64_t num_budgets, num_structures;
    const int64_t* sizes;  // (budgets, structures)
    const int64_t* budgets;
    const float* weights;
    int64_t* waiting;  // the structures, heaviest first; overwritten
};

// Writes the batch of each structure to `owners`. Returns false if it found no way.
bool deal(const Deck& deck, int64_t num_batches, int64_t* owners);

}  // namespace lazygraph::cpu

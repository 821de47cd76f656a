// The rounds of BudgetSampler's bin packing. There are as many as a batch has structures: too many for
// Python.
#pragma once

#include <cstdint>

namespace lazygraph::cpu {

// The arrays that `pack` in lazygraph/data/sampler.py prepares.
struct PackingProblem {
    int64_t num_budgets, num_structures;
    const int64_t* sizes;  // (budgets, structures)
    const int64_t* budgets;
    const float* weights;
    int64_t* queue;  // the structures, heaviest first; overwritten
};

// Writes the batch of each structure to `batch_of`. Returns false if it found no way.
bool pack_batches(const PackingProblem& problem, int64_t num_batches, int64_t* batch_of);

}  // namespace lazygraph::cpu

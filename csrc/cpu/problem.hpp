// A batch made ready for the search: checked, reduced and wrapped.
#pragma once

#include <algorithm>

#include "cpu/memory.hpp"
#include "cpu/simd/kernels.hpp"
#include "cpu/threads.hpp"
#include "geometry/radius.hpp"

namespace lazygraph::cpu {

// Thrown for a batch that cannot be built. Python words the error.
struct Refusal {
    Fault fault;
    int32_t structure;
    double edges = 0, triplets = 0;  // of the batch, for too_many_bytes
};

inline void refuse_if(Fault fault, int32_t structure) {
    if (fault != Fault::none) throw Refusal{fault, structure};
}

// Every phase divides its work by atoms, so that a thread keeps to the same ones.
constexpr int32_t kAtomsPerTask = 32;

struct Problem {
    Problem(const Batch& batch, const Rule& rule, const Kernels& kernels, int threads);

    int32_t structure_of(int32_t atom) const { return find_structure(batch, atom); }

    // Calls work(structure, worker) for each structure, in the task of the atom at which it starts.
    template <class Work> void for_each_structure(const Work& work) const {
        parallel_runs(threads, batch.num_atoms + 1, kAtomsPerTask,
                      [&](int32_t begin, int32_t end, int worker) {
                          const int64_t* ptr_end = batch.ptr + batch.num_structures;
                          for (auto* start = std::lower_bound(batch.ptr, ptr_end, begin);
                               start < ptr_end && *start < end; ++start)
                              work(int32_t(start - batch.ptr), worker);
                      });
    }

    const Batch batch;
    const Rule rule;
    const Kernels& kernels;
    const int threads;
    Buffer<Layout> layouts;
    Buffer<Site> sites;
};

}  // namespace lazygraph::cpu

#include "cpu/fill.hpp"

#include <algorithm>

#include "cpu/threads.hpp"

namespace lazygraph::cpu {
namespace {

template <class T> T* allocate_padded(Buffer<T>& buffer, int64_t count) {
    buffer.resize(size_t(count) + kPadding);
    std::fill(buffer.end() - kPadding, buffer.end(), T(0));
    return buffer.data();
}

}  // namespace

template <class Real, class Index>
void fill_graph(const Problem& problem, const Topology& topology, const GraphArrays<Real, Index>& arrays) {
    AtomRun<Real, Index> whole{};
    whole.batch = problem.batch;
    whole.rule = problem.rule;
    whole.edges = topology.atoms.data();
    whole.edge_ptr = topology.edge_ptr.data();
    whole.triplet_ptr = topology.triplet_ptr.data();
    whole.out = arrays;
    const auto over_atoms = [&](void (*write)(const AtomRun<Real, Index>&)) {
        parallel_runs(problem.threads, problem.batch.num_atoms, kAtomsPerTask,
                      [&](int32_t begin, int32_t end, int) {
                          AtomRun<Real, Index> run = whole;
                          run.atoms = {begin, end};
                          run.first_structure = problem.structure_of(begin);
                          write(run);
                      });
    };
    const Writers<Real, Index>& writers = problem.kernels;
    if (!problem.rule.has_line_graph()) return over_atoms(writers.write_edges);

    Buffer<uint32_t> tags;
    Buffer<Real> directions[3];
    whole.tags = allocate_padded(tags, topology.num_edges());
    for (int axis = 0; axis < 3; ++axis)
        whole.directions[axis] = allocate_padded(directions[axis], topology.num_edges());
    // Two passes, because an edge's successors belong to other atoms.
    over_atoms(writers.write_edges);
    over_atoms(writers.write_line_graph);
}

template void fill_graph(const Problem&, const Topology&, const GraphArrays<float, int32_t>&);
template void fill_graph(const Problem&, const Topology&, const GraphArrays<float, int64_t>&);
template void fill_graph(const Problem&, const Topology&, const GraphArrays<double, int32_t>&);
template void fill_graph(const Problem&, const Topology&, const GraphArrays<double, int64_t>&);

}  // namespace lazygraph::cpu

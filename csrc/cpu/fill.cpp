#include "cpu/fill.hpp"

#include <algorithm>

#include "cpu/threads.hpp"

namespace lazygraph::cpu {
namespace {

// The line graph reads four arrays at the same place. They share one block, which may then get huge pages,
// and start at different places of a page, so that they do not compete for one set of the cache.
size_t scratch_stride(int64_t num_edges) {
    constexpr size_t kPage = 1024, kStagger = 272;  // in floats
    return (size_t(num_edges) + kPadding + kPage - 1) / kPage * kPage + kStagger;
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
    // The last edges and triplets of a run are written one by one, so a thread alone takes longer runs.
    const int32_t atoms_per_run = problem.threads > 1 ? kAtomsPerTask : 8 * kAtomsPerTask;
    const auto over_atoms = [&](void (*write)(const AtomRun<Real, Index>&)) {
        parallel_runs(problem.threads, problem.batch.num_atoms, atoms_per_run,
                      [&](int32_t begin, int32_t end, int) {
                          AtomRun<Real, Index> run = whole;
                          run.atoms = {begin, end};
                          run.first_structure = problem.structure_of(begin);
                          write(run);
                      });
    };
    const Writers<Real, Index>& writers = problem.kernels;
    if (!problem.rule.has_line_graph()) return over_atoms(writers.write_edges);

    const size_t stride = scratch_stride(topology.num_edges());
    Buffer<std::byte> scratch(stride * (3 * sizeof(Real) + sizeof(uint32_t)));
    Real* directions = reinterpret_cast<Real*>(scratch.data());
    whole.directions = {{directions, directions + stride, directions + 2 * stride}};
    whole.tags = reinterpret_cast<uint32_t*>(directions + 3 * stride);
    for (int axis = 0; axis < 3; ++axis)
        std::fill_n(whole.directions[axis] + topology.num_edges(), kPadding, Real(0));
    std::fill_n(whole.tags + topology.num_edges(), kPadding, 0);
    // Two passes, because an edge's successors belong to other atoms.
    over_atoms(writers.write_edges);
    over_atoms(writers.write_line_graph);
}

template void fill_graph(const Problem&, const Topology&, const GraphArrays<float, int32_t>&);
template void fill_graph(const Problem&, const Topology&, const GraphArrays<float, int64_t>&);
template void fill_graph(const Problem&, const Topology&, const GraphArrays<double, int32_t>&);
template void fill_graph(const Problem&, const Topology&, const GraphArrays<double, int64_t>&);

}  // namespace lazygraph::cpu

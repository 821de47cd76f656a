#include "cuda/engine.hpp"
#include "cuda/scan.cuh"
#include "cuda/search.cuh"

namespace lazygraph::cuda {
namespace {

class Carver {
public:
    explicit Carver(uintptr_t base) : base_(base) {}

    template <class T> void operator()(T*& array, int64_t count) {
        constexpr size_t kAlignment = 128;  // one memory transaction
        array = reinterpret_cast<T*>(base_ + used_);
        const size_t bytes = size_t(count) * sizeof(T), padded = (bytes / kAlignment + 1) * kAlignment;
#ifdef __SANITIZE_ADDRESS__
        // Or an overrun from one array into the next would pass unseen.
        if (base_) ASAN_POISON_MEMORY_REGION(reinterpret_cast<char*>(array) + bytes, padded - bytes);
#endif
        used_ += padded;
    }
    size_t used() const { return used_; }

private:
    uintptr_t base_;
    size_t used_ = 0;
};

Search make_search(const Request& request) {
    const Batch& batch = request.batch;
    const int64_t atoms = batch.num_atoms;
    Search search{};
    search.batch = batch;
    search.rule = request.rule;
    search.counts = request.counts;
    Carver carve(request.workspace);
    carve(search.totals, 1);
    carve(search.tallies, (atoms / kLargeStructure + 1) * kLevels);
    carve(search.bucket_sizes, atoms);
    carve(search.bucket_ptr, atoms + 1);
    carve(search.degrees, atoms);
    carve(search.added_reach, atoms);
    carve(search.edge_ptr, atoms + 1);
    search.zeroed_bytes = carve.used();
    carve(search.layouts, batch.num_structures);
    carve(search.grids, batch.num_structures);
    carve(search.structure_of, atoms);
    carve(search.sites, atoms);
    carve(search.points, atoms);
    carve(search.arrival, atoms);
    carve(search.unordered, atoms);
    carve(search.last_selected, atoms);
    carve(search.tile_sums, 2 * count_tiles(atoms));
    search.total_bytes = carve.used();
    return search;
}

// Only large structures need a cell list. Asking the device for their sizes would be a second wait.
bool may_need_bins(const Batch& batch, const int64_t* host_ptr) {
    if (!host_ptr) return batch.num_atoms >= kFewestBinnedAtoms;
    for (int32_t structure = 0; structure < batch.num_structures; ++structure)
        if (uint64_t(host_ptr[structure + 1]) - uint64_t(host_ptr[structure]) >= kFewestBinnedAtoms)
            return true;
    return false;
}

__global__ void do_nothing() {}

}  // namespace

void probe(int device) { launch_threads(do_nothing, 1, enter(device, 0)); }

size_t workspace_bytes(int32_t num_structures, int32_t num_atoms) {
    Request request{};
    request.batch.num_structures = num_structures;
    request.batch.num_atoms = num_atoms;
    return make_search(request).total_bytes;
}

int64_t link_words(int64_t num_edges) { return 3 * num_edges + count_tiles(num_edges); }

void start_count(const Request& request, const int64_t* host_ptr, double max_edges) {
    const cudaStream_t stream = enter(request.queue.device, request.queue.stream);
    const Search search = make_search(request);
    const bool may_bin = may_need_bins(request.batch, host_ptr);
    prepare(search, may_bin, stream);
    if (may_bin) bin_atoms(search, stream);
    if (search.rule.is_nearest()) find_last_selected(search, stream);
    count(search, max_edges, stream);
}

void wait_for(const Queue& queue) { check(cudaStreamSynchronize(enter(queue.device, queue.stream))); }

Outcome finish_count(const Request& request, char* pinned) {
    const cudaStream_t stream = enter(request.queue.device, request.queue.stream);
    check(
        cudaMemcpyAsync(pinned, make_search(request).totals, sizeof(Totals), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    const Totals totals = *reinterpret_cast<const Totals*>(pinned);
    return {totals.fault(), totals.structure(),
            totals.refusal ? int64_t(totals.crowded_edges) : totals.num_edges, totals.num_triplets};
}

template <class Real, class Index>
void fill_graph(const Request& request, const GraphArrays<Real, Index>& arrays, int64_t num_edges) {
    int64_t* tile_sums = arrays.links.triplet_end ? arrays.links.triplet_end + num_edges : nullptr;
    fill(make_search(request), arrays, num_edges, tile_sums,
         enter(request.queue.device, request.queue.stream));
}

template void fill_graph(const Request&, const GraphArrays<float, int32_t>&, int64_t);
template void fill_graph(const Request&, const GraphArrays<float, int64_t>&, int64_t);
template void fill_graph(const Request&, const GraphArrays<double, int32_t>&, int64_t);
template void fill_graph(const Request&, const GraphArrays<double, int64_t>&, int64_t);

}  // namespace lazygraph::cuda

#include "cuda/host/steps.hpp"

#include <stdexcept>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace lazygraph::cuda {
namespace {

// The copying kernel moves this many bytes at a time.
constexpr size_t kWordBytes = 16;
// For kernels whose threads loop over their work.
constexpr int64_t kMostLoopingBlocks = 256;

size_t in_words(size_t bytes) { return (bytes + kWordBytes - 1) / kWordBytes * kWordBytes; }
int64_t blocks_of_threads(int64_t threads) { return (threads + kBlockSize - 1) / kBlockSize; }
int64_t blocks_of_warps(int64_t warps) { return blocks_of_threads(warps * kWarpSize); }
int64_t looping_blocks(int64_t items) { return lesser(items / kBlockSize + 1, kMostLoopingBlocks); }

// Lays the search's arrays out from `base` on, and returns their bytes.
size_t carve_workspace(Search& search, uintptr_t base) {
    size_t used = 0;
    const auto carve = [&](auto*& array, int64_t count) {
        constexpr size_t kAlignment = 128;  // one memory transaction
        array = reinterpret_cast<decltype(+array)>(base + used);
        const size_t bytes = size_t(count) * sizeof *array, padded = (bytes / kAlignment + 1) * kAlignment;
#ifdef __SANITIZE_ADDRESS__
        // Or an overrun from one array into the next would pass unseen.
        if (base) ASAN_POISON_MEMORY_REGION(reinterpret_cast<char*>(array) + bytes, padded - bytes);
#endif
        used += padded;
    };
    const int64_t atoms = search.batch.num_atoms, cells = search.rule.is_voronoi() ? atoms : 0;
    carve(search.totals, 1);
    carve(search.tallies, (atoms / kLargeStructure + 1) * kLevels);
    carve(search.bucket_sizes, atoms);
    carve(search.bucket_ptr, atoms + 1);
    carve(search.degrees, atoms);
    carve(search.added_reach, atoms);
    carve(search.edge_ptr, atoms + 1);
    carve(search.listed_faces, cells);
    carve(search.layouts, search.batch.num_structures);  // the first that does not start at zero
    carve(search.grids, search.batch.num_structures);
    carve(search.structure_of, atoms);
    carve(search.sites, atoms);
    carve(search.points, atoms);
    carve(search.arrival, atoms);
    carve(search.unordered, atoms);
    carve(search.last_selected, atoms);
    carve(search.tile_sums, 2 * count_tiles(atoms));
    carve(search.crowded, cells);
    carve(search.large_cells, lesser<int64_t>(cells, kCrowdedWarps));
    return used;
}

// Only large structures need a cell list. Asking the device for their sizes would be a wait.
bool may_need_bins(const Batch& batch, const Source& ptr) {
    if (!ptr.is_on_host) return batch.num_atoms >= kFewestBinnedAtoms;
    const auto* starts = reinterpret_cast<const uint64_t*>(ptr.address);
    for (int32_t structure = 0; structure < batch.num_structures; ++structure)
        if (starts[structure + 1] - starts[structure] >= kFewestBinnedAtoms) return true;
    return false;
}

void launch_faces(const Stream& stream, const Search& search) {
    stream.launch(Kernel::find_faces, &search, blocks_of_warps(search.batch.num_atoms));
    stream.launch(Kernel::find_crowded_faces, &search, blocks_of_warps(kCrowdedWarps));
}

void launch_count(const Stream& stream, const Search& search) {
    const int32_t atoms = search.batch.num_atoms, structures = search.batch.num_structures;
    const auto scan = [&](Kernel sum, Kernel scan, int rows) {
        if (count_tiles(atoms) > 1) stream.launch(sum, &search, count_tiles(atoms), rows);
        stream.launch(scan, &search, count_tiles(atoms), rows);
    };
    stream.clear(search.totals, uintptr_t(search.layouts) - uintptr_t(search.totals));
    stream.launch(Kernel::prepare_structures, &search, blocks_of_warps(structures));
    if (search.may_bin) {
        stream.launch(Kernel::locate_atoms, &search, blocks_of_threads(atoms));
        stream.launch(Kernel::finish_layouts, &search, blocks_of_threads(structures));
        stream.launch(Kernel::count_buckets, &search, blocks_of_threads(atoms));
        scan(Kernel::sum_buckets, Kernel::scan_buckets, 1);
        stream.launch(Kernel::scatter_atoms, &search, blocks_of_threads(atoms));
        stream.launch(Kernel::order_buckets, &search, blocks_of_threads(atoms));
    }
    if (search.rule.is_nearest()) stream.launch(Kernel::select_nearest, &search, blocks_of_warps(atoms));
    if (search.rule.is_voronoi())
        launch_faces(stream, search);
    else
        stream.launch(Kernel::count_edges, &search, blocks_of_warps(atoms));
    scan(Kernel::sum_degrees, Kernel::scan_degrees, 2);
}

}  // namespace

Steps::Steps(Gpu& gpu, uintptr_t stream, const Rule& rule, std::vector<Source> sources)
    : gpu_(gpu), stream_(stream), sources_(std::move(sources)) {
    search_.rule = rule;
    search_.batch.num_structures = int32_t(sources_.at(2).bytes / sizeof(Rows<double>));
    search_.batch.num_atoms = int32_t(sources_.at(1).bytes / sizeof(Vec3d));
    search_.may_bin = may_need_bins(search_.batch, sources_.at(4));
    workspace_bytes_ = carve_workspace(search_, 0);
    for (const Source& source : sources_) upload_bytes_ += source.is_on_host ? in_words(source.bytes) : 0;
}

// A batch that is given up must not lend its pinned memory while the upload may still read it.
Steps::~Steps() {
    try {
        if (pinned_.memory) finish_transfers(Stream(gpu_, stream_));
    } catch (const std::runtime_error&) {  // the device has failed, and the memory is not used again
    }
}

void Steps::count(char* memory, Counts counts, double max_edges, bool will_wait) {
    const Stream stream(gpu_, stream_);
    // The driver would refuse the wait too, but with no remedy, and the capture would be lost.
    if ((will_wait || upload_bytes_ > 0) && stream.is_capturing())
        throw std::runtime_error(
            "This build must wait for the GPU, so it cannot be captured in a CUDA graph. "
            "Capture build.padded(structures, ...), after structures = structures.to(device).");
    if (upload_bytes_ > 0) upload(stream, memory + workspace_bytes_);
    const char* addresses[5];
    for (int field = 0; field < 5; ++field) addresses[field] = sources_[field].address;
    search_.batch = make_batch(addresses, search_.batch.num_structures, search_.batch.num_atoms);
    search_.outputs.counts = counts;
    search_.max_edges = max_edges;
    carve_workspace(search_, reinterpret_cast<uintptr_t>(memory));
    launch_count(stream, search_);
}

void Steps::upload(const Stream& stream, char* target) {
    pinned_ = stream.take_pinned(upload_bytes_);
    size_t offset = 0;
    for (Source& source : sources_) {
        if (!source.is_on_host) continue;
        if (source.bytes > 0) memcpy(pinned_.memory + offset, source.address, source.bytes);
        source = {target + offset, source.bytes, false};
        offset += in_words(source.bytes);
    }
    stream.upload(target, pinned_.memory, upload_bytes_);
}

void Steps::copy(const std::vector<Destination>& destinations) {
    const Stream stream(gpu_, stream_);
    for (size_t begin = 0; begin < sources_.size(); begin += Copies::kMost) {
        const size_t count = lesser<size_t>(sources_.size() - begin, Copies::kMost);
        Copies some{};
        size_t most_bytes = 0;
        for (size_t at = 0; at < count; ++at) {
            const Source& source = sources_[begin + at];
            const Destination& destination = destinations.at(begin + at);
            some.copies[at] = {source.address, destination.address, source.bytes, destination.narrows};
            most_bytes = greater(most_bytes, source.bytes);
        }
        stream.launch(Kernel::copy_tensors, &some, looping_blocks(most_bytes / kWordBytes), int(count));
    }
}

Status Steps::wait() {
    const Stream stream(gpu_, stream_);
    if (!pinned_.memory) pinned_ = stream.take_pinned(sizeof(Totals));
    stream.download(pinned_.memory, search_.totals, sizeof(Totals));
    stream.wait();
    const Totals totals = *reinterpret_cast<const Totals*>(pinned_.memory);
    stream.give_back(std::exchange(pinned_, {}));
    return totals.status();
}

void Steps::fill(Outputs outputs) {
    const Stream stream(gpu_, stream_);
    outputs.counts = search_.outputs.counts;
    search_.outputs = outputs;
    search_.is_filling = true;
    if (search_.rule.is_voronoi()) launch_faces(stream, search_);
    // Also without atoms, as it clears the sums of the links.
    stream.launch(search_.rule.is_voronoi() ? Kernel::write_faces : Kernel::write_edges, &search_,
                  greater<int64_t>(1, blocks_of_warps(search_.batch.num_atoms)));
    if (outputs.links) {
        stream.launch(Kernel::link_edges, &search_, blocks_of_threads(outputs.num_edges));
        stream.launch(Kernel::scan_links, &search_, count_tiles(outputs.num_edges));
    }
    if (outputs.status)
        stream.launch(Kernel::pad_graph, &search_,
                      looping_blocks(greater(outputs.num_edges, outputs.num_triplets)));
    if (pinned_.memory) finish_transfers(stream);
}

void Steps::finish_transfers(const Stream& stream) {
    stream.wait();
    stream.give_back(std::exchange(pinned_, {}));
}

}  // namespace lazygraph::cuda

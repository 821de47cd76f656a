// Checks each structure, reduces its lattice and locates its atoms. All of it runs on the device, so
// structures that are already there never visit the host.
#include "cuda/kernels/warp.cuh"

namespace lazygraph::cuda {

static_assert(kLargeStructure >= kFewestBinnedAtoms, "only locate_atoms tallies distances");

__device__ bool is_binned(const Layout& layout) { return layout.num_atoms >= kFewestBinnedAtoms; }

// A probed structure has kLargeStructure atoms or more, so no two share a tally.
__device__ int32_t* tally_of(const Search& search, const Layout& layout) {
    return search.tallies + int64_t(layout.first_atom / kLargeStructure) * kLevels;
}

__device__ void tally_distances(const Search& search, const Layout& layout, const Site& site) {
    const Vec3d* positions = search.batch.positions;
    for (int probe = 0; probe < kProbes; ++probe) {
        Site probe_site;
        double magnitude;
        if (locate(layout.frame, positions[layout.first_atom], positions[probe_atom(layout, probe)],
                   probe_site, magnitude) != Fault::none)
            return;
        // Counting past the wanted number changes nothing, and would queue every atom at a few addresses.
        int32_t* count = tally_of(search, layout) + distance_level(layout.frame, probe_site, site);
        if (*count < wanted_tally(search.rule)) atomicAdd(count, 1);
    }
}

// Returns false if it refuses the atom.
__device__ bool place_atom(const Search& search, const Layout& layout, int32_t structure, int32_t atom,
                           Site& site, double& magnitude) {
    const Vec3d* positions = search.batch.positions;
    const Fault fault = locate(layout.frame, positions[layout.first_atom], positions[atom], site, magnitude);
    if (fault != Fault::none) return refuse(search, fault, structure), false;
    search.structure_of[atom] = structure;
    search.sites[atom] = site;
    search.points[atom] = {site.fraction.as<float>(), atom};
    return true;
}

// The lanes share out the atoms, and the first completes the layout.
__device__ void finish_small_structure(const Search& search, Layout& layout, int32_t structure) {
    Vec3d low{}, high{};
    double most = 0;
    bool placed = true;
    for (int32_t index = lane(); index < layout.num_atoms; index += kWarpSize) {
        Site site;
        double magnitude;
        placed = place_atom(search, layout, structure, layout.first_atom + index, site, magnitude);
        if (!placed) break;
        most = greater(most, magnitude);
        for (int axis = 0; axis < 3; ++axis) {
            low[axis] = lesser(low[axis], site.fraction[axis]);
            high[axis] = greater(high[axis], site.fraction[axis]);
        }
    }
    if (__ballot_sync(kAllLanes, !placed)) return;
    most = warp_max(most);
    for (int axis = 0; axis < 3; ++axis) low[axis] = -warp_max(-low[axis]), high[axis] = warp_max(high[axis]);
    __syncwarp();  // every lane has read the layout
    if (lane() != 0) return;
    layout.low = low, layout.high = high, layout.magnitude = most;
    refuse(search, finish_layout(layout, search.rule, tally_of(search, layout)), structure);
    search.grids[structure] = {{}, {{1, 1, 1}}, false};
}

// A warp for each structure. Only one that needs a cell list is left to the two kernels below.
extern "C" __global__ void prepare_structures(Search search) {
    // Lattice reduction indexes the frame at run time, which would move it from registers to local memory.
    __shared__ Layout layouts[kWarpsPerBlock];
    Layout& layout = layouts[warp_in_block()];
    if (warp_number() >= search.batch.num_structures) return;
    const int32_t structure = int32_t(warp_number());

    const Fault fault =
        lane() == 0 ? start_layout(search.batch, search.rule, structure, layout) : Fault::none;
    refuse(search, fault, structure);
    __syncwarp();
    if (__ballot_sync(kAllLanes, fault != Fault::none)) return;
    if (!(search.may_bin && is_binned(layout))) finish_small_structure(search, layout, structure);
    if (lane() != 0) return;
    search.layouts[structure] = layout;
    const Counts counts = search.outputs.counts;
    counts.atoms[structure] = layout.num_atoms;
    counts.edges[structure] = counts.triplets[structure] = 0;
}

extern "C" __global__ void locate_atoms(Search search) {
    if (thread_number() >= search.batch.num_atoms || search.is_refused()) return;
    const int32_t atom = int32_t(thread_number()), structure = find_structure(search.batch, atom);
    Layout& layout = search.layouts[structure];
    Site site;
    double magnitude;
    if (!is_binned(layout) || !place_atom(search, layout, structure, atom, site, magnitude)) return;
    raise_magnitude(layout.magnitude, magnitude);
    for (int axis = 0; axis < 3; ++axis) {
        if (site.fraction[axis] < 0) raise_magnitude(layout.low[axis], site.fraction[axis]);
        if (site.fraction[axis] > 0) raise_magnitude(layout.high[axis], site.fraction[axis]);
    }
    if (is_probed(layout, search.rule)) tally_distances(search, layout, site);
}

extern "C" __global__ void finish_layouts(Search search) {
    if (thread_number() >= search.batch.num_structures || search.is_refused()) return;
    const int32_t structure = int32_t(thread_number());
    Layout& layout = search.layouts[structure];
    if (!is_binned(layout)) return;
    const Fault fault = finish_layout(layout, search.rule, tally_of(search, layout));
    if (fault != Fault::none) return refuse(search, fault, structure);
    search.grids[structure] = make_grid(layout);
}

}  // namespace lazygraph::cuda

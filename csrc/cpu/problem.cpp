#include "cpu/problem.hpp"

namespace lazygraph::cpu {
namespace {

// Waking a thread takes about as long as searching this many atoms.
constexpr int32_t kAtomsPerThread = 128;

Fault locate_atoms(const Batch& batch, Layout& layout, Site* sites) {
    for (int32_t atom = layout.first_atom; atom < layout.first_atom + layout.num_atoms; ++atom) {
        double magnitude = 0;
        const Vec3d origin = batch.positions[layout.first_atom];
        const Fault fault = locate(layout.frame, origin, batch.positions[atom], sites[atom], magnitude);
        if (fault != Fault::none) return fault;
        layout.magnitude = greater(layout.magnitude, magnitude);
        for (int axis = 0; axis < 3; ++axis) {
            layout.low[axis] = lesser(layout.low[axis], sites[atom].fraction[axis]);
            layout.high[axis] = greater(layout.high[axis], sites[atom].fraction[axis]);
        }
    }
    return Fault::none;
}

std::vector<int32_t> tally_distances(const Layout& layout, const Site* sites) {
    std::vector<int32_t> tally(kLevels);
    for (int probe = 0; probe < kProbes; ++probe) {
        const Site probe_site = sites[probe_atom(layout, probe)];
        for (int32_t atom = layout.first_atom; atom < layout.first_atom + layout.num_atoms; ++atom) {
            int32_t& count = tally[distance_level(layout.frame, probe_site, sites[atom])];
            count += count < INT32_MAX;
        }
    }
    return tally;
}

}  // namespace

Problem::Problem(const Batch& batch, const Rule& rule, const Kernels& kernels, int threads)
    : batch(batch),
      rule(rule),
      kernels(kernels),
      threads(std::max(1, std::min(threads, batch.num_atoms / kAtomsPerThread))),
      layouts(batch.num_structures),
      sites(batch.num_atoms) {
    // Checked first and alone: with a bad ptr, two threads could claim one atom.
    for (int32_t structure = 0; structure < batch.num_structures; ++structure)
        if (!has_sound_ptr(batch, structure)) throw Refusal{Fault::bad_ptr, structure};

    for_each_structure([&](int32_t structure, int) {
        Layout& layout = layouts[structure];
        refuse_if(start_layout(batch, rule, structure, layout), structure);
        refuse_if(locate_atoms(batch, layout, sites.data()), structure);
        const auto tally =
            is_probed(layout, rule) ? tally_distances(layout, sites.data()) : std::vector<int32_t>();
        refuse_if(finish_layout(layout, rule, tally.data()), structure);
    });
}

}  // namespace lazygraph::cpu
